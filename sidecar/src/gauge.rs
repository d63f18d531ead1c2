//! Telling waking processes what is really free on the cards.

use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::read_grant;

use crate::cards;
use crate::pod::Pod;

/// NVML takes host memory, so it is shut down when no process has woken for this long.
const NVML_LINGER: Duration = Duration::from_secs(60);

pub fn serve(pod: &Pod) {
    let (mut nvml, mut last) = (None, 0);
    loop {
        let question = pod.ledger.answer_free_on_cards(last, NVML_LINGER, |index| {
            let card = pod.grant.cards().get(index)?;
            let nvml = nvml.get_or_insert_with(cards::nvml).as_ref().ok()?;
            let memory = nvml.device_by_uuid(card.uuid.to_string()).ok()?.memory_info().ok()?;
            // If the shim is loaded here too, this is the slice and says nothing of the card.
            let limit = read_grant(&pod.folder).as_ref().unwrap_or(&pod.grant).bounds(index).limit;
            (memory.total != limit.get()).then_some(Bytes::new(memory.free))
        });
        if std::mem::replace(&mut last, question) == question {
            nvml = None;
        }
    }
}
