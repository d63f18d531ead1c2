//! `cuGetProcAddress`, in both versions.

use std::ffi::c_char;

use crate::call::{Call, Pointer};
use crate::loader::Address;
use crate::lookup;
use crate::status::Result;

pub fn proc_address(call: &Call, name: Pointer<c_char>, out: Pointer<usize>) -> Result {
    const LEGACY_STREAM: usize = 1;
    const PER_THREAD_STREAM: usize = 2;
    call.forward()?;
    if let (Some(name), Some(given)) = (name.text(), out.read().and_then(Address::new)) {
        let ask = |version: u16, per_thread| {
            let (mut answer, flags) = (0usize, if per_thread { PER_THREAD_STREAM } else { LEGACY_STREAM });
            // SAFETY: a C string and room for an address. Version 2's last argument may be null.
            let asked = unsafe {
                call.function().call(&[
                    name.as_ptr() as usize,
                    &raw mut answer as usize,
                    version.into(),
                    flags,
                ])
            };
            asked.ok().and(Address::new(answer))
        };
        out.write(lookup::wrap(name, given, ask));
    }
    Ok(())
}
