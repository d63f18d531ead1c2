//! Decides what an annotated pod gets, or why it is refused.

use std::net::SocketAddr;
use std::path::Path;

use gpuslice_api::names::{ACCESS_RESOURCE, ANNOTATION_PREFIX, SLICES_RESOURCE};
use gpuslice_api::{DEFAULT_GRPC_ADDRESS, Folder, Grpc, Settings};

use super::Injection;
use super::refusal::Refusal;
use super::scheduler;
use crate::controller::pod::{Container, Pod, Spec};
pub use crate::layout::SIDECAR;
use crate::layout::{BINARY, NO_DEVICES, Part, VISIBLE_DEVICES};

/// The init container that fills [`VOLUME`] in a pod with no card.
pub const STAGE: &str = "gpuslice-stage";
/// In a pod with no card, the volume that stands in for the node plugin's folders.
pub const VOLUME: &str = "gpuslice-files";
/// The init container that joins another tool's `/etc/ld.so.preload` with ours, and its volume.
pub const PRELOAD: &str = "gpuslice-preload";
/// The program that it runs.
pub const JOINER: &str = "/usr/local/bin/gpuslice-plugin";
/// The containers that service meshes inject.
const MESH_PROXIES: [&str; 5] =
    ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane", "envoy-sidecar"];
/// What other plugins' resources for cards begin with. NVIDIA's network cards share its domain.
const OTHERS_CARDS: [&str; 4] = ["nvidia.com/gpu", "nvidia.com/mig-", "nvidia.com/pgpu", "aliyun.com/gpu-"];

/// What a pod gets.
pub struct Mutation {
    pub settings: Settings,
    /// The containers that get the shim, and the card if there is one.
    pub chosen: Vec<String>,
    /// What the sidecar requests: the budget in slices, once for each card.
    pub slices: u64,
    /// The scheduler that replaces the pod's own, if any.
    pub scheduler: Option<&'static str>,
}

impl Mutation {
    /// The mutation for a pod, which may already have been through the webhook. `None` leaves it alone.
    pub fn of(pod: &Pod, injection: &Injection) -> Result<Option<Self>, Refusal> {
        let Some(mut settings) = pod.metadata.settings()? else {
            return check_unannotated(&pod.spec).map(|()| None);
        };
        // On the host's network, a fixed port would let only one such pod run on each node.
        if let Some(engine) = &mut settings.engine
            && engine.grpc == Grpc::Unset
            && !pod.spec.host_network
        {
            engine.grpc = Grpc::At(DEFAULT_GRPC_ADDRESS);
        }
        let mutation = Self {
            chosen: choose(&pod.spec, settings.containers.as_deref())?,
            slices: settings.memory.units(injection.slice_size).saturating_mul(settings.cards as u64),
            scheduler: scheduler::replacement(&pod.spec, &settings, injection)?,
            settings,
        };
        mutation.check_names(&pod.spec)?;
        mutation.check_order(&pod.spec)?;
        for container in theirs(&pod.spec) {
            let is_app = pod.spec.containers.iter().any(|app| app.name == container.name);
            mutation.check_container(container, is_app, injection)?;
        }
        mutation.check_slices(&pod.spec)?;
        Ok(Some(mutation))
    }

    /// Whether the node plugin provides the pod's files. If not, an init container stages them.
    pub fn has_card(&self) -> bool {
        self.settings.cards > 0
    }

    pub fn is_chosen(&self, name: &str) -> bool {
        self.chosen.iter().any(|chosen| chosen == name)
    }

    /// Where the engine listens for gRPC, if it does.
    pub fn grpc(&self) -> Option<SocketAddr> {
        match self.settings.engine.as_ref()?.grpc {
            Grpc::At(address) => Some(address),
            Grpc::Unset | Grpc::Off => None,
        }
    }

    /// What bears one of our names must be ours, from an earlier pass.
    fn check_names(&self, spec: &Spec) -> Result<(), Refusal> {
        let runs_ours = |container: &&Container| {
            if container.name == PRELOAD {
                return container.command == [JOINER];
            }
            container.command == [BINARY] && (container.name == SIDECAR || !self.has_card())
        };
        let init = spec.init_containers.iter().filter(|container| !runs_ours(container));
        if let Some(container) = init.chain(&spec.containers).find(|container| is_ours(container)) {
            return Err(Refusal::ReservedName { kind: "container", name: container.name.clone() });
        }
        for (name, filler) in [(VOLUME, STAGE), (PRELOAD, PRELOAD)] {
            let filled = spec.init_containers.iter().any(|container| container.name == filler);
            if spec
                .volumes
                .iter()
                .any(|volume| volume.name == name && !(filled && volume.empty_dir.is_some()))
            {
                return Err(Refusal::ReservedName { kind: "volume", name: name.into() });
            }
        }
        Ok(())
    }

    /// A token belongs to the slices that were allocated before it.
    fn check_order(&self, spec: &Spec) -> Result<(), Refusal> {
        let sidecar = spec.init_containers.iter().position(|container| container.name == SIDECAR);
        let mut earlier = spec.init_containers.iter().take(sidecar.unwrap_or(0));
        match earlier.find(|container| self.is_chosen(&container.name)) {
            Some(container) => Err(Refusal::BeforeSidecar(container.name.clone())),
            None => Ok(()),
        }
    }

    /// A template may request the slices that it implies, for those that count templates, as Kueue does.
    fn check_slices(&self, spec: &Spec) -> Result<(), Refusal> {
        match theirs(spec).map(Container::slices).fold(0, u64::saturating_add) {
            requested if requested == 0 || requested == self.slices => Ok(()),
            requested => Err(Refusal::Slices { requested, implied: self.slices }),
        }
    }

    fn check_container(
        &self,
        container: &Container,
        is_app: bool,
        injection: &Injection,
    ) -> Result<(), Refusal> {
        let name = || container.name.clone();
        let chosen = self.is_chosen(&container.name);
        let gets_card = chosen && self.has_card();

        // The spec's variable overrides the one that the node plugin sets.
        let mut visible = container.env.iter().filter(|variable| variable.name == VISIBLE_DEVICES);
        if visible
            .any(|variable| gets_card || !matches!(variable.value.as_deref(), Some(NO_DEVICES | "none")))
        {
            return Err(Refusal::VisibleDevices(name()));
        }
        for (resource, amount) in container.resources.amounts() {
            let is_card = resource.starts_with(ANNOTATION_PREFIX)
                || OTHERS_CARDS.iter().any(|prefix| resource.starts_with(prefix));
            let is_its_token = gets_card && resource == ACCESS_RESOURCE && amount == "1";
            let is_counted = resource == SLICES_RESOURCE && container.slices() > 0;
            if is_card && !is_its_token && !is_counted {
                return Err(Refusal::Resource { container: name(), resource: resource.clone() });
            }
        }
        let is_joined = |path: &str| is_app && Part::Preload.in_container().to_str() == Some(path);
        let mut mounts = (container.volume_mounts.iter())
            .filter(|mount| chosen && mount.name != VOLUME && !is_joined(&mount.mount_path));
        if let Some(mount) = mounts.find(|mount| hides_ours(Path::new(&mount.mount_path))) {
            return Err(Refusal::Mount { container: name(), path: mount.mount_path.clone() });
        }
        let uses = |port: u16| container.ports.iter().any(|used| used.container_port == i64::from(port));
        if uses(injection.metrics_port) {
            return Err(Refusal::Port { container: name(), port: injection.metrics_port });
        }
        if let Some(port) = self.grpc().map(|address| address.port()).filter(|port| uses(*port)) {
            return Err(Refusal::GrpcPort { container: name(), port });
        }
        Ok(())
    }
}

/// The holder of slices gets the card and no shim, so only our sidecar may be one.
fn check_unannotated(spec: &Spec) -> Result<(), Refusal> {
    for container in spec.all_containers() {
        if let Some((name, _)) =
            container.resources.amounts().find(|(name, _)| name.starts_with(ANNOTATION_PREFIX))
        {
            return Err(Refusal::Unannotated { container: container.name.clone(), resource: name.clone() });
        }
    }
    Ok(())
}

/// The containers that get the shim.
pub fn choose(spec: &Spec, named: Option<&[String]>) -> Result<Vec<String>, Refusal> {
    let Some(named) = named else {
        let names = spec.containers.iter().map(|container| container.name.clone());
        let names: Vec<String> = names.filter(|name| !MESH_PROXIES.contains(&name.as_str())).collect();
        return if names.is_empty() { Err(Refusal::NoContainers) } else { Ok(names) };
    };
    let known: Vec<String> = theirs(spec).map(|container| container.name.clone()).collect();
    for name in named {
        if !known.contains(name) {
            return Err(Refusal::UnknownContainer { name: name.clone(), known });
        }
    }
    // The kubelet does not report an ordinary init container's token. It passes it on to a later container
    // that asks for one, and reports it there.
    let is_named = |container: &&Container| named.contains(&container.name);
    let early = spec.init_containers.iter().filter(is_named).find(|container| !container.is_native_sidecar());
    if let (Some(early), None) = (early, spec.containers.iter().find(is_named)) {
        return Err(Refusal::InitContainer(early.name.clone()));
    }
    Ok(named.to_vec())
}

fn is_ours(container: &Container) -> bool {
    [SIDECAR, STAGE, PRELOAD].contains(&container.name.as_str())
}

fn theirs(spec: &Spec) -> impl Iterator<Item = &Container> {
    spec.all_containers().filter(|container| !is_ours(container))
}

fn hides_ours(path: &Path) -> bool {
    path.starts_with(Folder::IN_POD) || Part::OF_APP.iter().any(|part| part.in_container() == path)
}
