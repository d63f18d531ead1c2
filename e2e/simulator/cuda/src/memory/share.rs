//! Sharing memory between processes, by IPC handle or by file descriptor.
//!
//! An exported block's bytes move to a file that the importer can reach: the tail of the state file for
//! an IPC handle, and the descriptor's own file otherwise. A ticket says where they are.

use std::fs::File;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use simulator_cards::ffi::Out;
use simulator_cards::pid_namespace;

use super::Placement;
use super::block::{Block, SharedBlock};
use super::extent::{PAGE, Span};
use super::region::{Origin, Region};
use super::store::Store;
use crate::driver::{Driver, Handle, answer, with};
use crate::error::{Error, Result, require};
use crate::process::{ordinal, process};

const FILE_DESCRIPTOR: u32 = 1;

/// A `CUipcMemHandle`, and also the last bytes of an exported descriptor's file.
#[repr(C)]
#[derive(Clone, Copy)]
struct Ticket([u8; 64]);

impl Ticket {
    fn of(block: &mut Block, base: u64) -> Result<Self> {
        if block.hold.is_none() {
            block.hold = process()?.member.export(block.card, pages_of(block.size));
        }
        let share = block.hold.as_ref().ok_or(Error::OutOfMemory)?.share.into();
        let (card, pid) = (block.card.index as u64, std::process::id().into());
        let mut words = [share, card, block.size, base, pid, pid_namespace(), 0, 0];
        words[7] = Self::seal(&words);
        let mut bytes = [0; 64];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        Ok(Self(bytes))
    }

    /// Covers every byte, so that a wrapper that passes on only part of the handle is caught.
    fn seal(words: &[u64; 8]) -> u64 {
        words[..7].iter().fold(1, |seal: u64, word| (seal ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn words(self) -> Result<[u64; 8]> {
        let words = std::array::from_fn(|n| u64::from_le_bytes(self.0.as_chunks().0[n]));
        require(words[7] == Self::seal(&words)).map(|()| words)
    }

    fn import(self, file: Rc<File>) -> Result<SharedBlock> {
        let ([share, card, size, base, ..], process) = (self.words()?, process()?);
        let card = process.machine.cards().nth(card as usize).ok_or(Error::InvalidValue)?;
        ordinal(card)?;
        let block = Block::stored(card, size, Store::Shared(file, base));
        let hold = process.member.import(share as u32, card, pages_of(size)).ok_or(Error::OutOfMemory)?;
        block.borrow_mut().hold = Some(hold);
        block.borrow_mut().imported = true;
        Ok(block)
    }
}

/// What stays on the card for an importer. A page that is shared with other allocations is not counted.
fn pages_of(size: u64) -> u64 {
    if size < PAGE { 0 } else { size.next_multiple_of(PAGE) }
}

impl Driver {
    fn state_file(&mut self) -> Result<Rc<File>> {
        let file =
            self.state_file.take().map_or_else(|| Ok::<_, Error>(Rc::new(process()?.machine.file()?)), Ok)?;
        Ok(self.state_file.insert(file).clone())
    }

    fn export_address(&mut self, address: u64) -> Result<Ticket> {
        self.current()?;
        let file = self.state_file()?;
        let (_, region) = self.regions.around(address)?;
        require(matches!(region.origin, Origin::Heap { .. }))?;
        let mut block = region.block.borrow_mut();
        let base = match block.store {
            Store::Shared(_, base) => base,
            _ => process()?.machine.lend(region.size),
        };
        block.store.move_to(file, base)?;
        Ticket::of(&mut block, base)
    }

    fn open(&mut self, ticket: Ticket) -> Result<u64> {
        let context = self.current()?.handle;
        let [share, _, size, _, pid, namespace, ..] = ticket.words()?;
        if (pid, namespace) == (std::process::id().into(), pid_namespace()) {
            return Err(Error::InvalidContext);
        }
        for (&address, Region { block, origin, .. }) in &mut self.regions.0 {
            if let Origin::Ipc { opened, .. } = origin
                && block.borrow().hold.as_ref().is_some_and(|hold| u64::from(hold.share) == share)
            {
                *opened += 1;
                return Ok(address);
            }
        }
        require(process()?.member.is_exported(share as u32))?;
        let (block, span) = (ticket.import(self.state_file()?)?, Span::take(size)?);
        Ok(self.regions.add(span.start, block, Origin::Ipc { context, opened: 1, _span: span }))
    }

    fn export_handle(&mut self, handle: Handle) -> Result<i32> {
        let block = self.vmm.block(handle)?;
        require(
            self.vmm
                .placements
                .get(&handle)
                .is_some_and(|placement| placement.handle_kinds & FILE_DESCRIPTOR != 0),
        )?;
        let block = &mut *block.borrow_mut();
        if let Store::Shared(file, _) = &block.store {
            return Ok(file.try_clone()?.into_raw_fd());
        }
        let file = Rc::new(anonymous_file()?);
        file.write_all_at(&Ticket::of(block, 0)?.0, block.size)?;
        block.store.move_to(file.clone(), 0)?;
        Ok(file.try_clone()?.into_raw_fd())
    }

    fn import_descriptor(&mut self, descriptor: i32) -> Result<Handle> {
        require(descriptor >= 0)?;
        // SAFETY: the caller keeps the descriptor open during the call; a closed one only makes this fail.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
        let mut ticket = Ticket([0; 64]);
        let end = file.metadata()?.len().saturating_sub(64);
        file.read_exact_at(&mut ticket.0, end).or(Err(Error::InvalidValue))?;
        let block = ticket.import(Rc::new(file))?;
        let device = ordinal(block.borrow().card)?;
        Ok(self.vmm.add(block, Placement { handle_kinds: FILE_DESCRIPTOR, ..Placement::on(device) }))
    }
}

fn anonymous_file() -> Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(c"simulated-card-memory".as_ptr(), libc::MFD_CLOEXEC) } {
        ..0 => Err(Error::OperatingSystem),
        // SAFETY: the descriptor is fresh, so nothing else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

entries! {
    4010 cuIpcGetMemHandle(out: Out<Ticket>, address: u64) {
        answer(out, |driver| driver.export_address(address))
    }
    4010 cuIpcOpenMemHandle | 11000 cuIpcOpenMemHandle_v2(out: Out<u64>, ticket: Ticket, flags: u32) {
        require(flags <= 1)?;
        answer(out, |driver| driver.open(ticket))
    }
    4010 cuIpcCloseMemHandle(address: u64) {
        with(|driver| {
            match driver.regions.0.get_mut(&address).map(|region| &mut region.origin) {
                Some(Origin::Ipc { opened: 1, .. }) => _ = driver.regions.0.remove(&address),
                Some(Origin::Ipc { opened, .. }) => *opened -= 1,
                _ => return Err(Error::InvalidValue),
            }
            Ok(())
        })
    }
    10020 cuMemExportToShareableHandle(out: Out<i32>, handle: Handle, kind: u32, flags: u64) {
        require(kind == FILE_DESCRIPTOR && flags == 0)?;
        answer(out, |driver| driver.export_handle(handle))
    }
    10020 cuMemImportFromShareableHandle(out: Out<Handle>, descriptor: usize, kind: u32) {
        require(kind == FILE_DESCRIPTOR)?;
        answer(out, |driver| driver.import_descriptor(descriptor as i32))
    }
}
