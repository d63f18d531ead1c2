//! Reads the cards, on a thread of its own because the driver can block.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use gpuslice_api::{Bytes, CardUuid};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, EventSet, Nvml};
use tokio::sync::watch;

use super::cards::{Card, Condition, Listed};
use super::health::Health;
use crate::complaint::Complaint;

const NVML_FILE: &str = "libnvidia-ml.so.1";
const PERIOD: Duration = Duration::from_secs(1);
/// The driver may still be being installed.
const RETRY: Duration = Duration::from_secs(5);
/// A storm of errors from one card must not keep the others from being read.
const MAX_XIDS: usize = 256;
/// A reading that takes this long is stuck in the driver.
const STUCK: Duration = Duration::from_secs(30);

/// When a card last answered, or why none does.
pub type Pulse = Result<Instant, String>;

/// Starts reading, with the NVML in `folder` or else the one that the loader finds.
pub fn spawn(
    folder: Option<PathBuf>,
    recover_after: Duration,
    pulse: watch::Sender<Pulse>,
) -> anyhow::Result<watch::Receiver<Vec<Card>>> {
    let (readings, cards) = watch::channel(Vec::new());
    let (mut health, mut complaint) = (Health::new(recover_after), Complaint::default());
    thread::Builder::new().name("nvml".into()).spawn(move || {
        loop {
            let Err(error) =
                start(folder.as_deref()).and_then(|nvml| follow(&nvml, &mut health, &readings, &pulse));
            complaint.raise(format!("offering nothing: {error:#}"));
            pulse.send_modify(|pulse| *pulse = Err(format!("{error:#}")));
            readings.send_replace(health.judge(Vec::new(), Instant::now()));
            thread::sleep(RETRY);
        }
    })?;
    Ok(cards)
}

/// What the probes are told. A container keeps the driver's files that it began with, so a restart can cure this.
pub fn check(pulse: &Pulse, now: Instant) -> Result<(), String> {
    let silent = now.saturating_duration_since(pulse.clone()?);
    if silent < STUCK {
        Ok(())
    } else {
        Err(format!("the driver has not answered for {} s", silent.as_secs()))
    }
}

pub fn start(folder: Option<&Path>) -> anyhow::Result<Nvml> {
    let advice = match folder {
        None => {
            "if this node has a card, run the plugin under NVIDIA's runtime (the chart's node.runtimeClassName)"
        }
        Some(_) => "check the chart's driver.libraryDir, and that this container may open the device nodes",
    };
    let library = folder.unwrap_or(Path::new("")).join(NVML_FILE);
    let nvml = Nvml::builder().lib_path(library.as_os_str()).init();
    nvml.with_context(|| format!("cannot start {}; {advice}", library.display()))
}

/// Publishes readings for as long as any card answers.
fn follow(
    nvml: &Nvml,
    health: &mut Health,
    readings: &watch::Sender<Vec<Card>>,
    pulse: &watch::Sender<Pulse>,
) -> anyhow::Result<std::convert::Infallible> {
    // A set for each card, so that an error in waiting says nothing about the others.
    let mut subscriptions = BTreeMap::<CardUuid, EventSet>::new();
    let mut complaints = BTreeMap::<u32, Complaint>::new();
    loop {
        subscriptions.retain(|card, set| drain(set, |xid| health.note_xid(*card, xid, Instant::now())));
        let mut answered = Vec::new();
        for index in 0..nvml.device_count().context("cannot count the cards")? {
            let complaint = complaints.entry(index).or_default();
            let device = nvml.device_by_index(index).map_err(anyhow::Error::from);
            match device.and_then(|device| Ok((read(&device)?, device))) {
                Ok((card, device)) => {
                    if !subscriptions.contains_key(&card.uuid) {
                        subscriptions.extend(subscribe(nvml, &device).map(|set| (card.uuid, set)));
                    }
                    answered.push(card);
                    complaint.clear();
                }
                Err(error) => complaint.raise(format!("cannot read card {index}: {error:#}")),
            }
        }
        if answered.is_empty() {
            bail!("the driver lists no card that answers");
        }
        pulse.send_modify(|pulse| *pulse = Ok(Instant::now()));
        readings.send_replace(health.judge(answered, Instant::now()));
        thread::sleep(PERIOD);
    }
}

fn read(device: &Device) -> anyhow::Result<Card> {
    let mut card = Card::idle(device.uuid()?.parse()?, device.minor_number()?, Bytes::ZERO);
    card.model = optional(device.name())?.unwrap_or_default();
    let skipped = |card, reason| Ok(Card { condition: Condition::Skipped(reason), ..card });
    if optional(device.mig_mode())?.is_some_and(|mode| mode.current != 0) {
        return skipped(card, "it is in MIG mode; turn that off to share it");
    }
    if let Some(reason) = optional(device.compute_mode())?.and_then(forbids_sharing) {
        return skipped(card, reason);
    }
    let Some(memory) = optional(device.memory_info())? else {
        return skipped(card, "the driver does not tell the size of its memory");
    };
    card.usable = Bytes::new(memory.total) - Bytes::new(memory.reserved);
    card.used = card.usable - Bytes::new(memory.free);
    // A process that does both is in both lists, with its whole figure in each.
    let lists = [device.running_compute_processes(), device.running_graphics_processes()];
    let listed = lists.into_iter().flatten().flatten().map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => (process.pid, Bytes::new(bytes)),
        UsedGpuMemory::Unavailable => (process.pid, Bytes::ZERO),
    });
    card.processes =
        BTreeMap::from_iter(listed).into_iter().map(|(pid, bytes)| Listed { pid, bytes }).collect();
    if awaits_reset(device) {
        card.condition = Condition::Unhealthy("the driver asks for a reset of it, or a reboot".into());
    }
    Ok(card)
}

fn forbids_sharing(mode: ComputeMode) -> Option<&'static str> {
    match mode {
        ComputeMode::Default => None,
        ComputeMode::ExclusiveThread | ComputeMode::ExclusiveProcess => {
            Some("its compute mode allows one process; run `nvidia-smi --compute-mode=DEFAULT` to share it")
        }
        ComputeMode::Prohibited => {
            Some("its compute mode allows no process; run `nvidia-smi --compute-mode=DEFAULT` to share it")
        }
    }
}

/// Tells a query that this card or driver lacks from one that failed.
fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NoPermission, NotSupported};
    match result {
        Err(NotSupported | NoPermission | FunctionNotFound | FailedToLoadSymbol(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// Newer drivers keep this until it is done, so it outlasts both a quiet spell and a restart of the plugin.
fn awaits_reset(device: &Device) -> bool {
    let samples = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]);
    // 0 is no action, and 3 asks only that traffic between cards stop for a moment.
    samples
        .into_iter()
        .flatten()
        .flatten()
        .any(|sample| matches!(sample.value, Ok(SampleValue::U32(1 | 2 | 4))))
}

/// A card that has no events is still judged by its answers.
fn subscribe<'a>(nvml: &'a Nvml, device: &Device<'a>) -> Option<EventSet<'a>> {
    device.supported_event_types().ok().filter(|types| types.contains(EventTypes::CRITICAL_XID_ERROR))?;
    device.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set().ok()?).ok()
}

/// Passes on the errors that have come, and returns whether the set still works.
fn drain(set: &EventSet, mut note: impl FnMut(u64)) -> bool {
    for _ in 0..MAX_XIDS {
        match set.wait(1).map(|event| event.event_data) {
            Ok(Some(XidError::Value(xid))) => note(xid),
            Ok(_) => {}
            Err(error) => return matches!(error, NvmlError::Timeout),
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_default_compute_mode_can_be_shared() {
        let modes = [ComputeMode::Default, ComputeMode::ExclusiveProcess, ComputeMode::Prohibited];
        assert_eq!(modes.map(|mode| forbids_sharing(mode).is_none()), [true, false, false]);
    }

    #[test]
    fn the_probes_fail_with_no_driver_and_with_one_that_hangs() {
        let now = Instant::now();
        assert_eq!(check(&Ok(now), now + PERIOD), Ok(()));
        assert_eq!(check(&Ok(now), now + STUCK), Err("the driver has not answered for 30 s".into()));
        assert_eq!(check(&Err("no NVML".into()), now), Err("no NVML".into()));
    }
}
