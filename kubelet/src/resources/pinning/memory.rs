//! The Static memory policy: from which NUMA nodes a container gets its memory and huge pages.
//!
//! The kernel does not say how a container's memory is split among its nodes. So nodes that serve a container together
//! form a group, and serve others only as that same group.

use std::collections::BTreeMap;

use coracle_base::id::PodUid;
use serde::{Deserialize, Serialize};

use super::hints::{self, Hint};
use super::request::{Unplaced, peak};
use super::topology::{Bytes, NodeSet, Topology};
use crate::config::Config;

/// Each pod's blocks are in the order in which its containers start.
pub type MemoryAssignments = BTreeMap<PodUid, Vec<Block>>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Block {
    pub container: String,
    pub is_init: bool,
    pub nodes: NodeSet,
    pub bytes: Bytes,
}

pub struct MemoryPolicy {
    /// What each single node has beyond its `reservedMemory`.
    pub allocatable: Vec<(NodeSet, Bytes)>,
}

fn amount(bytes: &Bytes, kind: &str) -> u64 {
    bytes.get(kind).copied().unwrap_or(0)
}

fn crosses_a_group(assigned: &MemoryAssignments, nodes: NodeSet) -> bool {
    assigned.values().flatten().any(|block| block.nodes != nodes && block.nodes.meets(nodes))
}

impl MemoryPolicy {
    pub fn new(config: &Config, topology: &Topology) -> Self {
        let mut allocatable = Vec::new();
        for node in &topology.nodes {
            let mut bytes = node.memory.clone();
            for (_, kind, reserved) in config.reserved_memory.0.iter().filter(|(id, ..)| *id == node.id) {
                bytes.insert(kind.clone(), amount(&bytes, kind).saturating_sub(reserved.whole().unsigned_abs()));
            }
            allocatable.push((NodeSet::of(node.id), bytes));
        }
        Self { allocatable }
    }

    pub fn capacity(&self, nodes: NodeSet, kind: &str) -> u64 {
        self.allocatable.iter().filter(|(node, _)| node.meets(nodes)).map(|(_, bytes)| amount(bytes, kind)).sum()
    }

    /// Where the pod `uid` could have `wanted` more.
    pub fn hints(&self, topology: &Topology, assigned: &MemoryAssignments, uid: &PodUid, wanted: &Bytes) -> Vec<Hint> {
        let used = |nodes: NodeSet, kind: &str| -> u64 {
            let by_pod = |(holder, blocks): (&PodUid, &Vec<Block>)| {
                let counted = blocks.iter().filter(|block| block.nodes == nodes && !(block.is_init && holder == uid));
                peak(&mut counted.map(|block| (block.is_init, amount(&block.bytes, kind))))
            };
            assigned.iter().map(by_pod).sum()
        };
        let fits_idle = |nodes| wanted.iter().all(|(kind, bytes)| *bytes <= self.capacity(nodes, kind));
        let fits = |nodes| {
            !crosses_a_group(assigned, nodes)
                && wanted
                    .iter()
                    .all(|(kind, bytes)| *bytes <= self.capacity(nodes, kind).saturating_sub(used(nodes, kind)))
        };
        hints::hints(topology, &fits_idle, &fits)
    }

    /// The narrowest set that has room and takes in the nodes of `affinity`.
    pub fn pick(
        &self,
        topology: &Topology,
        assigned: &MemoryAssignments,
        uid: &PodUid,
        wanted: &Bytes,
        affinity: Option<Hint>,
    ) -> Result<NodeSet, Unplaced> {
        let hints = self.hints(topology, assigned, uid, wanted);
        let found = hints.iter().find(|hint| affinity.is_none_or(|affinity| hint.nodes.contains(affinity.nodes)));
        let cause = match (found, affinity) {
            (Some(hint), Some(affinity))
                if hint.nodes != affinity.nodes && affinity.is_preferred && !hint.is_preferred =>
            {
                "failed to find the extended preferred hint"
            }
            (Some(hint), _) => return Ok(hint.nodes),
            (None, None) => "failed to get the default NUMA affinity, no NUMA nodes with enough memory is available",
            (None, Some(affinity)) if crosses_a_group(assigned, affinity.nodes) && !hints.is_empty() => {
                "preferred hint violates NUMA node allocation"
            }
            (None, Some(_)) => "failed to find NUMA nodes to extend the current topology hint",
        };
        Err(Unplaced::Shortage(format!("[memorymanager] {cause}")))
    }
}
