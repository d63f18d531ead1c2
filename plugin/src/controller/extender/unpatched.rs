//! Tells the owners of annotated pods that the webhook never saw, as happens before an install.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::Extender;
use super::events::warn;
use super::leader::Holder;
use crate::complaint::Complaint;

const PERIOD: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The API server keeps an event for an hour.
const REPEAT: Duration = Duration::from_secs(1800);
const NOTE: &str = "The pod has gpuslice.io annotations, but was created while the gpuslice webhook was not \
                    installed. It has no budget and no card of ours. Create it again.";

/// Sends at most one event in each period.
pub async fn tell(extender: &Extender) {
    let (mut told, mut complaint) = (HashMap::<String, Instant>::new(), Complaint::default());
    loop {
        sleep(PERIOD).await;
        told.retain(|_, at| at.elapsed() < REPEAT);
        let next = extender.cluster().unpatched.values().find(|pod| !told.contains_key(&pod.uid)).cloned();
        let Some(pod) = next.filter(|_| extender.leader.last_seen() == Holder::Us) else { continue };
        told.insert(pod.uid.clone(), Instant::now());
        let sent = timeout(TIMEOUT, warn(&extender.client, &pod, "GpuBudgetMissing", NOTE)).await;
        if let Err(error) = sent.map_err(anyhow::Error::from).flatten() {
            complaint
                .raise(format!("cannot tell {}/{} that it has no budget: {error}", pod.namespace, pod.name));
        }
    }
}
