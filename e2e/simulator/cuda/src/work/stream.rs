//! Streams, and when their work is done.

use simulator_cards::ffi::Out;

use super::capture::Capture;
use crate::context::Context;
use crate::driver::{Driver, Handle, answer, with};
use crate::entry::is_per_thread;
use crate::error::{Error, Result, require};
use crate::memory::extent::PAGE;
use crate::work::clock::{is_past, now, sleep_until};

/// A `CUstream` as a program passes it: null, one of the two default streams, or a handle.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StreamArg(Handle);

impl StreamArg {
    pub const LEGACY: Self = Self(1);
    const PER_THREAD: Self = Self(2);

    pub const fn default_of(symbol: &str) -> Self {
        if is_per_thread(symbol) { Self::PER_THREAD } else { Self::LEGACY }
    }

    pub fn or(self, default: Self) -> Self {
        if self.0 == 0 { default } else { self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    /// Takes turns with the legacy stream.
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub context: Handle,
    pub kind: Kind,
    pub capture: Option<Capture>,
    done: u64,
}

/// When a context's work is done: all of it, that of all but non-blocking streams, and the legacy stream's.
#[derive(Default)]
pub struct Timeline {
    pub all: u64,
    blocking: u64,
    legacy: u64,
}

impl Driver {
    /// The stream that an argument means. Default streams are made at first use.
    pub fn stream(&mut self, argument: StreamArg) -> Result<Handle> {
        let (thread, kind) = match argument {
            StreamArg::LEGACY => (0, Kind::Legacy),
            // SAFETY: `pthread_self` takes no arguments and cannot fail.
            StreamArg::PER_THREAD => (unsafe { libc::pthread_self() }, Kind::Blocking),
            StreamArg(stream) => return self.context_of(stream).map(|_| stream),
        };
        let context = self.current()?.handle;
        if kind == Kind::Legacy {
            let waits = |stream: &Stream| stream.context == context && stream.kind == Kind::Blocking;
            self.refuse_if_capturing(waits).or(Err(Error::CaptureImplicit))?;
        }
        let known = self.contexts.find(context)?.default_streams.entry(thread);
        Ok(*known.or_insert_with(|| self.streams.add(Stream { context, kind, capture: None, done: 0 })))
    }

    /// The context of a stream argument. Asking is not a use of the stream, so it spoils no capture.
    fn owner(&mut self, argument: StreamArg) -> Result<&mut Context> {
        match argument {
            StreamArg::LEGACY | StreamArg::PER_THREAD => self.current(),
            StreamArg(stream) => self.context_of(stream),
        }
    }

    pub fn context_of(&mut self, stream: Handle) -> Result<&mut Context> {
        let context = self.streams.find(stream)?.context;
        self.context(context)
    }

    /// When everything that new work in this stream would wait for is done.
    pub fn done_at(&mut self, stream: Handle) -> Result<u64> {
        let Stream { kind, done, .. } = *self.streams.find(stream)?;
        let timeline = &self.context_of(stream)?.timeline;
        Ok(match kind {
            Kind::Legacy => timeline.blocking,
            Kind::Blocking => done.max(timeline.legacy),
            Kind::NonBlocking => done,
        })
    }

    /// Keeps a stream busy until a time.
    pub fn delay(&mut self, stream: Handle, until: u64) -> Result {
        let found = self.streams.find(stream)?;
        found.done = found.done.max(until);
        let kind = found.kind;
        let timeline = &mut self.context_of(stream)?.timeline;
        timeline.all = timeline.all.max(until);
        if kind != Kind::NonBlocking {
            timeline.blocking = timeline.blocking.max(until);
        }
        if kind == Kind::Legacy {
            timeline.legacy = timeline.legacy.max(until);
        }
        Ok(())
    }

    /// Queues work that takes this many nanoseconds: of the card's time if it `competes`, and otherwise of any.
    pub fn occupy(&mut self, stream: Handle, duration: u64, competes: bool) -> Result {
        let until = self.done_at(stream)?.max(now()) + duration;
        let card = self.context_of(stream)?.card;
        card.occupy(simulator_cards::now() + until.saturating_sub(now()));
        if competes {
            super::clock::compete(card, until);
        }
        self.delay(stream, until)
    }

    /// Like `done_at`, for a call that asks on the host's behalf, which a capture forbids.
    pub fn observe(&mut self, argument: StreamArg) -> Result<u64> {
        let stream = self.stream(argument)?;
        if let Some(capture) = &mut self.streams.find(stream)?.capture {
            capture.spoiled = true;
            return Err(Error::CaptureUnsupported);
        }
        self.done_at(stream)
    }

    /// Streams take 35 pages for every 128, which the context keeps when they are destroyed.
    fn create_stream(&mut self, context: Handle, flags: u32) -> Result<Handle> {
        require(flags <= 1)?;
        let context = self.context(context)?.handle;
        let streams = 1 + self.streams.values().filter(|stream| stream.context == context).count();
        let memory = &mut self.contexts.find(context)?.stream_memory;
        memory.resize(memory.bytes().max(streams as u64 * 35 / 128 * PAGE))?;
        let kind = if flags == 1 { Kind::NonBlocking } else { Kind::Blocking };
        Ok(self.streams.add(Stream { context, kind, capture: None, done: 0 }))
    }
}

fn ask(stream: StreamArg) -> Result<u64> {
    with(|driver| {
        let done = driver.observe(stream)?;
        driver.outside_capture().map(|_| done)
    })
}

entries! {
    2000 cuStreamCreate(out: Out<Handle>, flags: u32) { answer(out, |driver| driver.create_stream(0, flags)) }
    5050 cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, _priority: i32) {
        answer(out, |driver| driver.create_stream(0, flags))
    }
    12050 cuGreenCtxStreamCreate(out: Out<Handle>, green: Handle, flags: u32, _priority: i32) {
        require(green != 0 && flags == 1)?;
        answer(out, |driver| driver.create_stream(green, flags))
    }
    2000 cuStreamDestroy | 4000 cuStreamDestroy_v2(stream: Handle) {
        with(|driver| {
            driver.capturing.retain(|&capturing| capturing != stream);
            driver.streams.take(stream).map(drop)
        })
    }
    2000 cuStreamQuery | 7000 cuStreamQuery_ptsz(stream: StreamArg) {
        if is_past(ask(stream.or(DEFAULT))?) { Ok(()) } else { Err(Error::NotReady) }
    }
    2000 cuStreamSynchronize | 7000 cuStreamSynchronize_ptsz(stream: StreamArg) {
        sleep_until(ask(stream.or(DEFAULT))?);
        with(Driver::synchronized)
    }
    9020 cuStreamGetCtx | 9020 cuStreamGetCtx_ptsz(stream: StreamArg, out: Out<Handle>) {
        answer(out, |driver| driver.owner(stream.or(DEFAULT)).map(|context| context.handle))
    }
    12050 cuStreamGetCtx_v2 | 12050 cuStreamGetCtx_v2_ptsz(
        stream: StreamArg,
        out: Out<Handle>,
        green: Out<Handle>,
    ) {
        green.offer(0);
        answer(out, |driver| driver.owner(stream.or(DEFAULT)).map(|context| context.handle))
    }
    12080 cuStreamGetDevice | 12080 cuStreamGetDevice_ptsz(stream: StreamArg, out: Out<i32>) {
        answer(out, |driver| crate::process::ordinal(driver.owner(stream.or(DEFAULT))?.card))
    }
}
