//! The extender's HTTP calls. An answer's `Error` goes into the pod's event, and the scheduler tries again.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use super::Extender;
use super::answers::{self, Filtered, Victims};
use super::bind::{self, BindError, Order};
use super::leader::Holder;
use super::summary::{ApiPod, PodSummary};
use crate::controller::metrics::timed;

type Shared = State<Arc<Extender>>;

/// Node names never need escaping, so thousands of them are read in place.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Question<'a> {
    pod: ApiPod,
    #[serde(borrow)]
    node_names: Option<Vec<&'a str>>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Preemption {
    #[serde(skip_serializing)]
    pod: Option<ApiPod>,
    node_name_to_meta_victims: BTreeMap<String, Victims>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct FilterAnswer<'a> {
    node_names: Vec<&'a str>,
    /// The nodes have enough slices in all, so the scheduler would find no one to preempt there.
    #[serde(serialize_with = "as_map")]
    failed_and_unresolvable_nodes: Vec<(&'a str, Rc<str>)>,
}

pub fn routes(extender: Arc<Extender>) -> Router {
    let timer = from_fn_with_state(extender.metrics.filter_seconds.clone(), timed);
    Router::new()
        .route("/filter", post(filter).route_layer(timer))
        .route("/prioritize", post(prioritize))
        .route("/preempt", post(preempt))
        .route("/bind", post(bind))
        .with_state(extender)
}

/// A middleware for other schedulers, which reach any replica. Their client follows a 307 with the same body.
pub async fn to_leader(
    State((extender, port)): State<(Arc<Extender>, u16)>,
    request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path().to_owned();
    let answer = match extender.leader.last_seen() {
        Holder::Us => return next.run(request).await,
        Holder::Other(ip) => {
            Redirect::temporary(&format!("https://{}{path}", SocketAddr::new(ip, port))).into_response()
        }
        Holder::Unknown => (StatusCode::SERVICE_UNAVAILABLE, "no replica leads").into_response(),
    };
    // With the body unread the connection would close, and a client that is still sending would miss the answer.
    drop(Bytes::from_request(request, &()).await);
    answer
}

async fn filter(State(extender): Shared, body: Bytes) -> Response {
    let (pod, names) = match read(&body) {
        Ok(question) => question,
        Err(error) => return failure(error).into_response(),
    };
    let mut cluster = extender.cluster();
    let Filtered { fitting, failed } = match pod {
        None => Filtered { fitting: names, failed: Vec::new() },
        Some(_) if !cluster.is_whole() => {
            return failure("it is still listing nodes and pods").into_response();
        }
        Some(pod) => {
            let filtered = answers::filter(&cluster, &pod.claim, &names);
            cluster.refused.remove(&pod.id.uid);
            cluster.hopes.remove(&pod.id.uid);
            if filtered.fitting.is_empty() {
                cluster.hope(&pod, names.iter().copied(), Instant::now());
                cluster.refused.insert(pod.id.uid.clone(), (pod.id, pod.claim.need, Instant::now()));
            }
            filtered
        }
    };
    Json(FilterAnswer { node_names: fitting, failed_and_unresolvable_nodes: failed }).into_response()
}

async fn prioritize(State(extender): Shared, body: Bytes) -> Response {
    match read(&body) {
        Ok((Some(pod), names)) => {
            Json(answers::prioritize(&extender.cluster(), &pod.claim, extender.policy, &names))
                .into_response()
        }
        Ok((None, _)) => Json(json!([])).into_response(),
        Err(error) => (StatusCode::BAD_REQUEST, error).into_response(),
    }
}

async fn preempt(State(extender): Shared, Json(mut preemption): Json<Preemption>) -> Json<Preemption> {
    if let Some(pod) = preemption.pod.take().and_then(PodSummary::of) {
        answers::preempt(&mut extender.cluster(), &pod, &mut preemption.node_name_to_meta_victims);
    }
    Json(preemption)
}

async fn bind(State(extender): Shared, Json(order): Json<Order>) -> Json<Value> {
    let (result, binds) = (bind::bind(&extender, &order).await, &extender.metrics.binds);
    match &result {
        Ok(()) => binds.bound.inc(),
        Err(BindError::Api(_) | BindError::Timeout) => binds.failed.inc(),
        Err(_) => binds.refused.inc(),
    }
    result.map_or_else(failure, |()| Json(json!({})))
}

fn read(body: &[u8]) -> Result<(Option<PodSummary>, Vec<&str>), String> {
    let question: Question = serde_json::from_slice(body).map_err(|error| format!("bad request: {error}"))?;
    let names = question.node_names.ok_or("set nodeCacheCapable: true in the scheduler's configuration")?;
    Ok((PodSummary::of(question.pod), names))
}

fn failure(error: impl Display) -> Json<Value> {
    Json(json!({"Error": format!("gpuslice extender: {error}")}))
}

fn as_map<S: Serializer>(pairs: &[(&str, Rc<str>)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, reason)| (name, &**reason)))
}
