//! Making `import gpuslice` work in a Python that does not have the package.
//!
//! A `PYTHONPATH` set from outside a container would replace its image's. So the package's folder is
//! appended here, before the interpreter reads the variable, and only in a Python.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpuslice_api::Folder;

use crate::exec;
use crate::os::loader;

/// Call it at load time, while the program has one thread.
pub fn extend() {
    if loader::find_first(c"Py_BytesMain").is_none() {
        return loader::clear_error();
    }
    let Some(folder) = Folder::choose(exec::run_folder(), Path::exists) else { return };
    let (package, given) = (folder.python_dir(), std::env::var_os("PYTHONPATH").unwrap_or_default());
    let (ours, given) = (package.as_os_str().as_bytes(), given.as_bytes());
    if !package.is_dir() || given.split(|byte| *byte == b':').any(|entry| entry == ours) {
        return;
    }
    let separator: &[u8] = if given.is_empty() { b"" } else { b":" };
    if let Ok(path) = CString::new([given, separator, ours].concat()) {
        // SAFETY: both are C strings, which it copies, and no other thread reads the environment yet.
        unsafe { libc::setenv(c"PYTHONPATH".as_ptr(), path.as_ptr(), 1) };
    }
}
