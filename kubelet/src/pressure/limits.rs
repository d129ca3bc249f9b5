//! Evicts pods that pass their own limits on ephemeral storage, or an emptyDir's `sizeLimit`.
//!
//! Only pods with such a limit are measured, and only after the disks' free space has changed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::id::PodUid;
use coracle_base::quantity::Amount;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;

use super::disk_usage::{DiskMeter, DiskUsage};
use super::evict::{Evictor, IMMEDIATE_GRACE};
use super::signals::{Signal, SignalReader};
use super::thresholds::LONGEST_INTERVAL;
use crate::pod_table::Restart;
use crate::pod_table::Termination;
use crate::resources;
use crate::spec::PodExt;

const STORAGE: &str = "ephemeral-storage";

/// One limit of a pod, with what counts against it.
#[derive(Debug)]
struct StorageLimit {
    left: i64,
    /// The label of the evictions metric.
    signal: &'static str,
    message: String,
}

/// In the order in which upstream looks at them.
fn storage_limits(pod: &Pod, found: &DiskUsage) -> Vec<StorageLimit> {
    let mut storage_limits = Vec::new();
    let mut add = |limit: Amount, used: i64, signal, message| {
        storage_limits.extend((limit > Amount::ZERO).then(|| StorageLimit {
            left: limit.whole() - used,
            signal,
            message,
        }));
    };
    for volume in pod.spec().volumes.iter().flatten() {
        // The kernel holds a volume in memory to its size.
        let on_disk = volume.empty_dir.as_ref().filter(|it| it.medium.as_deref().unwrap_or_default().is_empty());
        let Some(limit) = on_disk.and_then(|it| it.size_limit.as_ref()) else { continue };
        let used = found.volumes.get(&volume.name).map_or(0, |it| it.bytes.cast_signed());
        let message = format!("Usage of EmptyDir volume {:?} exceeds the limit {:?}. ", volume.name, limit.0);
        add(Amount::of(limit), used, "emptydirfs.limit", message);
    }
    let whole = resources::limits(pod).get(STORAGE).copied().unwrap_or_default();
    let message = format!(
        "Pod ephemeral local storage usage exceeds the total limit of containers {}. ",
        shortest_spelling(whole)
    );
    add(whole, found.total().bytes.cast_signed(), "ephemeralpodfs.limit", message);
    for container in pod.containers() {
        let limit = resources::limit(&container.resources, STORAGE);
        let message = format!(
            "Container {} exceeded its local ephemeral storage limit {:?}. ",
            container.name,
            shortest_spelling(limit)
        );
        add(limit, found.of_container(&container.name), "ephemeralcontainerfs.limit", message);
    }
    storage_limits
}

fn shortest_spelling(amount: Amount) -> String {
    std::cmp::min_by_key(amount.binary().0, amount.decimal().0, String::len)
}

struct Measured {
    at: Instant,
    /// The free bytes on the node's and the images' file systems then.
    free: [i64; 2],
    /// The distance to the pod's nearest limit then.
    left: i64,
    /// Whether `free` was the same at the measurement before. The runtime's figures lag, so one more look is needed.
    is_settled: bool,
}

/// `period` is `volumeStatsAggPeriod`.
pub async fn enforce(period: Duration, signals: Arc<SignalReader>, disk_meter: DiskMeter, evictor: Arc<Evictor>) {
    let mut measured: BTreeMap<PodUid, Measured> = BTreeMap::new();
    loop {
        tokio::time::sleep(period.clamp(IMMEDIATE_GRACE, LONGEST_INTERVAL)).await;
        let mut limited = evictor.evictable();
        limited.retain(|pod| has_limits(pod));
        measured.retain(|uid, _| limited.iter().any(|pod| pod.uid() == uid.as_str()));
        if limited.is_empty() {
            continue;
        }
        let readings = signals.read().await;
        let free = [Signal::NodeFs, Signal::ImageFs].map(|signal| readings.get(&signal).map_or(0, |it| it.available));
        let mut over = Vec::new();
        for pod in limited {
            let last = measured.get(&pod.pod_uid());
            let is_due = last.is_none_or(|last| {
                let taken: i64 = last.free.iter().zip(free).map(|(then, now)| (then - now).max(0)).sum();
                taken > last.left || last.at.elapsed() >= period && !(last.is_settled && last.free == free)
            });
            if !is_due {
                continue;
            }
            let is_settled = last.is_some_and(|last| last.free == free);
            let storage_limits = storage_limits(&pod, &disk_meter.disk_usage(&pod).await);
            let left = storage_limits.iter().map(|bound| bound.left).min().unwrap_or(i64::MAX);
            measured.insert(pod.pod_uid(), Measured { at: Instant::now(), free, left, is_settled });
            over.extend(
                storage_limits.into_iter().find(|bound| bound.left < 0).map(|bound| evict_over(&evictor, pod, bound)),
            );
        }
        join_all(over).await;
    }
}

async fn evict_over(evictor: &Evictor, pod: Arc<Pod>, StorageLimit { signal, message, .. }: StorageLimit) {
    evictor
        .evict(
            &pod,
            signal,
            Termination {
                reason: "Evicted".into(),
                message,
                grace: Some(IMMEDIATE_GRACE),
                disruption: false,
                restart: Restart::AfterBackoff,
            },
        )
        .await;
    evictor.remove_containers_and_logs(&pod).await;
}

fn has_limits(pod: &Pod) -> bool {
    pod.containers().any(|container| resources::limit(&container.resources, STORAGE) > Amount::ZERO)
        || pod.spec().volumes.iter().flatten().any(|it| it.empty_dir.as_ref().is_some_and(|it| it.size_limit.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volumes::Footprint;

    #[test]
    fn each_limit_counts_its_own_part() {
        let pod = crate::spec::pod(
            "volumes: [{name: v, emptyDir: {sizeLimit: 2k}}], containers: [
                {name: a, resources: {limits: {ephemeral-storage: 1k}}},
                {name: b, resources: {limits: {ephemeral-storage: 1k}}}]",
        );
        let broken = |volume, log, layer| {
            let part = |name: &str, bytes| [(name.to_owned(), Footprint { bytes, inodes: 1 })].into();
            let found = DiskUsage {
                volumes: part("v", volume),
                logs: part("a", log),
                layers: part("a", layer),
                ..DiskUsage::default()
            };
            storage_limits(&pod, &found).into_iter().find(|bound| bound.left < 0).map(|bound| bound.message)
        };
        assert_eq!(broken(1000, 500, 500), None);
        assert_eq!(broken(2001, 0, 0).unwrap(), "Usage of EmptyDir volume \"v\" exceeds the limit \"2k\". ");
        assert!(broken(1500, 300, 300).unwrap().ends_with("total limit of containers 2k. "));
        assert_eq!(broken(0, 501, 500).unwrap(), "Container a exceeded its local ephemeral storage limit \"1k\". ");
    }
}
