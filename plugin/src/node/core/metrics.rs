//! The node's metrics. They are made anew from the latest audit at each scrape, so a pod's series go with it.

use std::collections::BTreeMap;

use gpuslice_api::{Bytes, Standing};
use gpuslice_ledger::{Counters, Loan, Reclaimed, Step, Usage};
use prometheus::{CounterVec, GaugeVec, IntGauge, Opts, Registry, Result};

use super::Core;
use super::audit::{Findings, PodFindings, Share};
use super::cards::Condition;
use super::slice::Slicing;
use crate::records::CardOffer;

pub fn registry(core: &Core, offers: &[CardOffer]) -> Result<Registry> {
    let registry = of(&core.findings.borrow(), core.slicing)?;
    let offering = IntGauge::new("node_offering_cards", "The node's cards that offer any slices.")?;
    offering.set(offers.iter().filter(|card| card.slices > 0).count() as i64);
    registry.register(Box::new(offering))?;
    if let Some(api) = &core.api {
        registry.register(Box::new(api.evictions.clone()))?;
    }
    Ok(registry)
}

fn of(findings: &Findings, slicing: Slicing) -> Result<Registry> {
    let mut page = Page::default();
    for found in findings.cards.iter().filter(|found| !matches!(found.card.condition, Condition::Skipped(_)))
    {
        let card = &found.card;
        let shares = findings.pods.iter().filter(|pod| pod.entry.held).flat_map(|pod| &pod.shares);
        let shares = shares.filter(|share| share.uuid == card.uuid);
        let sum = |part: fn(&Share) -> Bytes| size(shares.clone().map(part).sum());
        let waiting = findings.pods.iter().filter(|pod| {
            let waits = pod
                .ledger
                .iter()
                .flat_map(|ledger| &ledger.snapshot.processes)
                .any(|process| process.want.is_some());
            waits
                && pod
                    .shares
                    .iter()
                    .any(|share| share.uuid == card.uuid && share.loan.standing != Standing::Served)
        });
        let capacity = slicing.size.times(slicing.count(card, Bytes::ZERO));
        for (name, help, value) in [
            (
                "capacity_bytes",
                "What the card can grant when it is healthy and has no strangers.",
                size(capacity),
            ),
            ("granted_bytes", "The sum of its pods' budgets.", sum(|share| share.budget)),
            ("lent_bytes", "The part of those budgets that is lent.", sum(|share| share.loan.lent)),
            (
                "borrowed_bytes",
                "What its pods have borrowed beyond their budgets.",
                sum(|share| share.loan.borrowed),
            ),
            ("waiting_borrowers", "Its pods that are waiting for a turn.", waiting.count() as f64),
            ("used_bytes", "What the driver says is in use.", size(card.used)),
            ("stranger_bytes", "What processes outside gpuslice's pods hold.", size(found.strangers)),
            (
                "healthy",
                "1 if the card answers and has no recent hardware error.",
                flag(card.condition == Condition::Healthy),
            ),
        ] {
            page.gauge(&format!("card_{name}"), help, &[("card", &card.uuid.to_string())], value)?;
        }
    }
    // A name can pass to a new pod while the old one's folder is still there. The last is the newest.
    let named: BTreeMap<_, _> =
        findings.pods.iter().filter_map(|pod| Some((pod.entry.pod.as_ref()?, pod))).collect();
    for (name, pod) in named {
        let (namespace, name) = name.split_once('/').unwrap_or_default();
        let labels = [("namespace", namespace), ("pod", name)];
        if pod.entry.held {
            page.holdings(pod, labels, findings.looked)?;
        }
        // These stay until the folder goes, so that a scrape can see the refusal that ended a pod.
        if let Ok(summary) = &pod.ledger {
            page.totals(&summary.counters, labels)?;
        }
    }
    page.registry()
}

type Label<'a> = (&'static str, &'a str);

#[derive(Default)]
struct Page {
    gauges: BTreeMap<String, GaugeVec>,
    counters: BTreeMap<String, CounterVec>,
}

impl Page {
    fn holdings(&mut self, pod: &PodFindings, [namespace, name]: [Label; 2], looked: bool) -> Result<()> {
        for share in &pod.shares {
            let mut figures = vec![("budget_bytes", "The pod's budget on a card.", size(share.budget))];
            figures.extend(Loan::FIGURES.map(|(name, help, read)| (name, help, read(&share.loan))));
            if let Some(usage) = &share.usage {
                figures.extend(Usage::FIGURES.map(|(name, help, read)| (name, help, read(usage))));
                figures.push((
                    "parked_bytes",
                    "What shrunk, swapped and parked processes need again to wake.",
                    size(usage.away),
                ));
            }
            if looked {
                figures.push((
                    "audited_bytes",
                    "What the driver lists for the pod's processes.",
                    size(share.audited),
                ));
                figures.push(("over_budget", "1 if that is more than the limit.", flag(share.is_over)));
            }
            let card = share.uuid.to_string();
            for (figure, help, value) in figures {
                self.gauge(&format!("pod_{figure}"), help, &[namespace, name, ("card", &card)], value)?;
            }
        }
        if looked {
            let help = "1 if a process of the pod uses a card and is not in the ledger.";
            self.gauge("pod_unenforced", help, &[namespace, name], flag(!pod.unenforced.is_empty()))?;
        }
        Ok(())
    }

    fn totals(&mut self, counters: &Counters, [namespace, name]: [Label; 2]) -> Result<()> {
        for (figure, help, read) in Counters::FIGURES {
            self.counter(&format!("pod_{figure}"), help, &[namespace, name], read(counters))?;
        }
        for (step, total) in Step::ALL.into_iter().zip(&counters.reclaimed) {
            for (figure, help, read) in Reclaimed::FIGURES {
                self.counter(
                    &format!("pod_{figure}"),
                    help,
                    &[namespace, name, ("step", step.name())],
                    read(total),
                )?;
            }
        }
        Ok(())
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &[Label], value: f64) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        let family = family(&mut self.gauges, name, || GaugeVec::new(Opts::new(name, help), &keys))?;
        family.get_metric_with_label_values(&values).map(|gauge| gauge.set(value))
    }

    fn counter(&mut self, name: &str, help: &str, labels: &[Label], value: f64) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        let family = family(&mut self.counters, name, || CounterVec::new(Opts::new(name, help), &keys))?;
        family.get_metric_with_label_values(&values).map(|counter| counter.inc_by(value))
    }

    fn registry(self) -> Result<Registry> {
        let registry = Registry::new_custom(Some("gpuslice".into()), None)?;
        self.gauges.into_values().try_for_each(|family| registry.register(Box::new(family)))?;
        self.counters.into_values().try_for_each(|family| registry.register(Box::new(family)))?;
        Ok(registry)
    }
}

fn family<T: Clone>(
    families: &mut BTreeMap<String, T>,
    name: &str,
    new: impl FnOnce() -> Result<T>,
) -> Result<T> {
    match families.get(name) {
        Some(family) => Ok(family.clone()),
        None => new().inspect(|family| drop(families.insert(name.into(), family.clone()))),
    }
}

fn size(bytes: Bytes) -> f64 {
    bytes.get() as f64
}

fn flag(holds: bool) -> f64 {
    u8::from(holds).into()
}
