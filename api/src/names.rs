//! The names that users, the kubelet and the loader see.

/// What every pod annotation of ours begins with.
pub const ANNOTATION_PREFIX: &str = "gpuslice.io/";
/// The extended resource that counts a pod's budget. The sidecar holds it.
pub const SLICES_RESOURCE: &str = "gpuslice.io/slices";
/// The extended resource that lets one container use its pod's slices.
pub const ACCESS_RESOURCE: &str = "gpuslice.io/access";
/// The shim's file name.
pub const SHIM_FILE: &str = "libgpuslice.so";
/// Makes the shim check itself and end the process, in place of the program: see the shim's `probe`.
pub const PROBE_VARIABLE: &str = "GPUSLICE_PROBE";
/// Under `gpuslice run`, the variable that names the run's folder.
pub const FOLDER_VARIABLE: &str = "GPUSLICE_DIR";
/// Set in the engine's executor. The shim then marks the process as one that has models to move.
pub const EXECUTOR_VARIABLE: &str = "GPUSLICE_EXECUTOR";
/// Set in the sidecar of a pod that may share card memory with other pods, where `swap` is off by default.
/// It is no flag because the node may still have an earlier release's sidecar, which would refuse one.
pub const HOST_SHARING_VARIABLE: &str = "GPUSLICE_SHARES_WITH_HOST";
