//! What the webhooks know of the cluster. It is followed by watches, so that no review waits for the API server.

use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem, Namespace, Node};
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::policy::Policy;
use super::stock::Stock;
use crate::controller::extender::Placed;
use crate::mirror::{Change, mirror};

/// Summaries of one kind, by namespace and name. There is none until the first list.
type Known<T> = watch::Sender<Option<BTreeMap<(String, String), T>>>;

pub struct Surroundings {
    pub placed: Placed,
    policies: Known<Policy>,
    ranges: Known<Vec<LimitRangeItem>>,
    nodes: Known<Option<Stock>>,
}

impl Surroundings {
    pub fn new(placed: Placed) -> Self {
        let (policies, ranges, nodes) = Default::default();
        Self { placed, policies, ranges, nodes }
    }

    /// Follows the cluster for ever.
    pub async fn follow(&self, client: &Client) {
        let stock = |node: PartialObjectMeta<Node>| Stock::of(node.metadata);
        let policy = |namespace: PartialObjectMeta<Namespace>| Policy::of(namespace.annotations());
        let items = |range: LimitRange| range.spec.map(|spec| spec.limits).unwrap_or_default();
        tokio::join!(
            keep("namespaces", client, &self.policies, policy),
            keep("LimitRanges", client, &self.ranges, items),
            keep("nodes' cards", client, &self.nodes, stock),
        );
    }

    pub async fn listed(&self) {
        drop(self.policies.subscribe().wait_for(Option::is_some).await);
        drop(self.ranges.subscribe().wait_for(Option::is_some).await);
        drop(self.nodes.subscribe().wait_for(Option::is_some).await);
    }

    pub fn with_nodes<T>(&self, read: impl FnOnce(&[&Stock]) -> T) -> T {
        read(&self.nodes.borrow().iter().flat_map(BTreeMap::values).flatten().collect::<Vec<_>>())
    }

    pub fn policy(&self, namespace: &str) -> Policy {
        let key = (String::new(), namespace.into());
        self.policies.borrow().as_ref().and_then(|all| all.get(&key)).cloned().unwrap_or_default()
    }

    pub fn ranges(&self, namespace: &str) -> Vec<LimitRangeItem> {
        let known = self.ranges.borrow();
        let from_here = known.iter().flat_map(|all| all.range((namespace.to_owned(), String::new())..));
        from_here
            .take_while(|((owner, _), _)| owner == namespace)
            .flat_map(|(_, items)| items.clone())
            .collect()
    }
}

async fn keep<K, T>(what: &str, client: &Client, known: &Known<T>, summarize: impl Fn(K) -> T)
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let named =
        |object: K| Some(((object.namespace().unwrap_or_default(), object.name_any()), summarize(object)));
    let apply = |change| {
        known.send_modify(|known| match change {
            Change::Set((name, summary)) => drop(known.get_or_insert_default().insert(name, summary)),
            Change::Remove((name, _)) => drop(known.get_or_insert_default().remove(&name)),
            Change::Replace(all) => *known = Some(all.into_iter().collect()),
        });
    };
    mirror(what, Api::all(client.clone()), Config::default(), named, apply).await;
}
