//! Copies and fills.

use simulator_cards::ffi::{In, Out};

use super::Work;
use super::stream::StreamArg;
use crate::driver::{Driver, with};
use crate::error::{Result, require};
use crate::work::clock::sleep_until;

/// A blocking copy first waits for its stream.
fn wait_for(stream: StreamArg) -> Result {
    with(|driver| driver.observe(stream)).map(sleep_until)
}

fn upload(to: u64, from: In<u8>, length: usize, stream: StreamArg) -> Result {
    with(|driver| {
        driver.observe(stream)?;
        driver.regions.check(to, length as u64)?;
        driver.regions.write(to, from.items(length)?)
    })
}

fn download(to: Out<u8>, from: u64, length: u64, stream: StreamArg) -> Result {
    with(|driver| {
        driver.observe(stream)?;
        driver.regions.stream(from, length, |done, piece| Ok(to.set_items(done as usize, piece)?))
    })
}

fn submit(work: Work, stream: StreamArg) -> Result {
    with(|driver: &mut Driver| {
        let stream = driver.stream(stream)?;
        driver.submit(stream, work)
    })
}

fn fill_bytes(address: u64, value: u8, length: u64, stream: StreamArg) -> Result {
    submit(Work::Fill { address, length, pattern: [value; 4] }, stream)
}

fn fill_words(address: u64, value: u32, count: u64, stream: StreamArg) -> Result {
    require(address.is_multiple_of(4))?;
    submit(Work::Fill { address, length: count.saturating_mul(4), pattern: value.to_le_bytes() }, stream)
}

entries! {
    3020 cuMemcpyHtoD_v2 | 7000 cuMemcpyHtoD_v2_ptds(to: u64, from: In<u8>, length: usize) {
        wait_for(DEFAULT)?;
        upload(to, from, length, DEFAULT)
    }
    3020 cuMemcpyDtoH_v2 | 7000 cuMemcpyDtoH_v2_ptds(to: Out<u8>, from: u64, length: u64) {
        wait_for(DEFAULT)?;
        download(to, from, length, DEFAULT)
    }
    3020 cuMemcpyDtoD_v2 | 7000 cuMemcpyDtoD_v2_ptds(to: u64, from: u64, length: u64) {
        submit(Work::Copy { to, from, length }, DEFAULT)
    }
    3020 cuMemsetD8_v2 | 7000 cuMemsetD8_v2_ptds(address: u64, value: u8, length: u64) {
        fill_bytes(address, value, length, DEFAULT)
    }
    3020 cuMemsetD32_v2 | 7000 cuMemsetD32_v2_ptds(address: u64, value: u32, count: u64) {
        fill_words(address, value, count, DEFAULT)
    }
    3020 cuMemcpyHtoDAsync_v2 | 7000 cuMemcpyHtoDAsync_v2_ptsz(
        to: u64,
        from: In<u8>,
        length: usize,
        stream: StreamArg,
    ) {
        upload(to, from, length, stream.or(DEFAULT))
    }
    3020 cuMemcpyDtoHAsync_v2 | 7000 cuMemcpyDtoHAsync_v2_ptsz(
        to: Out<u8>,
        from: u64,
        length: u64,
        stream: StreamArg,
    ) {
        download(to, from, length, stream.or(DEFAULT))
    }
    3020 cuMemcpyDtoDAsync_v2 | 7000 cuMemcpyDtoDAsync_v2_ptsz(
        to: u64,
        from: u64,
        length: u64,
        stream: StreamArg,
    ) {
        submit(Work::Copy { to, from, length }, stream.or(DEFAULT))
    }
    3020 cuMemsetD8Async | 7000 cuMemsetD8Async_ptsz(
        address: u64,
        value: u8,
        length: u64,
        stream: StreamArg,
    ) {
        fill_bytes(address, value, length, stream.or(DEFAULT))
    }
    3020 cuMemsetD32Async | 7000 cuMemsetD32Async_ptsz(
        address: u64,
        value: u32,
        count: u64,
        stream: StreamArg,
    ) {
        fill_words(address, value, count, stream.or(DEFAULT))
    }
}
