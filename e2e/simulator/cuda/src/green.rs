//! Green contexts: another name for the primary context, which each of them retains.

use simulator_cards::Card;
use simulator_cards::ffi::{In, Out};

use crate::device::MULTIPROCESSORS;
use crate::driver::{Handle, answer, new_handle, with};
use crate::error::require;
use crate::memory::extent::{Charge, PAGE};
use crate::process::card;

pub struct Green {
    card: Card,
    pub primary: Handle,
    _charge: Charge,
}

/// What a green context takes on top of the primary one.
const COST: u64 = 3 * PAGE;
const MULTIPROCESSOR_KIND: u32 = 1;
/// Multiprocessors are handed out in groups of this many.
const GROUP: u32 = 8;

/// A `CUdevResource`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Resource {
    kind: u32,
    private: [u32; 23],
    multiprocessors: u32,
    rest: [u32; 11],
}

impl Resource {
    fn of(multiprocessors: u32) -> Self {
        Self { kind: MULTIPROCESSOR_KIND, private: [0; 23], multiprocessors, rest: [0; 11] }
    }
}

entries! {
    12040 cuDeviceGetDevResource(device: i32, out: Out<Resource>, kind: u32) {
        card(device)?;
        require(kind == MULTIPROCESSOR_KIND)?;
        Ok(out.set(Resource::of(MULTIPROCESSORS))?)
    }
    12040 cuDevSmResourceSplitByCount(
        out: Out<Resource>,
        count: Out<u32>,
        whole: In<Resource>,
        rest: Out<Resource>,
        _flags: u32,
        least: u32,
    ) {
        let whole = whole.get()?.multiprocessors;
        require(least <= whole)?;
        let each = least.max(1).next_multiple_of(GROUP);
        let mut groups = whole / each;
        if out.check().is_ok() {
            groups = groups.min(count.get()?);
            out.set_items(0, &vec![Resource::of(each); groups as usize])?;
            rest.offer(Resource::of(whole - groups * each));
        }
        Ok(count.set(groups)?)
    }
    12040 cuDevResourceGenerateDesc(out: Out<Handle>, resources: In<Resource>, count: u32) {
        require(
            count > 0 && resources.items(count as usize)?.iter().all(|one| one.kind == MULTIPROCESSOR_KIND),
        )?;
        Ok(out.set(new_handle())?)
    }
    12040 cuGreenCtxCreate(out: Out<Handle>, description: Handle, device: i32, flags: u32) {
        answer(out, |driver| {
            require(description != 0 && flags == 1)?;
            let card = card(device)?;
            let charge = Charge::take(card, COST)?;
            let primary = driver.retain_primary(card)?;
            Ok(driver.greens.add(Green { card, primary, _charge: charge }))
        })
    }
    12040 cuCtxFromGreenCtx(out: Out<Handle>, green: Handle) {
        answer(out, |driver| driver.greens.find(green).map(|_| green))
    }
    12040 cuGreenCtxDestroy(green: Handle) {
        with(|driver| {
            let card = driver.greens.take(green)?.card;
            driver.release_primary(card)
        })
    }
}
