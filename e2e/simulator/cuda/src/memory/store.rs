//! Where the bytes of a block are kept on the host. Callers check the bounds.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::{ptr, slice};

use crate::error::{Error, Result};

const CHUNK: u64 = 64 << 10;
static ZEROES: [u8; CHUNK as usize] = [0; _];

/// A stretch of a private block. One that is absent reads as zeroes.
pub enum Chunk {
    /// Filled whole, which takes no room.
    Pattern([u8; 4]),
    /// As many bytes as have been written; zeroes follow.
    Bytes(Vec<u8>),
}

pub enum Store {
    Private(BTreeMap<u64, Chunk>),
    /// Part of a file, from an offset, which other processes can reach.
    Shared(Rc<File>, u64),
    /// Memory that the program can also touch directly.
    Host(HostMemory),
}

/// Cuts a range at chunk borders: the chunk's number, the offset in it, the offset in the range, the length.
fn pieces(offset: u64, length: u64) -> impl Iterator<Item = (u64, usize, usize, usize)> {
    (offset / CHUNK..(offset + length).div_ceil(CHUNK)).map(move |chunk| {
        let (start, end) = (offset.max(chunk * CHUNK), (offset + length).min((chunk + 1) * CHUNK));
        (chunk, (start % CHUNK) as usize, (start - offset) as usize, (end - start) as usize)
    })
}

impl Store {
    pub fn read(&mut self, offset: u64, into: &mut [u8]) -> Result {
        match self {
            Self::Private(chunks) => {
                for (chunk, inside, done, length) in pieces(offset, into.len() as u64) {
                    let into = &mut into[done..done + length];
                    into.fill(0);
                    match chunks.get(&chunk) {
                        Some(Chunk::Pattern(pattern)) => {
                            into.iter_mut().zip(inside..).for_each(|(byte, at)| *byte = pattern[at % 4]);
                        }
                        Some(Chunk::Bytes(bytes)) if inside < bytes.len() => {
                            let written = length.min(bytes.len() - inside);
                            into[..written].copy_from_slice(&bytes[inside..inside + written]);
                        }
                        _ => {}
                    }
                }
            }
            Self::Shared(file, base) => {
                // The file may end early, since it only grows when written.
                into.fill(0);
                file.read_at(into, *base + offset)?;
            }
            Self::Host(memory) => into.copy_from_slice(&memory.bytes()[offset as usize..][..into.len()]),
        }
        Ok(())
    }

    pub fn write(&mut self, offset: u64, from: &[u8]) -> Result {
        match self {
            Self::Private(chunks) => {
                for (chunk, inside, done, length) in pieces(offset, from.len() as u64) {
                    if from[done..done + length] == ZEROES {
                        chunks.remove(&chunk);
                        continue;
                    }
                    let mut bytes = chunks.remove(&chunk).map_or_else(Vec::new, Chunk::into_bytes);
                    bytes.resize(bytes.len().max(inside + length), 0);
                    bytes[inside..inside + length].copy_from_slice(&from[done..done + length]);
                    chunks.insert(chunk, Chunk::Bytes(bytes));
                }
            }
            Self::Shared(file, base) => file.write_all_at(from, *base + offset)?,
            Self::Host(memory) => memory.bytes()[offset as usize..][..from.len()].copy_from_slice(from),
        }
        Ok(())
    }

    /// Repeats a pattern. Either its bytes are all the same, or the offset is a multiple of four.
    pub fn fill(&mut self, offset: u64, length: u64, pattern: [u8; 4]) -> Result {
        for (chunk, _, done, length) in pieces(offset, length) {
            match self {
                Self::Private(chunks) if length as u64 == CHUNK => {
                    _ = chunks.insert(chunk, Chunk::Pattern(pattern))
                }
                _ => self.write(offset + done as u64, &pattern.repeat(length.div_ceil(4))[..length])?,
            }
        }
        Ok(())
    }

    /// Moves a private block's bytes into a file.
    pub fn move_to(&mut self, file: Rc<File>, base: u64) -> Result {
        if let Self::Private(chunks) = std::mem::replace(self, Self::Shared(file, base)) {
            for (number, chunk) in
                chunks.into_iter().filter(|(_, chunk)| !matches!(chunk, Chunk::Pattern([0, 0, 0, 0])))
            {
                self.write(number * CHUNK, &chunk.into_bytes())?;
            }
        }
        Ok(())
    }
}

impl Chunk {
    fn into_bytes(self) -> Vec<u8> {
        match self {
            Self::Pattern(pattern) => pattern.repeat(CHUNK as usize / 4),
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// An anonymous mapping.
pub struct HostMemory {
    start: *mut u8,
    length: usize,
}

impl HostMemory {
    pub fn map(length: u64) -> Result<Self> {
        let (length, flags) =
            (length as usize, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        // SAFETY: a fresh mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            Err(Error::OutOfMemory)
        } else {
            Ok(Self { start: start.cast(), length })
        }
    }

    pub fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours until drop, and a program may not touch bytes that the device is using.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and the program has freed it.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
