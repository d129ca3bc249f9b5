//! The `kubepods` tree: a group for each class, and one for each pod.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use coracle_base::id::PodUid;
use coracle_base::quantity::Amount;
use coracle_runtime::cgroups::{Driver, Limits, Name, Tree};
use k8s_openapi::api::core::v1::Pod;

use super::requests::Qos;
use super::sizing::{LEAST_SHARES, Machine, has_memory_qos, huge_pages, shares};
use crate::config::Config;
use crate::node::reserved;
use crate::spec::PodExt;

const CLASSES: [Qos; 3] = [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort];

/// What the admitted pods request, as far as the groups of their classes follow it.
#[derive(Default)]
pub struct ClassRequests {
    burstable_cpu: Amount,
    burstable_memory: Amount,
    guaranteed_memory: Amount,
}

impl ClassRequests {
    pub fn add(&mut self, class: Qos, cpu: Amount, memory: Amount) {
        match class {
            Qos::Guaranteed => self.guaranteed_memory += memory,
            Qos::Burstable => {
                self.burstable_cpu += cpu;
                self.burstable_memory += memory;
            }
            Qos::BestEffort => {}
        }
    }

    /// For each class whose group has something to follow.
    fn limits(&self, config: &Config, machine: &Machine) -> Vec<(Qos, Limits)> {
        let protects = has_memory_qos(config, machine);
        let left_by = |higher: Amount| {
            let kept = i128::from(higher.whole()) * i128::from(config.qos_reserved_memory()?) / 100;
            Some((machine.memory_for_pods - kept as i64).max(0))
        };
        let both = self.guaranteed_memory + self.burstable_memory;
        let all = Limits { memory_min: protects.then(|| both.whole()), ..Limits::default() };
        let burstable = Limits {
            cpu_shares: Some(shares(self.burstable_cpu) as u64),
            memory: left_by(self.guaranteed_memory),
            memory_min: protects.then(|| self.burstable_memory.whole()),
            ..Limits::default()
        };
        let best_effort = Limits { memory: left_by(both), ..Limits::default() };
        let each = CLASSES.into_iter().zip([all, burstable, best_effort]);
        each.filter(|(_, limits)| *limits != Limits::default()).collect()
    }
}

#[derive(Clone)]
pub struct Cgroups {
    tree: Tree,
    kubepods: Name,
    /// False leaves the placing of containers to the runtime.
    per_pod: bool,
    machine: Arc<Machine>,
}

impl Cgroups {
    /// Makes the tree's upper groups. It is capped at the node's `capacity` less the reservations.
    pub async fn open(config: &Config, driver: Driver, capacity: &BTreeMap<String, Amount>) -> anyhow::Result<Self> {
        let tree = Tree::open(driver).context("cannot use this host's cgroups")?;
        let kubepods = kubepods(config);
        let host = nix::sys::sysinfo::sysinfo()?;
        let mut machine = Machine {
            memory: host.ram_total().cast_signed(),
            memory_for_pods: host.ram_total().cast_signed() - reserved(config, "memory").whole(),
            swap: host.swap_total().cast_signed(),
            huge_pages: capacity.keys().filter(|name| name.starts_with("hugepages-")).cloned().collect(),
            cgroup_v2: tree.is_v2(),
            accounts_swap: Path::new("/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes").exists(),
        };
        if config.cgroups_per_qos {
            let top = async {
                tree.ensure(&kubepods, &allocatable(config, capacity, &machine)).await?;
                let least = Limits { cpu_shares: Some(LEAST_SHARES as u64), ..Limits::default() };
                tree.ensure(&kubepods.child("besteffort"), &least).await?;
                tree.ensure(&kubepods.child("burstable"), &Limits::default()).await
            };
            top.await.context("cannot make the kubepods cgroup")?;
            let folder = Path::new("/sys/fs/cgroup").join(tree.cgroup_parent(&kubepods).trim_start_matches('/'));
            machine.accounts_swap |= folder.join("memory.swap.max").exists();
        }
        for (what, group, reserved) in [
            ("kube-reserved", &config.kube_reserved_cgroup, &config.kube_reserved),
            ("system-reserved", &config.system_reserved_cgroup, &config.system_reserved),
        ] {
            let enforced = config.enforce_node_allocatable.iter().find_map(|entry| entry.strip_prefix(what));
            let (Some(kind), Some(group)) = (enforced, group) else { continue };
            let hard = |name| reserved.get(name).map(|amount| amount.whole()).filter(|_| kind != "-compressible");
            let cpu_shares = reserved.get("cpu").map(|cpu| shares(*cpu) as u64);
            let memory_min = hard("memory").filter(|_| has_memory_qos(config, &machine));
            let limits =
                Limits { cpu_shares, memory: hard("memory"), memory_min, pids: hard("pid"), ..Limits::default() };
            tree.ensure(&named(group), &limits).await.with_context(|| format!("cannot enforce {what} on {group}"))?;
        }
        Ok(Self { tree, kubepods, per_pod: config.cgroups_per_qos, machine: Arc::new(machine) })
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn kubepods(&self) -> &Name {
        &self.kubepods
    }

    pub fn pod(&self, pod: &Pod) -> Name {
        self.class(Qos::of(pod)).child(format!("pod{}", pod.uid()))
    }

    fn class(&self, class: Qos) -> Name {
        match class {
            Qos::Guaranteed => self.kubepods.clone(),
            Qos::Burstable => self.kubepods.child("burstable"),
            Qos::BestEffort => self.kubepods.child("besteffort"),
        }
    }

    /// Where the runtime is to put the pod's containers.
    pub fn parent(&self, pod: &Pod) -> String {
        if self.per_pod { self.tree.cgroup_parent(&self.pod(pod)) } else { String::new() }
    }

    pub async fn ensure_pod(&self, pod: &Pod, limits: &Limits) -> io::Result<()> {
        if self.per_pod { self.tree.ensure(&self.pod(pod), limits).await } else { Ok(()) }
    }

    /// Looks in every class, since nothing may be known of the pod but its UID.
    pub async fn remove_pod(&self, uid: &PodUid) -> io::Result<()> {
        for class in CLASSES.into_iter().filter(|_| self.per_pod) {
            self.tree.remove(&self.class(class).child(format!("pod{uid}"))).await?;
        }
        Ok(())
    }

    /// The pods that have a group.
    pub fn pod_uids(&self) -> Vec<PodUid> {
        let groups = CLASSES.into_iter().flat_map(|class| self.tree.children(&self.class(class)));
        groups.filter_map(|group| Some(group.leaf().strip_prefix("pod")?.into())).collect()
    }

    /// What the groups of the classes are to have while pods request this much.
    pub fn class_limits(&self, requests: &ClassRequests, config: &Config) -> Vec<(Qos, Limits)> {
        if self.per_pod { requests.limits(config, &self.machine) } else { Vec::new() }
    }

    pub async fn set_class_limits(&self, all: &[(Qos, Limits)]) -> io::Result<()> {
        for (class, limits) in all {
            let group = self.class(*class);
            let Err(error) = self.tree.ensure(&group, limits).await else { continue };
            // cgroup v1 refuses a limit below what it cannot reclaim. The class is then kept from growing.
            let used = self.tree.stats(&group)?.memory_usage.cast_signed();
            if limits.memory.is_none_or(|limit| limit >= used) {
                return Err(error);
            }
            self.tree.ensure(&group, &Limits { memory: Some(used), ..limits.clone() }).await?;
        }
        Ok(())
    }

    /// Removes the tree if no pod is left in it.
    pub async fn remove_if_empty(&self) -> io::Result<()> {
        if self.per_pod && self.pod_uids().is_empty() { self.tree.remove(&self.kubepods).await } else { Ok(()) }
    }
}

/// The group above all pods.
pub fn kubepods(config: &Config) -> Name {
    named(config.cgroup_root.as_deref().unwrap_or_default()).child("kubepods")
}

/// A configured path, as `/a/b` or as systemd's `/a.slice/a-b.slice`.
fn named(path: &str) -> Name {
    match path.rsplit('/').next().and_then(|last| last.strip_suffix(".slice")) {
        Some(slice) => Name::new(slice.split('-')),
        None => Name::new(path.split('/').filter(|part| !part.is_empty())),
    }
}

fn allocatable(config: &Config, capacity: &BTreeMap<String, Amount>, machine: &Machine) -> Limits {
    let enforced = config.enforce_node_allocatable.iter().any(|entry| entry == "pods");
    let reserved = |name: &str| if enforced { reserved(config, name) } else { Amount::ZERO };
    let left = |name: &str| capacity.get(name).copied().unwrap_or_default() - reserved(name);
    let pid_max =
        std::fs::read_to_string("/proc/sys/kernel/pid_max").ok().and_then(|text| text.trim().parse::<i64>().ok());
    Limits {
        cpu_shares: Some(shares(left("cpu")) as u64),
        memory: Some(left("memory").whole()).filter(|bytes| *bytes > 0),
        pids: pid_max.map(|most| most - reserved("pid").whole()),
        hugepages: huge_pages(machine, left),
        ..Limits::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_is_kept_from_a_share_of_what_the_higher_ones_request() {
        let mut requests = ClassRequests::default();
        requests.add(Qos::Guaranteed, Amount::ZERO, Amount::from_whole(400));
        requests.add(Qos::Burstable, Amount::ZERO, Amount::from_whole(200));
        let machine = Machine { memory_for_pods: 1000, cgroup_v2: true, ..Machine::default() };
        let memory = |config: &Config| {
            let all = requests.limits(config, &machine).into_iter();
            all.map(|(_, limits)| (limits.memory, limits.memory_min)).collect::<Vec<_>>()
        };
        let mut config = Config::default();
        config.qos_reserved = [("memory".into(), "50%".into())].into();
        assert_eq!(memory(&config), [(None, None)]);
        config.feature_gates = [("AllAlpha".into(), true)].into();
        assert_eq!(memory(&config), [(None, Some(600)), (Some(800), Some(200)), (Some(700), None)]);
    }

    #[test]
    fn reserved_cpus_replace_the_reserved_amounts_in_the_weight_of_all_pods() {
        let mut config = Config::default();
        config.kube_reserved = [("cpu".into(), Amount::from_whole(1))].into();
        let capacity = [("cpu".into(), Amount::from_whole(8))].into();
        let weight = |config: &Config| allocatable(config, &capacity, &Machine::default()).cpu_shares;
        assert_eq!(weight(&config), Some(7 * 1024));
        config.reserved_system_cpus = Some("0-2".into());
        assert_eq!(weight(&config), Some(5 * 1024));
    }
}
