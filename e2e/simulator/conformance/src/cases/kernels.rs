//! Modules and kernels.

use crate::call::*;
use crate::gpu::{self, Meter};

cases! {
    Together: a_launch_uses_all_its_arguments, a_module_takes_memory_for_its_globals,
        a_big_frame_grows_the_context, the_device_heap_is_taken_by_the_first_kernel_that_uses_it;
    Alone: recursion_faults_without_a_stack;
}

fn a_launch_uses_all_its_arguments() {
    gpu::start();
    let (shape, stream, out) = (gpu::kernel(c"sim_shape"), gpu::stream(), gpu::allocate(28));
    let result = || {
        ok!(cuStreamSynchronize(stream));
        gpu::words::<7>(out)
    };
    ok!(cuLaunchKernel(shape, 2, 3, 4, 5, 6, 7, 128, stream, &[&out], 0));
    same!(result(), [2, 3, 4, 5, 6, 7, 128]);
    let size = 8usize;
    let packed = [1, (&out).word(), 2, (&size).word(), 0];
    ok!(cuLaunchKernel(shape, 7, 6, 5, 4, 3, 2, 256, stream, 0, &packed));
    same!(result(), [7, 6, 5, 4, 3, 2, 256]);
    ok!(cuLaunchKernelEx(&[1 | 2 << 32, 3 | 4 << 32, 5 | 6 << 32, 64, stream, 0, 0], shape, &[&out], 0));
    gpu::launch(gpu::kernel(c"sim_add"), stream, &[out, 6, 10]);
    gpu::launch(gpu::kernel(c"sim_nop"), stream, &[]);
    same!(result(), [11, 12, 13, 14, 15, 16, 64]);
    fails!(cuLaunchKernel(shape, 1, 1, 1, 1, 1, 1, 0, stream, &[&out], &packed), INVALID_VALUE);
    fails!(cuLaunchKernel(shape, 0, 1, 1, 1, 1, 1, 0, stream, &[&out], 0), INVALID_VALUE);
    fails!(cuLaunchKernel(shape, 1, 1, 1, 64, 64, 1, 0, stream, &[&out], 0), INVALID_VALUE);
    fails!(cuLaunchKernel(shape, 1, 1, 1, 1, 1, 1, 1 << 20, stream, &[&out], 0), INVALID_VALUE);
}

fn a_module_takes_memory_for_its_globals() {
    gpu::start();
    let meter = Meter::new();
    let module = gpu::module(".visible .global .align 4 .b8 table[67108864];");
    within!(meter.grown(), 64..=66);
    get!(cuModuleGetFunction(out, module, c"sim_nop"));
    within!(meter.grown(), 64..=66);
    fails!(cuModuleGetFunction(&mut 0u64, module, c"absent"), NOT_FOUND);
    ok!(cuModuleUnload(module));
    within!(meter.grown(), 0..=2);
}

fn a_big_frame_grows_the_context() {
    gpu::start();
    let (kernel, out) = (gpu::kernel(c"sim_big_frame"), gpu::allocate(4));
    let meter = Meter::new();
    gpu::launch(kernel, 0, &[out]);
    same!((gpu::words(out), meter.grown(), get!(cuCtxGetLimit(out, 0))), ([4096], 792, 4096));
    ok!(cuCtxSetLimit(0, 1024));
    same!(meter.grown(), 0);
}

/// It is apart from the other kernels, since a module that can call `malloc` is larger.
const MALLOC: &str = "
.extern .func (.param .b64 block) malloc (.param .b64 size);
.visible .entry sim_malloc(.param .u64 out)
{
    .reg .b64 at, got;
    .reg .b32 word;
    .reg .pred given;
    .param .b64 size;
    .param .b64 block;
    st.param.b64 [size], 64;
    call.uni (block), malloc, (size);
    ld.param.b64 got, [block];
    setp.ne.u64 given, got, 0;
    selp.u32 word, 1, 0, given;
    ld.param.u64 at, [out];
    st.u32 [at], word;
    ret;
}";

fn the_device_heap_is_taken_by_the_first_kernel_that_uses_it() {
    gpu::start();
    ok!(cuCtxSetLimit(2, 256 * gpu::MIB));
    let (kernel, out) =
        (get!(cuModuleGetFunction(out, gpu::module(MALLOC), c"sim_malloc")), gpu::allocate(4));
    let meter = Meter::new();
    gpu::launch(kernel, 0, &[out]);
    same!(gpu::words(out), [1]);
    within!(meter.grown(), 256..=258);
    fails!(cuCtxSetLimit(2, 512 * gpu::MIB), INVALID_VALUE);
}

fn recursion_faults_without_a_stack() {
    gpu::start();
    let (kernel, out) = (gpu::kernel(c"sim_recurse"), gpu::allocate(4));
    ok!(cuCtxSetLimit(0, 0));
    ok!(cuCtxSetLimit(0, 1024));
    gpu::launch(kernel, 0, &[out, 10]);
    same!(gpu::words(out), [55]);
    ok!(cuCtxSetLimit(0, 0));
    gpu::launch(kernel, 0, &[out, 10]);
    fails!(cuCtxSynchronize(), ILLEGAL_ADDRESS);
    fails!(cuMemAlloc_v2(&mut 0u64, 1), ILLEGAL_ADDRESS);
}
