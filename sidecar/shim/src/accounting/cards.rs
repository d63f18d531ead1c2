//! Which card of the grant each of the process's CUDA devices is.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, OnceLock};

use gpuslice_api::{Bytes, CardUuid};

use super::books::CardIndex;
use super::pod::Pod;
use crate::driver::cuda::{Context, Device};
use crate::driver::status::{Failure, Result};
use crate::os;
use crate::os::arch::per_thread;

/// The stack that a new context gives each thread.
pub const DEFAULT_STACK: Bytes = Bytes::new(1024);
/// What a new context takes besides its stacks: 254 MiB on an H100 or H200.
const CONTEXT_BASE: Bytes = Bytes::mib(256);
/// CUDA's own limit on devices is half of this.
const MAX_DEVICES: usize = 64;

// The context that this thread last allocated in, `contexts_ended` then, and that context's card.
per_thread!(fn last_context() -> Cell<(Context, u32, Option<&'static Card>)> = "gpuslice_context");

pub struct Cards {
    pod: &'static Pod,
    devices: [OnceLock<std::result::Result<Card, CardUuid>>; MAX_DEVICES],
    /// Changes whenever a context may have ended, and so its handle may come to mean another.
    pub contexts_ended: AtomicU32,
}

/// A card of the grant, as this process's CUDA sees it.
pub struct Card {
    pub index: CardIndex,
    pub device: Device,
    /// How many threads it runs at once.
    pub threads: u64,
    /// Held while one of its contexts is made or destroyed.
    pub contexts: Mutex<()>,
}

impl Card {
    /// What a new context is expected to take.
    pub fn bare_context(&self) -> Bytes {
        DEFAULT_STACK.times(self.threads) + CONTEXT_BASE
    }
}

impl Cards {
    pub fn of(pod: &'static Pod) -> Self {
        Self { pod, devices: [const { OnceLock::new() }; MAX_DEVICES], contexts_ended: AtomicU32::new(0) }
    }

    /// The calling thread's context and its card. Without one, the error is what the driver would give.
    #[inline(always)]
    pub fn here(&'static self) -> Result<(&'static Card, Context)> {
        let (context, ended) = (Context::current().unwrap_or_default(), self.contexts_ended.load(Acquire));
        let last = last_context();
        match last.get() {
            (known, then, Some(card)) if (known, then) == (context, ended) => Ok((card, context)),
            _ => {
                let card = self.get(Device::current()?)?;
                last.set((context, ended, Some(card)));
                Ok((card, context))
            }
        }
    }

    /// The card that `device` is, by its UUID: ordinals depend on the environment.
    /// The inner error is the UUID of a card that is not granted.
    #[inline]
    pub fn find(&self, device: Device) -> Result<std::result::Result<&Card, CardUuid>> {
        let cell = usize::try_from(device.0).ok().and_then(|ordinal| self.devices.get(ordinal));
        let cell = cell.ok_or(Failure::INVALID_DEVICE)?;
        let known = match cell.get() {
            Some(known) => known,
            None => {
                let (uuid, threads) = (device.uuid()?, device.threads()?);
                let card = |index| Card { index, device, threads, contexts: Mutex::new(()) };
                cell.get_or_init(|| self.pod.index_of(uuid).map(card).ok_or(uuid))
            }
        };
        Ok(known.as_ref().map_err(|uuid| *uuid))
    }

    /// The card that `device` is. One that is not granted has no room at all.
    #[inline]
    pub fn get(&self, device: Device) -> Result<&Card> {
        self.find(device)?.map_err(|uuid| not_granted(device, uuid))
    }

    /// The card of a pod that has one, as a pod that swaps does, once the program has named it.
    pub fn sole(&self) -> Option<&Card> {
        self.iter().next()
    }

    /// The granted cards that the program has named so far.
    pub fn iter(&self) -> impl Iterator<Item = &Card> {
        self.devices.iter().filter_map(|cell| cell.get()?.as_ref().ok())
    }
}

#[cold]
fn not_granted(device: Device, uuid: CardUuid) -> Failure {
    static TOLD: AtomicBool = AtomicBool::new(false);
    if !TOLD.swap(true, Relaxed) {
        os::say(format_args!(
            "out of memory: CUDA device {} is {uuid}, on which there is no budget; check CUDA_VISIBLE_DEVICES, or ask for that card",
            device.0
        ));
    }
    Failure::OUT_OF_MEMORY
}
