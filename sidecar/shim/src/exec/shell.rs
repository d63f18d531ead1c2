//! `system` and `popen`, which start their shell inside glibc, with the process's own environment.
//!
//! If that has lost the run's variables, the shell is told to set them and start again with the command.

use std::cell::RefCell;
use std::ffi::{CStr, c_int};
use std::mem;
use std::sync::atomic::AtomicUsize;

use super::environment::{Text, entries, environ, with_shim};
use crate::os::loader;

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn system(command: Text) -> c_int {
    static HIDDEN: AtomicUsize = AtomicUsize::new(0);
    let Some(next) = loader::cached_next(&HIDDEN, c"system") else { return -1 };
    // SAFETY: `next` is the function of this name, and the command is the caller's or a C string.
    unsafe {
        in_run(command, |command| {
            mem::transmute::<usize, unsafe extern "C" fn(Text) -> c_int>(next.get())(command)
        })
    }
}

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn popen(command: Text, mode: Text) -> usize {
    static HIDDEN: AtomicUsize = AtomicUsize::new(0);
    let Some(next) = loader::cached_next(&HIDDEN, c"popen") else { return 0 };
    // SAFETY: as above.
    unsafe {
        in_run(command, |command| {
            mem::transmute::<usize, unsafe extern "C" fn(Text, Text) -> usize>(next.get())(command, mode)
        })
    }
}

unsafe fn in_run<T>(command: Text, start: impl FnOnce(Text) -> T) -> T {
    let lost = RefCell::new(Vec::new());
    // SAFETY: both environments are lists of C strings, and a command that is not null is one.
    let wrapped = unsafe {
        let own = environ;
        with_shim(own, &|mended| {
            let added = entries(mended).iter().filter(|entry| mended != own && !entries(own).contains(entry));
            lost.borrow_mut().extend(added.map(|entry| CStr::from_ptr(*entry).to_bytes().to_vec()));
            0
        });
        let lost = lost.into_inner();
        (!lost.is_empty() && !command.is_null()).then(|| wrap(&lost, CStr::from_ptr(command).to_bytes()))
    };
    start(wrapped.as_ref().map_or(command, |wrapped| wrapped.as_ptr().cast()))
}

/// A C string that runs `command` in a shell that has the `variables`, each `NAME=VALUE`.
fn wrap(variables: &[Vec<u8>], command: &[u8]) -> Vec<u8> {
    let quoted = |text: &[u8]| {
        [b" '", &text.split(|byte| *byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..])[..], b"'"].concat()
    };
    let variables: Vec<u8> = variables.iter().flat_map(|variable| quoted(variable)).collect();
    [b"export", &variables[..], b"; exec /bin/sh -c", &quoted(command), b" sh\0"].concat()
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn values_and_the_command_stay_text() {
        let wrapped = wrap(&[b"A=it's $(false) `false`".to_vec()], b"printf '%s|%s' \"$A\" 'a  b'; exit 3");
        let script = std::ffi::OsStr::from_bytes(&wrapped[..wrapped.len() - 1]);
        let output = std::process::Command::new("/bin/sh").arg("-c").arg(script).output().unwrap();
        assert_eq!((&output.stdout[..], output.status.code()), (&b"it's $(false) `false`|a  b"[..], Some(3)));
    }
}
