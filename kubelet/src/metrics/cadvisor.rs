//! `/metrics/cadvisor`: the series of cAdvisor that dashboards and alerts use.

use std::collections::HashMap;
use std::sync::Arc;

use coracle_base::metrics::{Labels, Text, kind_of};
use coracle_proto::cri::PsiStats;
use coracle_runtime::cgroups::BlockIo;

use super::network::{Interface, Traffic};
use super::snapshot::{Snapshot, Usage};
use crate::spec::PodExt;

struct Group {
    labels: Labels,
    usage: Usage,
    cpu_limit: (Option<u64>, Option<u64>),
}

/// A snapshot, by the labels of its samples.
struct Samples {
    at: jiff::Timestamp,
    groups: Vec<Group>,
    disks: Vec<(Labels, BlockIo)>,
    interfaces: Vec<(Labels, Interface)>,
}

/// A series' name after `container_`, its help, and how to read it.
type Figure<Of, Value> = (&'static str, &'static str, fn(&Of) -> Value);

fn seconds(nanos: u64) -> Option<f64> {
    Some(nanos as f64 / 1e9)
}

fn count(number: u64) -> Option<f64> {
    Some(number as f64)
}

fn waiting(pressure: &Option<PsiStats>) -> Option<f64> {
    seconds(pressure.as_ref()?.some.as_ref()?.total)
}

fn stalled(pressure: &Option<PsiStats>) -> Option<f64> {
    seconds(pressure.as_ref()?.full.as_ref()?.total)
}

#[rustfmt::skip]
const GROUP: [Figure<Group, Option<f64>>; 20] = [
    ("cpu_usage_seconds_total", "CPU time used.", |g| seconds(g.usage.stats.cpu_usage_ns)),
    ("cpu_cfs_periods_total", "Quota periods that have passed.", |g| g.cpu_limit.0.and(count(g.usage.stats.cpu_periods))),
    ("cpu_cfs_throttled_periods_total", "Periods that ran out of quota.", |g| g.cpu_limit.0.and(count(g.usage.stats.cpu_throttled_periods))),
    ("cpu_cfs_throttled_seconds_total", "Time spent throttled.", |g| g.cpu_limit.0.and(seconds(g.usage.stats.cpu_throttled_ns))),
    ("spec_cpu_quota", "CPU quota, in microseconds a period.", |g| count(g.cpu_limit.0?)),
    ("spec_cpu_period", "The quota's period, in microseconds.", |g| count(g.cpu_limit.1?)),
    ("spec_memory_limit_bytes", "The memory limit, or 0.", |g| count(g.usage.stats.memory_limit.unwrap_or(0))),
    ("memory_usage_bytes", "Memory in use, caches included.", |g| count(g.usage.stats.memory_usage)),
    ("memory_working_set_bytes", "Memory in use, less the inactive file cache.", |g| count(g.usage.stats.memory_working_set)),
    ("memory_rss", "Anonymous memory, in bytes.", |g| count(g.usage.stats.memory_rss)),
    ("memory_cache", "Page cache, in bytes.", |g| count(g.usage.stats.memory_cache)),
    ("memory_swap", "Swap in use, in bytes.", |g| count(g.usage.stats.swap_usage)),
    ("threads", "Threads that exist.", |g| count(g.usage.stats.pids)),
    ("start_time_seconds", "When it started, in Unix time.", |g| Some(g.usage.started.as_second() as f64)),
    ("pressure_cpu_waiting_seconds_total", "Time that some task waited for a CPU.", |g| waiting(&g.usage.stats.cpu_pressure)),
    ("pressure_cpu_stalled_seconds_total", "Time that all tasks waited for a CPU.", |g| stalled(&g.usage.stats.cpu_pressure)),
    ("pressure_memory_waiting_seconds_total", "Time that some task waited for memory.", |g| waiting(&g.usage.stats.memory_pressure)),
    ("pressure_memory_stalled_seconds_total", "Time that all tasks waited for memory.", |g| stalled(&g.usage.stats.memory_pressure)),
    ("pressure_io_waiting_seconds_total", "Time that some task waited for I/O.", |g| waiting(&g.usage.stats.io_pressure)),
    ("pressure_io_stalled_seconds_total", "Time that all tasks waited for I/O.", |g| stalled(&g.usage.stats.io_pressure)),
];

const DISK: [Figure<BlockIo, u64>; 4] = [
    ("fs_reads_total", "Reads completed.", |io| io.reads),
    ("fs_writes_total", "Writes completed.", |io| io.writes),
    ("fs_reads_bytes_total", "Bytes read.", |io| io.read_bytes),
    ("fs_writes_bytes_total", "Bytes written.", |io| io.write_bytes),
];

const TRAFFIC: [Figure<Traffic, u64>; 4] = [
    ("bytes_total", "Bytes.", |traffic| traffic.bytes),
    ("packets_total", "Packets.", |traffic| traffic.packets),
    ("errors_total", "Packets with errors.", |traffic| traffic.errors),
    ("packets_dropped_total", "Packets dropped.", |traffic| traffic.dropped),
];

fn labels(usage: &Usage, [container, image, name, namespace, pod]: [&str; 5]) -> Labels {
    Labels::default().with(&[
        ("container", container),
        ("id", &usage.path),
        ("image", image),
        ("name", name),
        ("namespace", namespace),
        ("pod", pod),
    ])
}

/// `/dev/sda` for `8:0`.
fn device_path(numbers: &str) -> String {
    let link = std::fs::read_link(format!("/sys/dev/block/{numbers}")).unwrap_or_default();
    link.file_name().map_or_else(|| numbers.to_owned(), |name| format!("/dev/{}", name.display()))
}

impl Samples {
    fn of(snapshot: Snapshot) -> Self {
        let plain = |usage, names: [&str; 5]| Group { labels: labels(&usage, names), usage, cpu_limit: (None, None) };
        let mut interfaces = Vec::new();
        let mut add_interfaces = |owner: Labels, network: Vec<Interface>| {
            interfaces.extend(network.into_iter().map(|one| (owner.clone().with(&[("interface", &one.name)]), one)));
        };
        add_interfaces(labels(&snapshot.node, [""; 5]), snapshot.network);
        let mut groups = vec![plain(snapshot.node, [""; 5])];
        groups.extend(snapshot.system.into_iter().map(|(_, usage)| plain(usage, [""; 5])));
        for pod in snapshot.pods {
            let namespace = pod.pod.namespace();
            let name = pod.pod.name();
            // Upstream counts a pod's traffic on its pause container, and dashboards select it by a non-empty image.
            add_interfaces(labels(&pod.usage, ["", "sandbox", &pod.uid, namespace, name]), pod.network);
            groups.push(plain(pod.usage, ["", "", "", namespace, name]));
            for one in pod.containers {
                let group = plain(one.usage, [&one.name, &one.image, &one.id, namespace, name]);
                groups.push(Group { cpu_limit: one.cpu_limit, ..group });
            }
        }
        let mut devices = HashMap::new();
        let mut disks = Vec::new();
        for group in &groups {
            for (numbers, io) in &group.usage.stats.block_io {
                let device = devices.entry(numbers).or_insert_with(|| device_path(numbers));
                disks.push((group.labels.clone().with(&[("device", device)]), *io));
            }
        }
        Self { at: snapshot.at, groups, disks, interfaces }
    }

    fn family(&self, name: &str, help: &str, values: &mut dyn Iterator<Item = (&Labels, f64)>) -> Text {
        let name = format!("container_{name}");
        let mut text = Text::default();
        text.family(&name, kind_of(&name), help);
        for (labels, value) in values {
            let of_all_cpus = name == "container_cpu_usage_seconds_total";
            let extended = of_all_cpus.then(|| labels.clone().with(&[("cpu", "total")]));
            text.labelled(&name, extended.as_ref().unwrap_or(labels), &value, Some(self.at.as_millisecond()));
        }
        text
    }
}

/// One family after another, each written when it is asked for: a full node's come to megabytes.
pub fn write(snapshot: Snapshot) -> impl Iterator<Item = Text> {
    let mut machine = Text::default();
    machine.single("machine_cpu_cores", "Logical processors.", &[], snapshot.machine.cpus);
    machine.single("machine_memory_bytes", "Installed memory.", &[], snapshot.machine.memory);
    machine.single("machine_swap_bytes", "Swap space.", &[], snapshot.machine.swap);

    let all = Arc::new(Samples::of(snapshot));
    let samples = all.clone();
    let groups = GROUP.iter().map(move |(name, help, figure)| {
        samples.family(name, help, &mut samples.groups.iter().filter_map(|group| Some((&group.labels, figure(group)?))))
    });
    let samples = all.clone();
    let last_seen = std::iter::once_with(move || {
        let mut values = samples.groups.iter().map(|group| (&group.labels, samples.at.as_second() as f64));
        samples.family("last_seen", "When it was last seen, in Unix time.", &mut values)
    });
    let samples = all.clone();
    let disks = DISK.iter().map(move |(name, help, figure)| {
        samples.family(name, help, &mut samples.disks.iter().map(|(labels, io)| (labels, figure(io) as f64)))
    });
    let ways = ["receive", "transmit"].into_iter().flat_map(|way| TRAFFIC.map(|figure| (way, figure)));
    let traffic = ways.map(move |(way, (name, help, figure))| {
        let mut values = all.interfaces.iter().map(|(labels, interface)| {
            (labels, figure(if way == "receive" { &interface.received } else { &interface.sent }) as f64)
        });
        all.family(&format!("network_{way}_{name}"), help, &mut values)
    });
    [machine].into_iter().chain(groups).chain(last_seen).chain(disks).chain(traffic)
}
