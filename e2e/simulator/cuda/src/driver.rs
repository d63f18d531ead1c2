//! Everything that one process has made, and the lock around it.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

use simulator_cards::ffi::Out;
use simulator_cards::{MAX_CARDS, State};

use crate::context::{Context, Primary};
use crate::error::{Error, Result};
use crate::green::Green;
use crate::memory::{array::Array, graph_pool::GraphPool, pool::Pools, region::Regions, vmm::Vmm};
use crate::process::process;
use crate::work::{event::Event, exec::Exec, graph::Graphs, module::Modules, stream::Stream};

/// What the API calls a `CUcontext`, a `CUstream` and so on. No value is used twice.
pub type Handle = u64;

pub fn new_handle() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(0x1000_0000_0000);
    NEXT.fetch_add(16, Relaxed)
}

/// The objects of one kind.
pub struct Table<T>(BTreeMap<Handle, T>);

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub fn find(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn take(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or(Error::InvalidHandle)
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Deref for Table<T> {
    type Target = BTreeMap<Handle, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

#[derive(Default)]
pub struct Driver {
    pub contexts: Table<Context>,
    pub primaries: [Primary; MAX_CARDS],
    pub greens: Table<Green>,
    pub regions: Regions,
    pub had_managed_memory: bool,
    pub vmm: Vmm,
    /// Opened at the first use of IPC.
    pub state_file: Option<Rc<File>>,
    pub arrays: Table<Array>,
    pub pools: Pools,
    pub graph_pools: [GraphPool; MAX_CARDS],
    pub streams: Table<Stream>,
    /// The streams that are being captured.
    pub capturing: Vec<Handle>,
    pub events: Table<Event>,
    pub modules: Modules,
    pub graphs: Graphs,
    pub execs: Table<Exec>,
}

// SAFETY: the driver's `Rc`s are only ever touched, cloned or dropped with `DRIVER` locked.
unsafe impl Send for Driver {}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);

/// Signalled, with the lock held, when the checkpoint API lets calls through again.
pub static UNLOCKED: Condvar = Condvar::new();

/// The driver, even while the checkpoint API keeps other calls out.
pub fn lock() -> Result<MutexGuard<'static, Driver>> {
    process()?;
    Ok(DRIVER.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Runs a call on the driver, blocking for as long as the checkpoint API has the process locked.
pub fn with<T>(call: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
    let member = &process()?.member;
    let open = UNLOCKED.wait_while(lock()?, |_| member.state() != State::Running);
    call(&mut open.unwrap_or_else(PoisonError::into_inner))
}

/// Runs one of the few queries that the driver answers even while the process is locked or checkpointed.
pub fn peek<T>(call: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
    process()?;
    call(&mut *lock()?)
}

/// Runs a call that has one result, which is only made if there is somewhere to put it.
pub fn answer<T: Copy>(out: Out<T>, call: impl FnOnce(&mut Driver) -> Result<T>) -> Result {
    with(|driver| {
        out.check()?;
        Ok(out.set(call(driver)?)?)
    })
}
