//! Moving the process's memory off its cards, and back: one module for each step of the ladder.
//!
//! A step closes the gate, makes sure that nothing is in flight, and gives memory back. The gate stays
//! closed, and the program's next call wakes the process on its own thread.

mod gauge;
mod hold;
pub mod host;
mod own_room;
pub mod park;
pub mod pause;
mod python;
mod quiet;
pub mod shrink;
pub mod swap;
pub mod sweep;
mod wake;

pub use self::gauge::{GAUGE, publish_gauge};
pub use self::own_room::{Purpose, reserve};
pub use self::quiet::follow_to_its_end;
pub use self::wake::{enter, wake_within_a_call};

pub fn after_fork() {
    pause::after_fork();
    quiet::after_fork();
    sweep::after_fork();
}
