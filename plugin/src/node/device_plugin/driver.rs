//! The ways in which a container gets its cards and the driver's libraries.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::kubelet::{CdiDevice, DeviceNode, Handover, Mount};
use crate::layout::{NO_DEVICES, VISIBLE_DEVICES};
use crate::node::core::cards::Card;
use crate::node::options::Options;

const CUDA_FILE: &str = "libcuda.so.1";
/// How the names of the driver's libraries begin. Anything else in its folder would hide the image's own.
const LIBRARY_PREFIXES: [&str; 5] =
    ["libcuda.", "libcudadebugger.", "libnvcuvid.", "libnvidia-", "libnvoptix."];
/// Between them, these are on every glibc's built-in search path. `LD_LIBRARY_PATH` would not do:
/// ours would replace the image's, and a pod's own would replace ours.
const SEARCHED: [&str; 2] = ["/usr/lib", "/usr/lib64"];
/// The device nodes that all cards share.
const CONTROL_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// Where NVIDIA's runtime, if it is set to distrust the variable, looks for mounts that are named after cards.
const CARD_MOUNTS: &str = "/var/run/nvidia-container-devices";
/// The name under which programs link to CUDA.
const CUDA_LINK: &str = "libcuda.so";
/// Triton links each kernel's launcher to CUDA, and does not look on the built-in path.
const TRITON_VARIABLE: &str = "TRITON_LIBCUDA_PATH";
const SMI: &str = "/usr/bin/nvidia-smi";

/// Who gives a container the driver.
pub enum Driver {
    /// NVIDIA's container runtime, which is told the cards through a variable. It gives CUDA and NVML
    /// unless the image names other capabilities. In CDI mode it takes a bare UUID for a device of its
    /// default kind, and the GPU Operator's default has no such devices, so there the kind is named.
    ///
    /// The kubelet adds those of the host's `nodes` that this plugin sees in `view`. What the runtime adds by
    /// itself is lost at `systemctl daemon-reload`, and on GKE it misses the nodes that all cards share.
    NvidiaRuntime { kind: Option<String>, nodes: PathBuf, view: Option<PathBuf> },
    /// The container runtime, from the node's CDI specification of this kind.
    Cdi { kind: String },
    /// The kubelet, from these folders of the host.
    Folder { libraries: PathBuf, nodes: PathBuf, smi: Option<PathBuf> },
}

impl Driver {
    pub fn chosen_by(options: &Options) -> anyhow::Result<Self> {
        for folder in options.driver_dir.iter().chain(&options.smi).chain([&options.device_dir]) {
            ensure!(folder.is_absolute(), "{} is not an absolute path", folder.display());
        }
        Ok(match (&options.cdi_kind, &options.driver_dir) {
            (Some(kind), _) => Self::Cdi { kind: kind.clone() },
            (None, Some(folder)) => Self::Folder {
                libraries: folder.clone(),
                nodes: options.device_dir.clone(),
                smi: options.smi.clone(),
            },
            (None, None) => Self::NvidiaRuntime {
                kind: options.runtime_kind.clone(),
                nodes: options.device_dir.clone(),
                view: options.device_view.clone(),
            },
        })
    }

    /// Gives a container these cards, and no other. The variable is always set, to override an image's `all`.
    pub fn hand_over(&self, cards: &[Card]) -> anyhow::Result<Handover> {
        let mut handover = Handover::default();
        let mut visible = NO_DEVICES.into();
        match self {
            Self::NvidiaRuntime { kind, nodes, view } => {
                let prefix = kind.as_ref().map_or_else(String::new, |kind| format!("{kind}="));
                visible =
                    cards.iter().map(|card| format!("{prefix}{}", card.uuid)).collect::<Vec<_>>().join(",");
                let folder = Path::new(CARD_MOUNTS)
                    .join(kind.as_ref().map_or_else(String::new, |kind| format!("cdi/{kind}")));
                let mark = |card: &Card| {
                    Mount::new(Path::new("/dev/null"), &folder.join(card.uuid.to_string()), false)
                };
                handover.mounts.extend(cards.iter().map(mark));
                let present = node_names(cards)
                    .filter(|name| view.as_ref().is_some_and(|view| view.join(name).exists()));
                handover.nodes.extend(present.map(|name| device_node(nodes, &name)));
            }
            Self::Cdi { kind } => {
                handover
                    .cdi
                    .extend(cards.iter().map(|card| CdiDevice { name: format!("{kind}={}", card.uuid) }));
            }
            Self::Folder { libraries, nodes, smi } => {
                let names = library_names(libraries)?;
                let others = names.iter().map(String::as_str).filter(|name| *name != CUDA_LINK);
                for (file, name) in others.map(|name| (name, name)).chain([(CUDA_FILE, CUDA_LINK)]) {
                    let places = SEARCHED.map(|searched| Path::new(searched).join(name));
                    handover
                        .mounts
                        .extend(places.map(|place| Mount::new(&libraries.join(file), &place, true)));
                }
                handover.mounts.extend(smi.iter().map(|smi| Mount::new(smi, Path::new(SMI), true)));
                handover.nodes.extend(node_names(cards).map(|name| device_node(nodes, &name)));
                handover.env.insert(TRITON_VARIABLE.into(), SEARCHED[1].into());
            }
        }
        handover.env.insert(VISIBLE_DEVICES.into(), visible);
        Ok(handover)
    }
}

fn node_names(cards: &[Card]) -> impl Iterator<Item = String> {
    CONTROL_NODES
        .map(String::from)
        .into_iter()
        .chain(cards.iter().map(|card| format!("nvidia{}", card.minor)))
}

fn device_node(folder: &Path, name: &str) -> DeviceNode {
    DeviceNode {
        in_container: format!("/dev/{name}"),
        on_host: folder.join(name).display().to_string(),
        permissions: "rw".into(),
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
    ensure!(
        names.iter().any(|name| name == CUDA_FILE),
        "{} has no {CUDA_FILE}; set the chart's driver.libraryDir to the folder that has",
        folder.display()
    );
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUIDS: [&str; 2] =
        ["GPU-03030303-0303-0303-0303-030303030303", "GPU-07070707-0707-0707-0707-070707070707"];

    fn cards() -> [Card; 2] {
        [3, 7].map(|number| Card::numbered(number, 4096))
    }

    fn from_folder_of(files: &[&str]) -> anyhow::Result<Handover> {
        let folder = tempfile::tempdir()?;
        for file in files {
            fs::write(folder.path().join(file), "")?;
        }
        Driver::Folder {
            libraries: folder.path().into(),
            nodes: "/dev".into(),
            smi: Some("/opt/nvidia-smi".into()),
        }
        .hand_over(&cards())
    }

    fn from_runtime(kind: Option<&str>, view: Option<&Path>) -> Handover {
        let (kind, view) = (kind.map(String::from), view.map(PathBuf::from));
        Driver::NvidiaRuntime { kind, nodes: "/host".into(), view }.hand_over(&cards()).unwrap()
    }

    #[test]
    fn a_runtime_that_distrusts_the_variable_finds_the_cards_among_the_mounts() {
        for (kind, folder) in [(None, ""), (Some("a.com/b"), "cdi/a.com/b/")] {
            let mounts = from_runtime(kind, None).mounts;
            let mounts: Vec<_> =
                mounts.into_iter().map(|mount| (mount.on_host, mount.in_container)).collect();
            let mark =
                |uuid| ("/dev/null".to_owned(), format!("/var/run/nvidia-container-devices/{folder}{uuid}"));
            assert_eq!(mounts, UUIDS.map(mark));
        }
    }

    #[test]
    fn beside_nvidias_runtime_the_kubelet_adds_the_pods_device_nodes_that_the_host_has() {
        let view = tempfile::tempdir().unwrap();
        for name in ["nvidiactl", "nvidia-uvm", "nvidia0", "nvidia3", "nvidia7"] {
            fs::write(view.path().join(name), "").unwrap();
        }
        let nodes = from_runtime(None, Some(view.path())).nodes;
        let nodes: Vec<_> = nodes.iter().map(|node| &node.on_host).collect();
        assert_eq!(nodes, ["/host/nvidiactl", "/host/nvidia-uvm", "/host/nvidia3", "/host/nvidia7"]);
    }

    #[test]
    fn nvidias_runtime_is_told_the_cards() {
        let handover = from_runtime(None, None);
        assert_eq!(handover.env[VISIBLE_DEVICES], UUIDS.join(","));
        assert_eq!(handover.env.len(), 1, "the image chooses its own capabilities");
    }

    #[test]
    fn nvidias_runtime_is_told_the_kind_of_every_card() {
        let handover = from_runtime(Some("a.com/b"), None);
        assert_eq!(handover.env[VISIBLE_DEVICES], format!("a.com/b={},a.com/b={}", UUIDS[0], UUIDS[1]));
    }

    #[test]
    fn cdi_names_each_card_and_keeps_nvidias_runtime_out() {
        let handover = Driver::Cdi { kind: "nvidia.com/gpu".into() }.hand_over(&cards()).unwrap();
        assert_eq!(handover.cdi, UUIDS.map(|uuid| CdiDevice { name: format!("nvidia.com/gpu={uuid}") }));
        assert_eq!(handover.env[VISIBLE_DEVICES], "void");
    }

    #[test]
    fn a_folder_gives_the_drivers_libraries_and_the_cards_nodes_alone() {
        let handover = from_folder_of(&["libcuda.so.1", "libc.so.6", "libcudart.so.12"]).unwrap();
        let mounts: Vec<_> = handover.mounts.iter().map(|mount| &mount.in_container).collect();
        assert_eq!(
            mounts,
            [
                "/usr/lib/libcuda.so.1",
                "/usr/lib64/libcuda.so.1",
                "/usr/lib/libcuda.so",
                "/usr/lib64/libcuda.so",
                "/usr/bin/nvidia-smi"
            ]
        );
        assert_eq!(handover.env["TRITON_LIBCUDA_PATH"], "/usr/lib64");
        let nodes: Vec<_> = handover.nodes.iter().map(|node| &node.on_host["/dev/".len()..]).collect();
        assert_eq!(nodes, ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia3", "nvidia7"]);
        assert_eq!(handover.env[VISIBLE_DEVICES], "void");
    }

    #[test]
    fn a_folder_without_cuda_is_refused() {
        let error = from_folder_of(&["libnvidia-ml.so.1"]).unwrap_err().to_string();
        assert!(error.contains("has no libcuda.so.1"), "{error}");
    }
}
