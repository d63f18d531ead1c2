//! Answers the API server's admission reviews.

use std::sync::Arc;

use axum::extract::State;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use axum::{Json, Router};
use json_patch::Patch;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use serde::Deserialize;
use serde_json::{Value, json};

use super::inject::{inject, verify};
use super::refusal::Refusal;
use super::translate::{self, Context};
use super::{Injection, Surroundings, copy, fit, terms};
use crate::controller::metrics::{Metrics, timed};
use crate::controller::pod::Pod;

type Review = AdmissionReview<DynamicObject>;
type Decide = fn(&Case) -> Result<Consent, Refusal>;

enum Consent {
    Patch(Patch),
    /// The pod stays as it is, and `kubectl` prints these.
    Warnings(Vec<String>),
}

struct Case<'a> {
    pod: &'a Value,
    /// The pod that it replaces, if any.
    old: Option<&'a Value>,
    namespace: &'a str,
    injection: &'a Injection,
    surroundings: &'a Surroundings,
}

pub fn routes(injection: Injection, surroundings: &Arc<Surroundings>, metrics: &Metrics) -> Router {
    let route = |decide: Decide| {
        let (admissions, surroundings) = (metrics.admissions.clone(), surroundings.clone());
        post(async move |State(injection): State<Arc<Injection>>, Json(review): Json<Review>| {
            let response = answer(review, decide, &injection, &surroundings);
            match (response.allowed, &response.patch) {
                (false, _) => admissions.refused.inc(),
                (true, None) => admissions.allowed.inc(),
                (true, Some(_)) => admissions.patched.inc(),
            }
            Json(response.into_review())
        })
    };
    Router::new()
        .route("/translate", route(translate))
        .route("/mutate", route(mutate))
        .route("/validate", route(validate))
        .route_layer(from_fn_with_state(metrics.webhook_seconds.clone(), timed))
        .route("/healthz", get(async || "ok"))
        .with_state(Arc::new(injection))
}

fn translate(&Case { pod, namespace, injection, surroundings, .. }: &Case) -> Result<Consent, Refusal> {
    let (options, slice_size) = (&injection.translation, injection.slice_size);
    let default = surroundings.policy(namespace).default_memory()?;
    let patched = surroundings
        .with_nodes(|nodes| translate::translate(pod, &Context { options, slice_size, default, nodes }))?;
    Ok(Consent::Patch(json_patch::diff(pod, &patched)))
}

fn mutate(&Case { pod, namespace, injection, surroundings, .. }: &Case) -> Result<Consent, Refusal> {
    let (mut annotated, read) = (pod.clone(), Pod::deserialize(pod)?);
    copy::restore(&mut annotated, &read);
    surroundings.policy(namespace).complete(&mut annotated, &injection.defaults)?;
    let mut patched = inject(&annotated, injection)?;
    fit::fit(&mut patched, &read, &surroundings.ranges(namespace));
    Ok(Consent::Patch(json_patch::diff(pod, &patched)))
}

fn validate(case: &Case) -> Result<Consent, Refusal> {
    let (pod, old) = (Pod::deserialize(case.pod)?, case.old.map(Pod::deserialize).transpose()?);
    match &old {
        Some(old) => terms::check_edit(old, &pod)?,
        None => verify(case.pod, case.injection)?,
    }
    let Some(settings) = pod.metadata.settings()? else { return Ok(Consent::Warnings(Vec::new())) };
    let old = old.and_then(|old| old.metadata.settings().ok()?);
    let policy = case.surroundings.policy(case.namespace);
    policy.check(&settings, old.as_ref(), &case.injection.defaults)?;
    let had = old.and_then(|old| old.terms.memory_limit);
    if let Some(limit) = settings.terms.memory_limit.filter(|limit| Some(*limit) > had) {
        case.surroundings.with_nodes(|nodes| terms::check_size(&settings, &pod.spec, nodes))?;
        case.surroundings.placed.check_limit(&pod.spec.node_name, &pod.metadata.uid, limit)?;
    }
    Ok(Consent::Warnings(policy.warnings().chain(terms::warnings(&settings, &pod.spec)).collect()))
}

fn answer(
    review: Review,
    decide: Decide,
    injection: &Injection,
    surroundings: &Surroundings,
) -> AdmissionResponse {
    let Ok(request): Result<AdmissionRequest<_>, _> = review.try_into() else {
        return AdmissionResponse::invalid("the review has no request");
    };
    let mut response = AdmissionResponse::from(&request);
    let Some(pod) = request.object else { return response.deny("the review has no pod") };
    let (old, namespace) = (request.old_object.map(|old| json!(old)), request.namespace.unwrap_or_default());
    match decide(&Case {
        pod: &json!(pod),
        old: old.as_ref(),
        namespace: &namespace,
        injection,
        surroundings,
    }) {
        Ok(Consent::Warnings(warnings)) => {
            response.warnings = Some(warnings).filter(|warnings| !warnings.is_empty());
            response
        }
        Ok(Consent::Patch(patch)) if patch.is_empty() => response,
        Ok(Consent::Patch(patch)) => {
            response.clone().with_patch(patch).unwrap_or_else(|error| response.deny(error))
        }
        Err(refusal) => response.deny(refusal),
    }
}
