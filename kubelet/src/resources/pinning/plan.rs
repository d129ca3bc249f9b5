//! The choice of NUMA nodes, CPUs and memory, as a pure function of the machine and of what is held.

use std::collections::BTreeMap;

use coracle_base::id::PodUid;

use super::cpus::CpuPolicy;
use super::hints::{self, Hint, Supply};
use super::memory::{Block, MemoryAssignments, MemoryPolicy};
use super::request::{Request, Unplaced, peak};
use super::topology::{Bytes, CpuSet, NodeSet, Topology};
use crate::config::TopologyPolicy;

/// By pod UID and container name.
pub type CpuAssignments = BTreeMap<PodUid, BTreeMap<String, CpuSet>>;

#[derive(Clone, Default, PartialEq)]
pub struct Assignments {
    pub cpus: CpuAssignments,
    pub memory: MemoryAssignments,
}

pub struct Planner {
    pub topology: Topology,
    pub cpus: Option<CpuPolicy>,
    pub memory: Option<MemoryPolicy>,
    pub prefers_closest: bool,
}

/// Containers that are aligned together: one, or all of a pod.
pub struct Scope<'a> {
    pub uid: &'a PodUid,
    /// The pod's containers that start before these.
    pub earlier: &'a [Request],
    pub requests: &'a [Request],
    /// Those of their devices that say which nodes they are near.
    pub devices: &'a [Supply],
    pub policy: TopologyPolicy,
}

/// The manager that refused, where it was not the topology manager.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manager {
    Cpu,
    Memory,
}

#[derive(Debug, PartialEq)]
pub struct Failure {
    pub manager: Option<Manager>,
    pub cause: Unplaced,
}

const UNALIGNED: Failure = Failure { manager: None, cause: Unplaced::Affinity };

impl Assignments {
    pub fn taken_cpus(&self) -> CpuSet {
        self.cpus.values().flat_map(BTreeMap::values).flatten().copied().collect()
    }

    pub fn cpus_of(&self, uid: &PodUid, container: &str) -> Option<&CpuSet> {
        self.cpus.get(uid)?.get(container)
    }

    pub fn memory_of(&self, uid: &PodUid, container: &str) -> Option<&Block> {
        self.memory.get(uid)?.iter().find(|block| block.container == container)
    }

    /// The CPUs that the init containers among `earlier` leave to the next container.
    fn reusable_cpus(&self, uid: &PodUid, earlier: &[Request]) -> CpuSet {
        let mut left = CpuSet::new();
        let mut lasting = CpuSet::new();
        for (container, cpus) in self.cpus.get(uid).into_iter().flatten() {
            let has_ended = earlier.iter().any(|request| request.is_init && request.container == *container);
            if has_ended { &mut left } else { &mut lasting }.extend(cpus);
        }
        &left - &lasting
    }
}

impl Planner {
    /// Adds to `held` what the containers lack, and returns the nodes from which their devices are to come.
    /// After a failure, `held` may have a part of it.
    pub fn place(&self, held: &mut Assignments, scope: &Scope) -> Result<Option<NodeSet>, Failure> {
        let aligns = scope.policy != TopologyPolicy::None;
        let memory_hints = aligns.then(|| self.memory_hints(held, scope)).flatten();
        // As upstream, memory that fits nowhere is left for the memory manager to refuse in its own words.
        let fits_nowhere = memory_hints.as_ref().is_some_and(Vec::is_empty);
        let mut affinity = None;
        if aligns {
            let cpus = self.cpu_supply(held, scope);
            let mut lists: Vec<_> = scope.devices.iter().chain(&cpus).map(|of| of.hints(&self.topology)).collect();
            lists.extend(memory_hints.filter(|_| !fits_nowhere));
            affinity = self.merge(&lists, scope.policy)?;
        }
        let mut earlier = scope.earlier.to_vec();
        for request in scope.requests {
            self.place_cpus(held, scope.uid, &earlier, request, affinity.map(|hint| hint.nodes))
                .map_err(|cause| Failure { manager: Some(Manager::Cpu), cause })?;
            self.place_memory(held, scope.uid, request, affinity)
                .map_err(|cause| Failure { manager: Some(Manager::Memory), cause })?;
            earlier.push(request.clone());
        }
        // Each container has found room, but not where the others did.
        if fits_nowhere && scope.policy != TopologyPolicy::BestEffort {
            return Err(UNALIGNED);
        }
        Ok(affinity.map(|hint| hint.nodes))
    }

    fn merge(&self, lists: &[Vec<Hint>], policy: TopologyPolicy) -> Result<Option<Hint>, Failure> {
        let topology = &self.topology;
        match (policy, hints::preferred(topology, lists, self.prefers_closest)) {
            (TopologyPolicy::SingleNode, Some(nodes)) if nodes.count() > 1 && !lists.is_empty() => Err(UNALIGNED),
            (TopologyPolicy::SingleNode, Some(nodes)) if nodes == topology.all_nodes() => Ok(None),
            (_, Some(nodes)) => Ok(Some(Hint { nodes, is_preferred: true })),
            (TopologyPolicy::BestEffort, None) => {
                Ok(Some(Hint { nodes: hints::compromise(topology, lists, self.prefers_closest), is_preferred: false }))
            }
            (_, None) => Err(UNALIGNED),
        }
    }

    fn cpu_supply(&self, held: &Assignments, scope: &Scope) -> Option<Supply> {
        let policy = self.cpus.as_ref()?;
        let wanted = peak(&mut scope.requests.iter().map(|request| (request.is_init, request.cpus as u64)));
        let mut own = held.reusable_cpus(scope.uid, scope.earlier);
        own.extend(scope.requests.iter().filter_map(|request| held.cpus_of(scope.uid, &request.container)).flatten());
        (wanted > 0).then(|| Supply {
            wanted: wanted as usize,
            all: self.topology.locate(&self.topology.all_cpus()),
            free: self.topology.locate(&policy.usable(&self.topology, &policy.assignable - &held.taken_cpus())),
            own: self.topology.locate(&own),
        })
    }

    fn memory_hints(&self, held: &Assignments, scope: &Scope) -> Option<Vec<Hint>> {
        let policy = self.memory.as_ref()?;
        if let Some(block) = scope.requests.iter().find_map(|request| held.memory_of(scope.uid, &request.container)) {
            return Some(vec![Hint { nodes: block.nodes, is_preferred: true }]);
        }
        let mut wanted = Bytes::new();
        for kind in scope.requests.iter().flat_map(|request| request.memory.keys()) {
            let asked = |request: &Request| (request.is_init, request.memory.get(kind).copied().unwrap_or(0));
            wanted.entry(kind.clone()).or_insert_with(|| peak(&mut scope.requests.iter().map(asked)));
        }
        (!wanted.is_empty()).then(|| policy.hints(&self.topology, &held.memory, scope.uid, &wanted))
    }

    fn place_cpus(
        &self,
        held: &mut Assignments,
        uid: &PodUid,
        earlier: &[Request],
        request: &Request,
        affinity: Option<NodeSet>,
    ) -> Result<(), Unplaced> {
        let lacks = request.cpus > 0 && held.cpus_of(uid, &request.container).is_none();
        let Some(policy) = self.cpus.as_ref().filter(|_| lacks) else { return Ok(()) };
        let shared = &policy.assignable - &held.taken_cpus();
        let usable = policy.usable(&self.topology, &shared | &held.reusable_cpus(uid, earlier));
        let cpus = policy.pick(&self.topology, request.cpus, &usable, affinity)?;
        if policy.strict && shared.is_subset(&cpus) {
            return Err(Unplaced::Shortage("no CPU would be left for the other containers".into()));
        }
        held.cpus.entry(uid.clone()).or_default().insert(request.container.clone(), cpus);
        Ok(())
    }

    fn place_memory(
        &self,
        held: &mut Assignments,
        uid: &PodUid,
        request: &Request,
        affinity: Option<Hint>,
    ) -> Result<(), Unplaced> {
        let lacks = !request.memory.is_empty() && held.memory_of(uid, &request.container).is_none();
        let Some(policy) = self.memory.as_ref().filter(|_| lacks) else { return Ok(()) };
        let block = Block {
            container: request.container.clone(),
            is_init: request.is_init,
            nodes: policy.pick(&self.topology, &held.memory, uid, &request.memory, affinity)?,
            bytes: request.memory.clone(),
        };
        held.memory.entry(uid.clone()).or_default().push(block);
        Ok(())
    }
}
