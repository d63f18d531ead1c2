//! The cases, by subject.

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Looks only at its own process, so it can share the card.
    Together,
    /// Looks at the whole card, or disturbs it.
    Alone,
    /// The second process of another case.
    Peer,
}

pub struct Case {
    pub name: &'static str,
    pub mode: Mode,
    pub run: fn(),
}

/// Lists a module's cases.
macro_rules! cases {
    ($($mode:ident: $($name:ident),+;)+) => {
        pub const CASES: &[super::Case] =
            &[$($(super::Case { name: stringify!($name), mode: super::Mode::$mode, run: $name }),+),+];
    };
}

mod arrays;
mod capture;
mod checkpoint;
mod contexts;
mod devices;
mod graphs;
mod kernels;
mod lookup;
mod memory;
mod nvml;
mod pools;
mod sharing;
mod streams;
mod swapping;

/// The slowest come first.
pub fn all() -> impl Iterator<Item = &'static Case> + Send {
    [
        checkpoint::CASES,
        sharing::CASES,
        swapping::CASES,
        contexts::CASES,
        devices::CASES,
        kernels::CASES,
        streams::CASES,
        capture::CASES,
        graphs::CASES,
        pools::CASES,
        memory::CASES,
        arrays::CASES,
        nvml::CASES,
        lookup::CASES,
    ]
    .into_iter()
    .flatten()
}
