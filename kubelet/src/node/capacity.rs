//! Capacity, and how much of it pods may have.

use coracle_base::quantity::Amount;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::machine::Machine;
use super::{Reported, Resources};
use crate::config::{self, Config};

/// What `kubeReserved` and `systemReserved` keep back. `reservedSystemCPUs` replaces both for CPU.
pub fn reserved(config: &Config, resource: &str) -> Amount {
    match config.reserved_system_cpus.as_deref().and_then(config::cpu_list) {
        Some(cpus) if resource == "cpu" => Amount::from_whole(cpus.len() as i64),
        _ => [&config.kube_reserved, &config.system_reserved].iter().filter_map(|of| of.get(resource)).copied().sum(),
    }
}

/// Capacity and allocatable. `listed` is the Node object's capacity, to which others may have added resources.
pub fn compute(config: &Config, machine: &Machine, reported: &Reported, listed: &Resources) -> (Resources, Resources) {
    let extended = listed.iter().filter(|(name, _)| name.contains('/'));
    let mut capacity: Resources = extended.map(|(name, amount)| (name.clone(), *amount)).collect();
    let by_cores = Some(i64::from(config.pods_per_core) * machine.cpus).filter(|pods| *pods > 0);
    let mut set = |name: &str, amount| capacity.insert(name.to_owned(), Amount::from_whole(amount));
    set("cpu", machine.cpus);
    set("memory", machine.memory);
    set("pods", by_cores.unwrap_or(i64::MAX).min(config.max_pods.into()));
    if config.local_storage_capacity_isolation {
        set("ephemeral-storage", machine.storage);
    }
    for (size, total) in &machine.huge_pages {
        set(&format!("hugepages-{}", Amount::from_whole(*size).binary().0), *total);
    }
    for (name, devices) in &reported.devices {
        set(name, devices.all);
    }

    let evicted_below = |signal: &str, total: Amount| {
        let threshold = config.eviction_hard.get(signal).filter(|_| !config.allocatable_ignores_eviction);
        threshold.map_or(0, |threshold| threshold.of(total.whole()))
    };
    let allocatable = capacity.iter().map(|(name, total)| {
        let less = |also: i64| {
            Amount::from_whole((total.whole() - reserved(config, name).milli() / 1000).saturating_sub(also).max(0))
        };
        let amount = match (name.as_str(), reported.devices.get(name)) {
            (_, Some(devices)) => Amount::from_whole(devices.healthy),
            ("cpu", _) => Amount::from_milli((total.milli() - reserved(config, name).milli()).max(0)),
            ("memory", _) => {
                less(evicted_below("memory.available", *total).saturating_add(machine.huge_pages.values().sum()))
            }
            ("ephemeral-storage", _) => less(evicted_below("nodefs.available", *total)),
            _ => *total,
        };
        (name.clone(), amount)
    });
    let allocatable = allocatable.collect();
    (capacity, allocatable)
}

pub fn quantity(name: &str, amount: Amount) -> Quantity {
    let bytes = name == "memory" || name == "ephemeral-storage" || name.starts_with("hugepages-");
    if bytes { amount.binary() } else { amount.decimal() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::DeviceCount;

    #[test]
    fn allocatable_is_what_reservations_thresholds_and_huge_pages_leave() {
        let amounts =
            |list: &[(&str, &str)]| list.iter().map(|(k, v)| (k.to_string(), Amount::parse(v).unwrap())).collect();
        let mut config = Config::default();
        config.kube_reserved = amounts(&[("cpu", "100m"), ("memory", "200Mi")]);
        config.system_reserved = amounts(&[("cpu", "3")]);
        config.pods_per_core = 10;
        let machine =
            Machine { cpus: 2, memory: 1 << 30, swap: 0, huge_pages: [(2 << 20, 24 << 20)].into(), storage: 1000 };
        let devices = [("a.test/gpu".to_owned(), DeviceCount { all: 4, healthy: 3 })].into();
        let listed = amounts(&[("a.test/gpu", "9"), ("a.test/dongle", "2"), ("hugepages-1Gi", "1Gi")]);

        let (capacity, allocatable) = compute(&config, &machine, &Reported { devices, ..<_>::default() }, &listed);
        let expected = [
            ("a.test/dongle", "2"),
            ("a.test/gpu", "3"),
            ("cpu", "0"),
            ("ephemeral-storage", "900"),
            ("hugepages-2Mi", "24Mi"),
            ("memory", "700Mi"),
            ("pods", "20"),
        ];
        assert_eq!((allocatable, capacity["a.test/gpu"].whole()), (amounts(&expected), 4));
    }
}
