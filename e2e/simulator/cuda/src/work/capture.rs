//! Capturing a stream into a graph, and the calls that spoil a capture.

use std::cell::Cell;

use simulator_cards::ffi::Out;

use super::Work;
use super::graph::Graph;
use super::stream::{Kind, Stream, StreamArg};
use crate::driver::{Driver, Handle, answer, with};
use crate::error::{Error, Result, require};
use crate::memory::pool::Properties;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

fn this_thread() -> usize {
    THREAD_MODE.with(|mode| mode.as_ptr().addr())
}

pub struct Capture {
    graph: Handle,
    last: Option<Handle>,
    mode: u32,
    thread: usize,
    pub spoiled: bool,
}

impl Driver {
    /// Fails, and spoils their captures, if any of these streams is being captured.
    pub fn refuse_if_capturing(&mut self, conflicts: impl Fn(&Stream) -> bool) -> Result {
        let mut result = Ok(());
        for &stream in &self.capturing {
            let stream = self.streams.find(stream)?;
            if conflicts(stream)
                && let Some(capture) = &mut stream.capture
            {
                capture.spoiled = true;
                result = Err(Error::CaptureUnsupported);
            }
        }
        result
    }

    /// For calls such as `cuMemAlloc`, which only the relaxed mode allows during a capture.
    pub fn outside_capture(&mut self) -> Result<&mut Self> {
        let forbids = |capture: &Capture| match THREAD_MODE.get() {
            RELAXED => false,
            _ if capture.thread == this_thread() => capture.mode != RELAXED,
            own => own == GLOBAL && capture.mode == GLOBAL,
        };
        self.refuse_if_capturing(|stream| stream.capture.as_ref().is_some_and(forbids))?;
        Ok(self)
    }

    pub fn capture(&mut self, stream: Handle, work: Work) -> Result {
        let capture = self.streams.find(stream)?.capture.as_mut().ok_or(Error::IllegalState)?;
        if capture.spoiled {
            return Err(Error::CaptureInvalidated);
        }
        capture.last = Some(self.graphs.add_node(capture.graph, capture.last.as_slice(), work)?);
        Ok(())
    }

    /// Records an allocation node and returns its address, if the stream is being captured.
    pub fn capture_allocation(&mut self, stream: Handle, pool: Properties, size: u64) -> Result<Option<u64>> {
        let Some(capture) = &self.streams.find(stream)?.capture else { return Ok(None) };
        let allocation = self.graphs.place(capture.graph, capture.last.as_slice(), pool, size)?;
        let address = allocation.span.start;
        self.capture(stream, Work::Allocate(allocation)).map(|()| Some(address))
    }

    fn begin_capture(&mut self, argument: StreamArg, mode: u32) -> Result {
        require(mode <= RELAXED)?;
        let handle = self.stream(argument)?;
        let stream = self.streams.find(handle)?;
        if stream.kind == Kind::Legacy {
            return Err(Error::CaptureUnsupported);
        }
        if stream.capture.is_some() {
            return Err(Error::IllegalState);
        }
        let graph = self.graphs.table.add(Graph::default());
        stream.capture = Some(Capture { graph, last: None, mode, thread: this_thread(), spoiled: false });
        self.capturing.push(handle);
        Ok(())
    }

    fn end_capture(&mut self, argument: StreamArg) -> Result<Handle> {
        let stream = self.stream(argument)?;
        let capture = self.streams.find(stream)?.capture.take().ok_or(Error::IllegalState)?;
        self.capturing.retain(|&capturing| capturing != stream);
        if capture.spoiled {
            self.graphs.destroy(capture.graph)?;
            return Err(Error::CaptureInvalidated);
        }
        Ok(capture.graph)
    }

    /// 0 for no capture, 1 for an open one and 2 for a spoiled one.
    fn capture_status(&mut self, argument: StreamArg) -> Result<u32> {
        if argument == StreamArg::LEGACY {
            // Asking does not spoil a capture, as using the legacy stream would.
            let context = self.current()?.handle;
            let mut streams = self.capturing.iter().filter_map(|stream| self.streams.get(stream));
            let waits = streams.any(|stream| stream.context == context && stream.kind == Kind::Blocking);
            return if waits { Err(Error::CaptureImplicit) } else { Ok(0) };
        }
        let stream = self.stream(argument)?;
        Ok(self.streams.find(stream)?.capture.as_ref().map_or(0, |capture| 1 + u32::from(capture.spoiled)))
    }
}

entries! {
    10000 cuStreamBeginCapture | 10000 cuStreamBeginCapture_ptsz(stream: StreamArg) {
        with(|driver| driver.begin_capture(stream.or(DEFAULT), GLOBAL))
    }
    10010 cuStreamBeginCapture_v2 | 10010 cuStreamBeginCapture_v2_ptsz(stream: StreamArg, mode: u32) {
        with(|driver| driver.begin_capture(stream.or(DEFAULT), mode))
    }
    10000 cuStreamEndCapture | 10000 cuStreamEndCapture_ptsz(stream: StreamArg, out: Out<Handle>) {
        let graph = with(|driver| driver.end_capture(stream.or(DEFAULT)));
        out.offer(graph.unwrap_or(0));
        graph.map(drop)
    }
    10000 cuStreamIsCapturing | 10000 cuStreamIsCapturing_ptsz(stream: StreamArg, out: Out<u32>) {
        answer(out, |driver| driver.capture_status(stream.or(DEFAULT)))
    }
    10010 cuThreadExchangeStreamCaptureMode(mode: Out<u32>) {
        require(mode.get()? <= RELAXED)?;
        Ok(mode.set(THREAD_MODE.replace(mode.get()?))?)
    }
}
