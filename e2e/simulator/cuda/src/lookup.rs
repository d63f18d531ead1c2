//! `cuGetProcAddress`: the newest variant of a function that is no newer than the version asked for.

use simulator_cards::CUDA_VERSION;
use simulator_cards::ffi::{In, Out};

use crate::entry::{Entry, is_per_thread};
use crate::error::{Error, Result, require};
use crate::{checkpoint, context, device, error, future, green, memory, process, work};

const PER_THREAD_STREAM: u64 = 2;

const TABLES: &[&[Entry]] = &[
    ENTRIES,
    checkpoint::ENTRIES,
    context::ENTRIES,
    context::current::ENTRIES,
    context::limits::ENTRIES,
    context::primary::ENTRIES,
    device::ENTRIES,
    error::ENTRIES,
    future::ENTRIES,
    green::ENTRIES,
    memory::array::ENTRIES,
    memory::graph_pool::ENTRIES,
    memory::plain::ENTRIES,
    memory::pool::ENTRIES,
    memory::share::ENTRIES,
    memory::vmm::ENTRIES,
    process::ENTRIES,
    work::capture::ENTRIES,
    work::copy::ENTRIES,
    work::event::ENTRIES,
    work::exec::ENTRIES,
    work::graph::ENTRIES,
    work::launch::ENTRIES,
    work::module::ENTRIES,
    work::stream::ENTRIES,
];

#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
enum Status {
    Found,
    Unknown,
    TooNew,
}

fn look_up(name: In<u8>, out: Out<*const ()>, version: i32, flags: u64) -> Result<Status> {
    let name = name.text()?;
    require(flags <= PER_THREAD_STREAM && (version <= CUDA_VERSION || version == future::VERSION))?;
    let variants = || {
        let entries = TABLES.iter().copied().flatten();
        entries.filter(|entry| entry.symbol.split('_').next().map(str::as_bytes) == Some(name))
    };
    let best = variants()
        .filter(|entry| {
            entry.since <= version && (flags == PER_THREAD_STREAM || !is_per_thread(entry.symbol))
        })
        .max_by_key(|entry| (is_per_thread(entry.symbol), entry.since));
    out.set(best.map_or(std::ptr::null(), |entry| entry.address))?;
    Ok(match (best, variants().next()) {
        (Some(_), _) => Status::Found,
        (None, Some(_)) => Status::TooNew,
        (None, None) => Status::Unknown,
    })
}

entries! {
    11030 cuGetProcAddress(name: In<u8>, out: Out<*const ()>, version: i32, flags: u64) {
        if look_up(name, out, version, flags)? == Status::Found { Ok(()) } else { Err(Error::NotFound) }
    }
    12000 cuGetProcAddress_v2(
        name: In<u8>,
        out: Out<*const ()>,
        version: i32,
        flags: u64,
        status: Out<Status>,
    ) {
        status.offer(look_up(name, out, version, flags)?);
        Ok(())
    }
}
