//! Finding the state file.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const VARIABLE: &str = "GPU_SIMULATOR_STATE";
const FILE: &str = "simulator.state";

/// The file that `GPU_SIMULATOR_STATE` names, or else `simulator.state` beside the calling library.
pub fn locate() -> PathBuf {
    match std::env::var_os(VARIABLE) {
        Some(path) if !path.is_empty() => path.into(),
        _ => own_file().unwrap_or_default().with_file_name(FILE),
    }
}

fn own_file() -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`, and `dladdr` does not follow the address. The name that it
    // gives is a C string that lives as long as this code is loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(own_file as *const _, &raw mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    if path.is_absolute() { Some(path.into()) } else { path.canonicalize().or(std::env::current_exe()).ok() }
}
