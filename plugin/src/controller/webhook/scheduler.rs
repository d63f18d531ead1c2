//! Which scheduler a pod goes to. The stock one counts a node's slices as one pool, so by itself it would
//! send a pod where no one card has room.

use gpuslice_api::Settings;

use super::Injection;
use super::refusal::Refusal;
use crate::controller::pod::Spec;

/// The profile of the scheduler that the chart installs.
const OURS: &str = "gpuslice";
const DEFAULT: &str = "default-scheduler";

/// The scheduler to put in place of the pod's own, or `None` to keep that.
pub fn replacement(
    spec: &Spec,
    settings: &Settings,
    injection: &Injection,
) -> Result<Option<&'static str>, Refusal> {
    let (name, cards) = (&spec.scheduler_name, settings.cards);
    let unplanned = |field| match cards {
        2.. => Err(Refusal::Unplanned { cards, field }),
        1 if settings.placement.is_choosy() => Err(Refusal::Unchosen(field)),
        _ => Ok(None),
    };
    if !spec.node_name.is_empty() {
        unplanned("nodeName")
    } else if cards == 0 || name == OURS || injection.extender_scheduler.contains(name) {
        Ok(None)
    } else if injection.single_card_scheduler.contains(name) {
        unplanned("schedulerName")
    } else if name.is_empty() || name == DEFAULT {
        Ok(Some(OURS))
    } else {
        Err(Refusal::Scheduler(name.clone()))
    }
}
