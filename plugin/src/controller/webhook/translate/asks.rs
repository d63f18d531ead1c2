//! What each container asks of another tool, by resources or by the pod's annotations.

use gpuslice_api::{Bytes, parse_size};

use super::super::amount::number;
use super::super::refusal::Refusal;
use super::refuse;
use crate::controller::pod::{Container, Pod};

const GPU: &str = "nvidia.com/gpu";
const SHARED: &str = "nvidia.com/gpu.shared";
const MEBIBYTES: &str = "nvidia.com/gpumem";
const PERCENT: &str = "nvidia.com/gpumem-percentage";
const CORES: &str = "nvidia.com/gpucores";
const PRIORITY: &str = "nvidia.com/priority";
pub const ALIYUN: &str = "aliyun.com/gpu-mem";
pub const RESOURCES: [&str; 6] = [GPU, SHARED, MEBIBYTES, PERCENT, CORES, ALIYUN];

const KAI_MEBIBYTES: &str = "gpu-memory";
const KAI_PART: &str = "gpu-fraction";
const KAI_CARDS: &str = "gpu-fraction-num-devices";
const KAI_CONTAINER: &str = "gpu-fraction-container-name";
const NO_BURSTS: &str = "a budget cannot be exceeded in bursts; ask for the limit, and remove this";

/// On each card.
#[derive(Clone, Copy, PartialEq)]
pub enum Amount {
    Bytes(Bytes),
    /// Above 0, and up to 1.
    Part(f64),
    /// A card, with nothing said of its memory.
    Card,
    /// One of time-slicing's.
    Replica,
}

pub struct Ask<'a> {
    pub container: &'a str,
    /// The name to blame.
    pub source: &'a str,
    pub cards: u64,
    pub amount: Amount,
    /// Whether its author meant it to have its cards to itself.
    pub is_exclusive: bool,
    pub is_init: bool,
    /// Whether it ends before the app starts.
    pub ends_early: bool,
}

/// A name, a number of cards, and the amount on each.
type Want<'a> = (&'a str, u64, Amount);

pub fn of(pod: &Pod, aliyun_unit: Bytes) -> Result<Vec<Ask<'_>>, Refusal> {
    let annotated = by_annotations(pod)?;
    let mut asks = Vec::new();
    for (index, container) in pod.spec.all_containers().enumerate() {
        let named = annotated.iter().filter(|(name, _)| *name == container.name).map(|(_, want)| *want);
        let wants: Vec<Want> = named.chain(by_resources(container, aliyun_unit)?).collect();
        let Some((source, cards, amount)) = only(&wants)? else { continue };
        for variable in &container.env {
            match (variable.name.as_str(), variable.value.as_deref()) {
                (name @ "RUNAI_GPU_MEMORY_LIMIT", _) => return Err(refuse(name, NO_BURSTS)),
                (name @ "CUDA_DISABLE_CONTROL", Some("true")) => {
                    return Err(refuse(name, "a budget always holds; remove this"));
                }
                _ => {}
            }
        }
        let is_init = index < pod.spec.init_containers.len();
        let (is_exclusive, ends_early) =
            (matches!(amount, Amount::Card | Amount::Part(1.0)), is_init && !container.is_native_sidecar());
        asks.push(Ask {
            container: &container.name,
            source,
            cards,
            amount,
            is_exclusive,
            is_init,
            ends_early,
        });
    }
    Ok(asks)
}

fn only<'a>(wants: &[Want<'a>]) -> Result<Option<Want<'a>>, Refusal> {
    match wants {
        [(first, ..), (second, ..), ..] => {
            Err(refuse(second, &format!("the container asks by {first} too; remove one")))
        }
        _ => Ok(wants.first().copied()),
    }
}

fn by_resources(container: &Container, aliyun_unit: Bytes) -> Result<Vec<Want<'static>>, Refusal> {
    let resources = &container.resources;
    let text = |name: &str| resources.limits.get(name).or(resources.requests.get(name));
    let count = |name: &str| Some(number(text(name)?)? as u64).filter(|count| *count > 0);
    if text(PRIORITY).is_some() {
        return Err(refuse(PRIORITY, "the pods of a card compute with equal priority; remove this"));
    }
    if let Some((name, _)) = resources.amounts().find(|(name, _)| name.starts_with("nvidia.com/mig-")) {
        return Err(refuse(
            name,
            "cards in MIG mode are not shared; keep this pod in a namespace that is not translated",
        ));
    }
    let cards = count(GPU).unwrap_or(1);
    let nvidia = match (count(MEBIBYTES), count(PERCENT), count(CORES)) {
        (_, _, Some(..=99 | 101..)) | (Some(_), _, Some(_)) | (_, Some(..=99), Some(_)) => {
            return Err(refuse(CORES, "memory is limited, and compute is not; remove this"));
        }
        // HAMi gives such a container no card, whatever else it asks for.
        _ if text(GPU).is_some() && count(GPU).is_none() => None,
        (Some(mib), ..) => Some((MEBIBYTES, cards, Amount::Bytes(Bytes::mib(1).times(mib)))),
        (_, Some(101..), _) => return Err(refuse(PERCENT, "it is above 100")),
        (_, Some(percent), _) => Some((PERCENT, cards, Amount::Part(percent as f64 / 100.0))),
        (_, _, Some(_)) => Some((CORES, cards, Amount::Part(1.0))),
        (None, None, None) => count(GPU).map(|cards| (GPU, cards, Amount::Card)),
    };
    let shared = count(SHARED).map(|_| (SHARED, 1, Amount::Replica));
    let aliyun = count(ALIYUN).map(|units| (ALIYUN, 1, Amount::Bytes(aliyun_unit.times(units))));
    Ok([nvidia, shared, aliyun].into_iter().flatten().collect())
}

/// KAI's and Run:ai's, each with its container's name.
fn by_annotations(pod: &Pod) -> Result<Vec<(&str, Want<'_>)>, Refusal> {
    let annotations = &pod.metadata.annotations;
    let whole = |name: &str, text: &str| {
        let count = text.trim().parse::<u64>().ok().filter(|count| *count > 0);
        count.ok_or_else(|| refuse(name, "it is not a whole number above 0"))
    };
    let cards = annotations.get(KAI_CARDS).map_or(Ok(1), |text| whole(KAI_CARDS, text))?;
    let first = pod.spec.containers.first().map(|container| &container.name);
    let default = annotations.get(KAI_CONTAINER).or(first).map_or("", String::as_str);
    let mut wants = Vec::new();
    for (name, text) in annotations {
        let named = |prefix, suffix| name.strip_prefix(prefix)?.strip_suffix(suffix);
        let size = |text| parse_size(text).map_err(|error| refuse(name, &error.to_string()));
        let (container, amount) = if name == KAI_MEBIBYTES {
            (default, Amount::Bytes(Bytes::mib(1).times(whole(name, text)?)))
        } else if name == KAI_PART {
            let part = text.trim().parse().ok().filter(|part| *part > 0.0 && *part <= 1.0);
            (
                default,
                Amount::Part(
                    part.ok_or_else(|| refuse(name, "it is not a part above 0 and up to 1, such as 0.5"))?,
                ),
            )
        } else if let Some(container) = named("nvidia.com/container.", ".gpu-memory.request") {
            (container, Amount::Bytes(size(text)?))
        } else if let Some(container) = named("nvidia.com/container.", ".gpu-memory.limit") {
            match annotations.get(&format!("nvidia.com/container.{container}.gpu-memory.request")) {
                None => (container, Amount::Bytes(size(text)?)),
                Some(request) if parse_size(request) == Ok(size(text)?) => continue,
                Some(_) => return Err(refuse(name, NO_BURSTS)),
            }
        } else if named("kai.scheduler/container.", ".gpu-memory.portion.limit").is_some() {
            return Err(refuse(name, NO_BURSTS));
        } else {
            continue;
        };
        if pod.spec.all_containers().all(|known| known.name != container) {
            return Err(refuse(name, &format!("the pod has no container {container:?}")));
        }
        wants.push((container, (name.as_str(), cards, amount)));
    }
    Ok(wants)
}
