//! The flags of `gpuslice-plugin node`.

use std::path::PathBuf;
use std::time::Duration;

use gpuslice_api::{Bytes, parse_duration, parse_size};

/// Folders have the same path here as on the host.
#[derive(clap::Args)]
pub struct Options {
    /// The size of one slice; the controller must be given the same
    #[arg(long, value_parser = parse_size, default_value = "256Mi")]
    pub slice_size: Bytes,
    /// Memory to keep back on each card, besides what the driver reserves
    #[arg(long, value_parser = parse_size)]
    pub hold_back: Option<Bytes>,
    /// Load NVML from this folder. Without --cdi-kind, also hand over its libraries and the device nodes,
    /// instead of asking NVIDIA's runtime
    #[arg(long)]
    pub driver_dir: Option<PathBuf>,
    /// The folder of the host's device nodes
    #[arg(long, default_value = "/dev")]
    pub device_dir: PathBuf,
    /// Where this plugin sees that folder. Beside NVIDIA's runtime, it hands over the nodes that it finds there
    #[arg(long, conflicts_with_all = ["cdi_kind", "driver_dir"])]
    pub device_view: Option<PathBuf>,
    /// With --driver-dir, the host's nvidia-smi, to hand over too
    #[arg(long, requires = "driver_dir", conflicts_with = "cdi_kind")]
    pub smi: Option<PathBuf>,
    /// Hand over each card as the CDI device KIND=UUID, such as nvidia.com/gpu
    #[arg(long, value_name = "KIND", value_parser = parse_kind)]
    pub cdi_kind: Option<String>,
    /// Name each card to NVIDIA's runtime as KIND=UUID, such as runtime.nvidia.com/gpu, and not by UUID alone
    #[arg(long, value_name = "KIND", value_parser = parse_kind, conflicts_with_all = ["cdi_kind", "driver_dir"])]
    pub runtime_kind: Option<String>,
    /// The kubelet's folder of device plugin sockets
    #[arg(long, default_value = "/var/lib/kubelet/device-plugins")]
    pub plugin_dir: PathBuf,
    /// The kubelet's folder with the PodResources socket
    #[arg(long, default_value = "/var/lib/kubelet/pod-resources")]
    pub pod_resources_dir: PathBuf,
    /// Where pods' folders are kept, on tmpfs
    #[arg(long, default_value = "/run/gpuslice-pods")]
    pub pods_dir: PathBuf,
    /// Where each build of the shim is kept, on a disk that allows execution and outlasts a reboot
    #[arg(long, default_value = "/var/lib/gpuslice")]
    pub builds_dir: PathBuf,
    /// The folder with this build's bin/gpuslice, lib/libgpuslice.so and python/
    #[arg(long, default_value = "/usr/local")]
    pub prefix: PathBuf,
    /// The pod that this plugin runs in, as NAMESPACE/NAME
    #[arg(long)]
    pub own_pod: Option<String>,
    /// This node's name. Without it the API server is not used: each pod gets one card, and no events
    #[arg(long)]
    pub node_name: Option<String>,
    /// Serve /metrics and /healthz on this port
    #[arg(long)]
    pub metrics_port: Option<u16>,
    /// How long a card must go without a hardware Xid error before it is offered again
    #[arg(long, value_parser = parse_duration, default_value = "5m")]
    pub recover_after: Duration,
    /// Do not map the cards' processes to pods, which takes the host's pid namespace
    #[arg(long)]
    pub no_audit: bool,
    /// Evict a pod that has been over its budget for this long
    #[arg(long, value_parser = parse_duration, requires = "node_name", conflicts_with = "no_audit")]
    pub evict_after: Option<Duration>,
    /// Evict a borrower that has kept a waiting owner's memory for this long, and a second more for each GiB
    #[arg(long, value_parser = parse_duration, default_value = "20s")]
    pub return_within: Duration,
}

fn parse_kind(text: &str) -> Result<String, &'static str> {
    let is_plain = |part: &str| !part.is_empty() && !part.contains(['/', '=', ',', ' ']);
    match text.split_once('/') {
        Some((vendor, class)) if is_plain(vendor) && is_plain(class) => Ok(text.into()),
        _ => Err("it is not a CDI kind; write a vendor and a class, such as nvidia.com/gpu"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_a_vendor_and_a_class_and_names_no_device() {
        assert!(parse_kind("runtime.nvidia.com/gpu").is_ok());
        for bad in ["gpu", "/gpu", "nvidia.com/", "a/b/c", "nvidia.com/gpu=all", "all,nvidia.com/gpu"] {
            assert!(parse_kind(bad).is_err(), "{bad}");
        }
    }
}
