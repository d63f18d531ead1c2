//! The sidecar's Prometheus endpoint. Every label comes from a closed set, or names a granted card
//! or a loaded model.

use std::net::SocketAddr;
use std::thread;

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use gpuslice_ledger::{Counters, Figure, Loan, Reclaimed, Step, Summary, Usage};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use crate::pod::Pod;
use crate::port;
use crate::status::{self, STATES};

const AWAY: Figure<Usage> =
    ("away_bytes", "What shrunk, swapped and parked processes gave back, and need again to wake.", |usage| {
        usage.away.get() as f64
    });

/// Serves `/metrics` on a thread of its own: the pod's, and those of the `engine`.
pub fn serve(pod: Pod, engine: Registry, address: SocketAddr) -> Result<()> {
    let listener = port::listen("--metrics-addr", address)?;
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let scrape = move || async move {
        let mut pod = pod;
        pod.follow_grant();
        let text =
            encode(&pod, &engine).map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
        text.map(|text| ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
    };
    let server = async {
        axum::serve(
            tokio::net::TcpListener::from_std(listener)?,
            Router::new().route("/metrics", get(scrape)),
        )
        .await
    };
    thread::Builder::new().spawn(move || runtime.block_on(server))?;
    Ok(())
}

fn encode(pod: &Pod, engine: &Registry) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("gpuslice".into()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let counter = |name: &str, help: &str, labels: &[&str]| {
        let counter = CounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(counter.clone())).map(|()| counter)
    };

    let Summary { snapshot, cards, counters, .. } = pod.summary();
    let uuids: Vec<String> = pod.grant.cards().iter().map(|card| card.uuid.to_string()).collect();
    let budget = gauge("budget_bytes", "The pod's budget on a card.", &["card"])?;
    for (uuid, bounds) in uuids.iter().zip(pod.bounds()) {
        budget.with_label_values(&[uuid]).set(bounds.memory.get() as f64);
    }
    for (name, help, read) in Usage::FIGURES.into_iter().chain([AWAY]) {
        let family = gauge(name, help, &["card"])?;
        uuids.iter().zip(&cards).for_each(|(uuid, usage)| family.with_label_values(&[uuid]).set(read(usage)));
    }
    for (name, help, read) in Loan::FIGURES {
        let family = gauge(name, help, &["card"])?;
        for (card, (uuid, usage)) in uuids.iter().zip(&cards).enumerate() {
            family.with_label_values(&[uuid]).set(read(&Loan::of(pod.grant.bounds(card), usage.used)));
        }
    }
    let processes = gauge("processes", "Processes in the ledger.", &["state"])?;
    for state in STATES {
        let in_state =
            snapshot.processes.iter().filter(|process| status::state(process, snapshot.now) == state);
        processes.with_label_values(&[state]).set(in_state.count() as f64);
    }
    for (name, help, read) in Counters::FIGURES {
        counter(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(read(&counters));
    }
    for (name, help, read) in Reclaimed::FIGURES {
        let family = counter(name, help, &["step"])?;
        for (step, total) in Step::ALL.into_iter().zip(&counters.reclaimed) {
            family.with_label_values(&[step.name()]).inc_by(read(total));
        }
    }
    TextEncoder::new().encode_to_string(&[registry.gather(), engine.gather()].concat())
}
