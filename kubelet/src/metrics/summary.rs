//! `/stats/summary`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use coracle_base::task;
use coracle_proto::cri::{FilesystemUsage, PsiData, PsiStats};
use futures::StreamExt;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Metrics;
use super::network::Interface;
use super::snapshot::{Detail, PodUsage, Snapshot, Usage};
use crate::node::machine;
use crate::spec::PodExt;
use crate::volumes::{self, Figures, Footprint};

/// How many pods' volumes are measured at once.
const CONCURRENT_PODS: usize = 4;

/// What a full summary adds to a snapshot.
struct Disks {
    node: Figures,
    images: Figures,
    /// Each container's writable layer, by its ID.
    layers: HashMap<String, Footprint>,
    /// Until when volumes that are being measured are waited for.
    deadline: Instant,
}

impl Metrics {
    /// `brief` keeps only CPU and memory, and touches no disk.
    pub(super) async fn summary(&self, brief: bool) -> Result<String> {
        let snapshot = self.snapshot(if brief { Detail::Cgroups } else { Detail::Network }).await?;
        let disks = if brief { None } else { Some(self.disks().await?) };
        let name = self.config.borrow().node_name.clone();
        // Each pod becomes text at once: a hundred of them as values would cost megabytes.
        let pods: Vec<_> = snapshot.pods.iter().map(|pod| self.pod_summary(pod, snapshot.at, disks.as_ref())).collect();
        let pods: Vec<_> = futures::stream::iter(pods).buffered(CONCURRENT_PODS).collect().await;
        Ok(format!(r#"{{"node":{},"pods":[{}]}}"#, node(&name, &snapshot, disks.as_ref()), pods.join(",")))
    }

    async fn disks(&self) -> Result<Disks> {
        let used = |usage: &FilesystemUsage| Footprint {
            bytes: usage.used_bytes.as_ref().map_or(0, |bytes| bytes.value),
            inodes: usage.inodes_used.as_ref().map_or(0, |inodes| inodes.value),
        };
        let containers = self.cri.runtime.list_container_stats(<_>::default()).await?.stats.into_iter();
        let layers =
            containers.filter_map(|stats| Some((stats.attributes?.id, used(&stats.writable_layer?)))).collect();
        let store = self
            .cri
            .images
            .image_fs_info(<_>::default())
            .await?
            .image_filesystems
            .into_iter()
            .next()
            .unwrap_or_default();
        let root = self.config.borrow().root_dir.clone();
        let read = move || {
            let node = Figures::of(&root)?;
            let images = store.fs_id.as_ref().and_then(|id| Figures::of(id.mountpoint.as_ref()).ok()).unwrap_or(node);
            Ok(Disks {
                node,
                images: share(images, used(&store)),
                layers,
                deadline: Instant::now() + volumes::USAGE_WAIT,
            })
        };
        task::spawn_blocking(read).await?
    }

    async fn pod_summary(&self, usage: &PodUsage, at: Timestamp, disks: Option<&Disks>) -> String {
        let pod = &usage.pod;
        let mut summary = group(&usage.usage, at, disks.is_some());
        summary["podRef"] = json!({"name": pod.name(), "namespace": pod.namespace(), "uid": usage.uid});
        summary["containers"] =
            usage.containers.iter().map(|one| named(&one.name, group(&one.usage, at, disks.is_some()))).collect();
        let Some(disks) = disks else { return summary.to_string() };

        let folder = crate::pod::folders::logs(&self.config.borrow(), pod);
        let folders: Vec<PathBuf> =
            usage.containers.iter().map(|one| folder.join(&one.name)).chain([folder.clone()]).collect();
        let measure =
            move || folders.iter().map(|folder| volumes::measure(folder).unwrap_or_default()).collect::<Vec<_>>();
        let mut logs = task::spawn_blocking(measure).await.unwrap_or_default();
        let mut ephemeral = logs.pop().unwrap_or_default();
        for (index, (container, logs)) in usage.containers.iter().zip(logs).enumerate() {
            let layer = disks.layers.get(&container.id).copied().unwrap_or_default();
            summary["containers"][index]["rootfs"] = file_system(share(disks.images, layer), at);
            summary["containers"][index]["logs"] = file_system(share(disks.node, logs), at);
            ephemeral = Footprint { bytes: ephemeral.bytes + layer.bytes, inodes: ephemeral.inodes + layer.inodes };
        }
        let mut listed = Vec::new();
        for volume in self.volumes.usage(&pod.pod_uid(), disks.deadline).await {
            if volume.is_ephemeral {
                ephemeral.bytes += volume.figures.used;
                ephemeral.inodes += volume.figures.inodes_used;
            }
            let mut entry = named(&volume.name, file_system(volume.figures, at));
            if let Some(claim) = volume.claim {
                entry["pvcRef"] = json!({"name": claim, "namespace": pod.namespace()});
            }
            listed.push(entry);
        }
        summary["volume"] = listed.into();
        summary["ephemeral-storage"] = file_system(share(disks.node, ephemeral), at);
        summary["network"] = network(&usage.network, at);
        summary["process_stats"] = json!({"process_count": usage.usage.stats.pids});
        summary.to_string()
    }
}

fn node(name: &str, snapshot: &Snapshot, disks: Option<&Disks>) -> Value {
    let at = snapshot.at;
    let full = disks.is_some();
    let mut node = group(&snapshot.node, at, full);
    node["nodeName"] = json!(name);
    node["systemContainers"] =
        snapshot.system.iter().map(|(name, usage)| named(name, group(usage, at, full))).collect();
    if let Some(disks) = disks {
        let number = |name| machine::text(format!("/proc/sys/kernel/{name}")).parse::<u64>().ok();
        let tasks = machine::text("/proc/loadavg").split([' ', '/']).nth(4).and_then(|count| count.parse::<u64>().ok());
        let most = ["pid_max", "threads-max"].into_iter().filter_map(number).min();
        node["rlimit"] = json!({"time": time(at), "maxpid": most, "curproc": tasks});
        node["network"] = network(&snapshot.network, at);
        node["fs"] = file_system(disks.node, at);
        node["runtime"] =
            json!({"imageFs": file_system(disks.images, at), "containerFs": file_system(disks.images, at)});
    }
    node
}

fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

fn named(name: &str, mut value: Value) -> Value {
    value["name"] = json!(name);
    value
}

/// An object without its null fields.
fn present(mut value: Value) -> Value {
    value.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    value
}

fn pressure(stats: &Option<PsiStats>) -> Option<Value> {
    let line = |data: &Option<PsiData>| {
        let data = data.clone().unwrap_or_default();
        json!({"total": data.total / 1000, "avg10": data.avg10, "avg60": data.avg60, "avg300": data.avg300})
    };
    stats.as_ref().map(|stats| json!({"full": line(&stats.full), "some": line(&stats.some)}))
}

fn group(usage: &Usage, at: Timestamp, full: bool) -> Value {
    let stats = &usage.stats;
    let now = time(at);
    let swap_left = stats.swap_limit.map(|limit| limit.saturating_sub(stats.swap_usage));
    present(json!({
        "startTime": time(usage.started),
        "cpu": present(json!({
            "time": now,
            "usageNanoCores": usage.nano_cores,
            "usageCoreNanoSeconds": stats.cpu_usage_ns,
            "psi": pressure(&stats.cpu_pressure),
        })),
        "memory": present(json!({
            "time": now,
            "availableBytes": stats.memory_limit.map(|limit| limit.saturating_sub(stats.memory_working_set)),
            "usageBytes": stats.memory_usage,
            "workingSetBytes": stats.memory_working_set,
            "rssBytes": stats.memory_rss,
            "pageFaults": stats.page_faults,
            "majorPageFaults": stats.major_page_faults,
            "psi": pressure(&stats.memory_pressure),
        })),
        "swap": present(json!({"time": now, "swapUsageBytes": stats.swap_usage, "swapAvailableBytes": swap_left})),
        "io": pressure(&stats.io_pressure).filter(|_| full).map(|psi| json!({"time": now, "psi": psi})),
    }))
}

/// A file system's figures, with one user's share as what is used.
fn share(whole: Figures, part: Footprint) -> Figures {
    Figures { used: part.bytes, inodes_used: part.inodes, ..whole }
}

fn file_system(figures: Figures, at: Timestamp) -> Value {
    json!({
        "time": time(at),
        "availableBytes": figures.available,
        "capacityBytes": figures.capacity,
        "usedBytes": figures.used,
        "inodesFree": figures.inodes_free,
        "inodes": figures.inodes,
        "inodesUsed": figures.inodes_used,
    })
}

fn network(interfaces: &[Interface], at: Timestamp) -> Value {
    let one = |Interface { name, received, sent }: &Interface| json!({"name": name, "rxBytes": received.bytes, "rxErrors": received.errors, "txBytes": sent.bytes, "txErrors": sent.errors});
    let mut network = interfaces.iter().find(|interface| interface.name == "eth0").map_or(json!({"name": ""}), one);
    network["time"] = json!(time(at));
    network["interfaces"] = interfaces.iter().map(one).collect();
    network
}
