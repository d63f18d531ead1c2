//! The controller's Prometheus metrics. Every label comes from a closed set.

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry};

const SECONDS: [f64; 10] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.25, 1.0, 5.0];

#[derive(Clone)]
pub struct Metrics {
    pub registry: Registry,
    pub admissions: Admissions,
    pub webhook_seconds: Histogram,
    pub filter_seconds: Histogram,
    pub binds: Binds,
    pub leader: IntGauge,
    pub unpatched: IntGauge,
    pub certificate_expiry: IntGauge,
}

#[derive(Clone)]
pub struct Admissions {
    pub patched: IntCounter,
    pub allowed: IntCounter,
    pub refused: IntCounter,
}

#[derive(Clone)]
pub struct Binds {
    pub bound: IntCounter,
    /// The recheck said no, and the scheduler tries again. That is usual in a burst.
    pub refused: IntCounter,
    pub failed: IntCounter,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("gpuslice".into()), None)?;
        let outcomes = |name: &str, help: &str, outcomes: [&str; 3]| {
            let counters = register(&registry, IntCounterVec::new(Opts::new(name, help), &["outcome"]))?;
            prometheus::Result::Ok(outcomes.map(|outcome| counters.with_label_values(&[outcome])))
        };
        let seconds = |name: &str, help: &str| {
            register(&registry, Histogram::with_opts(HistogramOpts::new(name, help).buckets(SECONDS.into())))
        };
        let gauge = |name: &str, help: &str| register(&registry, IntGauge::new(name, help));

        let [patched, allowed, refused] =
            outcomes("admissions_total", "Admission reviews answered.", ["patched", "allowed", "refused"])?;
        let admissions = Admissions { patched, allowed, refused };
        let [bound, refused, failed] =
            outcomes("binds_total", "Requests to bind a pod.", ["bound", "refused", "failed"])?;
        Ok(Self {
            admissions,
            binds: Binds { bound, refused, failed },
            webhook_seconds: seconds("webhook_seconds", "The time to answer an admission review.")?,
            filter_seconds: seconds("filter_seconds", "The time to filter the nodes for one pod.")?,
            leader: gauge("leader", "Whether this replica is the one that binds pods.")?,
            unpatched: gauge("unpatched_pods", "Annotated pods that were created without the webhook.")?,
            certificate_expiry: gauge(
                "certificate_expiry_timestamp_seconds",
                "When the certificate that the webhooks serve expires.",
            )?,
            registry,
        })
    }
}

/// A middleware that times a request, from before its body is read.
pub async fn timed(State(histogram): State<Histogram>, request: Request, next: Next) -> Response {
    let _timer = histogram.start_timer();
    next.run(request).await
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: prometheus::Result<C>,
) -> prometheus::Result<C> {
    let collector = collector?;
    registry.register(Box::new(collector.clone())).map(|()| collector)
}
