//! What a container asks to have pinned, and why it may not get it.

use k8s_openapi::api::core::v1::Pod;

use super::topology::Bytes;
use crate::resources::requests::{Qos, request};
use crate::spec::{PodExt, Role};

#[derive(Clone, Default)]
pub struct Request {
    pub container: String,
    /// It has ended by the time the later containers start, so they can have what it had.
    pub is_init: bool,
    /// Zero for a container that shares CPUs.
    pub cpus: usize,
    /// Empty for a container whose memory may come from anywhere.
    pub memory: Bytes,
}

/// The messages are upstream's.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unplaced {
    #[error("Resources cannot be allocated with Topology locality")]
    Affinity,
    #[error("SMT Alignment Error: {0}")]
    Smt(String),
    #[error("{0}")]
    Shortage(String),
}

/// One for each container, in the order of starting. Only Guaranteed pods without requests of their own are pinned.
pub fn requests_of(pod: &Pod) -> Vec<Request> {
    let own = &pod.spec().resources;
    let has_own = ["cpu", "memory"].iter().any(|name| request(own, name).milli() > 0);
    let is_pinned = Qos::of(pod) == Qos::Guaranteed && !has_own;
    let mut requests = Vec::new();
    for (member, container) in pod.members().iter().zip(pod.containers()) {
        let resources = if is_pinned { &container.resources } else { &None };
        let milli = request(resources, "cpu").milli().max(0) as usize;
        let names = resources.iter().flat_map(|of| of.requests.iter().flatten()).map(|(name, _)| name);
        let kinds = names.filter(|name| *name == "memory" || name.starts_with("hugepages-"));
        requests.push(Request {
            container: container.name.clone(),
            is_init: member.role == Role::Init,
            cpus: if milli.is_multiple_of(1000) { milli / 1000 } else { 0 },
            memory: kinds.map(|name| (name.clone(), request(resources, name).whole().unsigned_abs())).collect(),
        });
    }
    requests
}

/// The most that is needed at once by containers that start in this order, each given as (is init, amount).
pub fn peak(amounts: &mut dyn Iterator<Item = (bool, u64)>) -> u64 {
    let mut lasting = 0u64;
    let mut most = 0;
    for (is_init, amount) in amounts {
        let meanwhile = lasting.saturating_add(amount);
        most = most.max(meanwhile);
        if !is_init {
            lasting = meanwhile;
        }
    }
    most
}
