//! CRI's metrics calls: cAdvisor's names, with the whole numbers that CRI allows.

use coracle_proto::cri::{self, Metric, MetricDescriptor, MetricType, UInt64Value};

use super::stats;
use crate::cgroups::Stats;
use crate::engine::Inventory;
use crate::sys;

const LABELS: [&str; 6] = ["id", "name", "image", "container", "pod", "namespace"];

type Reading = fn(&Stats) -> u64;

const OF_CGROUP: [(&str, &str, Reading); 10] = [
    ("container_cpu_usage_seconds_total", "CPU time used.", |it| it.cpu_usage_ns / 1_000_000_000),
    ("container_cpu_cfs_periods_total", "Periods of the CPU quota.", |it| it.cpu_periods),
    ("container_cpu_cfs_throttled_periods_total", "Periods in which the quota ran out.", |it| it.cpu_throttled_periods),
    ("container_cpu_cfs_throttled_seconds_total", "Time spent throttled.", |it| it.cpu_throttled_ns / 1_000_000_000),
    ("container_memory_usage_bytes", "Memory in use, with all cache.", |it| it.memory_usage),
    ("container_memory_working_set_bytes", "Memory in use, without inactive cache.", |it| it.memory_working_set),
    ("container_memory_rss", "Bytes of anonymous memory.", |it| it.memory_rss),
    ("container_memory_cache", "Bytes of page cache.", |it| it.memory_cache),
    ("container_memory_swap", "Bytes of swap in use.", |it| it.swap_usage),
    ("container_threads", "Threads that exist.", |it| it.pids),
];

/// With each one's column in /proc/net/dev.
const OF_INTERFACE: [(&str, &str, usize); 8] = [
    ("container_network_receive_bytes_total", "Bytes received.", 0),
    ("container_network_receive_packets_total", "Packets received.", 1),
    ("container_network_receive_errors_total", "Errors while receiving.", 2),
    ("container_network_receive_packets_dropped_total", "Packets dropped while receiving.", 3),
    ("container_network_transmit_bytes_total", "Bytes sent.", 8),
    ("container_network_transmit_packets_total", "Packets sent.", 9),
    ("container_network_transmit_errors_total", "Errors while sending.", 10),
    ("container_network_transmit_packets_dropped_total", "Packets dropped while sending.", 11),
];

pub fn descriptors() -> Vec<MetricDescriptor> {
    let all = OF_CGROUP.iter().map(|(name, help, _)| (name, help, None));
    let all = all.chain(OF_INTERFACE.iter().map(|(name, help, _)| (name, help, Some("interface"))));
    all.map(|(name, help, extra)| MetricDescriptor {
        name: name.to_string(),
        help: help.to_string(),
        label_keys: LABELS.into_iter().chain(extra).map(String::from).collect(),
    })
    .collect()
}

fn metric(name: &str, label_values: Vec<String>, value: u64) -> Metric {
    let kind = if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge };
    Metric {
        name: name.into(),
        timestamp: sys::now(),
        metric_type: kind.into(),
        label_values,
        value: Some(UInt64Value { value }),
    }
}

pub fn of_sandboxes(inventory: &Inventory, disk: &stats::Disk) -> Vec<cri::PodSandboxMetrics> {
    let mut all = Vec::new();
    for sandbox in inventory.sandboxes.select(|sandbox| sandbox.check_ready().is_ok()) {
        let record = sandbox.record().clone();
        let containers = inventory.containers_of(&sandbox.id);
        let pod = record.status.metadata.unwrap_or_default();
        let labels =
            |own: [&str; 4]| own.into_iter().chain([&*pod.name, &pod.namespace]).map(String::from).collect::<Vec<_>>();
        let mut metrics = Vec::new();
        for (interface, counters) in stats::interfaces(&sandbox, &containers) {
            let labels = [labels([&record.cgroup_parent, &sandbox.id, "", ""]), vec![interface]].concat();
            metrics.extend(OF_INTERFACE.map(|(name, _, column)| metric(name, labels.clone(), counters[column])));
        }
        let container_metrics = containers.iter().filter_map(|container| {
            let stats = stats::read_container(disk, container)?;
            let record = container.record().clone();
            let image = record.status.image.unwrap_or_default();
            let own = record.status.metadata.unwrap_or_default();
            let labels = labels([&record.leaf.path, &container.id, &image.image, &own.name]);
            let metrics = OF_CGROUP.map(|(name, _, read)| metric(name, labels.clone(), read(&stats))).into();
            Some(cri::ContainerMetrics { container_id: container.id.to_string(), metrics })
        });
        all.push(cri::PodSandboxMetrics {
            pod_sandbox_id: sandbox.id.to_string(),
            metrics,
            container_metrics: container_metrics.collect(),
        });
    }
    all
}
