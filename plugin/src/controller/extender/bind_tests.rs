//! Binds against a stand-in API server, with watches that never show anything.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{Request, Response};
use kube::Client;
use serde_json::Value;

use super::super::fixtures::{SLICE, need, node, plan, pod, running};
use super::super::{Cluster, Leader, Metrics, Placed, Policy};
use super::*;

/// One node, `a`, with two cards of 30 slices.
struct World {
    pods: Vec<Value>,
    holder: &'static str,
    /// Anything but 201 leaves the pod unbound.
    binding_status: u16,
}

type Shared = Arc<Mutex<World>>;

impl World {
    fn answer(&mut self, path: &str, body: &[u8]) -> (u16, Value) {
        let failure = |code: u16| (code, json!({"status": "Failure", "code": code, "reason": "NotFound"}));
        match path.split('/').collect::<Vec<_>>()[..] {
            [.., "leases", "gpuslice"] => {
                (200, json!({"spec": {"holderIdentity": format!("{}_uuid", self.holder)}}))
            }
            [.., "nodes", "a"] => (200, node("a", &[30, 30])),
            [.., "pods"] => {
                let bound: Vec<_> = self.pods.iter().filter(|pod| pod["spec"]["nodeName"] == "a").collect();
                (200, json!({"metadata": {}, "items": bound}))
            }
            [.., "pods", name] => self.pod(name).map_or(failure(404), |pod| (200, pod.clone())),
            [.., name, "binding"] if self.binding_status == 201 => {
                let (binding, pod): (Value, _) =
                    (serde_json::from_slice(body).unwrap(), self.pod(name).unwrap());
                json_patch::merge(&mut pod["metadata"], &binding["metadata"]);
                pod["spec"]["nodeName"] = binding["target"]["name"].clone();
                (201, json!({}))
            }
            _ => failure(self.binding_status),
        }
    }

    fn pod(&mut self, name: &str) -> Option<&mut Value> {
        self.pods.iter_mut().find(|pod| pod["metadata"]["name"] == name)
    }
}

fn start(pods: Vec<Value>) -> (Extender, Shared) {
    let world = Arc::new(Mutex::new(World { pods, holder: "us", binding_status: 201 }));
    let served = world.clone();
    let service = tower::service_fn(move |request: Request<kube::client::Body>| {
        let world = served.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect_bytes().await.unwrap();
            let (status, answer) = world.lock().unwrap().answer(head.uri.path(), &body);
            tokio::task::yield_now().await;
            Ok::<_, Infallible>(
                Response::builder().status(status).body(Body::from(answer.to_string())).unwrap(),
            )
        }
    });
    let client = Client::new(service, "gpuslice");
    let extender = Extender {
        leader: Leader::new(&client, "gpuslice", "us"),
        policy: Policy::Pack,
        placed: Placed::of(Cluster::new(SLICE, None)),
        turns: Turns::default(),
        metrics: Metrics::new().unwrap(),
        client,
    };
    (extender, world)
}

async fn order(extender: &Extender, name: &str) -> Result<(), BindError> {
    let order = json!({"PodName": name, "PodNamespace": "team", "PodUID": name, "Node": "a"});
    bind(extender, &serde_json::from_value(order).unwrap()).await
}

fn planned(world: &Shared, name: &str) -> Option<Plan> {
    world.lock().unwrap().pod(name)?["metadata"]["annotations"][Plan::ANNOTATION].as_str()?.parse().ok()
}

#[tokio::test]
async fn a_new_leader_counts_bindings_that_its_watch_has_not_shown() {
    let (extender, world) =
        start(vec![running("earlier", 20, "a", &[1]), pod("p", need(16, 1)), pod("q", need(15, 1))]);
    order(&extender, "p").await.unwrap();
    assert_eq!(planned(&world, "p"), Some(plan(&[0])));
    let message = order(&extender, "q").await.unwrap_err().to_string();
    assert!(message.ends_with("needs 3840Mi on one card, and the largest room is 3584Mi"), "{message}");
}

#[tokio::test]
async fn binds_that_come_together_never_share_one_room() {
    let (extender, world) =
        start([("p", 20), ("q", 21), ("r", 22)].map(|(name, slices)| pod(name, need(slices, 1))).into());
    let results = tokio::join!(order(&extender, "p"), order(&extender, "q"), order(&extender, "r"));
    let mut plans: Vec<_> = ["p", "q", "r"].iter().filter_map(|name| planned(&world, name)).collect();
    plans.sort_by_key(Plan::to_string);
    assert_eq!(plans, [plan(&[0]), plan(&[1])], "{results:?}");
}

#[tokio::test]
async fn a_pod_is_not_bound_beside_an_unadmitted_one_of_equal_slices_and_other_cards() {
    let mut first = running("first", 8, "a", &[0]);
    first["status"] = json!({"phase": "Pending"});
    let (extender, world) = start(vec![first, pod("p", need(4, 2))]);
    assert!(matches!(order(&extender, "p").await, Err(BindError::Confusable)));
    world.lock().unwrap().pods[0] = running("first", 8, "a", &[0]);
    order(&extender, "p").await.unwrap();
    assert_eq!(planned(&world, "p"), Some(plan(&[0, 1])));
}

#[tokio::test]
async fn a_replica_that_lost_the_lease_binds_nothing() {
    let (extender, world) = start(vec![pod("p", need(4, 1))]);
    world.lock().unwrap().holder = "other";
    assert!(matches!(order(&extender, "p").await, Err(BindError::NotLeader)));
    assert_eq!(planned(&world, "p"), None);
}

#[tokio::test]
async fn a_pod_that_was_replaced_under_the_same_name_is_not_bound() {
    let (extender, world) = start(vec![pod("p", need(4, 1))]);
    world.lock().unwrap().pods[0]["metadata"]["uid"] = "another".into();
    assert!(matches!(order(&extender, "p").await, Err(BindError::NotWaiting)));
}

#[tokio::test]
async fn a_binding_of_unknown_outcome_keeps_its_room_and_a_rejected_one_does_not() {
    for (status, room_is_kept) in [(500, true), (409, false)] {
        let (extender, world) = start(vec![pod("p", need(30, 2)), pod("q", need(4, 1))]);
        world.lock().unwrap().binding_status = status;
        assert!(matches!(order(&extender, "p").await, Err(BindError::Api(_))));
        world.lock().unwrap().binding_status = 201;
        assert_eq!(order(&extender, "q").await.is_err(), room_is_kept, "{status}");
    }
}
