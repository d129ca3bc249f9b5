//! The static CPU policy: which of the free CPUs a container gets for its own.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use coracle_base::quantity::Amount;

use super::request::Unplaced;
use super::topology::{CpuSet, NodeSet, Topology};
use crate::config::{Config, cpu_list, parse_bool};

#[derive(Default)]
pub struct CpuPolicy {
    /// All but the reserved CPUs.
    pub assignable: CpuSet,
    /// No pod runs on the reserved CPUs.
    pub strict: bool,
    pub whole_cores: bool,
    /// A container that needs several NUMA nodes gets as much of each.
    pub distributes: bool,
    pub prefers_one_cache: bool,
}

impl CpuPolicy {
    pub fn new(config: &Config, topology: &Topology) -> Result<Self> {
        let reserved = config.reserved_system_cpus.as_deref().and_then(cpu_list).unwrap_or_else(|| {
            let reservations = [&config.kube_reserved, &config.system_reserved];
            let count = reservations.iter().filter_map(|of| of.get("cpu")).copied().sum::<Amount>().whole();
            topology.cores.iter().flatten().take(count as usize).copied().collect()
        });
        ensure!(
            !reserved.is_empty(),
            "cpuManagerPolicy static needs reservedSystemCPUs, or cpu in kubeReserved or systemReserved"
        );
        let mut options = config.cpu_manager_policy_options.clone();
        let mut option = |name| options.remove(name).is_some_and(|value| parse_bool(&value) == Some(true));
        let policy = Self {
            assignable: &topology.all_cpus() - &reserved,
            strict: option("strict-cpu-reservation"),
            whole_cores: option("full-pcpus-only"),
            distributes: option("distribute-cpus-across-numa"),
            prefers_one_cache: option("prefer-align-cpus-by-uncorecache"),
        };
        for name in options.keys() {
            tracing::warn!("cpuManagerPolicyOptions.{name} is alpha and not implemented, and has no effect");
        }
        Ok(policy)
    }

    /// Those of the free CPUs that may be given out.
    pub fn usable(&self, topology: &Topology, free: CpuSet) -> CpuSet {
        if self.whole_cores { whole_cores(topology, &free) } else { free }
    }

    /// Takes as many as it can from the nodes of `affinity`.
    pub fn pick(
        &self,
        topology: &Topology,
        count: usize,
        usable: &CpuSet,
        affinity: Option<NodeSet>,
    ) -> Result<CpuSet, Unplaced> {
        let threads = topology.all_cpus().len() / topology.cores.len().max(1);
        let available = usable.len();
        let uneven = || Unplaced::Smt(format!("requested {count} cpus not multiple cpus per core = {threads}"));
        if self.whole_cores && !count.is_multiple_of(threads) {
            return Err(uneven());
        }
        if count > available {
            return Err(match self.whole_cores {
                true => Unplaced::Smt(format!(
                    "not enough free physical CPUs: available physical CPUs = {available}, requested CPUs = {count}, \
                     CPUs per core = {threads}"
                )),
                false => Unplaced::Shortage(format!(
                    "not enough cpus available to satisfy request: requested={count}, available={available}"
                )),
            });
        }
        let take = |count: usize, from: &CpuSet| {
            let step = if self.whole_cores { threads } else { 1 };
            let distributed = self.distributes.then(|| self.distribute(topology, count, from, step));
            distributed.flatten().unwrap_or_else(|| self.pack(topology, count, from))
        };
        let aligned = usable & &topology.cpus_in(affinity.unwrap_or_default());
        let mut picked = take(count.min(aligned.len()), &aligned);
        picked.extend(take(count - picked.len(), &(usable - &picked)));
        // Where cores differ in their threads, a count may pass the first check and still split one.
        if self.whole_cores && whole_cores(topology, &picked) != picked {
            return Err(uneven());
        }
        Ok(picked)
    }

    /// Whole sockets and NUMA nodes first, then whole cores, then threads. Each comes from where the least is free,
    /// which keeps large parts of the machine whole.
    fn pack(&self, topology: &Topology, count: usize, free: &CpuSet) -> CpuSet {
        let nodes: Vec<_> = topology.nodes.iter().map(|node| node.cpus.clone()).collect();
        let mut levels = [&nodes[..], &topology.sockets];
        if topology.sockets.len() < nodes.len() {
            levels.reverse();
        }
        let [outer, inner] = levels;
        let mut picking = Picking { missing: count, free: free.clone(), picked: CpuSet::new() };
        picking.take_whole(picking.parts(&[outer]), outer);
        picking.take_whole(picking.parts(&[outer, inner]), inner);
        if self.prefers_one_cache {
            let caches = [outer, inner, &topology.caches];
            picking.take_whole(picking.parts(&caches), &topology.caches);
            if let Some(cache) = picking.parts(&caches).into_iter().find(|cache| cache.len() >= picking.missing) {
                picking.free = cache;
            }
        }
        let by_core = [outer, inner, &topology.cores];
        let mut cores = picking.parts(&by_core);
        if self.whole_cores {
            // Cores with one thread are kept for making up the count.
            cores.sort_by_key(|core| Reverse(core.len()));
        }
        picking.take_whole(cores, &topology.cores);
        let threads = picking.parts(&by_core).into_iter().flatten().take(picking.missing);
        picking.picked.extend(threads);
        picking.picked
    }

    /// Even shares, in multiples of `step`, of the fewest nodes that can give them. Of those, it takes the nodes that
    /// leave the free CPUs most evenly spread.
    fn distribute(&self, topology: &Topology, count: usize, free: &CpuSet, step: usize) -> Option<CpuSet> {
        if count == 0 || !count.is_multiple_of(step) {
            return None;
        }
        let free: Vec<CpuSet> = topology.nodes.iter().map(|node| &node.cpus & free).collect();
        let left_by = |set: &NodeSet| {
            let members = || (0..free.len()).filter(|at| set.meets(NodeSet::of(topology.nodes[*at].id)));
            let share = Some(count / step / set.count() as usize * step).filter(|share| *share > 0)?;
            let mut left: Vec<usize> = free.iter().map(CpuSet::len).collect();
            for at in members() {
                left[at] = left[at].checked_sub(share)?;
            }
            for _ in 0..(count - share * set.count() as usize) / step {
                let roomiest = members().min_by_key(|at| Reverse(left[*at]))?;
                left[roomiest] = left[roomiest].checked_sub(step)?;
            }
            Some((set.count(), left))
        };
        let unevenness = |left: &[usize]| left.iter().map(|left| left * left).sum::<usize>();
        let choices = topology.candidates.iter().filter_map(left_by);
        let (_, left) = choices.min_by_key(|(nodes, left)| (*nodes, unevenness(left)))?;
        Some(free.iter().zip(left).flat_map(|(free, left)| self.pack(topology, free.len() - left, free)).collect())
    }
}

fn whole_cores(topology: &Topology, cpus: &CpuSet) -> CpuSet {
    topology.cores.iter().filter(|core| core.is_subset(cpus)).flatten().copied().collect()
}

struct Picking {
    missing: usize,
    free: CpuSet,
    picked: CpuSet,
}

impl Picking {
    /// The free CPUs, split by each level in turn, with the smaller parts first at each.
    fn parts(&self, levels: &[&[CpuSet]]) -> Vec<CpuSet> {
        let mut parts = vec![self.free.clone()];
        for level in levels {
            for part in std::mem::take(&mut parts) {
                let first = parts.len();
                parts.extend(level.iter().map(|group| group & &part).filter(|piece| !piece.is_empty()));
                parts[first..].sort_by_key(CpuSet::len);
            }
        }
        parts
    }

    /// Takes the parts that are a whole group of the level, while that many CPUs are missing.
    fn take_whole(&mut self, parts: Vec<CpuSet>, level: &[CpuSet]) {
        for part in parts {
            if part.len() <= self.missing && level.contains(&part) {
                self.missing -= part.len();
                self.free = &self.free - &part;
                self.picked.extend(part);
            }
        }
    }
}
