//! The calls with which the shim maps memory and copies it, for itself.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use gpuslice_api::Bytes;

use super::cuda::{Device, Handle, Location, Stream, ask, at, run};
use super::status::Result;
use super::table::Function;

const PINNED: u32 = 1;
const AS_DESCRIPTOR: u32 = 1;
pub const READ_WRITE: u32 = 3;

/// All of a `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Recipe {
    kind: u32,
    handle_types: u32,
    pub location: Location,
    windows_only: u64,
    compression: u8,
    for_rdma: u8,
    /// Not zero for the backing of arrays.
    usage: u16,
    reserved: u32,
}

/// `CUmemAccessDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: u32,
}

impl Recipe {
    /// The backing of arrays cannot, as it has no address to copy through.
    pub fn can_move(self) -> bool {
        self.usage == 0
    }

    /// For memory that can do what plain memory can. `None` if the device cannot map and share it.
    pub fn plain(device: Device) -> Option<Self> {
        const MAPPINGS: usize = 102;
        const DESCRIPTORS: usize = 103;
        const RDMA_WITH_MAPPINGS: usize = 110;
        let has = |attribute| device.attribute(attribute).is_ok_and(|value| value != 0);
        (has(MAPPINGS) && has(DESCRIPTORS)).then(|| Self {
            kind: PINNED,
            handle_types: AS_DESCRIPTOR,
            location: Location::on(device),
            windows_only: 0,
            compression: 0,
            for_rdma: has(RDMA_WITH_MAPPINGS).into(),
            usage: 0,
            reserved: 0,
        })
    }

    pub fn create(mut self, bytes: Bytes) -> Result<Handle> {
        ask(Function::cuMemCreate, |out| [out, bytes.get() as usize, at(&mut self), 0])
    }
}

pub fn release(handle: Handle) -> Result {
    run(Function::cuMemRelease, &[handle.0])
}

pub fn reserve_addresses(bytes: Bytes) -> Result<u64> {
    ask(Function::cuMemAddressReserve, |out| [out, bytes.get() as usize, 0, 0, 0])
}

pub fn free_addresses(address: u64, bytes: Bytes) -> Result {
    run(Function::cuMemAddressFree, &[address as usize, bytes.get() as usize])
}

/// With `flags` of 0 nothing may use the mapping yet. If this fails, there is none.
pub fn map(address: u64, bytes: Bytes, handle: Handle, location: Location, flags: u32) -> Result {
    let (start, size) = (address as usize, bytes.get() as usize);
    run(Function::cuMemMap, &[start, size, 0, handle.0, 0])?;
    if flags == 0 {
        return Ok(());
    }
    run(Function::cuMemSetAccess, &[start, size, at(&mut Access { location, flags }), 1])
        .inspect_err(|_| _ = unmap(address, bytes))
}

pub fn unmap(address: u64, bytes: Bytes) -> Result {
    run(Function::cuMemUnmap, &[address as usize, bytes.get() as usize])
}

pub fn export(handle: Handle) -> Result<OwnedFd> {
    let descriptor: i32 =
        ask(Function::cuMemExportToShareableHandle, |out| [out, handle.0, AS_DESCRIPTOR as usize, 0])?;
    // SAFETY: the driver has just opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn import(descriptor: &OwnedFd) -> Result<Handle> {
    let descriptor = descriptor.as_raw_fd() as usize;
    ask(Function::cuMemImportFromShareableHandle, |out| [out, descriptor, AS_DESCRIPTOR as usize])
}

/// Waits for all work of the current context.
pub fn synchronize() -> Result {
    run(Function::cuCtxSynchronize, &[])
}

/// Pinned host memory, which belongs to the current context.
pub fn pin(bytes: usize) -> Result<usize> {
    ask(Function::cuMemHostAlloc, |out| [out, bytes, 0])
}

pub fn unpin(address: usize) -> Result {
    run(Function::cuMemFreeHost, &[address])
}

impl Stream {
    /// One that waits for no other.
    pub fn create() -> Result<Self> {
        ask(Function::cuStreamCreate, |out| [out, 1])
    }

    pub fn destroy(self) -> Result {
        run(Function::cuStreamDestroy_v2, &[self.0])
    }

    pub fn finish(self) -> Result {
        run(Function::cuStreamSynchronize, &[self.0])
    }

    /// # Safety
    /// `host` must have room for `bytes` until the stream has finished.
    pub unsafe fn download(self, host: usize, card: u64, bytes: usize) -> Result {
        run(Function::cuMemcpyDtoHAsync_v2, &[host, card as usize, bytes, self.0])
    }

    /// # Safety
    /// `host` must have `bytes` until the stream has finished.
    pub unsafe fn upload(self, card: u64, host: usize, bytes: usize) -> Result {
        run(Function::cuMemcpyHtoDAsync_v2, &[card as usize, host, bytes, self.0])
    }
}
