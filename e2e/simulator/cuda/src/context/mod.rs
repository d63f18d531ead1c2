//! Contexts: what they cost, and what goes with them.

pub mod current;
pub mod limits;
pub mod primary;

use std::collections::BTreeMap;

use simulator_cards::ffi::Out;
use simulator_cards::{Card, MIB};

use self::limits::Limits;
pub use self::primary::Primary;
use crate::driver::{Driver, Handle, answer, new_handle, peek, with};
use crate::error::{Error, Result};
use crate::memory::{extent::Charge, heap::Heap};
use crate::process::{card, ordinal, process};
use crate::work::clock::sleep_until;
use crate::work::stream::Timeline;

pub struct Context {
    pub handle: Handle,
    pub card: Card,
    pub flags: u32,
    pub limits: Limits,
    pub heap: Heap,
    pub timeline: Timeline,
    /// The legacy stream under 0, and each per-thread stream under its thread.
    pub default_streams: BTreeMap<libc::pthread_t, Handle>,
    /// A kernel's failure, which every later call reports.
    pub fault: Option<Error>,
    /// What streams and executable graphs have cost so far; the context keeps it.
    pub stream_memory: Charge,
    pub graph_memory: Charge,
    _base: Charge,
}

impl Driver {
    fn create_context(&mut self, handle: Handle, card: Card, flags: u32) -> Result {
        let process = process()?;
        let mut base = Charge::take(card, process.machine.settings.context_mib * MIB)?;
        let context = Context {
            handle,
            card,
            flags,
            limits: Limits::new(&mut base),
            heap: Heap::new(card),
            timeline: Timeline::default(),
            default_streams: BTreeMap::new(),
            fault: None,
            stream_memory: Charge::none(card),
            graph_memory: Charge::none(card),
            _base: base,
        };
        self.contexts.insert(handle, context);
        process.member.set_has_context(card, true);
        Ok(())
    }

    /// Pools, graph memory and `cuMemCreate` memory belong to the device, and stay.
    fn destroy_context(&mut self, handle: Handle) -> Result {
        let card = self.contexts.take(handle).or(Err(Error::InvalidContext))?.card;
        self.regions.drop_context(handle);
        self.arrays.retain(|_, array| array.context != handle);
        self.modules.drop_context(handle);
        self.events.retain(|_, event| event.context != handle);
        self.execs.retain(|_, exec| exec.context != handle);
        self.streams.retain(|_, stream| stream.context != handle);
        self.capturing.retain(|stream| self.streams.contains_key(stream));
        let others = self.contexts.values().any(|context| context.card.index == card.index);
        process()?.member.set_has_context(card, others);
        Ok(())
    }

    /// The context behind a handle, or the current one for null.
    pub fn context(&mut self, handle: Handle) -> Result<&mut Context> {
        let handle = if handle == 0 { current::get().ok_or(Error::InvalidContext)? } else { handle };
        let handle = self.greens.get(&handle).map_or(handle, |green| green.primary);
        let context = self.contexts.get_mut(&handle).ok_or(Error::ContextIsDestroyed)?;
        context.fault.map_or(Ok(context), Err)
    }

    pub fn current(&mut self) -> Result<&mut Context> {
        self.context(0)
    }
}

fn create(out: Out<Handle>, flags: u32, device: i32) -> Result {
    answer(out, |driver| {
        let handle = new_handle();
        driver.create_context(handle, card(device)?, flags)?;
        current::push(handle)?;
        Ok(handle)
    })
}

pub fn synchronize(handle: Handle) -> Result {
    sleep_until(with(|driver| {
        let context = driver.context(handle)?;
        let (handle, done) = (context.handle, context.timeline.all);
        driver.refuse_if_capturing(|stream| stream.context == handle)?;
        Ok(done)
    })?);
    with(Driver::synchronized)
}

entries! {
    // Contexts with 32-bit addresses are long gone.
    2000 cuCtxCreate(_out: Out<Handle>, _flags: u32, device: i32) {
        card(device).and(Err(Error::NotSupported))
    }
    3020 cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: i32) { create(out, flags, device) }
    11040 cuCtxCreate_v3(out: Out<Handle>, _affinities: usize, _count: i32, flags: u32, device: i32) {
        create(out, flags, device)
    }
    12050 cuCtxCreate_v4(out: Out<Handle>, _parameters: usize, flags: u32, device: i32) {
        create(out, flags, device)
    }
    2000 cuCtxDestroy | 4000 cuCtxDestroy_v2 | 2000 cuCtxDetach(handle: Handle) {
        with(|driver| {
            crate::error::require(handle != 0)?;
            if driver.primaries.iter().any(|primary| primary.handle == handle) {
                return Err(Error::InvalidContext);
            }
            driver.destroy_context(handle)?;
            if current::get() == Some(handle) {
                current::pop();
            }
            Ok(())
        })
    }
    2000 cuCtxGetDevice(out: Out<i32>) { peek(|driver| Ok(out.set(ordinal(driver.current()?.card)?)?)) }
    13000 cuCtxGetDevice_v2(out: Out<i32>, handle: Handle) {
        peek(|driver| Ok(out.set(ordinal(driver.context(handle)?.card)?)?))
    }
    7000 cuCtxGetFlags(out: Out<u32>) { answer(out, |driver| Ok(driver.current()?.flags)) }
    3020 cuCtxGetApiVersion(handle: Handle, out: Out<u32>) {
        answer(out, |driver| driver.context(handle).map(|_| 3020))
    }
    2000 cuCtxSynchronize() { synchronize(0) }
    13000 cuCtxSynchronize_v2(handle: Handle) { synchronize(handle) }
}
