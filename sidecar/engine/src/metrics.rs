//! The engine's metrics. A model's series go when it does, so there are those of 64 models at most.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    exponential_buckets,
};

use crate::messages::Tally;

const OUTCOMES: [&str; 3] = ["ok", "error", "refused"];

pub struct Metrics {
    pub restarts: IntCounter,
    requests: IntCounterVec,
    steady: IntCounterVec,
    queued: IntGaugeVec,
    histograms: [HistogramVec; 3],
}

/// One model's series. They are also its counts in `status`.
pub struct Series {
    pub ok: IntCounter,
    pub error: IntCounter,
    pub refused: IntCounter,
    /// Those of `ok` that came in a call slot.
    pub steady: IntCounter,
    pub queued: IntGauge,
    pub queue_seconds: Histogram,
    pub compute_seconds: Histogram,
    pub batch_size: Histogram,
}

impl Series {
    /// Each call and each batch counts with the mean time of its tally.
    pub fn count_steady(&self, tally: &Tally) {
        let calls = tally.size * tally.batches;
        self.ok.inc_by(calls);
        self.steady.inc_by(calls);
        for (histogram, count, sum) in [
            (&self.queue_seconds, calls, tally.waited as f64 / 1e9),
            (&self.compute_seconds, tally.batches, tally.computed as f64 / 1e9),
            (&self.batch_size, tally.batches, calls as f64),
        ] {
            let local = histogram.local();
            (0..count).for_each(|_| local.observe(sum / count as f64));
        }
    }
}

impl Metrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        let options = |name, help| Opts::new(name, help).namespace("gpuslice").subsystem("engine");
        let histogram = |name, help, buckets| {
            HistogramVec::new(HistogramOpts::from(options(name, help)).buckets(buckets), &["model"])
        };
        let seconds = || exponential_buckets(0.000_1, 3.0, 12);
        let metrics = Self {
            restarts: IntCounter::with_opts(options(
                "restarts_total",
                "Executors that ended by themselves.",
            ))?,
            requests: IntCounterVec::new(
                options("requests_total", "Calls of a model."),
                &["model", "outcome"],
            )?,
            steady: IntCounterVec::new(
                options(
                    "steady_requests_total",
                    "Calls that were answered in shared memory, past the sidecar.",
                ),
                &["model"],
            )?,
            queued: IntGaugeVec::new(options("queued", "Calls that wait for the executor."), &["model"])?,
            histograms: [
                histogram("queue_seconds", "How long a call waited for the executor.", seconds()?)?,
                histogram("compute_seconds", "How long the executor took for a batch.", seconds()?)?,
                histogram("batch_size", "Calls in a batch.", exponential_buckets(1.0, 2.0, 9)?)?,
            ],
        };
        let counts: [Box<dyn Collector>; 4] = [
            Box::new(metrics.restarts.clone()),
            Box::new(metrics.requests.clone()),
            Box::new(metrics.steady.clone()),
            Box::new(metrics.queued.clone()),
        ];
        counts.into_iter().try_for_each(|count| registry.register(count))?;
        metrics.histograms.iter().try_for_each(|histogram| registry.register(Box::new(histogram.clone())))?;
        Ok(metrics)
    }

    pub fn add(&self, model: &str) -> Series {
        let [ok, error, refused] = OUTCOMES.map(|outcome| self.requests.with_label_values(&[model, outcome]));
        let [queue_seconds, compute_seconds, batch_size] =
            self.histograms.each_ref().map(|histogram| histogram.with_label_values(&[model]));
        let queued = self.queued.with_label_values(&[model]);
        let steady = self.steady.with_label_values(&[model]);
        Series { ok, error, refused, steady, queued, queue_seconds, compute_seconds, batch_size }
    }

    pub fn remove(&self, model: &str) {
        // These fail only for a series that is not there.
        let _ = OUTCOMES.map(|outcome| self.requests.remove_label_values(&[model, outcome]));
        let _ = self.histograms.each_ref().map(|histogram| histogram.remove_label_values(&[model]));
        let _ = self.steady.remove_label_values(&[model]);
        let _ = self.queued.remove_label_values(&[model]);
    }
}
