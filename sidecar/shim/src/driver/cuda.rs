//! The CUDA calls that the shim makes for itself. Handles given to them come from the program or the
//! driver, and the driver checks them as it would the program's.

use std::ptr;

use gpuslice_api::{Bytes, CardUuid};

use crate::driver::status::{Failure, Result};
use crate::driver::table::Function;

/// A device's ordinal in this process, which depends on `CUDA_VISIBLE_DEVICES`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Device(pub i32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Context(pub usize);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Stream(pub usize);

/// An array, pool, graph, event, green context or `cuMemCreate` handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    kind: u32,
    id: i32,
}

/// How `CUmemAllocationProp` and `CUmemPoolProps` both begin.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Properties {
    pub allocation_type: u32,
    handle_types: u32,
    pub location: Location,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ArrayShape {
    pub width: u64,
    pub height: u64,
    pub depth: u64,
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
}

/// What an allocation node of a graph will take.
pub struct GraphAllocation {
    pub location: Location,
    pub address: u64,
    pub bytes: Bytes,
}

pub const MANAGED_ALLOCATION: u32 = 2;
pub const STACK_LIMIT: u32 = 0;
pub const HEAP_LIMIT: u32 = 2;
pub const PENDING_LAUNCH_LIMIT: u32 = 4;
/// Pools and graphs grow in steps of this.
pub const POOL_CHUNK: Bytes = Bytes::mib(32);
pub const ARRAY_DEFERRED_MAPPING: u32 = 0x80;

/// The address of a local, as an argument.
pub(super) fn at<T>(place: &mut T) -> usize {
    ptr::from_mut(place) as usize
}

/// Calls a function whose only pointers are to locals of the wrappers below, or the driver's own handles.
pub(super) fn run(function: Function, words: &[usize]) -> Result {
    // SAFETY: each caller in this module passes the arguments that `cuda.h` declares.
    unsafe { function.call(words) }
}

/// Calls a function that writes one `T`, whose address `words` is given.
pub(super) fn ask<T: Default, const N: usize>(
    function: Function,
    words: impl FnOnce(usize) -> [usize; N],
) -> Result<T> {
    let mut answer = T::default();
    run(function, &words(at(&mut answer))).map(|()| answer)
}

impl Location {
    pub fn on(device: Device) -> Self {
        Self { kind: 1, id: device.0 }
    }

    /// The device, unless this is host memory.
    pub fn device(self) -> Option<Device> {
        const DEVICE: u32 = 1;
        const LOCALITY_DOMAIN: u32 = 6;
        match self.kind {
            DEVICE => Some(Device(self.id)),
            LOCALITY_DOMAIN => Some(Device(self.id & 0xff)),
            _ => None,
        }
    }
}

impl Device {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..ask(Function::cuDeviceGetCount, |out| [out]).unwrap_or(0)).map(Self)
    }

    /// The device of the calling thread's context.
    pub fn current() -> Result<Self> {
        ask(Function::cuCtxGetDevice, |out| [out])
    }

    pub fn uuid(self) -> Result<CardUuid> {
        ask(Function::cuDeviceGetUuid, |out| [out, self.0 as usize]).map(CardUuid)
    }

    /// How many threads it runs at once, each of which has a stack in every context.
    pub fn threads(self) -> Result<u64> {
        const MULTIPROCESSORS: usize = 16;
        const THREADS_EACH: usize = 39;
        Ok(u64::from(self.attribute(MULTIPROCESSORS)?) * u64::from(self.attribute(THREADS_EACH)?))
    }

    pub fn attribute(self, number: usize) -> Result<u32> {
        ask(Function::cuDeviceGetAttribute, |out| [out, number, self.0 as usize])
    }

    pub fn primary_is_active(self) -> bool {
        let mut flags = 0u32;
        ask(Function::cuDevicePrimaryCtxGetState, |out| [self.0 as usize, at(&mut flags), out])
            .is_ok_and(|active: i32| active != 0)
    }

    /// The handle of its primary context, which must be active, or this would create it.
    pub fn primary(self) -> Result<Context> {
        let context = ask(Function::cuDevicePrimaryCtxRetain, |out| [out, self.0 as usize])?;
        run(Function::cuDevicePrimaryCtxRelease_v2, &[self.0 as usize]).map(|()| context)
    }

    pub fn default_pool(self) -> Result<Handle> {
        ask(Function::cuDeviceGetDefaultMemPool, |out| [out, self.0 as usize])
    }

    pub fn current_pool(self) -> Result<Handle> {
        ask(Function::cuDeviceGetMemPool, |out| [out, self.0 as usize])
    }

    pub fn graph_memory(self) -> Result<Bytes> {
        const RESERVED: usize = 2;
        ask(Function::cuDeviceGetGraphMemAttribute, |out| [self.0 as usize, RESERVED, out]).map(Bytes::new)
    }

    pub fn trim_graph_memory(self) -> Result {
        run(Function::cuDeviceGraphMemTrim, &[self.0 as usize])
    }

    /// What an array takes, asked of a twin that has no memory behind it. `levels` is for a mipmapped one.
    pub fn array_size(self, mut shape: ArrayShape, levels: Option<u32>) -> Result<Bytes> {
        let [create, measure, destroy] = match levels {
            None => [
                Function::cuArray3DCreate_v2,
                Function::cuArrayGetMemoryRequirements,
                Function::cuArrayDestroy,
            ],
            Some(_) => [
                Function::cuMipmappedArrayCreate,
                Function::cuMipmappedArrayGetMemoryRequirements,
                Function::cuMipmappedArrayDestroy,
            ],
        };
        shape.flags |= ARRAY_DEFERRED_MAPPING;
        let twin: Handle = ask(create, |out| [out, at(&mut shape), levels.unwrap_or(0) as usize])?;
        let needs = ask::<[u64; 4], 3>(measure, |out| [out, twin.0, self.0 as usize]);
        run(destroy, &[twin.0])?;
        needs.map(|[size, ..]| Bytes::new(size))
    }
}

impl Context {
    /// The calling thread's context, if it has one.
    #[inline]
    pub fn current() -> Option<Self> {
        ask(Function::cuCtxGetCurrent, |out| [out]).ok().filter(|context: &Self| context.0 != 0)
    }

    /// Runs `work` with this context current, and then puts the thread's own back.
    pub fn with<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        run(Function::cuCtxPushCurrent_v2, &[self.0])?;
        let result = work();
        ask::<Self, 1>(Function::cuCtxPopCurrent_v2, |out| [out]).and(result)
    }

    /// The one that a green context's streams belong to.
    pub fn of_green(green: Handle) -> Result<Self> {
        ask(Function::cuCtxFromGreenCtx, |out| [out, green.0])
    }

    pub fn make_current(self) -> Result {
        run(Function::cuCtxSetCurrent, &[self.0])
    }
}

/// One of the current context's limits.
pub fn limit(which: u32) -> Result<u64> {
    ask(Function::cuCtxGetLimit, |out| [out, which as usize])
}

/// The stack of each thread of the current context.
pub fn stack_limit() -> Result<Bytes> {
    limit(STACK_LIMIT).map(Bytes::new)
}

pub fn set_stack_limit(limit: Bytes) -> Result {
    run(Function::cuCtxSetLimit, &[STACK_LIMIT as usize, limit.get() as usize])
}

impl Stream {
    /// It waits for every stream of the current context that is not non-blocking.
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    /// The stream that `function` takes this one for, as any function would name it.
    pub fn as_seen_by(self, function: Function) -> Self {
        if self.0 == 0 && function.is_per_thread() { Self::PER_THREAD } else { self }
    }

    /// Whether it has work that is not finished.
    pub fn is_busy(self) -> bool {
        run(Function::cuStreamQuery, &[self.0]) == Err(Failure::NOT_READY)
    }

    pub fn is_capturing(self) -> bool {
        ask(Function::cuStreamIsCapturing, |out| [self.0, out]).is_ok_and(|status: u32| status != 0)
    }

    pub fn context(self) -> Result<Context> {
        ask(Function::cuStreamGetCtx, |out| [self.0, out])
    }
}

/// While it lives, this thread's calls do not invalidate another thread's graph capture.
pub struct Relaxed(u32);

impl Relaxed {
    pub fn new() -> Self {
        let mut relaxed = Self(2);
        relaxed.exchange();
        relaxed
    }

    /// Whether the thread was so before.
    pub fn already(&self) -> bool {
        self.0 == 2
    }

    fn exchange(&mut self) {
        let _ = run(Function::cuThreadExchangeStreamCaptureMode, &[at(&mut self.0)]);
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// What a pool has taken from its card.
pub fn pool_reserved(pool: Handle) -> Result<Bytes> {
    ask(Function::cuMemPoolGetAttribute, |out| [pool.0, 5, out]).map(Bytes::new)
}

/// What of a pool is allocated.
pub fn pool_used(pool: Handle) -> Result<Bytes> {
    ask(Function::cuMemPoolGetAttribute, |out| [pool.0, 7, out]).map(Bytes::new)
}

pub fn trim_pool(pool: Handle) -> Result {
    run(Function::cuMemPoolTrimTo, &[pool.0, 0])
}

/// The allocation nodes of a graph and of its child graphs.
pub fn graph_allocations(graph: Handle) -> Result<Vec<GraphAllocation>> {
    const CHILD_GRAPH: u32 = 4;
    const ALLOCATION: u32 = 10;
    /// `CUDA_MEM_ALLOC_NODE_PARAMS`.
    #[derive(Default)]
    #[repr(C)]
    struct Parameters {
        pool: Properties,
        rest_of_pool_and_access: [u64; 11],
        bytes: u64,
        address: u64,
    }
    let mut found = Vec::new();
    let mut graphs = vec![graph];
    while let Some(graph) = graphs.pop() {
        let mut count: usize = ask(Function::cuGraphGetNodes, |out| [graph.0, 0, out])?;
        let mut nodes = vec![0usize; count];
        if count > 0 {
            run(Function::cuGraphGetNodes, &[graph.0, nodes.as_mut_ptr() as usize, at(&mut count)])?;
        }
        for node in nodes.into_iter().take(count) {
            // The driver will not name the type of some nodes, which allocate nothing.
            match ask(Function::cuGraphNodeGetType, |out| [node, out]) {
                Ok(CHILD_GRAPH) => {
                    graphs.push(ask(Function::cuGraphChildGraphNodeGetGraph, |out| [node, out])?)
                }
                Ok(ALLOCATION) => {
                    let node: Parameters = ask(Function::cuGraphMemAllocNodeGetParams, |out| [node, out])?;
                    found.push(GraphAllocation {
                        location: node.pool.location,
                        address: node.address,
                        bytes: Bytes::new(node.bytes),
                    });
                }
                _ => {}
            }
        }
    }
    Ok(found)
}

/// The checkpoint API, on this process. It moves all of the process's card memory to the host and back.
pub mod checkpoint {
    use super::{Function, Result, ask, at, run};

    /// How long the driver may wait for work that we did not know was queued.
    const LOCK_TIMEOUT_MILLIS: u64 = 100;

    fn step(function: Function, first_field: u64) -> Result {
        let mut arguments = [first_field, 0, 0, 0, 0, 0, 0, 0];
        run(function, &[std::process::id() as usize, at(&mut arguments)])
    }

    pub fn exists() -> bool {
        Function::cuCheckpointProcessRestore.target().is_some()
    }

    /// `CUprocessState`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum State {
        Running,
        Locked,
        Checkpointed,
        Failed,
    }

    pub fn state() -> Result<State> {
        let number: u32 =
            ask(Function::cuCheckpointProcessGetState, |out| [std::process::id() as usize, out])?;
        Ok([State::Running, State::Locked, State::Checkpointed]
            .get(number as usize)
            .copied()
            .unwrap_or(State::Failed))
    }

    pub fn lock() -> Result {
        step(Function::cuCheckpointProcessLock, LOCK_TIMEOUT_MILLIS)
    }

    pub fn save() -> Result {
        step(Function::cuCheckpointProcessCheckpoint, 0)
    }

    pub fn restore() -> Result {
        step(Function::cuCheckpointProcessRestore, 0)
    }

    pub fn unlock() -> Result {
        step(Function::cuCheckpointProcessUnlock, 0)
    }
}
