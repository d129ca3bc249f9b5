//! The settings of the memory and topology managers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use coracle_base::quantity::Amount;
use serde_json::{Value, json};

use super::table::Config;
use super::value::{MemoryManagerPolicy, Setting, TopologyPolicy, parse_bool};

const CLOSEST: &str = "prefer-closest-numa-nodes";
const MOST_NODES: &str = "max-allowable-numa-nodes";
const DEFAULT_MOST_NODES: usize = 8;

/// What pods may not have: a NUMA node's ID, `memory` or a size of huge pages, and how much.
#[derive(Clone, Debug, PartialEq)]
pub struct ReservedMemory(pub Vec<(i64, String, Amount)>);

impl Setting for ReservedMemory {
    fn read(value: &Value) -> Result<Self, String> {
        let mut all = Vec::new();
        for entry in Vec::<Value>::read(value)? {
            if !entry.is_object() {
                return Err(format!("expected numaNode and limits, found {entry}"));
            }
            let node = Option::<u32>::read(&entry["numaNode"]).map_err(|cause| format!("numaNode: {cause}"))?;
            let limits = BTreeMap::<String, Amount>::read(&entry["limits"])?;
            all.extend(limits.into_iter().map(|(kind, amount)| (node.unwrap_or(0).into(), kind, amount)));
        }
        Ok(Self(all))
    }

    /// As in `0:memory=1Gi,hugepages-2Mi=4Mi;1:memory=2Gi`.
    fn from_flag(uses: &[String]) -> Result<Value, String> {
        let entry = |text: &str| {
            let parts =
                text.split_once(':').and_then(|(node, limits)| Some((node.trim().parse::<u32>().ok()?, limits)));
            let (node, limits) = parts.ok_or_else(|| format!("{text:?} is not NODE:TYPE=QUANTITY"))?;
            Ok(json!({"numaNode": node, "limits": BTreeMap::<String, Amount>::from_flag(&[limits.to_owned()])?}))
        };
        uses.iter().flat_map(|text| text.split(';')).filter(|text| !text.is_empty()).map(entry).collect()
    }
}

impl Config {
    pub fn prefers_closest_numa_nodes(&self) -> bool {
        self.topology_manager_policy_options.get(CLOSEST).is_some_and(|value| parse_bool(value) == Some(true))
    }
}

pub fn validate(config: &Config) -> Result<()> {
    for (option, value) in &config.topology_manager_policy_options {
        let (is_valid, expected) = match option.as_str() {
            CLOSEST => (parse_bool(value).is_some(), "true or false"),
            MOST_NODES => (value.parse().is_ok_and(|most: usize| most >= DEFAULT_MOST_NODES), "a number from 8 up"),
            _ => bail!("topologyManagerPolicyOptions: {option:?} is neither {CLOSEST} nor {MOST_NODES}"),
        };
        ensure!(is_valid, "topologyManagerPolicyOptions: {option} must be {expected}");
    }
    reserved_memory(config).context("reservedMemory")
}

fn reserved_memory(config: &Config) -> Result<()> {
    let mut seen = BTreeSet::new();
    let mut totals = BTreeMap::from([("memory", Amount::ZERO)]);
    for (node, kind, amount) in &config.reserved_memory.0 {
        ensure!(
            kind == "memory" || kind.starts_with("hugepages-"),
            "the limit type {kind:?} for NUMA node {node} is not supported, only memory and hugepages-<size> are"
        );
        ensure!(
            *amount > Amount::ZERO,
            "reserved memory may not be zero or less for NUMA node {node} and resource {kind:?}"
        );
        ensure!(seen.insert((node, kind)), "it has a duplicate value for NUMA node {node} and resource {kind:?}");
        *totals.entry(kind).or_default() += *amount;
    }
    if config.memory_manager_policy != MemoryManagerPolicy::Static {
        return Ok(());
    }
    // The scheduler goes by what is allocatable, so the NUMA nodes must have just that between them.
    let machine = nix::sys::sysinfo::sysinfo()?.ram_total().cast_signed();
    let threshold = config.eviction_hard.get("memory.available").filter(|_| !config.allocatable_ignores_eviction);
    for (kind, total) in &totals {
        let reservations = [&config.kube_reserved, &config.system_reserved];
        let eviction = threshold.filter(|_| *kind == "memory").map_or(0, |threshold| threshold.of(machine));
        let kept_back =
            reservations.iter().filter_map(|of| of.get(*kind)).copied().sum::<Amount>() + Amount::from_whole(eviction);
        ensure!(
            *total == kept_back,
            "the total amount {:?} of type {kind:?} is not equal to the value {:?} determined by Node Allocatable \
             feature, which is the sum of kubeReserved, systemReserved and evictionHard",
            total.binary().0,
            kept_back.binary().0
        );
    }
    ensure!(totals["memory"] > Amount::ZERO, "memoryManagerPolicy Static needs some memory to be reserved");
    Ok(())
}

/// Fails on a machine whose NUMA nodes are not those that the settings expect.
pub fn check_host(config: &Config) -> Result<()> {
    let pins_memory = config.memory_manager_policy == MemoryManagerPolicy::Static;
    let aligns = config.topology_manager_policy != TopologyPolicy::None;
    if !pins_memory && !aligns {
        return Ok(());
    }
    let online = std::fs::read_to_string("/sys/devices/system/node/online");
    let nodes = online.ok().and_then(|list| super::cpu_list(&list)).unwrap_or([0].into());
    for (node, ..) in config.reserved_memory.0.iter().filter(|_| pins_memory) {
        ensure!(
            nodes.iter().any(|id| i64::from(*id) == *node),
            "reservedMemory: it references a NUMA node {node} that does not exist on this machine"
        );
    }
    let most = config.topology_manager_policy_options.get(MOST_NODES).and_then(|most| most.parse().ok());
    let most = most.unwrap_or(DEFAULT_MOST_NODES);
    ensure!(
        !aligns || nodes.len() <= most,
        "topologyManagerPolicy: unsupported on machines with more than {most} NUMA Nodes; raise {MOST_NODES}"
    );
    Ok(())
}
