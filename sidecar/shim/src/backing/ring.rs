//! Copying between the card and ordinary host memory at the speed of the bus.
//!
//! Pinning host memory is slower than copying it, so the data goes through a few small pinned buffers. Each
//! thread has two: the card fills or empties one while the thread copies the other.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use gpuslice_api::Bytes;

use super::stash::{CHUNK, Stash};
use crate::driver::cuda::{Context, Stream};
use crate::driver::mapping;
use crate::driver::status::Result;
use crate::os::{self, lock};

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
pub enum Pace {
    Full,
    /// Another process is going out, which takes about three times the work for each byte.
    BesideAnother,
}

/// A piece's address on the card, and its place on the host.
pub type Span = (u64, Arc<Stash>);

#[derive(Clone, Copy)]
struct Buffer {
    address: usize,
    stream: Stream,
}

pub struct Ring {
    pub context: Context,
    memory: usize,
    buffers: Vec<Buffer>,
}

struct Job {
    context: Context,
    direction: Direction,
    /// Each chunk's address on the card, and its stash and number there.
    chunks: Vec<(u64, Arc<Stash>, usize)>,
    next: AtomicUsize,
    /// How many threads are still at work, and how the others ended.
    state: Mutex<(usize, Result)>,
    ended: Condvar,
}

/// As many as the container may keep busy, and as `bytes` are worth.
pub fn threads_for(bytes: Bytes) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.min(MOST_THREADS).min((bytes.get() as usize).div_ceil(16 * CHUNK)).max(1)
}

impl Ring {
    /// Without room for its `own_streams` it uses the context's, which is slower.
    pub fn new(context: Context, threads: usize, own_streams: bool) -> Result<Self> {
        let count = 2 * threads;
        context.with(|| {
            let mut ring = Self { context, memory: mapping::pin(count * CHUNK)?, buffers: Vec::new() };
            for number in 0..count {
                let stream = if own_streams { Stream::create()? } else { Stream::LEGACY };
                ring.buffers.push(Buffer { address: ring.memory + number * CHUNK, stream });
            }
            Ok(ring)
        })
    }

    pub fn threads(&self) -> usize {
        self.buffers.len() / 2
    }

    pub fn has_own_streams(&self) -> bool {
        self.buffers.iter().all(|buffer| buffer.stream != Stream::LEGACY)
    }

    /// # Safety
    /// Nothing else may use the stashes until this returns.
    pub unsafe fn copy(&mut self, direction: Direction, pace: Pace, spans: &[Span]) -> Result {
        let mut chunks = Vec::new();
        for (card, stash) in spans {
            chunks.extend(
                (0..stash.chunks()).map(|number| (card + (number * CHUNK) as u64, stash.clone(), number)),
            );
        }
        let (pairs, _) = self.buffers.as_chunks::<2>();
        let threads = match pace {
            Pace::Full => pairs.len(),
            Pace::BesideAnother => pairs.len().div_ceil(3),
        };
        let pairs: Vec<[Buffer; 2]> = pairs.iter().take(threads.min(chunks.len())).copied().collect();
        let state = Mutex::new((pairs.len(), Ok(())));
        let job = Arc::new(Job {
            context: self.context,
            direction,
            chunks,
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
        let mut in_other = None;
        loop {
            let chunk = self.chunks.get(self.next.fetch_add(1, Relaxed));
            // SAFETY: `copy` was promised the stashes, each chunk goes to one thread, and a buffer is used only
            // after its stream has finished.
            unsafe {
                if let (Direction::ToCard, Some((card, stash, number))) = (self.direction, chunk) {
                    this.stream.finish()?;
                    stash.get(*number, this.address as *mut u8);
                    this.stream.upload(*card, this.address, CHUNK)?;
                } else if self.direction == Direction::ToHost {
                    chunk.map(|(card, ..)| this.stream.download(this.address, *card, CHUNK)).transpose()?;
                    if let Some((_, stash, number)) = std::mem::replace(&mut in_other, chunk) {
                        other.stream.finish()?;
                        stash.put(*number, other.address as *const u8);
                    }
                }
            }
            if chunk.is_none() {
                return Ok(());
            }
            (this, other) = (other, this);
        }
    }
}
