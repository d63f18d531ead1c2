//! The ways in which a container gets a card and the driver's libraries.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::cards::Card;
use super::kubelet::{DeviceNode, Handover, Mount};
use crate::layout::{NO_DEVICES, VISIBLE_DEVICES};

pub const NVML_FILE: &str = "libnvidia-ml.so.1";
const CUDA_FILE: &str = "libcuda.so.1";
/// How the names of the driver's libraries begin. Anything else in its folder would hide the image's own.
const LIBRARY_PREFIXES: [&str; 5] =
    ["libcuda.", "libcudadebugger.", "libnvcuvid.", "libnvidia-", "libnvoptix."];
/// Between them, these are on every glibc's built-in search path. `LD_LIBRARY_PATH` would not do:
/// ours would replace the image's, and a pod's own would replace ours.
const SEARCHED: [&str; 2] = ["/usr/lib", "/usr/lib64"];
/// The device nodes that all cards share.
const CONTROL_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];
/// The variable from which NVIDIA's runtime learns which libraries to give, and its word for NVML alone.
const NVML_ONLY: (&str, &str) = ("NVIDIA_DRIVER_CAPABILITIES", "utility");

/// What a container is to do with its card.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Run CUDA, under the shim.
    Compute,
    /// Read NVML. There is no shim in such a container, so CUDA would be unlimited and is left out.
    Monitor,
}

impl Purpose {
    fn needs_library(self, name: &str) -> bool {
        self == Self::Compute || name == NVML_FILE
    }

    /// CUDA cannot start without the `uvm` nodes.
    fn needs_node(self, name: &str) -> bool {
        self == Self::Compute || !name.contains("uvm")
    }
}

/// Who gives a container the driver.
pub enum Driver {
    /// NVIDIA's container runtime, which is told the card through a variable.
    NvidiaRuntime,
    /// The kubelet, from these folders of the host.
    Folder { libraries: PathBuf, nodes: PathBuf },
}

impl Driver {
    /// The driver whose libraries and device nodes are in these folders.
    pub fn in_folder(libraries: PathBuf, nodes: PathBuf) -> anyhow::Result<Self> {
        for folder in [&libraries, &nodes] {
            anyhow::ensure!(folder.is_absolute(), "{} is not an absolute path", folder.display());
        }
        Ok(Self::Folder { libraries, nodes })
    }

    /// Adds `card`, and no other, to a container. The variable is always set, to override an image's `all`.
    pub fn hand_over(&self, card: &Card, purpose: Purpose, handover: &mut Handover) -> anyhow::Result<()> {
        let Self::Folder { libraries, nodes } = self else {
            handover.env.insert(VISIBLE_DEVICES.into(), card.uuid.to_string());
            if purpose == Purpose::Monitor {
                handover.env.insert(NVML_ONLY.0.into(), NVML_ONLY.1.into());
            }
            return Ok(());
        };
        handover.env.insert(VISIBLE_DEVICES.into(), NO_DEVICES.into());
        for name in library_names(libraries)?.into_iter().filter(|name| purpose.needs_library(name)) {
            let places = SEARCHED.map(|searched| Path::new(searched).join(&name));
            handover.mounts.extend(places.map(|place| Mount::new(&libraries.join(&name), &place, true)));
        }
        let own = format!("nvidia{}", card.minor);
        let names = CONTROL_NODES.into_iter().chain([own.as_str()]).filter(|name| purpose.needs_node(name));
        handover.nodes.extend(names.map(|name| DeviceNode {
            in_container: format!("/dev/{name}"),
            on_host: nodes.join(name).display().to_string(),
            permissions: "rw".into(),
        }));
        Ok(())
    }
}

/// Read for each container, because an upgrade of the driver renames its files.
fn library_names(folder: &Path) -> anyhow::Result<Vec<String>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    let mut names: Vec<String> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| LIBRARY_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
        .filter(|name| folder.join(name).is_file())
        .collect();
    anyhow::ensure!(
        names.iter().any(|name| name == CUDA_FILE),
        "{} has no {CUDA_FILE}; set the chart's driver.libraryDir to the folder that has",
        folder.display()
    );
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use gpuslice_api::{Bytes, CardUuid};

    use super::*;

    const CARD: Card = Card { uuid: CardUuid([7; 16]), minor: 3, usable: Bytes::mib(4096) };

    fn from_folder_of(files: &[&str], purpose: Purpose) -> anyhow::Result<Handover> {
        let folder = tempfile::tempdir()?;
        for file in files {
            fs::write(folder.path().join(file), "")?;
        }
        let mut handover = Handover::default();
        Driver::in_folder(folder.path().into(), "/dev".into())?.hand_over(&CARD, purpose, &mut handover)?;
        Ok(handover)
    }

    #[test]
    fn nvidias_runtime_is_told_the_one_card() {
        let mut handover = Handover::default();
        Driver::NvidiaRuntime.hand_over(&CARD, Purpose::Compute, &mut handover).unwrap();
        assert_eq!(handover.env[VISIBLE_DEVICES], "GPU-07070707-0707-0707-0707-070707070707");
        assert_eq!(handover.env.len(), 1, "the image chooses its own capabilities");
    }

    #[test]
    fn a_monitor_gets_nvml_and_no_cuda() {
        let handover = from_folder_of(&["libcuda.so.1", "libnvidia-ml.so.1"], Purpose::Monitor).unwrap();
        let mounts: Vec<_> = handover.mounts.iter().map(|mount| &mount.in_container).collect();
        assert_eq!(mounts, ["/usr/lib/libnvidia-ml.so.1", "/usr/lib64/libnvidia-ml.so.1"]);
        let nodes: Vec<_> = handover.nodes.iter().map(|node| &node.on_host).collect();
        assert_eq!(nodes, ["/dev/nvidiactl", "/dev/nvidia3"]);

        let mut handover = Handover::default();
        Driver::NvidiaRuntime.hand_over(&CARD, Purpose::Monitor, &mut handover).unwrap();
        assert_eq!(handover.env[VISIBLE_DEVICES], CARD.uuid.to_string());
        assert_eq!(handover.env["NVIDIA_DRIVER_CAPABILITIES"], "utility");
    }

    #[test]
    fn a_folder_gives_the_drivers_libraries_and_one_cards_node_alone() {
        let handover =
            from_folder_of(&["libcuda.so.1", "libc.so.6", "libcudart.so.12"], Purpose::Compute).unwrap();
        let mounts: Vec<_> = handover.mounts.iter().map(|mount| &mount.in_container).collect();
        assert_eq!(mounts, ["/usr/lib/libcuda.so.1", "/usr/lib64/libcuda.so.1"]);
        let nodes: Vec<_> = handover.nodes.iter().map(|node| &node.on_host).collect();
        assert_eq!(nodes, ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia3"]);
        assert_eq!(handover.env[VISIBLE_DEVICES], "void");
    }

    #[test]
    fn a_folder_without_cuda_is_refused() {
        let error = from_folder_of(&["libnvidia-ml.so.1"], Purpose::Compute).unwrap_err().to_string();
        assert!(error.contains("has no libcuda.so.1"), "{error}");
    }
}
