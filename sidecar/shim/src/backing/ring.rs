//! Copying between the card and ordinary host memory at the speed of the bus.
//!
//! Pinning host memory is slower than copying it, so the data goes through a few small pinned buffers. Each
//! thread has two: the card fills or empties one while the thread copies the other.

use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use gpuslice_api::Bytes;

use crate::driver::cuda::{Context, Stream};
use crate::driver::mapping;
use crate::driver::status::Result;
use crate::os::{self, lock};

/// Measured: both half and twice this size are slower.
const BUFFER: usize = 2 << 20;
/// With more, the kernel hands out fresh pages no faster.
const MOST_THREADS: usize = 12;
/// What the driver takes on the card for two streams a thread.
pub const STREAMS: Bytes = Bytes::mib(14);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToHost,
    ToCard,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub card: u64,
    pub host: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
struct Buffer {
    address: usize,
    stream: Stream,
}

pub struct Ring {
    context: Context,
    memory: usize,
    buffers: Vec<Buffer>,
}

struct Job {
    context: Context,
    direction: Direction,
    spans: Vec<Span>,
    next: AtomicUsize,
    /// How many threads are still at work, and how the others ended.
    state: Mutex<(usize, Result)>,
    ended: Condvar,
}

impl Ring {
    /// It has as many threads as the container may keep busy, and as `bytes` are worth. Without room for its
    /// `own_streams` it uses the context's, which is slower.
    pub fn new(context: Context, bytes: usize, own_streams: bool) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = 2 * cores.min(MOST_THREADS).min(bytes.div_ceil(16 * BUFFER)).max(1);
        context.with(|| {
            let mut ring = Self { context, memory: mapping::pin(count * BUFFER)?, buffers: Vec::new() };
            for number in 0..count {
                let stream = if own_streams { Stream::create()? } else { Stream::LEGACY };
                ring.buffers.push(Buffer { address: ring.memory + number * BUFFER, stream });
            }
            Ok(ring)
        })
    }

    /// # Safety
    /// Each span's host memory must be that long, and nothing else may use it until this returns. On the way to
    /// the host it must be fresh: zeroes are not written, so that they take no memory there.
    pub unsafe fn copy(&mut self, direction: Direction, spans: &[Span]) -> Result {
        let cut = |span: &Span| {
            let Span { card, host, bytes } = *span;
            (0..bytes).step_by(BUFFER).map(move |done| Span {
                card: card + done as u64,
                host: host + done,
                bytes: BUFFER.min(bytes - done),
            })
        };
        let spans: Vec<Span> = spans.iter().flat_map(cut).collect();
        let (pairs, _) = self.buffers.as_chunks::<2>();
        let pairs: Vec<[Buffer; 2]> = pairs.iter().take(spans.len()).copied().collect();
        let state = Mutex::new((pairs.len(), Ok(())));
        let job = Arc::new(Job {
            context: self.context,
            direction,
            spans,
            next: 0.into(),
            state,
            ended: Condvar::new(),
        });
        for (number, pair) in pairs.into_iter().enumerate().rev() {
            let own = job.clone();
            if number == 0 {
                job.work(pair);
            } else if os::spawn(c"gpuslice-copy", move || own.work(pair)).is_err() {
                lock(&job.state).0 -= 1;
            }
        }
        job.ended
            .wait_while(lock(&job.state), |(working, _)| *working > 0)
            .unwrap_or_else(PoisonError::into_inner)
            .1
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let _ = self.context.with(|| {
            let own =
                self.buffers.iter().map(|buffer| buffer.stream).filter(|stream| *stream != Stream::LEGACY);
            own.for_each(|stream| _ = stream.destroy());
            mapping::unpin(self.memory)
        });
    }
}

fn is_zeroes(bytes: &[u8]) -> bool {
    static ZEROES: [u8; 1024] = [0; _];
    bytes.chunks(ZEROES.len()).all(|chunk| ZEROES.starts_with(chunk))
}

impl Job {
    fn work(&self, pair: [Buffer; 2]) {
        let result = self.context.with(|| {
            let copied = self.copy_through(pair);
            pair.iter().fold(copied, |result, buffer| result.and(buffer.stream.finish()))
        });
        let mut state = lock(&self.state);
        *state = (state.0 - 1, state.1.and(result));
        self.ended.notify_all();
    }

    fn copy_through(&self, [mut this, mut other]: [Buffer; 2]) -> Result {
        // SAFETY: `copy` was promised the spans, each goes to one thread, and a buffer is used only after
        // its stream has finished.
        unsafe {
            let between = |from: usize, to: usize, bytes| {
                (from as *const u8).copy_to_nonoverlapping(to as *mut u8, bytes)
            };
            let mut in_other: Option<&Span> = None;
            loop {
                let span = self.spans.get(self.next.fetch_add(1, Relaxed));
                if let (Direction::ToCard, Some(span)) = (self.direction, span) {
                    this.stream.finish()?;
                    between(span.host, this.address, span.bytes);
                    this.stream.upload(span.card, this.address, span.bytes)?;
                } else if self.direction == Direction::ToHost {
                    span.map(|span| this.stream.download(this.address, span.card, span.bytes)).transpose()?;
                    if let Some(earlier) = std::mem::replace(&mut in_other, span) {
                        other.stream.finish()?;
                        if !is_zeroes(slice::from_raw_parts(other.address as *const u8, earlier.bytes)) {
                            between(other.address, earlier.host, earlier.bytes);
                        }
                    }
                }
                if span.is_none() {
                    return Ok(());
                }
                (this, other) = (other, this);
            }
        }
    }
}
