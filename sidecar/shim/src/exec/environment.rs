//! The two variables that keep a process in its run, and putting them back into an environment.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{ptr, slice};

use gpuslice_api::names::{FOLDER_VARIABLE, SHIM_FILE};

use crate::os::loader::Object;
use crate::os::{self, Leaked};

pub type Text = *const c_char;
pub type List = *const Text;

const PRELOAD: &[u8] = b"LD_PRELOAD=";

/// The run that this process was started in.
struct Run {
    folder: PathBuf,
    folder_entry: CString,
    shim: CString,
}

static RUN: Leaked<Run> = Leaked::new();

unsafe extern "C" {
    pub static mut environ: List;
}

/// The folder that the environment named when the process began. The program may have cleared it since.
pub fn run_folder() -> Option<PathBuf> {
    RUN.get().map(|run| run.folder.clone()).or_else(|| std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from))
}

pub fn remember_run() {
    let Some(folder) = run_folder() else { return };
    let entry = CString::new([FOLDER_VARIABLE.as_bytes(), b"=", folder.as_os_str().as_bytes()].concat());
    // The name as `run` wrote it, which may have a part that the loader expands.
    let preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let given = libraries(preload.as_bytes())
        .find(|name| name.ends_with(SHIM_FILE.as_bytes()))
        .and_then(|name| CString::new(name).ok());
    if let (Ok(folder_entry), Some(shim)) = (entry, given.or_else(|| Some(Object::own()?.path))) {
        RUN.set(Run { folder, folder_entry, shim });
    }
}

fn libraries(preload: &[u8]) -> impl Iterator<Item = &[u8]> {
    preload.split(|byte| b": ".contains(byte))
}

/// The entries of a list that is null or ends in null.
pub unsafe fn entries<'a>(list: List) -> &'a [Text] {
    if list.is_null() {
        return &[];
    }
    // SAFETY: nothing is read past the null.
    unsafe { slice::from_raw_parts(list, (0..).take_while(|at| !list.add(*at).read().is_null()).count()) }
}

/// Calls `start` with `environment`, or with a copy that has what it lacks. `None` if there is no memory.
pub unsafe fn with_shim(environment: List, start: &dyn Fn(List) -> c_int) -> Option<c_int> {
    let Some(run) = RUN.get() else { return Some(start(environment)) };
    // SAFETY: an environment is a list of C strings.
    let (entries, text) = unsafe { (entries(environment), |entry: &Text| CStr::from_ptr(*entry).to_bytes()) };
    // The loader takes the last LD_PRELOAD, and getenv the first of any variable.
    let preload =
        entries.iter().rev().find_map(|entry| text(entry).strip_prefix(PRELOAD)).unwrap_or_default();
    let has_shim = libraries(preload).any(|library| library == run.shim.to_bytes());
    let folder_of = |entry: &Text| text(entry).strip_prefix(FOLDER_VARIABLE.as_bytes())?.strip_prefix(b"=");
    let has_folder = entries.iter().find_map(folder_of).is_some_and(|folder| !folder.is_empty());
    if has_shim && has_folder {
        return Some(start(environment));
    }

    let separator: &[u8] = if preload.is_empty() { b"" } else { b":" };
    let parts = [PRELOAD, preload, separator, run.shim.to_bytes_with_nul()];
    let (list_words, text_bytes) = (entries.len() + 3, parts.iter().map(|part| part.len()).sum::<usize>());
    with_scratch(list_words + text_bytes.div_ceil(size_of::<Text>()), &mut |scratch| {
        let (list, rest) = scratch.split_at_mut_checked(list_words)?;
        // SAFETY: the rest was sized for the text, and is only used as bytes.
        let new_preload = unsafe { slice::from_raw_parts_mut(rest.as_mut_ptr().cast::<u8>(), text_bytes) };
        new_preload.iter_mut().zip(parts.into_iter().flatten()).for_each(|(to, from)| *to = *from);
        let replaced = |entry: &Text| {
            (!has_shim && text(entry).starts_with(PRELOAD)) || (!has_folder && folder_of(entry).is_some())
        };
        let added = [
            (!has_shim).then_some(new_preload.as_ptr().cast()),
            (!has_folder).then_some(run.folder_entry.as_ptr()),
        ];
        let all = entries.iter().copied().filter(|entry| !replaced(entry)).chain(added.into_iter().flatten());
        list.iter_mut().zip(all).for_each(|(to, from)| *to = from);
        Some(start(list.as_ptr()))
    })
}

/// Gives `work` that many null words: on the stack, or mapped if they are too many. After `vfork` a
/// successful exec leaves that mapping behind in the parent, which only a huge environment pays.
#[inline(never)]
fn with_scratch(words: usize, work: &mut dyn FnMut(&mut [Text]) -> Option<c_int>) -> Option<c_int> {
    if let Some(scratch) = [ptr::null(); 1024].get_mut(..words) {
        return work(scratch);
    }
    let (length, access) = (words * size_of::<Text>(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: a new anonymous mapping is zeros, and is ours until it is removed.
    unsafe {
        let mapped =
            libc::mmap(ptr::null_mut(), length, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        let result =
            work(slice::from_raw_parts_mut((mapped != libc::MAP_FAILED).then_some(mapped)?.cast(), words));
        os::keeping_errno(|| libc::munmap(mapped, length));
        result
    }
}
