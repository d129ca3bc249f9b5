//! Upstream's series for the CPU, memory and topology managers. Each appears once its manager is turned on.

use std::time::Duration;

use super::plan::{Assignments, Failure, Manager, Planner, Scope};
use super::topology::NodeSet;
use crate::config::TopologyPolicy;
use crate::series::*;

const PHYSICAL_CPU: [&str; 2] = ["physical_cpu", "container"];
const UNCORE_CACHE: [&str; 2] = ["uncore_cache", "container"];

pub fn start(planner: &Planner, policy: TopologyPolicy) {
    if planner.cpus.is_some() {
        CPU_PINNING_REQUESTS.add(&[], 0);
        CPU_PINNING_ERRORS.add(&[], 0);
        ALIGNED.add(&PHYSICAL_CPU, 0);
        ALIGNED.add(&UNCORE_CACHE, 0);
        NOT_ALIGNED.add(&PHYSICAL_CPU, 0);
    }
    if planner.memory.is_some() {
        MEMORY_PINNING_REQUESTS.add(&[], 0);
        MEMORY_PINNING_ERRORS.add(&[], 0);
    }
    if policy != TopologyPolicy::None {
        TOPOLOGY_REQUESTS.add(&[], 0);
        TOPOLOGY_ERRORS.add(&[], 0);
        for scope in ["container", "pod"] {
            ALIGNED.add(&["numa_node", scope], 0);
            NOT_ALIGNED.add(&["numa_node", scope], 0);
        }
    }
}

pub fn show_held(planner: &Planner, held: &Assignments) {
    let Some(policy) = &planner.cpus else { return };
    let taken = held.taken_cpus();
    EXCLUSIVE_CPUS.set(&[], taken.len() as f64);
    SHARED_POOL.set(&[], (&policy.assignable - &taken).len() as f64 * 1000.0);
    for node in &planner.topology.nodes {
        CPUS_PER_NODE.set(&[&node.id.to_string()], (&node.cpus & &taken).len() as f64);
    }
}

/// `scope_name` is `container` or `pod`.
pub fn count_placement(
    planner: &Planner,
    held: &Assignments,
    scope: &Scope,
    scope_name: &str,
    outcome: &Result<Option<NodeSet>, Failure>,
) {
    let whole_cores = u64::from(planner.cpus.as_ref().is_some_and(|policy| policy.whole_cores));
    for request in scope.requests {
        if let Some(cpus) = held.cpus_of(scope.uid, &request.container) {
            CPU_PINNING_REQUESTS.count(&[]);
            ALIGNED.add(&PHYSICAL_CPU, whole_cores);
            ALIGNED.add(&UNCORE_CACHE, planner.topology.caches.iter().any(|cache| cpus.is_subset(cache)).into());
        }
        if held.memory_of(scope.uid, &request.container).is_some() {
            MEMORY_PINNING_REQUESTS.count(&[]);
        }
    }
    match outcome.as_ref().map_err(|failure| failure.manager) {
        Err(Some(Manager::Cpu)) => {
            CPU_PINNING_REQUESTS.count(&[]);
            CPU_PINNING_ERRORS.count(&[]);
            NOT_ALIGNED.add(&PHYSICAL_CPU, whole_cores);
        }
        Err(Some(Manager::Memory)) => {
            MEMORY_PINNING_REQUESTS.count(&[]);
            MEMORY_PINNING_ERRORS.count(&[]);
        }
        _ if scope.policy != TopologyPolicy::SingleNode => {}
        Err(None) => NOT_ALIGNED.count(&["numa_node", scope_name]),
        Ok(_) => ALIGNED.count(&["numa_node", scope_name]),
    }
}

pub fn count_admission(took: Duration, is_refused: bool) {
    TOPOLOGY_REQUESTS.count(&[]);
    TOPOLOGY_ERRORS.add(&[], is_refused.into());
    // A histogram counts seconds, and this series has milliseconds.
    TOPOLOGY_DURATION.observe(&[], took * 1000);
}
