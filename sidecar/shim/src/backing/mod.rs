//! Memory that can leave the card while its addresses stay, so that pointers and graphs stay valid.
//!
//! The `table` lists it, in pieces. `plain` memory is mapped from the start, since an address that is freed may
//! be lost. The program's `own` mappings are listed as it makes them. The driver cannot share mapped memory by
//! a legacy handle, so `exports` and `imports` do that. `moving` takes pieces off the card and back, through
//! the `ring` and into a `stash`.
//!
//! Nothing here changes a charge. With `swap` off the table is never made, and every call goes to the driver.

pub mod exports;
pub mod imports;
pub mod moving;
pub mod own;
pub mod plain;
mod ring;
mod stash;
mod table;

pub use self::table::{is_in_use, movable};

pub fn after_fork() {
    table::forget();
    exports::after_fork();
    imports::after_fork();
    moving::after_fork();
}
