//! What the network is told of Services and policies. A cluster's watches and a lone box's files fill in the same types.

mod policy;
mod service;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::policy::{Labels, NamedPort, Peer, Pod, Policy, PolicyPort, PolicyRule, Requirement, Selector};
pub use self::service::{Backends, Endpoint, Service, ServicePort, Slice, TrafficPolicy};

/// An object of a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Name(std::sync::Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
