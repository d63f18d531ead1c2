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
pub const RESOURCES: [&str; 7] = [GPU, SHARED, MEBIBYTES, PERCENT, CORES, PRIORITY, ALIYUN];

const KAI_MEBIBYTES: &str = "gpu-memory";
const KAI_PART: &str = "gpu-fraction";
const KAI_CARDS: &str = "gpu-fraction-num-devices";
const KAI_CONTAINER: &str = "gpu-fraction-container-name";
const RUNAI_PREFIX: &str = "nvidia.com/container.";
const RUNAI_LIMIT: &str = "RUNAI_GPU_MEMORY_LIMIT";
/// HAMi's variable that makes its share of compute a cap, or switches it off.
const CORE_POLICY: &str = "GPU_CORE_UTILIZATION_POLICY";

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
    /// What it may use in bursts, and the name to blame for that.
    pub limit: Option<(&'a str, Amount)>,
    /// Its percentage of a busy card.
    pub weight: Option<u64>,
    pub is_urgent: bool,
    /// Whether its author meant it to have its cards to itself.
    pub is_exclusive: bool,
    pub is_init: bool,
    /// Whether it ends before the app starts.
    pub ends_early: bool,
}

/// A name, a number of cards, and the amount on each.
type Request<'a> = (&'a str, u64, Amount);

pub fn of(pod: &Pod, aliyun_unit: Bytes) -> Result<Vec<Ask<'_>>, Refusal> {
    let annotated = by_annotations(pod)?;
    let mut asks = Vec::new();
    for (index, container) in pod.spec.all_containers().enumerate() {
        let named = annotated.iter().filter(|(name, _)| *name == container.name).map(|(_, request)| *request);
        let requests: Vec<Request> = named.chain(by_resources(container, aliyun_unit)?).collect();
        let Some((source, cards, amount)) = only(&requests)? else { continue };
        if variable(container, "CUDA_DISABLE_CONTROL") == Some("true") {
            return Err(refuse("CUDA_DISABLE_CONTROL", "a budget always holds; remove this"));
        }
        let is_init = index < pod.spec.init_containers.len();
        let (is_exclusive, ends_early) =
            (matches!(amount, Amount::Card | Amount::Part(1.0)), is_init && !container.is_native_sidecar());
        asks.push(Ask {
            container: &container.name,
            source,
            cards,
            amount,
            limit: limit(pod, container)?,
            weight: weight(container)?,
            is_urgent: resource(container, PRIORITY) == Some(0),
            is_exclusive,
            is_init,
            ends_early,
        });
    }
    Ok(asks)
}

fn variable<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    let variable = container.env.iter().rfind(|variable| variable.name == name)?;
    Some(variable.value.as_deref().unwrap_or_default().trim())
}

fn resource(container: &Container, name: &str) -> Option<u64> {
    let resources = &container.resources;
    Some(number(resources.limits.get(name).or(resources.requests.get(name))?)? as u64)
}

fn size(name: &str, text: &str) -> Result<Amount, Refusal> {
    parse_size(text).map(Amount::Bytes).map_err(|error| refuse(name, &error.to_string()))
}

fn part(name: &str, text: &str) -> Result<Amount, Refusal> {
    let part = text.trim().parse().ok().filter(|part| *part > 0.0 && *part <= 1.0);
    part.map(Amount::Part).ok_or_else(|| refuse(name, "it is not a part above 0 and up to 1, such as 0.5"))
}

/// Run:ai's, in any of its three forms.
fn limit<'a>(pod: &'a Pod, container: &Container) -> Result<Option<(&'a str, Amount)>, Refusal> {
    let annotation = |prefix: &str, suffix: &str| {
        pod.metadata.annotations.get_key_value(&format!("{prefix}{}.gpu-memory.{suffix}", container.name))
    };
    let by_size =
        annotation(RUNAI_PREFIX, "limit").map(|(name, text)| Ok((name.as_str(), size(name, text)?)));
    let by_part = annotation("kai.scheduler/container.", "portion.limit")
        .map(|(name, text)| Ok((name.as_str(), part(name, text)?)));
    let by_variable = variable(container, RUNAI_LIMIT)
        .map(|text| Ok((RUNAI_LIMIT, part(RUNAI_LIMIT, text).or_else(|_| size(RUNAI_LIMIT, text))?)));
    by_size.or(by_part).or(by_variable).transpose()
}

fn weight(container: &Container) -> Result<Option<u64>, Refusal> {
    let cores = resource(container, CORES).filter(|cores| (1..100).contains(cores));
    match variable(container, CORE_POLICY).map(str::to_ascii_lowercase).as_deref() {
        Some("force") if cores.is_some() => Err(refuse(
            CORE_POLICY,
            "compute is shared by weight, and never capped on an idle card; remove this",
        )),
        Some("disable") => Ok(None),
        _ => Ok(cores),
    }
}

fn only<'a>(requests: &[Request<'a>]) -> Result<Option<Request<'a>>, Refusal> {
    match requests {
        [(first, ..), (second, ..), ..] => {
            Err(refuse(second, &format!("the container asks by {first} too; remove one")))
        }
        _ => Ok(requests.first().copied()),
    }
}

fn by_resources(container: &Container, aliyun_unit: Bytes) -> Result<Vec<Request<'static>>, Refusal> {
    let resources = &container.resources;
    let count = |name: &str| resource(container, name).filter(|count| *count > 0);
    if count(PRIORITY) > Some(1) {
        return Err(refuse(PRIORITY, "only 0 and 1 are known"));
    }
    if let Some((name, _)) = resources.amounts().find(|(name, _)| name.starts_with("nvidia.com/mig-")) {
        return Err(refuse(
            name,
            "cards in MIG mode are not shared; keep this pod in a namespace that is not translated",
        ));
    }
    let cards = count(GPU).unwrap_or(1);
    let nvidia = match (count(MEBIBYTES), count(PERCENT), count(CORES)) {
        (_, _, Some(101..)) => return Err(refuse(CORES, "it is above 100")),
        (Some(_), _, Some(100)) | (_, Some(..=99), Some(100)) => {
            return Err(refuse(
                CORES,
                "100 keeps other pods off the card, which only asking for all its memory does",
            ));
        }
        // HAMi gives such a container no card, whatever else it asks for.
        _ if resource(container, GPU) == Some(0) => None,
        (Some(mib), ..) => Some((MEBIBYTES, cards, Amount::Bytes(Bytes::mib(1).times(mib)))),
        (_, Some(101..), _) => return Err(refuse(PERCENT, "it is above 100")),
        (_, Some(percent), _) => Some((PERCENT, cards, Amount::Part(percent as f64 / 100.0))),
        (_, _, Some(100)) => Some((CORES, cards, Amount::Part(1.0))),
        (_, _, Some(_)) => Some((CORES, cards, Amount::Card)),
        (None, None, None) => count(GPU).map(|cards| (GPU, cards, Amount::Card)),
    };
    let shared = count(SHARED).map(|_| (SHARED, 1, Amount::Replica));
    let aliyun = count(ALIYUN).map(|units| (ALIYUN, 1, Amount::Bytes(aliyun_unit.times(units))));
    Ok([nvidia, shared, aliyun].into_iter().flatten().collect())
}

/// KAI's and Run:ai's, each with its container's name.
fn by_annotations(pod: &Pod) -> Result<Vec<(&str, Request<'_>)>, Refusal> {
    let annotations = &pod.metadata.annotations;
    let whole = |name: &str, text: &str| {
        let count = text.trim().parse::<u64>().ok().filter(|count| *count > 0);
        count.ok_or_else(|| refuse(name, "it is not a whole number above 0"))
    };
    let cards = annotations.get(KAI_CARDS).map_or(Ok(1), |text| whole(KAI_CARDS, text))?;
    let first = pod.spec.containers.first().map(|container| &container.name);
    let default = annotations.get(KAI_CONTAINER).or(first).map_or("", String::as_str);
    let (mut requests, mut limits) = (Vec::new(), Vec::new());
    for (name, text) in annotations {
        let named = |prefix, suffix| name.strip_prefix(prefix)?.strip_suffix(suffix);
        let (container, amount) = if name == KAI_MEBIBYTES {
            (default, Amount::Bytes(Bytes::mib(1).times(whole(name, text)?)))
        } else if name == KAI_PART {
            (default, part(name, text)?)
        } else if let Some(container) = named(RUNAI_PREFIX, ".gpu-memory.request") {
            (container, size(name, text)?)
        } else if let Some(container) = named(RUNAI_PREFIX, ".gpu-memory.limit") {
            limits.push((container, (name.as_str(), cards, size(name, text)?)));
            continue;
        } else if let Some(container) = named("kai.scheduler/container.", ".gpu-memory.portion.limit") {
            limits.push((container, (name.as_str(), cards, part(name, text)?)));
            continue;
        } else {
            continue;
        };
        requests.push((container, (name.as_str(), cards, amount)));
    }
    // As in Kubernetes, a limit with no request is the request too.
    for limit in limits {
        if requests.iter().all(|(container, _)| *container != limit.0) {
            requests.push(limit);
        }
    }
    match requests
        .iter()
        .find(|(container, _)| pod.spec.all_containers().all(|known| known.name != *container))
    {
        Some((container, (name, ..))) => {
            Err(refuse(name, &format!("the pod has no container {container:?}")))
        }
        None => Ok(requests),
    }
}
