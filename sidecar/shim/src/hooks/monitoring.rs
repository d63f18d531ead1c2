//! NVML: its memory queries describe the slice, and its common queries do not wake a parked process.
//!
//! Every NVML call blocks in a parked process. So there a query gets the answer that it got last, with
//! the slice's memory always current. One that was never asked before, or has no hook, wakes the process.

use std::ffi::c_char;
use std::hash::BuildHasher;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use gpuslice_api::{Bytes, CardUuid};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::call::{Call, Pointer};
use crate::accounting::pod::{self, Unusable};
use crate::driver::cuda::Handle;
use crate::driver::nvml;
use crate::driver::status::{Failure, Result};
use crate::driver::table::Function;
use crate::driver::table::Lane;
use crate::os::{Leaked, lock};
use crate::{gate, residency};

/// A function and a digest of its inputs.
type Question = (Function, u64);

static ANSWERS: Leaked<Mutex<FxHashMap<Question, Vec<u8>>>> = Leaked::new();
/// Starts of NVML that were answered for it, and that their shutdowns have yet to match.
static STARTS_SKIPPED: AtomicU32 = AtomicU32::new(0);

pub fn after_fork() {
    if ANSWERS.get().is_some_and(|answers| answers.try_lock().is_err()) {
        ANSWERS.forget();
    }
}

/// Asks NVML through `ask`, which returns the bytes of its answer, or if that would block recalls them.
fn ask_or_recall(question: Question, ask: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let answers = ANSWERS.get_or_default();
    let _inside = match gate::try_enter(Lane::Query) {
        Some(inside) => inside,
        None => {
            let recalled = lock(answers).get(&question).cloned();
            match recalled {
                Some(answer) => return Ok(answer),
                None => residency::enter(Lane::Query).map_err(Failure::for_nvml)?,
            }
        }
    };
    ask().inspect(|answer| drop(lock(answers).insert(question, answer.clone())))
}

/// The first `inputs` arguments, which are handles or 32-bit numbers. A handle's low half tells it apart.
fn question(call: &Call, inputs: usize) -> Question {
    (call.function(), (0..inputs).fold(0, |digest, at| digest << 32 | u64::from(call.word(at) as u32)))
}

fn fixed<const SIZE: usize>(call: &Call, question: Question, out: &Pointer<[u8; SIZE]>) -> Result {
    let answer =
        ask_or_recall(question, || call.forward().map(|()| out.read().map(Vec::from).unwrap_or_default()))?;
    answer.first_chunk().into_iter().for_each(|answer| out.write(*answer));
    Ok(())
}

/// A query with `INPUTS` inputs, and then a pointer to its answer of `SIZE` bytes.
pub fn value<const INPUTS: usize, const SIZE: usize>(
    call: &Call,
    first: Pointer<[u8; SIZE]>,
    second: Pointer<[u8; SIZE]>,
    third: Pointer<[u8; SIZE]>,
) -> Result {
    let out = [first, second, third];
    out.get(INPUTS).map_or_else(|| call.forward(), |out| fixed(call, question(call, INPUTS), out))
}

pub fn handle_by_text(call: &Call, text: Pointer<c_char>, out: Pointer<[u8; 8]>) -> Result {
    fixed(call, (call.function(), FxBuildHasher.hash_one(text.text())), &out)
}

/// A query of a card that fills a buffer of a given length with text. The length is part of the question,
/// so a recalled answer fits.
pub fn text(call: &Call, _card: Handle, out: Pointer<c_char>, length: u32) -> Result {
    let (function, card) = question(call, 1);
    let read = || out.text().map(|text| text.to_bytes_with_nul().to_vec()).unwrap_or_default();
    let answer =
        ask_or_recall((function, card << 32 | u64::from(length)), || call.forward().map(|()| read()))?;
    out.write_bytes(&answer);
    Ok(())
}

/// The agent keeps NVML started in any process that can be parked.
pub fn init(call: &Call) -> Result {
    gate::try_enter(Lane::Query).map_or_else(
        || {
            STARTS_SKIPPED.fetch_add(1, Relaxed);
            Ok(())
        },
        |_inside| call.forward(),
    )
}

pub fn shutdown(call: &Call) -> Result {
    let matched = STARTS_SKIPPED.fetch_update(Relaxed, Relaxed, |skipped| skipped.checked_sub(1)).is_ok();
    gate::try_enter(Lane::Query).filter(|_| !matched).map_or(Ok(()), |_inside| call.forward())
}

/// `nvmlMemory_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlMemory_v2_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

pub fn memory(call: &Call, card: Handle, out: Pointer<Memory>) -> Result {
    slice(call, card).map(|slice| slice.into_iter().for_each(|memory| out.write(memory)))
}

pub fn memory_v2(call: &Call, card: Handle, out: Pointer<MemoryV2>) -> Result {
    if let (Some(Memory { total, free, used }), Some(asked)) = (slice(call, card)?, out.read()) {
        out.write(MemoryV2 { version: asked.version, total, reserved: 0, free, used });
    }
    Ok(())
}

/// The slice of a card. For one that is not granted, NVML's own answer stands.
fn slice(call: &Call, card: Handle) -> Result<Option<Memory>> {
    let pod = pod::open().map_err(|unusable| Unusable::report(unusable).for_nvml())?;
    let ask = || call.forward().map(|()| nvml::uuid(card).map(|uuid| uuid.0.to_vec()).unwrap_or_default());
    let uuid = ask_or_recall(question(call, 1), ask)?.first_chunk().copied().map(CardUuid);
    let Some(card) = uuid.and_then(|uuid| pod.index_of(uuid)) else {
        let _inside = residency::enter(Lane::Query).map_err(Failure::for_nvml)?;
        return call.forward().map(|()| None);
    };
    let (total, free): (Bytes, Bytes) = pod.limit_and_free(card);
    Ok(Some(Memory { total: total.get(), free: free.get(), used: (total - free).get() }))
}
