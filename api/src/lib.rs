//! What the cluster side and the pod side agree on. Nothing here does I/O.
//!
//! A user's annotations or flags become [`Settings`]. The node, or `gpuslice run`, turns the budget
//! in them into a [`Grant`] and writes it into a pod's [`Folder`], where the shim finds it.

#![forbid(unsafe_code)]

mod bytes;
mod folder;
mod grant;
pub mod names;
mod settings;
mod size;

pub use bytes::Bytes;
pub use folder::Folder;
pub use grant::{CardGrant, CardUuid, Grant, GrantError, MAX_CARDS};
pub use settings::{Key, Problem, Reclaim, Settings, SettingsError};
pub use size::{MIN_BUDGET, SizeError, parse_budget, parse_size};
