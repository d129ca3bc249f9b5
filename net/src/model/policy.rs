//! A NetworkPolicy, and what it needs to know of pods.

use std::collections::BTreeMap;
use std::net::IpAddr;

use coracle_base::id::PodUid;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::pod::Protocol;

/// Sorted by key. A map would take several times the memory, for each pod of the cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, String>", into = "BTreeMap<String, String>")]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.binary_search_by(|(other, _)| (**other).cmp(key)).ok().map(|at| &*self.0[at].1)
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        Self(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl From<Labels> for BTreeMap<String, String> {
    fn from(labels: Labels) -> Self {
        labels.0.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
    }
}

/// A pod that has a network of its own and has not ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    /// As the runtime knows it. It matters only for a pod of this node.
    pub uid: PodUid,
    pub labels: Labels,
    /// Empty for a pod of this node: the network knows what it gave.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<NamedPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedPort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// Among the pods of the policy's namespace.
    pub pods: Selector,
    /// None leaves the direction open, and an empty list closes it.
    pub ingress: Option<Vec<PolicyRule>>,
    pub egress: Option<Vec<PolicyRule>>,
}

/// Allows traffic that has one of the peers and one of the ports. An empty list means any.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PolicyRule {
    pub peers: Vec<Peer>,
    pub ports: Vec<PolicyPort>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Peer {
    /// Without `namespaces`, in the policy's own.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
    Block {
        range: IpNet,
        except: Vec<IpNet>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PolicyPort {
    Range {
        protocol: Protocol,
        first: u16,
        last: u16,
    },
    /// The destination pod's port of this name.
    Named {
        protocol: Protocol,
        name: String,
    },
}

/// Every requirement must hold, so an empty selector matches all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Requirement {
    In(String, Vec<String>),
    NotIn(String, Vec<String>),
    Exists(String),
    DoesNotExist(String),
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        let is_in = |key, values: &[String]| labels.get(key).is_some_and(|value| values.iter().any(|it| it == value));
        self.0.iter().all(|requirement| match requirement {
            Requirement::In(key, values) => is_in(key, values),
            Requirement::NotIn(key, values) => !is_in(key, values),
            Requirement::Exists(key) => labels.get(key).is_some(),
            Requirement::DoesNotExist(key) => labels.get(key).is_none(),
        })
    }
}
