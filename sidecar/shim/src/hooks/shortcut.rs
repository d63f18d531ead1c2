//! Taking the shim out from between C++'s `new` and `malloc`, in a process that uses a card.
//!
//! PyTorch calls `new` once a microsecond, and even a bare jump through the shim costs it 0.4%. Such a
//! process has an agent to watch its heap, and tensors and arrays do not come from `new`.

use std::ops::ControlFlow;
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::loader::{self, Object};

/// The first words of a table of lazily bound functions are the loader's own.
const RESERVED_ENTRIES: usize = 3;
/// The size of the relocation that describes each of the others.
const RELOCATION_BYTES: usize = 24;

/// Binds the C++ library's `malloc` to the function that ours would jump to. That is one word, in a table
/// that the loader itself writes while the program runs. A table that it has made read-only is left alone.
pub fn take() {
    let both = || Some((Object::own()?.open()?.find(c"malloc")?, loader::find_next(c"malloc")?));
    let Some((ours, next)) = both() else { return };
    loader::visit(&mut |info| {
        if Object::from(info).is_named("libstdc++.so") {
            for entry in writable_entries(info)
                .unwrap_or_default()
                .iter()
                .filter(|entry| entry.load(Relaxed) == ours.get())
            {
                entry.store(next.get(), Relaxed);
            }
        }
        ControlFlow::Continue(())
    });
}

fn writable_entries(info: &libc::dl_phdr_info) -> Option<&[AtomicUsize]> {
    const RELOCATIONS_SIZE: usize = 2;
    const TABLE: usize = 3;
    let base = info.dlpi_addr as usize;
    let segments = |kind: u32, flags: u32| {
        let wanted = loader::headers(info)
            .iter()
            .filter(move |header| header.p_type == kind && header.p_flags & flags == flags);
        wanted.map(move |header| {
            base + header.p_vaddr as usize..base + (header.p_vaddr + header.p_memsz) as usize
        })
    };
    let dynamic = segments(libc::PT_DYNAMIC, 0).next()?;
    // SAFETY: the segment is mapped while its object is visited, and holds pairs of a tag and a value.
    let entries = unsafe {
        slice::from_raw_parts(dynamic.start as *const [usize; 2], dynamic.len() / size_of::<[usize; 2]>())
    };
    let value = |wanted| entries.iter().find(|[tag, _]| *tag == wanted).map(|[_, value]| *value);
    // glibc has added the base to this address. If it has not, the check below fails.
    let (start, count) =
        (value(TABLE)? + RESERVED_ENTRIES * size_of::<usize>(), value(RELOCATIONS_SIZE)? / RELOCATION_BYTES);
    let end = start + count * size_of::<usize>();
    let writable = segments(libc::PT_LOAD, libc::PF_W)
        .any(|segment| segment.start <= start && end <= segment.end)
        && segments(libc::PT_GNU_RELRO, 0).all(|sealed| sealed.end <= start || end <= sealed.start);
    // SAFETY: the range is mapped and writable, and is read and written only as whole words.
    writable.then(|| unsafe { slice::from_raw_parts(start as *const AtomicUsize, count) })
}
