//! Host memory for what leaves the card.

use std::ptr;

const HUGE_PAGE: usize = 2 << 20;

/// Fresh pages, huge where the kernel gives them. A forked child does not get them.
pub struct Pages {
    mapping: usize,
    length: usize,
}

impl Pages {
    pub fn map(bytes: usize) -> Option<Self> {
        let length = bytes.checked_add(HUGE_PAGE)?;
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a fresh mapping at an address of the kernel's choice disturbs nothing, nor does advice on it.
        unsafe {
            let mapping = libc::mmap(ptr::null_mut(), length, access, flags, -1, 0);
            (mapping != libc::MAP_FAILED).then(|| {
                for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
                    libc::madvise(mapping, length, advice);
                }
                Self { mapping: mapping as usize, length }
            })
        }
    }

    pub fn address(&self) -> usize {
        self.mapping.next_multiple_of(HUGE_PAGE)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and its owner has finished with it.
        unsafe { libc::munmap(self.mapping as *mut _, self.length) };
    }
}
