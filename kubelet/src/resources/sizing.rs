//! From requests and limits to the kernel's figures.

use std::collections::BTreeMap;

use coracle_base::quantity::Amount;
use coracle_proto::cri;
use coracle_runtime::cgroups;
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::pinning::Cpuset;
use super::requests::{Qos, is_critical, limit, limits, request, requests};
use crate::config::{Config, SwapBehavior};
use crate::spec::{PodExt, is_sidecar};

pub const LEAST_SHARES: i64 = 2;
const LEAST_QUOTA: i64 = 1000;
const GUARANTEED_OOM_SCORE: i64 = -997;
/// The cgroup v2 files that follow a container's memory request.
const REQUEST_FILES: [&str; 3] = ["memory.min", "memory.high", "memory.swap.max"];

/// What sizing needs to know of the host.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub memory: i64,
    /// The memory less `kubeReserved` and `systemReserved`.
    pub memory_for_pods: i64,
    pub swap: i64,
    /// The sizes of its huge pages, as resource names.
    pub huge_pages: Vec<String>,
    pub cgroup_v2: bool,
    pub accounts_swap: bool,
}

/// The figures of a container that can change while it runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    cpu_shares: i64,
    cpu_quota: i64,
    pub memory: i64,
    cpus: String,
    mems: String,
    /// The values of `REQUEST_FILES`.
    by_request: [Option<i64>; 3],
}

impl Limits {
    pub fn of(resources: &cri::LinuxContainerResources) -> Self {
        Self {
            cpu_shares: resources.cpu_shares,
            cpu_quota: resources.cpu_quota.max(0),
            memory: resources.memory_limit_in_bytes.max(0),
            cpus: resources.cpuset_cpus.clone(),
            mems: resources.cpuset_mems.clone(),
            by_request: REQUEST_FILES.map(|file| resources.unified.get(file)?.parse().ok().filter(|bytes| *bytes > 0)),
        }
    }
}

pub fn shares(cpu: Amount) -> i64 {
    (cpu.milli().saturating_mul(1024) / 1000).clamp(LEAST_SHARES, 262_144)
}

fn period(config: &Config) -> i64 {
    config.cpu_cfs_quota_period.as_micros() as i64
}

fn quota(cpu: Amount, config: &Config) -> Option<i64> {
    (config.cpu_cfs_quota && cpu > Amount::ZERO)
        .then(|| (cpu.milli().saturating_mul(period(config)) / 1000).max(LEAST_QUOTA))
}

/// A limit for every page size, by the kernel's name for it: a size that was not asked for is closed.
pub fn huge_pages(machine: &Machine, amount_of: impl Fn(&str) -> Amount) -> BTreeMap<String, u64> {
    let entry = |name: &String| {
        let size = Amount::parse(name.strip_prefix("hugepages-")?).ok()?.binary().0.replace('i', "B");
        Some((size, amount_of(name).whole().unsigned_abs()))
    };
    machine.huge_pages.iter().filter_map(entry).collect()
}

pub fn container_resources(
    pod: &Pod,
    container: &Container,
    config: &Config,
    machine: &Machine,
    cpuset: Cpuset,
) -> cri::LinuxContainerResources {
    let own = &container.resources;
    let ceiling = |name: &str| {
        Some(limit(own, name)).filter(|set| *set > Amount::ZERO).unwrap_or(limit(&pod.spec().resources, name))
    };
    let memory = ceiling("memory").whole();
    let mut unified = BTreeMap::new();
    if machine.cgroup_v2 && !config.single_process_oom_kill {
        unified.insert("memory.oom.group".to_owned(), "1".to_owned());
    }
    if machine.cgroup_v2 && machine.accounts_swap {
        unified.insert("memory.swap.max".to_owned(), swap(pod, own, config, machine).to_string());
    }
    if has_memory_qos(config, machine) {
        // Both are always given, so that a resize can lift them.
        let high = throttling_point(own, config, machine).map_or("max".to_owned(), |bytes| bytes.to_string());
        unified.insert("memory.high".to_owned(), high);
        unified.insert("memory.min".to_owned(), request(own, "memory").whole().to_string());
    }
    let huge_pages = huge_pages(machine, ceiling).into_iter();
    cri::LinuxContainerResources {
        cpu_shares: shares(request(own, "cpu")),
        cpu_period: if config.cpu_cfs_quota { period(config) } else { 0 },
        // A quota would throttle a container that has its CPUs to itself.
        cpu_quota: quota(ceiling("cpu"), config).filter(|_| !cpuset.is_exclusive).unwrap_or(0),
        cpuset_cpus: cpuset.cpus,
        cpuset_mems: cpuset.mems,
        memory_limit_in_bytes: memory,
        memory_swap_limit_in_bytes: if machine.cgroup_v2 || !machine.accounts_swap { 0 } else { memory },
        oom_score_adj: oom_score(pod, container, machine),
        hugepage_limits: huge_pages.map(|(page_size, limit)| cri::HugepageLimit { page_size, limit }).collect(),
        unified,
    }
}

/// Whether requested memory is kept from reclaim, and containers are slowed before they reach their limits.
pub fn has_memory_qos(config: &Config, machine: &Machine) -> bool {
    machine.cgroup_v2 && config.gate("MemoryQoS")
}

/// `memoryThrottlingFactor` of the way from the request to the limit, in whole pages. As upstream, a container that
/// sets neither has none.
fn throttling_point(own: &Option<ResourceRequirements>, config: &Config, machine: &Machine) -> Option<i64> {
    let asked = request(own, "memory").whole();
    let limit = limit(own, "memory").whole();
    let ceiling = if limit > 0 { limit } else { machine.memory_for_pods };
    let page = rustix::param::page_size() as i64;
    let point = (asked as f64 + (ceiling - asked) as f64 * config.memory_throttling_factor) as i64 / page * page;
    (asked != limit && point > asked).then_some(point)
}

/// A Burstable container may swap in proportion to its share of the memory.
fn swap(pod: &Pod, own: &Option<ResourceRequirements>, config: &Config, machine: &Machine) -> i64 {
    let asked = request(own, "memory");
    let allowed = config.swap_behavior == SwapBehavior::LimitedSwap
        && Qos::of(pod) == Qos::Burstable
        && !is_critical(pod)
        && asked != limit(own, "memory");
    if allowed { proportion(asked, machine.swap, machine) } else { 0 }
}

fn proportion(memory: Amount, of: i64, machine: &Machine) -> i64 {
    (i128::from(memory.whole().min(machine.memory)) * i128::from(of) / i128::from(machine.memory.max(1))) as i64
}

fn oom_score(pod: &Pod, container: &Container, machine: &Machine) -> i64 {
    let spec = pod.spec();
    match Qos::of(pod) {
        _ if spec.priority_class_name.as_deref() == Some("system-node-critical") => GUARANTEED_OOM_SCORE,
        Qos::Guaranteed => GUARANTEED_OOM_SCORE,
        Qos::BestEffort => 1000,
        Qos::Burstable => {
            let asked = |container: &Container| request(&container.resources, "memory");
            // A sidecar goes no sooner than the first of the containers that it serves.
            let served = spec.containers.iter().map(asked).min().filter(|_| is_sidecar(container));
            let unassigned = request(&spec.resources, "memory") - pod.containers().map(asked).sum();
            let share = Amount::from_whole(unassigned.whole().max(0) / pod.containers().count().max(1) as i64);
            (1000 - proportion(asked(container).max(served.unwrap_or_default()) + share, 1000, machine)).clamp(3, 999)
        }
    }
}

/// A pod has a limit only if it sets one itself, or all of its containers do. A limit of -1 is none.
pub fn pod_limits(pod: &Pod, config: &Config, machine: &Machine, exclusive: bool) -> cgroups::Limits {
    let requests = requests(pod);
    let limits = limits(pod);
    let ceiling = |name: &str| {
        let declared = limit(&pod.spec().resources, name) > Amount::ZERO
            || pod.containers().all(|container| limit(&container.resources, name) > Amount::ZERO);
        limits.get(name).copied().filter(|_| declared)
    };
    let asked = |name: &str| requests.get(name).copied().unwrap_or_default();
    cgroups::Limits {
        cpu_shares: Some(if Qos::of(pod) == Qos::BestEffort { LEAST_SHARES } else { shares(asked("cpu")) } as u64),
        cpu_quota: Some(ceiling("cpu").filter(|_| !exclusive).and_then(|cpu| quota(cpu, config)).unwrap_or(-1)),
        cpu_period: Some(period(config) as u64),
        memory: Some(ceiling("memory").map_or(-1, Amount::whole)),
        memory_min: has_memory_qos(config, machine).then(|| asked("memory").whole()),
        pids: Some(config.pod_pids_limit).filter(|pids| *pids > 0),
        hugepages: huge_pages(machine, asked),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::pod;

    fn size(spec: &str, config: &Config) -> (cri::LinuxContainerResources, cgroups::Limits) {
        let huge_pages = vec!["hugepages-1Gi".into(), "hugepages-2Mi".into()];
        let machine = Machine {
            memory: 4 << 30,
            memory_for_pods: 3 << 30,
            swap: 1 << 30,
            huge_pages,
            cgroup_v2: true,
            accounts_swap: true,
        };
        let pod = pod(spec);
        let container = container_resources(&pod, &pod.spec().containers[0], config, &machine, Default::default());
        (container, pod_limits(&pod, config, &machine, false))
    }

    #[test]
    fn a_burstable_container_gets_its_share_of_everything() {
        let mut config = Config::default();
        config.swap_behavior = SwapBehavior::LimitedSwap;
        let resources = "requests: {cpu: 250m, memory: 1Gi}, limits: {cpu: 5m, hugepages-2Mi: 4Mi}";
        let (container, pod) =
            size(&format!("containers: [{{name: a, resources: {{{resources}}}}}, {{name: b}}]"), &config);
        assert_eq!((container.cpu_shares, container.cpu_quota, container.oom_score_adj), (256, 1000, 750));
        assert_eq!(container.unified["memory.swap.max"], (256 << 20).to_string());
        let pages: Vec<_> = container.hugepage_limits.iter().map(|of| (of.page_size.as_str(), of.limit)).collect();
        assert_eq!(pages, [("1GB", 0), ("2MB", 4 << 20)]);
        assert_eq!((pod.cpu_shares, pod.cpu_quota, pod.memory), (Some(256), Some(-1), Some(-1)));
    }

    #[test]
    fn throttling_begins_between_the_request_and_the_limit() {
        let mut config = Config::default();
        config.memory_throttling_factor = 0.5;
        let spec = |resources: &str| format!("containers: [{{name: a, resources: {{{resources}}}}}]");
        let both = spec("requests: {memory: 100Mi}, limits: {memory: 200Mi}");
        assert!(!size(&both, &config).0.unified.contains_key("memory.high"));
        config.feature_gates.insert("MemoryQoS".into(), true);
        for (spec, least, high) in [
            (both, 100 << 20, "157286400"),
            (spec("requests: {memory: 1Gi}"), 1 << 30, "2147483648"),
            (spec("requests: {memory: 1Gi}, limits: {memory: 1Gi}"), 1 << 30, "max"),
            (spec(""), 0, "max"),
        ] {
            let (container, pod) = size(&spec, &config);
            assert_eq!(container.unified["memory.high"], high, "{spec}");
            assert_eq!((&container.unified["memory.min"], pod.memory_min), (&least.to_string(), Some(least)));
        }
    }

    #[test]
    fn a_pods_own_limit_binds_a_container_that_has_none() {
        let (container, pod) =
            size("resources: {limits: {cpu: 2, memory: 64Mi}}, containers: [{name: a}]", &Config::default());
        assert_eq!((container.cpu_quota, container.memory_limit_in_bytes), (200_000, 64 << 20));
        assert_eq!(container.unified["memory.swap.max"], "0");
        assert_eq!((pod.cpu_quota, pod.memory), (Some(200_000), Some(64 << 20)));
    }
}
