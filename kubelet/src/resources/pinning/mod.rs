//! The CPU, memory and topology managers: a Guaranteed container gets CPUs of its own, and memory from the NUMA nodes
//! that its CPUs and devices are near.
//!
//! `plan` makes the choice from `hints`, `cpus` and `memory`, which are pure. This file keeps what was chosen.

mod cpus;
mod hints;
mod memory;
mod metrics;
mod plan;
mod request;
#[cfg(test)]
mod tests;
mod topology;

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use self::cpus::CpuPolicy;
pub use self::hints::Supply;
use self::memory::{MemoryAssignments, MemoryPolicy};
use self::plan::{Assignments, CpuAssignments, Planner, Scope};
use self::request::requests_of;
pub use self::request::{Unplaced, peak};
pub use self::topology::NodeSet;
use self::topology::{Bytes, CpuSet, Topology};
use super::requests::{Qos, request};
use crate::config::{Config, CpuManagerPolicy, MemoryManagerPolicy, TopologyPolicy, TopologyScope};
use crate::saved_state::SavedState;
use crate::spec::PodExt;

const FORMAT: u32 = 1;
const UNSAVED: &str = "a restart may move containers to other CPUs or NUMA nodes";

/// Some of a pod's containers, by their places in [`PodExt::containers`].
pub type Containers = std::ops::Range<usize>;

/// Where a container may run, as the kernel lists it. An empty list sets no bounds.
#[derive(Default)]
pub struct Cpuset {
    pub cpus: String,
    /// The CPUs are the container's own.
    pub is_exclusive: bool,
    pub mems: String,
}

pub struct Pinning {
    /// None when all three policies are off.
    managers: Option<Box<Managers>>,
    changes: watch::Sender<()>,
}

struct Managers {
    planner: Planner,
    policy: TopologyPolicy,
    scope: TopologyScope,
    held: Mutex<Assignments>,
    /// The copies of `held` on disk, for the policies that are on.
    saved_cpus: Option<SavedState<CpuAssignments>>,
    saved_memory: Option<SavedState<MemoryAssignments>>,
}

impl Managers {
    fn held(&self) -> MutexGuard<'_, Assignments> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn place(
        &self,
        held: &mut Assignments,
        pod: &Pod,
        containers: Containers,
        devices: &[Supply],
        policy: TopologyPolicy,
    ) -> Result<Option<NodeSet>, Unplaced> {
        let requests = requests_of(pod);
        let earlier = &requests[..containers.start];
        let scope = Scope { uid: &pod.pod_uid(), earlier, requests: &requests[containers], devices, policy };
        let outcome = self.planner.place(held, &scope);
        let scope_name = if self.scope == TopologyScope::Pod { "pod" } else { "container" };
        metrics::count_placement(&self.planner, held, &scope, scope_name, &outcome);
        outcome.map_err(|failure| failure.cause)
    }

    /// Begins to write the files that are out of date, and those in which `holder` has an entry. That entry may have
    /// gone into another pod's write, which need not have ended.
    fn save(&self, holder: Option<&PodUid>) -> Vec<tokio::task::JoinHandle<()>> {
        let held = self.held();
        metrics::show_held(&self.planner, &held);
        let mut writes = Vec::new();
        if let Some(saved) = &self.saved_cpus
            && (*saved.lock() != held.cpus || holder.is_some_and(|uid| held.cpus.contains_key(uid)))
        {
            saved.lock().clone_from(&held.cpus);
            writes.push(saved.save_or_warn(UNSAVED));
        }
        if let Some(saved) = &self.saved_memory
            && (*saved.lock() != held.memory || holder.is_some_and(|uid| held.memory.contains_key(uid)))
        {
            saved.lock().clone_from(&held.memory);
            writes.push(saved.save_or_warn(UNSAVED));
        }
        writes
    }
}

impl Pinning {
    /// Reads the assignments in the folder `state`. It blocks.
    pub fn open(config: &Config, state: &Path) -> anyhow::Result<Self> {
        let pins_cpus = config.cpu_manager_policy == CpuManagerPolicy::Static;
        let pins_memory = config.memory_manager_policy == MemoryManagerPolicy::Static;
        let policy = config.topology_manager_policy;
        if !pins_cpus && !pins_memory && policy == TopologyPolicy::None {
            return Ok(Self { managers: None, changes: <_>::default() });
        }
        let topology = Topology::read()?;
        let cpus = pins_cpus.then(|| CpuPolicy::new(config, &topology)).transpose()?;
        let memory = pins_memory.then(|| MemoryPolicy::new(config, &topology));
        let saved_cpus = pins_cpus.then(|| SavedState::<CpuAssignments>::load(state.join("cpus.json"), FORMAT));
        let saved_memory =
            pins_memory.then(|| SavedState::<MemoryAssignments>::load(state.join("memory.json"), FORMAT));

        // A pod that held what the machine no longer offers is placed anew.
        let mut held = Assignments::default();
        if let (Some(policy), Some(saved)) = (&cpus, &saved_cpus) {
            held.cpus = saved.lock().clone();
            held.cpus.retain(|_, containers| containers.values().all(|cpus| cpus.is_subset(&policy.assignable)));
        }
        if let Some(saved) = &saved_memory {
            held.memory = saved.lock().clone();
            held.memory.retain(|_, blocks| blocks.iter().all(|block| topology.candidates.contains(&block.nodes)));
        }
        let planner = Planner { topology, cpus, memory, prefers_closest: config.prefers_closest_numa_nodes() };
        metrics::start(&planner, policy);
        metrics::show_held(&planner, &held);
        let scope = config.topology_manager_scope;
        let managers = Managers { planner, policy, scope, held: Mutex::new(held), saved_cpus, saved_memory };
        Ok(Self { managers: Some(Box::new(managers)), changes: <_>::default() })
    }

    pub fn is_on(&self) -> bool {
        self.managers.is_some()
    }

    /// Whether a topology policy is on.
    pub fn aligns(&self) -> bool {
        self.managers.as_ref().is_some_and(|managers| managers.policy != TopologyPolicy::None)
    }

    /// Changes when what pods hold does, and with it the CPUs that are left for sharing.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Whether a container of the pod has CPUs of its own.
    pub fn has_exclusive(&self, uid: &PodUid) -> bool {
        self.managers.as_ref().is_some_and(|managers| managers.held().cpus.contains_key(uid))
    }

    /// The CPUs that are a container's own.
    pub fn exclusive_cpus(&self, uid: &PodUid, container: &str) -> Option<CpuSet> {
        self.managers.as_ref()?.held().cpus_of(uid, container).cloned()
    }

    /// The CPUs that containers can be given for their own.
    pub fn assignable_cpus(&self) -> Option<&CpuSet> {
        Some(&self.managers.as_ref()?.planner.cpus.as_ref()?.assignable)
    }

    /// The memory that is set aside for a container.
    pub fn memory(&self, uid: &PodUid, container: &str) -> Option<(NodeSet, Bytes)> {
        self.managers.as_ref()?.held().memory_of(uid, container).map(|block| (block.nodes, block.bytes.clone()))
    }

    /// The memory that each NUMA node can set aside.
    pub fn assignable_memory(&self) -> Option<&[(NodeSet, Bytes)]> {
        Some(&self.managers.as_ref()?.planner.memory.as_ref()?.allocatable)
    }

    pub fn cpuset(&self, uid: &PodUid, container: &str) -> Cpuset {
        let Some(managers) = &self.managers else { return Cpuset::default() };
        let held = managers.held();
        let own = held.cpus_of(uid, container);
        let shared = |policy: &CpuPolicy| {
            let pool = if policy.strict { policy.assignable.clone() } else { managers.planner.topology.all_cpus() };
            &pool - &held.taken_cpus()
        };
        let cpus = own.cloned().or_else(|| managers.planner.cpus.as_ref().map(shared)).unwrap_or_default();
        let nodes = held.memory_of(uid, container).map(|block| block.nodes).unwrap_or_default();
        Cpuset {
            cpus: cpus.iter().map(u16::to_string).collect::<Vec<_>>().join(","),
            is_exclusive: own.is_some(),
            mems: nodes.ids().map(|id| id.to_string()).collect::<Vec<_>>().join(","),
        }
    }

    /// The pod's containers, in the groups that are placed together.
    pub fn scopes(&self, pod: &Pod) -> Vec<Containers> {
        let count = pod.containers().count();
        let is_each_alone =
            self.aligns() && self.managers.as_ref().is_some_and(|managers| managers.scope == TopologyScope::Container);
        let size = if is_each_alone { 1 } else { count.max(1) };
        (0..count).step_by(size).map(|first| first..first + size).collect()
    }

    /// Sets CPUs and memory aside for the containers that lack them, and returns the nodes for their devices.
    /// A pod that is not new gets the best that is left, whatever the policy. [`Pinning::commit`] must follow.
    pub fn assign(
        &self,
        pod: &Pod,
        containers: Containers,
        devices: &[Supply],
        is_new: bool,
    ) -> Result<Option<NodeSet>, Unplaced> {
        let Some(managers) = &self.managers else { return Ok(None) };
        let policy = if is_new || !self.aligns() { managers.policy } else { TopologyPolicy::BestEffort };
        let mut held = managers.held();
        let had = held.memory.get(&pod.pod_uid()).map_or(0, Vec::len);
        let placed = managers.place(&mut held, pod, containers, devices, policy);
        if let Some(blocks) = held.memory.get_mut(&pod.pod_uid()).filter(|_| policy != managers.policy) {
            // Memory that spans nodes would bar each of them to every new pod that the policy holds to one.
            let added = blocks.split_off(had);
            blocks.extend(added.into_iter().filter(|block| block.nodes.count() == 1));
        }
        placed
    }

    /// What [`Pinning::assign`] would say to a new pod. Nothing is set aside.
    pub fn rehearse(&self, pod: &Pod, devices: &dyn Fn(Containers) -> Vec<Supply>) -> Result<(), Unplaced> {
        let Some(managers) = &self.managers else { return Ok(()) };
        let mut held = managers.held().clone();
        for containers in self.scopes(pod) {
            managers.place(&mut held, pod, containers.clone(), &devices(containers), managers.policy)?;
        }
        Ok(())
    }

    /// Stores what was assigned, and moves the other containers off those CPUs.
    pub async fn commit(&self, new_pod: Option<&PodUid>) {
        let writes = self.managers.as_ref().map(|managers| managers.save(new_pod)).unwrap_or_default();
        if !writes.is_empty() {
            self.changes.send_replace(());
        }
        for write in writes {
            // The task only logs, so it has no result.
            let _ = write.await;
        }
    }

    pub fn count_admission(&self, took: Duration, is_refused: bool) {
        if self.aligns() {
            metrics::count_admission(took, is_refused);
        }
    }

    /// Why a running pod cannot change from the sizes of `granted` to those of `wanted`.
    pub fn resize_obstacle(&self, granted: &Pod, wanted: &Pod) -> Option<String> {
        let planner = &self.managers.as_ref().filter(|_| Qos::of(wanted) == Qos::Guaranteed)?.planner;
        let changes = |name| {
            let mut pairs = granted.containers().zip(wanted.containers());
            pairs.any(|(old, new)| request(&old.resources, name) != request(&new.resources, name))
        };
        let manager = if planner.cpus.is_some() && changes("cpu") {
            "CPU Manager policy \"static\""
        } else if planner.memory.is_some() && changes("memory") {
            "Memory Manager policy \"Static\""
        } else {
            return None;
        };
        Some(format!("Resize is infeasible for Guaranteed Pods alongside {manager}"))
    }

    /// The UIDs of the pods that have CPUs or memory set aside.
    pub fn holders(&self) -> Vec<PodUid> {
        let Some(managers) = &self.managers else { return Vec::new() };
        let held = managers.held();
        held.cpus.keys().chain(held.memory.keys()).cloned().collect()
    }

    /// Frees the CPUs and memory of the pods that are not to be kept.
    pub fn retain(&self, keep: impl Fn(&PodUid) -> bool) {
        let Some(managers) = &self.managers else { return };
        let mut held = managers.held();
        let freed_cpus = held.cpus.extract_if(.., |uid, _| !keep(uid)).count();
        let freed_memory = held.memory.extract_if(.., |uid, _| !keep(uid)).count();
        drop(held);
        if freed_cpus + freed_memory > 0 {
            managers.save(None);
            self.changes.send_replace(());
        }
    }
}
