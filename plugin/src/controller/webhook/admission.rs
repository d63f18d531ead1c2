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
use super::{Injection, copy};
use crate::controller::metrics::{Metrics, timed};
use crate::controller::pod::Pod;

type Review = AdmissionReview<DynamicObject>;
/// Given a pod, and the one that it replaces if any, says what to change.
type Decide = fn(&Value, Option<&Value>, &Injection) -> Result<Patch, Refusal>;

pub fn routes(injection: Injection, metrics: &Metrics) -> Router {
    let route = |decide: Decide| {
        let admissions = metrics.admissions.clone();
        post(async move |State(injection): State<Arc<Injection>>, Json(review): Json<Review>| {
            let response = answer(review, decide, &injection);
            match (response.allowed, &response.patch) {
                (false, _) => admissions.refused.inc(),
                (true, None) => admissions.allowed.inc(),
                (true, Some(_)) => admissions.patched.inc(),
            }
            Json(response.into_review())
        })
    };
    Router::new()
        .route("/mutate", route(mutate))
        .route("/validate", route(validate))
        .route_layer(from_fn_with_state(metrics.webhook_seconds.clone(), timed))
        .route("/healthz", get(async || "ok"))
        .with_state(Arc::new(injection))
}

fn mutate(pod: &Value, _: Option<&Value>, injection: &Injection) -> Result<Patch, Refusal> {
    let mut annotated = pod.clone();
    copy::restore(&mut annotated, &Pod::deserialize(pod)?);
    Ok(json_patch::diff(pod, &inject(&annotated, injection)?))
}

fn validate(pod: &Value, old: Option<&Value>, injection: &Injection) -> Result<Patch, Refusal> {
    if let Some(old) = old {
        let (old, new) = (Pod::deserialize(old)?, Pod::deserialize(pod)?);
        if old.our_annotations().ne(new.our_annotations()) {
            return Err(Refusal::Changed);
        }
    } else {
        verify(pod, injection)?;
    }
    Ok(Patch::default())
}

fn answer(review: Review, decide: Decide, injection: &Injection) -> AdmissionResponse {
    let Ok(request): Result<AdmissionRequest<_>, _> = review.try_into() else {
        return AdmissionResponse::invalid("the review has no request");
    };
    let response = AdmissionResponse::from(&request);
    let Some(pod) = request.object else { return response.deny("the review has no pod") };
    match decide(&json!(pod), request.old_object.map(|old| json!(old)).as_ref(), injection) {
        Ok(patch) if patch.is_empty() => response,
        Ok(patch) => response.clone().with_patch(patch).unwrap_or_else(|error| response.deny(error)),
        Err(refusal) => response.deny(refusal),
    }
}
