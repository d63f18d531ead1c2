//! Callers and the server together, with a card that is host memory. `e2e/engine/test_steady.py` has the rest.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::batch_layout::{BatchLayout, Leaf};
use crate::caller::{Caller, Outcome};
use crate::card::Card;
use crate::server::{Event, Server};
use crate::slots::{CallSlots, Terms};

const MOST: usize = 8;
const WORD: usize = size_of::<u64>();
/// The graph fails for this input.
const POISON: u64 = u64::MAX;
const ASSERTION_FAILED: u32 = 710;

type Work = Box<dyn FnOnce() -> u32>;

thread_local! {
    /// As on a real card, queued work happens later: here one piece at each query.
    static STREAM: RefCell<Vec<Work>> = RefCell::default();
}

fn queue(work: impl FnOnce() -> u32 + 'static) -> u32 {
    STREAM.with_borrow_mut(|stream| stream.insert(0, Box::new(work)));
    0
}

/// A graph is the address of the bench's memory, plus the kind by which it multiplies the inputs.
extern "C" fn launch(graph: usize, _: usize) -> u32 {
    queue(move || {
        // SAFETY: The bench outlives its server's work.
        let [inputs, results] = unsafe { &mut *((graph & !7) as *mut [[u64; MOST]; 2]) };
        *results = inputs.map(|number| number.wrapping_mul(graph as u64 & 7));
        if std::mem::take(inputs).contains(&POISON) { ASSERTION_FAILED } else { 0 }
    })
}

extern "C" fn query(_: usize) -> u32 {
    match STREAM.with_borrow_mut(Vec::pop).map(|work| work()) {
        Some(0) => 600,
        code => code.unwrap_or(0),
    }
}

struct Bench {
    server: Server,
    board: File,
    link: [UnixStream; 2],
    doubt: AtomicBool,
    /// The inputs, and then the results.
    memory: Vec<u64>,
}

struct Worker(Caller, UnixStream);

impl Worker {
    fn post(&mut self, input: u64) -> Outcome {
        // SAFETY: The slot has an input and a result.
        unsafe { self.0.slot.bytes(0, WORD).cast::<u64>().write_volatile(input) };
        self.0.call(self.1.as_raw_fd())
    }

    fn result(&self) -> Option<u64> {
        loop {
            match self.0.wait(self.1.as_raw_fd()) {
                Outcome::Answered => {
                    // SAFETY: As above.
                    return Some(unsafe { self.0.slot.bytes(WORD, WORD).cast::<u64>().read() });
                }
                Outcome::Closed => return None,
                Outcome::Waiting => {}
            }
        }
    }
}

impl Bench {
    fn new() -> Self {
        let (board, link) = (tempfile::tempfile().unwrap(), <[_; 2]>::from(UnixStream::pair().unwrap()));
        let mut server = Server::new(CallSlots::new(board.as_raw_fd(), link[0].as_raw_fd()).unwrap());
        server.card = Some(Card { launch, query, stream: 0 });
        Self { server, board, link, doubt: AtomicBool::new(false), memory: vec![0; 2 * MOST] }
    }

    fn worker(&mut self, kind: u64, share: u64) -> Worker {
        let (file, (near, far)) = (tempfile::tempfile().unwrap(), UnixStream::pair().unwrap());
        let terms = Terms { kind, share, most: MOST, size: 2 * WORD };
        let number = self.server.slots.add(file.as_raw_fd(), near.into(), terms).unwrap();
        Worker(Caller::open(file.as_raw_fd(), terms.size, self.board.as_raw_fd(), number).unwrap(), far)
    }

    fn posted(&mut self, kind: u64, input: u64) -> Worker {
        let mut worker = self.worker(kind, kind);
        assert_eq!(worker.post(input), Outcome::Waiting);
        worker
    }

    fn serve(&mut self) -> Event {
        loop {
            let event = self.server.serve(Duration::from_millis(100), &self.doubt);
            // This thread was off the CPU for all of that time.
            if event == Event::Time && self.server.has_calls() {
                continue;
            }
            let Event::NoLayout(kind, count) = event else { return event };
            let [inputs, results] = [0, MOST * WORD].map(|at| self.memory.as_mut_ptr() as usize + at);
            let layout = BatchLayout {
                inputs: vec![Leaf { own: 0, size: WORD, on_host: inputs }],
                results: vec![Leaf { own: WORD, size: WORD, on_host: results }],
                graph: inputs | kind as usize,
            };
            self.server.layouts.insert((kind, count), layout);
        }
    }

    fn answered(&self) -> u64 {
        self.server.tallies.values().map(|tally| tally.size * tally.batches).sum()
    }
}

#[test]
fn every_caller_gets_its_own_results_beside_one_that_scribbles() {
    let mut bench = Bench::new();
    let workers: Vec<_> = (0..40).map(|number| (number, bench.worker(2 + number % 2, 0))).collect();
    let scribbler = bench.worker(2, 0);
    std::thread::scope(|scope| {
        let threads = workers.into_iter().map(|(number, mut worker)| {
            scope.spawn(move || {
                for input in (0..200).map(|call| 1000 * number + call) {
                    worker.post(input);
                    assert_eq!(worker.result(), Some(input * (2 + number % 2)));
                }
            })
        });
        let threads: Vec<_> = threads.collect();
        scope.spawn(move || {
            let scribbler = scribbler;
            for byte in (0..=u8::MAX - 1).cycle().take(2000) {
                // SAFETY: That is the slot's head, and all that follows it.
                unsafe { scribbler.0.slot.bytes(0, 0).sub(128).write_bytes(byte, 128 + 2 * WORD) };
                std::thread::yield_now();
            }
        });
        while !threads.iter().all(|thread| thread.is_finished()) {
            assert_eq!(bench.serve(), Event::Time);
        }
    });
    assert!(bench.answered() >= 40 * 200);
}

#[test]
fn calls_of_one_kind_share_batches_of_the_usual_sizes() {
    let mut bench = Bench::new();
    let workers = [2, 3, 2, 2, 2, 2].map(|kind| bench.posted(kind, 5));
    bench.serve();
    assert_eq!(workers.map(|worker| worker.result()), [10, 15, 10, 10, 10, 10].map(Some));
    let batches: Vec<_> = bench.server.tallies.values().map(|tally| (tally.size, tally.batches)).collect();
    assert_eq!(batches, [(1, 2), (4, 1)]);
}

#[test]
fn a_call_that_is_made_in_doubt_waits_for_the_check_and_only_for_one() {
    let mut bench = Bench::new();
    bench.doubt.store(true, SeqCst);
    let early = bench.posted(2, 1);
    assert_eq!((bench.serve(), bench.answered()), (Event::Doubt, 0));
    bench.doubt.store(true, SeqCst);
    let late = bench.posted(2, 2);
    assert_eq!((bench.serve(), bench.answered()), (Event::Doubt, 1));
    bench.server.close(|_| true);
    assert_eq!([early.result(), late.result()], [Some(2), None]);
}

#[test]
fn the_link_and_the_slots_take_turns() {
    let mut bench = Bench::new();
    std::io::Write::write_all(&mut &bench.link[1], b"frame").unwrap();
    assert_eq!(bench.serve(), Event::Frame);
    let worker = bench.posted(2, 4);
    assert_eq!((bench.serve(), bench.answered()), (Event::Frame, 1));
    assert_eq!(worker.result(), Some(8));
}

#[test]
fn a_failed_batch_closes_its_own_slots_and_answers_none_of_them() {
    let mut bench = Bench::new();
    let workers = [(2, 1), (2, POISON), (3, 1)].map(|(kind, input)| bench.posted(kind, input));
    assert_eq!(bench.serve(), Event::Failed(ASSERTION_FAILED.into()));
    STREAM.take();
    bench.serve();
    assert_eq!(workers.map(|worker| worker.result()), [None, None, Some(3)]);
}

#[test]
fn the_call_of_a_caller_that_has_gone_does_not_pass_to_the_next_in_its_slot() {
    let mut bench = Bench::new();
    let gone = bench.posted(2, 1);
    assert!(bench.server.has_calls());
    drop(gone);
    bench.serve();
    assert_eq!(bench.server.slots.open().count(), 0);
    let next = bench.posted(3, 1);
    bench.serve();
    assert_eq!(next.result(), Some(3));
}

#[test]
fn a_caller_learns_that_the_executor_has_died() {
    let mut bench = Bench::new();
    let mut worker = bench.posted(2, 1);
    worker.1 = UnixStream::pair().unwrap().0;
    assert_eq!(worker.result(), None);
}

#[test]
fn a_caller_that_half_closes_its_socket_loses_its_slot_and_cannot_keep_the_server_awake() {
    let mut bench = Bench::new();
    let worker = bench.worker(2, 0);
    worker.1.shutdown(std::net::Shutdown::Write).unwrap();
    bench.serve();
    assert_eq!(bench.server.slots.open().count(), 0);
}
