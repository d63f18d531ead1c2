//! Turns what a pod asks of NVIDIA's plugin, HAMi, KAI, Run:ai or Aliyun's plugin into our annotations.
//!
//! [`asks`] reads what each container wants, [`wishes`] what the pod says about placement, and [`size`] turns a
//! part of a card into bytes. The pod then passes the other webhooks as if it had been written for us.

mod asks;
mod size;
#[cfg(test)]
mod tests;
mod wishes;

use gpuslice_api::{Bytes, Key, MIN_BUDGET, Placement, Priority, parse_budget, parse_size};
use serde::Deserialize;
use serde_json::{Value, json};

use self::asks::{ALIYUN, Amount, Ask, RESOURCES};
use super::edit::{add, annotate, list, remove, withdraw};
use super::refusal::Refusal;
use super::stock::{self, Stock};
use crate::controller::pod::Pod;

/// The schedulers that come with those tools.
const SCHEDULERS: [&str; 3] = ["hami-scheduler", "kai-scheduler", "runai-scheduler"];

/// What the operator chose for translated pods.
#[derive(clap::Args)]
pub struct Translation {
    /// The budget that a bare nvidia.com/gpu stands for, in place of a whole card
    #[arg(long, value_parser = parse_budget)]
    gpu_size: Option<Bytes>,
    /// What counts as a whole card when a pod's possible cards differ in size, or none is up
    #[arg(long, value_parser = parse_budget)]
    card_size: Option<Bytes>,
    /// The unit of aliyun.com/gpu-mem
    #[arg(long, value_parser = parse_size, default_value = "1Gi")]
    aliyun_unit: Bytes,
}

/// What a translation depends on besides the pod.
pub struct Context<'a> {
    pub options: &'a Translation,
    pub slice_size: Bytes,
    /// The default budget of the pod's namespace.
    pub default: Option<Bytes>,
    pub nodes: &'a [&'a Stock],
}

pub fn translate(original: &Value, context: &Context) -> Result<Value, Refusal> {
    let (pod, mut patched) = (Pod::deserialize(original)?, original.clone());
    // A copy of a translated pod has both kinds of annotation.
    if pod.metadata.annotations.contains_key(&Key::Memory.annotation()) {
        return Ok(patched);
    }
    let asks = asks::of(&pod, context.options.aliyun_unit)?;
    let Some(first) = asks.first() else { return Ok(patched) };
    if let Some(other) = asks.iter().find(|ask| ask.cards != first.cards) {
        return Err(refuse(
            other.source,
            "the containers ask for different numbers of cards, and a pod's containers share theirs",
        ));
    }
    for (key, value) in wishes::of(&pod.metadata.annotations)? {
        annotate(&mut patched, &key.annotation(), &value);
    }
    let annotations = &patched["metadata"]["annotations"];
    let placement = Placement::of(|name| annotations[name].as_str());
    let measure = |source: &str, amount| bytes(source, amount, &pod, &placement, context);
    let sizes = asks.iter().map(|ask| measure(ask.source, ask.amount)).collect::<Result<Vec<_>, _>>()?;
    let memory = total(&asks, &sizes)?;
    let limits = asks.iter().zip(&sizes).map(|(ask, &size)| {
        let Some((source, amount)) = ask.limit else { return Ok(size) };
        match measure(source, amount)? {
            limit if limit < size => {
                Err(refuse(source, &format!("{limit} is less than the request of {size}")))
            }
            limit if limit > size && ask.cards > 1 => {
                Err(refuse(source, "only a pod with one card can borrow"))
            }
            limit => Ok(limit),
        }
    });
    let limit = total(&asks, &limits.collect::<Result<Vec<_>, _>>()?)?;
    let weight = asks.iter().filter(|ask| !ask.ends_early).filter_map(|ask| ask.weight).reduce(|a, b| a + b);
    for (key, value) in [
        (Key::MemoryLimit, (limit > memory).then(|| limit.quantity())),
        (Key::ComputeWeight, weight.map(|weight| weight.min(100).to_string())),
        (Key::Priority, asks.iter().any(|ask| ask.is_urgent).then(|| Priority::High.name().into())),
    ] {
        if let Some(value) = value.filter(|_| !pod.metadata.annotations.contains_key(&key.annotation())) {
            annotate(&mut patched, &key.annotation(), &value);
        }
    }
    let names: Vec<&str> = asks.iter().map(|ask| ask.container).collect();
    for (key, value) in [
        (Key::Memory, memory.quantity()),
        (Key::Cards, first.cards.to_string()),
        (Key::Containers, names.join(",")),
    ] {
        annotate(&mut patched, &key.annotation(), &value);
    }
    if SCHEDULERS.contains(&pod.spec.scheduler_name.as_str()) {
        remove(&mut patched, "/spec", "schedulerName");
    }
    for kind in ["initContainers", "containers"] {
        if patched["spec"].get(kind).is_none() {
            continue;
        }
        for container in list(&mut patched["spec"], kind) {
            RESOURCES.iter().for_each(|resource| withdraw(container, resource));
            let mut own = asks.iter().zip(&sizes).filter(|(ask, _)| container["name"] == ask.container);
            // Programs take the ratio of these two as their part of the card that they see, which is the budget.
            if let Some((_, size)) = own.find(|(ask, _)| ask.source == ALIYUN) {
                for (name, bytes) in
                    [("ALIYUN_COM_GPU_MEM_CONTAINER", *size), ("ALIYUN_COM_GPU_MEM_DEV", memory)]
                {
                    let value = bytes.units(context.options.aliyun_unit).to_string();
                    add(container, "env", "name", json!({"name": name, "value": value}));
                }
            }
        }
    }
    Ok(patched)
}

fn bytes(
    source: &str,
    amount: Amount,
    pod: &Pod,
    placement: &Placement,
    context: &Context,
) -> Result<Bytes, Refusal> {
    let chosen = context.default.or(context.options.gpu_size);
    let part = match (amount, chosen) {
        (Amount::Bytes(bytes), _) | (Amount::Card | Amount::Replica, Some(bytes)) => return Ok(bytes),
        (Amount::Replica, None) => {
            return Err(refuse(source, "a replica has no size; set the chart's translate.gpuSize"));
        }
        (Amount::Card, None) => 1.0,
        (Amount::Part(part), _) => part,
    };
    let whole = size::whole(stock::sizes(context.nodes, &pod.spec, placement));
    let whole = whole.or_else(|cause| context.options.card_size.ok_or_else(|| refuse(source, &cause)))?;
    // Down, so that two halves fit one card.
    let slices = (whole.get() as f64 * part / context.slice_size.get() as f64 + 1e-9) as u64;
    Ok(context.slice_size.times(slices))
}

/// What runs together is added up. An ordinary init container runs beside native sidecars alone.
fn total(asks: &[Ask], sizes: &[Bytes]) -> Result<Bytes, Refusal> {
    let mut lasting = asks.iter().filter(|ask| !ask.ends_early);
    if let (Some(ask), 2..) = (lasting.clone().find(|ask| ask.is_exclusive), lasting.by_ref().count()) {
        return Err(refuse(
            ask.source,
            "it means cards for one container alone, and a pod's containers share theirs",
        ));
    }
    let sized = || asks.iter().zip(sizes.iter().copied());
    let sidecars: Bytes =
        sized().filter(|(ask, _)| ask.is_init && !ask.ends_early).map(|(_, size)| size).sum();
    let early = sized().filter(|(ask, _)| ask.ends_early).map(|(_, size)| size).max().unwrap_or_default();
    let apps: Bytes = sized().filter(|(ask, _)| !ask.is_init).map(|(_, size)| size).sum();
    Ok((sidecars + apps.max(early)).max(MIN_BUDGET))
}

fn refuse(name: &str, cause: &str) -> Refusal {
    Refusal::Untranslatable { name: name.into(), cause: cause.into() }
}
