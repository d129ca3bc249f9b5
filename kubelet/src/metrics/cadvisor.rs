//! `/metrics/cadvisor`: the series of cAdvisor that dashboards and alerts use.

use coracle_base::metrics::{Text, kind_of};
use coracle_proto::cri::PsiStats;
use coracle_runtime::cgroups::BlockIo;

use super::network::{Interface, Traffic};
use super::snapshot::{Snapshot, Usage};
use crate::spec::PodExt;

struct Group<'a> {
    labels: [(&'a str, &'a str); 6],
    usage: &'a Usage,
    cpu_limit: (Option<u64>, Option<u64>),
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
fn figures<'a>() -> [Figure<Group<'a>, Option<f64>>; 20] {[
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
]}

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

fn labels<'a>(usage: &'a Usage, [container, image, name, namespace, pod]: [&'a str; 5]) -> [(&'a str, &'a str); 6] {
    [
        ("container", container),
        ("id", &usage.path),
        ("image", image),
        ("name", name),
        ("namespace", namespace),
        ("pod", pod),
    ]
}

/// `/dev/sda` for `8:0`.
fn device_path(numbers: &str) -> String {
    let link = std::fs::read_link(format!("/sys/dev/block/{numbers}")).unwrap_or_default();
    link.file_name().map_or_else(|| numbers.to_owned(), |name| format!("/dev/{}", name.display()))
}

pub fn write(snapshot: &Snapshot) -> Text {
    let plain = |usage, names| Group { labels: labels(usage, names), usage, cpu_limit: (None, None) };
    let mut groups = vec![plain(&snapshot.node, [""; 5])];
    groups.extend(snapshot.system.iter().map(|(_, usage)| plain(usage, [""; 5])));
    let mut networks: Vec<(_, &[Interface])> = vec![(groups[0].labels, &snapshot.network)];
    for pod in &snapshot.pods {
        let namespace = pod.pod.namespace();
        let name = pod.pod.name();
        groups.push(plain(&pod.usage, ["", "", "", namespace, name]));
        // Upstream counts a pod's traffic on its pause container, and dashboards select it by a non-empty image.
        networks.push((labels(&pod.usage, ["", "sandbox", &pod.uid, namespace, name]), &pod.network));
        for one in &pod.containers {
            groups.push(Group {
                cpu_limit: one.cpu_limit,
                ..plain(&one.usage, [&one.name, &one.image, &one.id, namespace, name])
            });
        }
    }

    let mut text = Text::default();
    let at = Some(snapshot.at.as_millisecond());
    let family = |text: &mut Text, name: &str, help| {
        let name = format!("container_{name}");
        text.family(&name, kind_of(&name), help);
        name
    };
    text.single("machine_cpu_cores", "Logical processors.", &[], snapshot.machine.cpus);
    text.single("machine_memory_bytes", "Installed memory.", &[], snapshot.machine.memory);
    text.single("machine_swap_bytes", "Swap space.", &[], snapshot.machine.swap);
    for (name, help, figure) in figures() {
        let name = family(&mut text, name, help);
        let extra = if name == "container_cpu_usage_seconds_total" { &[("cpu", "total")][..] } else { &[] };
        for (group, value) in groups.iter().filter_map(|group| Some((group, figure(group)?))) {
            text.sample(&name, &[&group.labels, extra].concat(), value, at);
        }
    }
    let name = family(&mut text, "last_seen", "When it was last seen, in Unix time.");
    groups.iter().for_each(|group| text.sample(&name, &group.labels, snapshot.at.as_second(), at));
    let mut devices = std::collections::HashMap::new();
    for (name, help, figure) in DISK {
        let name = family(&mut text, name, help);
        for group in &groups {
            for (numbers, io) in &group.usage.stats.block_io {
                let device = devices.entry(numbers).or_insert_with(|| device_path(numbers));
                text.sample(&name, &[&group.labels[..], &[("device", device)]].concat(), figure(io), at);
            }
        }
    }
    for (way, (name, help, figure)) in
        ["receive", "transmit"].into_iter().flat_map(|way| TRAFFIC.map(|figure| (way, figure)))
    {
        let name = family(&mut text, &format!("network_{way}_{name}"), help);
        for (labels, interfaces) in &networks {
            for interface in *interfaces {
                let traffic = if way == "receive" { &interface.received } else { &interface.sent };
                text.sample(&name, &[&labels[..], &[("interface", &interface.name)]].concat(), figure(traffic), at);
            }
        }
    }
    text
}
