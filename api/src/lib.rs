//! What the cluster side and the pod side agree on. Nothing here does I/O.
//!
//! A user's annotations or flags become [`Settings`]. The node, or `gpuslice run`, turns the budget
//! in them into a [`Grant`] and writes it into a pod's [`Folder`], where the shim finds it.

#![forbid(unsafe_code)]

mod allowance;
mod bytes;
mod duration;
mod engine;
mod folder;
mod grant;
mod key;
mod models;
pub mod names;
mod placement;
mod problem;
mod settings;
mod size;
mod stored;
mod tensor;
mod terms;

pub use allowance::{Allowance, Bounds, Standing};
pub use bytes::Bytes;
pub use duration::parse_duration;
pub use engine::{DEFAULT_GRPC_ADDRESS, EngineSettings, Grpc};
pub use folder::Folder;
pub use grant::{CardGrant, CardUuid, Grant, GrantError};
pub use key::Key;
pub use models::{DeclaredModel, MAX_MODELS, ModelOptions, check_model_name};
pub use placement::{Packing, Placement};
pub use problem::{Problem, SettingsError};
pub use settings::{Reclaim, Settings};
pub use size::{MAX_CARDS, MIN_BUDGET, SizeError, parse_budget, parse_size};
pub use stored::{FormatError, decode_stored};
pub use tensor::{DataType, TensorSpec};
pub use terms::{Priority, Terms};
