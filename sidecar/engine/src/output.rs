//! The executor's output, on its way to the sidecar's. Nobody who writes here ever waits for the reader.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::thread;
use std::time::Duration;

/// How much is read or written at a time.
pub const PIECE: usize = 4096;
/// The most bytes that wait. What comes while that many wait is dropped.
const MAX_WAITING: usize = 1 << 20;
/// The most that is passed on in a second, so that a model cannot fill the node's disk.
const BYTES_A_SECOND: f64 = (1 << 20) as f64;

pub static STDERR: LazyLock<Arc<Output>> = LazyLock::new(|| Output::start(io::stderr()));

#[derive(Default)]
pub struct Output {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    waiting: Vec<u8>,
    /// How many bytes came after those, and found no room.
    dropped: usize,
    is_writing: bool,
}

impl Output {
    fn start(mut sink: impl Write + Send + 'static) -> Arc<Self> {
        let output = Arc::new(Self::default());
        let source = output.clone();
        let _ = thread::Builder::new().name("output".into()).spawn(move || {
            while let Some(Backlog { waiting, dropped, .. }) = source.take() {
                for piece in waiting.chunks(PIECE) {
                    let _ = sink.write_all(piece);
                    thread::sleep(Duration::from_secs_f64(piece.len() as f64 / BYTES_A_SECOND));
                }
                if dropped > 0 {
                    let _ = writeln!(sink, "\ngpuslice: {dropped} bytes of the models' output were dropped");
                }
            }
        });
        output
    }

    pub fn write(&self, bytes: &[u8]) {
        let Ok(mut backlog) = self.backlog.lock() else { return };
        let kept = bytes.len().min(MAX_WAITING - backlog.waiting.len());
        backlog.waiting.extend_from_slice(&bytes[..kept]);
        backlog.dropped += bytes.len() - kept;
        self.changed.notify_all();
    }

    /// Waits until all has been passed on, or for `patience`.
    pub fn flush(&self, patience: Duration) {
        let Ok(backlog) = self.backlog.lock() else { return };
        let is_behind = |backlog: &mut Backlog| backlog.is_writing || !backlog.waiting.is_empty();
        drop(self.changed.wait_timeout_while(backlog, patience, is_behind));
    }

    /// Waits for something to pass on.
    fn take(&self) -> Option<Backlog> {
        let mut backlog = self.backlog.lock().ok()?;
        backlog.is_writing = false;
        self.changed.notify_all();
        let mut backlog = self.changed.wait_while(backlog, |backlog| backlog.waiting.is_empty()).ok()?;
        Some(std::mem::replace(&mut backlog, Backlog { is_writing: true, ..Backlog::default() }))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    /// What a reader gets that begins to read only when all of `pieces` have been written.
    fn read_late(pieces: impl Iterator<Item = String>) -> String {
        let (mut reader, mut writer) = io::pipe().unwrap();
        let output = Output::start(writer.try_clone().unwrap());
        pieces.for_each(|piece| output.write(piece.as_bytes()));
        thread::spawn(move || {
            output.flush(Duration::from_secs(60));
            writer.write_all(b"\0").unwrap();
        });
        let (mut text, mut piece) = (Vec::new(), [0; PIECE]);
        while text.pop_if(|last| *last == 0).is_none() {
            let length = reader.read(&mut piece).unwrap();
            text.extend(&piece[..length]);
        }
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn a_burst_of_short_lines_arrives_whole_and_in_order() {
        let lines = || (0..20_000).map(|number| format!("{number}\n"));
        assert!(read_late(lines()) == lines().collect::<String>());
    }

    #[test]
    fn a_flood_that_nobody_reads_is_dropped_and_counted() {
        let text = read_late((0..4096).map(|_| "#".repeat(PIECE)));
        let counts = text.split(' ').filter_map(|word| word.parse::<usize>().ok());
        let passed = text.matches('#').count();
        assert!(passed <= 3 * MAX_WAITING);
        assert_eq!(passed + counts.sum::<usize>(), 4096 * PIECE);
    }
}
