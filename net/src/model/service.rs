//! A Service and its endpoints.

use std::net::IpAddr;
use std::sync::Arc;

use coracle_base::id::PodUid;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::pod::Protocol;

/// A Service with all of its slices. The parts are shared with whoever keeps them, so they take memory once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backends {
    pub service: Arc<Service>,
    pub slices: Vec<Arc<Slice>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    /// One for each family that the Service has.
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub balancer_ips: Vec<IpAddr>,
    /// Who may call `balancer_ips` and balancer ports. Empty means everyone.
    pub source_ranges: Vec<IpNet>,
    pub ports: Vec<ServicePort>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// For how long a client stays with the endpoint that it last got.
    pub affinity_seconds: Option<u32>,
    pub health_check_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServicePort {
    /// The slices' port of this name and protocol is its target.
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
    /// A port on every address of the host, where the host is its own load balancer.
    pub balancer_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

/// Endpoints that have the same ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub ports: Vec<super::NamedPort>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    /// With `terminating`, it makes the endpoint a last resort.
    pub serving: bool,
    pub terminating: bool,
    /// Whether it is on this node.
    pub local: bool,
    /// Whether its node hints name this node, if it has any.
    pub for_this_node: Option<bool>,
    /// Whether its zone hints name this node's zone, if it has any.
    pub for_this_zone: Option<bool>,
    /// Kept for local pods alone, whose addresses change with a reboot.
    pub pod: Option<Box<PodUid>>,
}

impl Endpoint {
    /// A pod of this node, without hints.
    pub fn local(address: IpAddr, ready: bool) -> Self {
        Self {
            address,
            ready,
            serving: ready,
            terminating: false,
            local: true,
            for_this_node: None,
            for_this_zone: None,
            pod: None,
        }
    }
}
