//! Launching a kernel: checking all eleven arguments, and collecting the kernel's own.

use simulator_cards::ffi::In;

use super::Work;
use super::kernel::{Kernel, Launch};
use super::stream::StreamArg;
use crate::device::{SHARED_PER_BLOCK, THREADS_PER_BLOCK};
use crate::driver::{Handle, with};
use crate::error::{Error, Result, require};

/// An array of pointers.
type Pointers = In<In<u8>>;

/// A `CUlaunchConfig`, without its attributes.
#[repr(C)]
#[derive(Clone, Copy)]
struct Config {
    shape: [u32; 7],
    stream: StreamArg,
}

/// Finds the packed parameters in the `extra` list, whose pairs of key and value end at key 0.
fn packed(extra: In<usize>) -> Result<In<u8>> {
    const BUFFER: usize = 1;
    let mut at = 0;
    loop {
        match extra.items(at + 1)?[at] {
            0 => return Err(Error::InvalidValue),
            BUFFER => return Ok(extra.cast().items(at + 2)?[at + 1]),
            _ => at += 2,
        }
    }
}

fn arguments(kernel: Kernel, separate: Pointers, extra: In<usize>) -> Result<[u64; 3]> {
    let has_extra = extra.get().is_ok();
    require(!has_extra || separate.get().is_err())?;
    let (mut arguments, mut offset) = ([0; 3], 0);
    for (index, &size) in kernel.parameters().iter().enumerate() {
        let mut bytes = [0; 8];
        if has_extra {
            bytes[..size].copy_from_slice(&packed(extra)?.items(offset + size)?[offset..]);
        } else {
            bytes[..size].copy_from_slice(separate.items(index + 1)?[index].items(size)?);
        }
        arguments[index] = u64::from_le_bytes(bytes);
        offset += size;
    }
    Ok(arguments)
}

fn launch(
    function: Handle,
    shape: [u32; 7],
    stream: StreamArg,
    separate: Pointers,
    extra: In<usize>,
) -> Result {
    with(|driver| {
        let stream = driver.stream(stream)?;
        let context = driver.context_of(stream)?.handle;
        let kernel = driver.modules.kernel(function, context)?;
        let threads = shape[3..6].iter().copied().fold(1, u32::saturating_mul);
        require(!shape[..6].contains(&0) && threads <= THREADS_PER_BLOCK && shape[6] <= SHARED_PER_BLOCK)?;
        driver.submit(
            stream,
            Work::Kernel(Launch { kernel, shape, arguments: arguments(kernel, separate, extra)? }),
        )
    })
}

entries! {
    4000 cuLaunchKernel | 7000 cuLaunchKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: StreamArg, separate: Pointers, extra: In<usize>,
    ) {
        let shape = [grid_x, grid_y, grid_z, block_x, block_y, block_z, shared];
        launch(function, shape, stream.or(DEFAULT), separate, extra)
    }
    11060 cuLaunchKernelEx | 11060 cuLaunchKernelEx_ptsz(
        config: In<Config>,
        function: Handle,
        separate: Pointers,
        extra: In<usize>,
    ) {
        let Config { shape, stream } = config.get()?;
        launch(function, shape, stream.or(DEFAULT), separate, extra)
    }
}
