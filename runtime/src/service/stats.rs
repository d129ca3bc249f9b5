//! CRI's statistics. Everything is read when it is asked for, and these functions block.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use coracle_proto::cri::{self, UInt64Value};

use super::target::in_network;
use crate::cgroups::Stats;
use crate::engine::{Container, CpuRate, Inventory, Measurement, Sandbox};
use crate::folders::Folders;
use crate::{gvisor, sys};

/// Where writable layers are.
pub struct Disk {
    pub folders: Folders,
    /// The path by which CRI's clients know the file system of images and writable layers.
    pub image_root: PathBuf,
}

fn value(value: u64) -> Option<UInt64Value> {
    Some(UInt64Value { value })
}

/// The image's volumes count too, since they go when the container goes. So do the sandbox's files, such as
/// /etc/resolv.conf, since the container can write to them and CRI has no other figure for them.
fn writable_layer(disk: &Disk, container: &Container) -> cri::FilesystemUsage {
    let Measurement { used, timestamp, .. } =
        container.disk.measure(&[disk.folders.data_of(&container.id), disk.folders.data_of(&container.sandbox_id)]);
    let fs_id = Some(cri::FilesystemIdentifier { mountpoint: disk.image_root.to_string_lossy().into() });
    cri::FilesystemUsage { timestamp, fs_id, used_bytes: value(used.bytes), inodes_used: value(used.inodes) }
}

fn cpu(stats: &Stats, rate: &CpuRate, timestamp: i64) -> cri::CpuUsage {
    let usage_nano_cores = rate.sample(stats.cpu_usage_ns).and_then(value);
    cri::CpuUsage {
        timestamp,
        usage_core_nano_seconds: value(stats.cpu_usage_ns),
        usage_nano_cores,
        psi: stats.cpu_pressure.clone(),
    }
}

fn memory(stats: &Stats, timestamp: i64) -> cri::MemoryUsage {
    cri::MemoryUsage {
        timestamp,
        working_set_bytes: value(stats.memory_working_set),
        available_bytes: stats.memory_limit.and_then(|limit| value(limit.saturating_sub(stats.memory_working_set))),
        usage_bytes: value(stats.memory_usage),
        rss_bytes: value(stats.memory_rss),
        page_faults: value(stats.page_faults),
        major_page_faults: value(stats.major_page_faults),
        psi: stats.memory_pressure.clone(),
    }
}

fn io(stats: &Stats, timestamp: i64) -> Option<cri::IoUsage> {
    stats.io_pressure.clone().map(|psi| cri::IoUsage { timestamp, psi: Some(psi) })
}

/// `None` unless it runs.
fn read(container: &Container) -> Option<Stats> {
    container.running().ok()?;
    let group = container.record().leaf.group().ok()?;
    Stats::read(&group).ok()
}

/// Like [`read`], but a container in gVisor has no cgroup of its own to ask.
pub fn read_container(disk: &Disk, container: &Container) -> Option<Stats> {
    let in_gvisor = container.record().gvisor && container.running().is_ok();
    if in_gvisor { gvisor::stats(&disk.folders.run_of(&container.id)) } else { read(container) }
}

/// The pod's own cgroup or, for a sandbox that was given none, the sum of its containers.
pub fn read_pod(sandbox: &Sandbox, containers: &[Arc<Container>]) -> Stats {
    let record = sandbox.record().clone();
    let own = record.leaf.parent().filter(|_| !record.cgroup_parent.is_empty());
    let own = own.or_else(|| record.leaf.group().ok().filter(|_| record.gvisor)).and_then(|pod| Stats::read(&pod).ok());
    own.unwrap_or_else(|| {
        containers.iter().filter_map(|container| read(container)).fold(Stats::default(), |sum, one| Stats {
            cpu_usage_ns: sum.cpu_usage_ns + one.cpu_usage_ns,
            memory_usage: sum.memory_usage + one.memory_usage,
            memory_working_set: sum.memory_working_set + one.memory_working_set,
            memory_rss: sum.memory_rss + one.memory_rss,
            page_faults: sum.page_faults + one.page_faults,
            major_page_faults: sum.major_page_faults + one.major_page_faults,
            ..sum
        })
    })
}

pub fn of_containers(disk: &Disk, containers: &[Arc<Container>]) -> Vec<cri::ContainerStats> {
    let one = |container: &Arc<Container>| {
        let stats = read_container(disk, container);
        let timestamp = sys::now();
        let cri::Container { id, metadata, labels, annotations, .. } = super::info::container_summary(container);
        cri::ContainerStats {
            attributes: Some(cri::ContainerAttributes { id, metadata, labels, annotations }),
            cpu: stats.as_ref().map(|stats| cpu(stats, &container.cpu, timestamp)),
            memory: stats.as_ref().map(|stats| memory(stats, timestamp)),
            writable_layer: Some(writable_layer(disk, container)),
            swap: stats.as_ref().map(|stats| cri::SwapUsage {
                timestamp,
                swap_available_bytes: stats.swap_limit.and_then(|limit| value(limit.saturating_sub(stats.swap_usage))),
                swap_usage_bytes: value(stats.swap_usage),
            }),
            io: stats.as_ref().and_then(|stats| io(stats, timestamp)),
        }
    };
    containers.iter().map(one).collect()
}

/// Each interface but the loopback, with the sixteen counters of /proc/net/dev.
pub fn interfaces(sandbox: &Sandbox, containers: &[Arc<Container>]) -> Vec<(String, Vec<u64>)> {
    let read = |process: &str| fs::read_to_string(format!("/proc/{process}/net/dev")).ok();
    // A running container shows the namespace without a thread to enter it.
    let mut members = containers.iter().filter(|container| !container.record().gvisor);
    let member = members.find_map(|container| read(&container.running().ok()?.started.pid.to_string()));
    let table = member.or_else(|| in_network(sandbox.network_namespace().as_deref(), || read("thread-self")).ok()?);
    let parse = |line: &str| {
        let (name, counters) = line.split_once(':')?;
        let counters: Vec<u64> = counters.split_whitespace().map_while(|count| count.parse().ok()).collect();
        (name.trim() != "lo" && counters.len() == 16).then(|| (name.trim().to_owned(), counters))
    };
    table.unwrap_or_default().lines().filter_map(parse).collect()
}

pub fn of_sandboxes(inventory: &Inventory, disk: &Disk, sandboxes: &[Arc<Sandbox>]) -> Vec<cri::PodSandboxStats> {
    let one = |sandbox: &Arc<Sandbox>| {
        let mut containers = inventory.containers_of(&sandbox.id);
        containers.retain(|container| container.running().is_ok());
        let stats = read_pod(sandbox, &containers);
        let timestamp = sys::now();
        let interfaces = interfaces(sandbox, &containers).into_iter().map(|(name, counters)| {
            let [rx_bytes, rx_errors, tx_bytes, tx_errors] = [0, 2, 8, 10].map(|column| value(counters[column]));
            cri::NetworkInterfaceUsage { name, rx_bytes, rx_errors, tx_bytes, tx_errors }
        });
        let interfaces: Vec<_> = interfaces.collect();
        let default_interface = interfaces.iter().find(|interface| interface.name == "eth0").cloned();
        let groups = containers.iter().filter_map(|container| container.record().leaf.group().ok());
        let processes = groups.map(|group| group.processes().len() as u64).sum();
        let cri::PodSandbox { id, metadata, labels, annotations, .. } = super::info::sandbox_summary(sandbox);
        cri::PodSandboxStats {
            attributes: Some(cri::PodSandboxAttributes { id, metadata, labels, annotations }),
            linux: Some(cri::LinuxPodSandboxStats {
                cpu: Some(cpu(&stats, &sandbox.cpu, timestamp)),
                memory: Some(memory(&stats, timestamp)),
                network: Some(cri::NetworkUsage { timestamp, default_interface, interfaces }),
                process: Some(cri::ProcessUsage { timestamp, process_count: value(processes) }),
                containers: of_containers(disk, &containers),
                io: io(&stats, timestamp),
            }),
        }
    };
    sandboxes.iter().filter(|sandbox| sandbox.check_ready().is_ok()).map(one).collect()
}
