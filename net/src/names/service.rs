//! What the name server knows of a Service.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::pod::Protocol;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub target: Target,
    /// The Service's ports. Each that has a name gets an SRV record.
    pub ports: Vec<Port>,
    /// The pods that are ready, or all of them under `publishNotReadyAddresses`.
    /// A Service with a cluster IP needs only those that have a `hostname`.
    pub endpoints: Vec<Endpoint>,
}

/// What the Service's own name stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    ClusterIps(Vec<IpAddr>),
    /// The addresses of its endpoints.
    Headless,
    ExternalName(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Empty for a port with no name.
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
}

/// One pod behind a Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub addresses: Vec<IpAddr>,
    /// The pod's `hostname`, if its `subdomain` is this Service's name.
    pub hostname: Option<String>,
    /// The Service's ports, with the numbers that this pod listens on. Only a headless Service needs them.
    pub ports: Vec<Port>,
}

impl Service {
    /// The addresses whose reverse look-up leads to this Service.
    pub(super) fn addresses(&self) -> Vec<IpAddr> {
        match &self.target {
            Target::ClusterIps(addresses) => addresses.clone(),
            Target::Headless => self.endpoints.iter().flat_map(|endpoint| &endpoint.addresses).copied().collect(),
            Target::ExternalName(_) => Vec::new(),
        }
    }
}
