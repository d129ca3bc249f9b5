//! The machine's NUMA nodes, sockets, caches and cores.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{BitAnd, BitOr};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coracle_base::quantity::Amount;
use serde::{Deserialize, Serialize};

use crate::config::cpu_list;
use crate::node::machine::{huge_page_pools, kibibytes, text};

/// How many sets of nodes are weighed. Up to ten nodes, that is all of them.
const MOST_CANDIDATES: usize = 1024;

pub type CpuSet = BTreeSet<u16>;
/// Bytes, by resource: `memory`, or a size of huge pages.
pub type Bytes = BTreeMap<String, u64>;

/// A set of NUMA nodes, with a bit for each ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeSet(pub(super) u64);

impl NodeSet {
    /// Empty for an ID that no node can have.
    pub fn of(id: i64) -> Self {
        Self(if (0..64).contains(&id) { 1 << id } else { 0 })
    }

    pub fn ids(self) -> impl Iterator<Item = i64> {
        (0..64).filter(move |id| self.0 >> id & 1 == 1)
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn contains(self, other: Self) -> bool {
        self & other == other
    }
}

impl BitAnd for NodeSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for NodeSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

pub struct NumaNode {
    pub id: i64,
    pub cpus: CpuSet,
    /// `memory` leaves the huge pages out.
    pub memory: Bytes,
    /// To each node, in the order of their IDs.
    pub distances: Vec<u32>,
}

pub struct Topology {
    /// In the order of their IDs.
    pub nodes: Vec<NumaNode>,
    /// The CPUs of each socket.
    pub sockets: Vec<CpuSet>,
    /// The CPUs that share each last-level cache.
    pub caches: Vec<CpuSet>,
    /// The threads of each core.
    pub cores: Vec<CpuSet>,
    /// The sets of nodes on which something may be placed, narrowest first. The last has all nodes.
    pub candidates: Vec<NodeSet>,
}

impl Topology {
    /// It blocks.
    pub fn read() -> Result<Self> {
        let system = Path::new("/sys/devices/system");
        let list = |path: &str| cpu_list(&text(system.join(path))).filter(|list| !list.is_empty());
        let online = list("cpu/online").context("cannot read /sys/devices/system/cpu/online")?;
        let groups = |file: &str, otherwise: &dyn Fn(u16) -> CpuSet| {
            let group = |cpu: &u16| &list(&format!("cpu/cpu{cpu}/{file}")).unwrap_or_else(|| otherwise(*cpu)) & &online;
            Vec::from_iter(online.iter().map(group).collect::<BTreeSet<_>>())
        };
        let cores = groups("topology/thread_siblings_list", &|cpu| [cpu].into());
        let sockets = groups("topology/core_siblings_list", &|_| online.clone());
        let socket_of = |cpu| sockets.iter().find(|socket| socket.contains(&cpu)).cloned().unwrap_or_default();
        let caches = groups("cache/index3/shared_cpu_list", &socket_of);

        let mut nodes = Vec::new();
        for id in list("node/online").unwrap_or_default() {
            ensure!(id < 64, "this machine has a NUMA node {id}, and the highest that can be used is 63");
            let folder = system.join(format!("node/node{id}"));
            let meminfo = text(folder.join("meminfo")).replace(&format!("Node {id} "), "");
            nodes.push(NumaNode {
                id: id.into(),
                cpus: &list(&format!("node/node{id}/cpulist")).unwrap_or_default() & &online,
                memory: memory(&meminfo, &folder.join("hugepages")),
                distances: text(folder.join("distance")).split(' ').filter_map(|far| far.parse().ok()).collect(),
            });
        }
        // A kernel that is built without NUMA lists no node.
        if nodes.is_empty() {
            let memory = memory(&text("/proc/meminfo"), Path::new("/sys/kernel/mm/hugepages"));
            nodes.push(NumaNode { id: 0, cpus: online, memory, distances: Vec::new() });
        }
        Ok(Self::new(nodes, sockets, caches, cores))
    }

    pub fn new(nodes: Vec<NumaNode>, sockets: Vec<CpuSet>, caches: Vec<CpuSet>, cores: Vec<CpuSet>) -> Self {
        let singles: Vec<_> = nodes.iter().map(|node| NodeSet::of(node.id)).collect();
        let mut candidates = Vec::new();
        let mut layer = singles.clone();
        while layer.len() > 1 && candidates.len() + layer.len() < MOST_CANDIDATES {
            layer.sort();
            candidates.extend(&layer);
            // Each wider set is made once, from the set that lacks its highest node.
            let widened = |set: NodeSet| singles.iter().filter(move |node| **node > set).map(move |node| set | *node);
            layer = layer.into_iter().flat_map(widened).collect();
        }
        candidates.push(singles.into_iter().fold(NodeSet::default(), BitOr::bitor));
        Self { nodes, sockets, caches, cores, candidates }
    }

    pub fn all_nodes(&self) -> NodeSet {
        self.candidates.last().copied().unwrap_or_default()
    }

    pub fn all_cpus(&self) -> CpuSet {
        self.cores.iter().flatten().copied().collect()
    }

    pub fn nodes_in(&self, set: NodeSet) -> impl Iterator<Item = &NumaNode> {
        self.nodes.iter().filter(move |node| set.meets(NodeSet::of(node.id)))
    }

    pub fn cpus_in(&self, set: NodeSet) -> CpuSet {
        self.nodes_in(set).flat_map(|node| &node.cpus).copied().collect()
    }

    /// The node of each of the CPUs.
    pub fn locate(&self, cpus: &CpuSet) -> Vec<NodeSet> {
        self.nodes.iter().flat_map(|node| node.cpus.intersection(cpus).map(|_| NodeSet::of(node.id))).collect()
    }

    /// The sum of the distances between all of the set's nodes.
    pub fn spread(&self, set: NodeSet) -> u32 {
        let pairs = self.nodes_in(set).flat_map(|from| self.nodes.iter().zip(&from.distances));
        pairs.filter(|(to, _)| set.meets(NodeSet::of(to.id))).map(|(_, distance)| distance).sum()
    }
}

fn memory(meminfo: &str, pools: &Path) -> Bytes {
    let named = |(size, total): (i64, i64)| {
        (format!("hugepages-{}", Amount::from_whole(size).binary().0), total.unsigned_abs())
    };
    let mut bytes: Bytes = huge_page_pools(pools).into_iter().map(named).collect();
    let plain = kibibytes(meminfo, "MemTotal:").unwrap_or(0).saturating_sub(bytes.values().sum());
    bytes.insert("memory".into(), plain);
    bytes
}
