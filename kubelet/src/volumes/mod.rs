//! Pods' volumes.
//!
//! - `pod` sets up each volume by its kind, and `container` turns them into a container's mounts.
//! - `render`, `projected` and `atomic` make files from API objects, and `nested` the mount points among them.
//! - `source` and `persistent` follow a claim to its storage: `local` with `disk`, NFS, `flex` or `csi`.
//! - `clean_up` takes all of it down from what is on disk, through `tree`, which never deletes across a mount.

mod atomic;
mod clean_up;
mod container;
mod csi;
mod disk;
mod empty_dir;
mod flex;
mod host_path;
mod layout;
mod local;
mod mount;
mod nested;
mod ownership;
mod persistent;
mod pod;
mod projected;
mod quota;
mod read_file;
mod render;
mod source;
mod sub_path;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use coracle_base::id::PodUid;
use coracle_base::task;
pub use coracle_base::tree::{Footprint, measure, remove_tree};
use coracle_cluster::events::Recorder;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Pod, Volume};
use tokio::sync::watch;

pub use self::clean_up::tear_down_without_drivers;
pub use self::container::recursive_read_only;
use self::layout::PodFolder;
pub use self::pod::PodVolumes;
use self::pod::{PodContext, VolumeSet};
pub use self::projected::unmount_shared_tmpfs;
pub use self::usage::{Figures, USAGE_WAIT, VolumeUsage};
use crate::config::{self, Config};
use crate::locks::Locks;
use crate::node::{Facts, Node};
use crate::objects::{PodObjects, Server};
use crate::plugins::Drivers;
use crate::pod_table::Entry;
use crate::series::STORAGE_OPERATION;
use crate::spec::{PodExt, StatusExt};

#[derive(Clone)]
pub struct Volumes(Arc<Shared>);

struct Shared {
    root: PathBuf,
    config: config::Live,
    server: Server,
    node: Node,
    drivers: Drivers,
    events: Recorder,
    pods: Mutex<BTreeMap<PodUid, Weak<VolumeSet>>>,
    /// Shared by work on a pod's volumes, and taken whole by their tear-down.
    pod_locks: Locks,
    /// Drivers expect one call at a time for each volume.
    volume_locks: Locks,
    /// Held from reading the volumes in use to reporting them.
    reporting: Mutex<()>,
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    task::spawn_blocking(work).await?
}

async fn timed<T>(operation: &str, kind: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let start = Instant::now();
    let result = work.await;
    STORAGE_OPERATION
        .observe(&[operation, if result.is_ok() { "success" } else { "fail-unknown" }, kind], start.elapsed());
    result
}

impl Shared {
    fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    fn facts(&self) -> Arc<Facts> {
        self.node.facts().borrow().clone()
    }

    fn pods(&self) -> MutexGuard<'_, BTreeMap<PodUid, Weak<VolumeSet>>> {
        self.pods.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It blocks.
    fn report_in_use(&self) -> Result<()> {
        let _guard = self.reporting.lock().unwrap_or_else(PoisonError::into_inner);
        let in_use = csi::in_use(&self.root)?;
        self.node.report(|reported| reported.volumes_in_use = Some(in_use));
        Ok(())
    }
}

impl Volumes {
    /// Tells the node which attached volumes are still in use from before.
    pub async fn open(config: config::Live, server: Server, node: Node, drivers: Drivers, events: Recorder) -> Self {
        let root = config.borrow().root_dir.clone();
        let (pods, pod_locks, volume_locks, reporting) = Default::default();
        let shared =
            Arc::new(Shared { root, config, server, node, drivers, events, pods, pod_locks, volume_locks, reporting });
        let volumes = Self(shared.clone());
        if let Err(error) = blocking(move || shared.report_in_use()).await {
            tracing::warn!("cannot tell which volumes are in use: {error:#}");
        }
        volumes
    }

    /// Sets up the volumes that the pod's containers use. It may be called again after a failure or a restart.
    pub async fn set_up(&self, pod: &Arc<Pod>, objects: &PodObjects) -> Result<PodVolumes> {
        let folder = PodFolder::new(&self.0.root, &pod.pod_uid())?;
        let context = PodContext {
            volumes: self.0.clone(),
            folder,
            pod: watch::Sender::new(pod.clone()),
            objects: objects.clone(),
            memory_quota: <_>::default(),
        };
        let volumes = PodVolumes::new(context);
        volumes.set_up_for(pod.containers().collect()).await?;
        self.0.pods().insert(pod.pod_uid(), Arc::downgrade(&volumes.0));
        Ok(volumes)
    }

    /// Unmounts and removes the pod's volumes. After it succeeds, none is mounted under the pod's folder.
    pub async fn tear_down(&self, uid: &PodUid) -> Result<()> {
        let set = self.0.pods().remove(uid);
        if let Some(set) = set.and_then(|set| set.upgrade()) {
            set.ready().clear();
        }
        let work = clean_up::tear_down(self.0.clone(), PodFolder::new(&self.0.root, uid)?);
        task::spawn(timed("volume_unmount", "all", Box::pin(work))).await?
    }

    /// Returns once the pod's emptyDir volumes have been torn down.
    pub async fn wait_until_empty_dirs_removed(&self, uid: &PodUid) {
        let Ok(pod) = PodFolder::new(&self.0.root, uid) else { return };
        while tokio::fs::try_exists(pod.volumes().join(layout::EMPTY_DIR)).await.unwrap_or(false) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// How many volumes of each kind these pods need, and how many of those are set up, under upstream's labels.
    pub fn count_by_plugin(&self, pods: &[Entry]) -> BTreeMap<(&'static str, &'static str), usize> {
        let mut counts = BTreeMap::new();
        for pod in pods.iter().filter(|entry| !entry.status.is_terminal()).map(|entry| &entry.pod) {
            let set = self.0.pods().get(&pod.pod_uid()).and_then(Weak::upgrade);
            let used: BTreeSet<&str> = pod.containers().flat_map(pod::names_used_by).collect();
            let is_used = |volume: &&Volume| used.contains(volume.name.as_str());
            for volume in pod.spec().volumes.iter().flatten().filter(is_used) {
                let is_ready = set.as_ref().is_some_and(|set| set.ready().contains_key(&volume.name));
                *counts.entry((pod::kind(volume), "desired_state_of_world")).or_default() += 1;
                *counts.entry((pod::kind(volume), "actual_state_of_world")).or_default() += usize::from(is_ready);
            }
        }
        counts
    }

    /// The latest figures of a pod's volumes. Those older than `volumeStatsAggPeriod` are measured again, and the
    /// answer waits for that until `deadline` at most. A period that is not positive turns the figures off.
    pub async fn usage(&self, uid: &PodUid, deadline: Instant) -> Vec<VolumeUsage> {
        let max_age = self.0.config().volume_stats_agg_period;
        if max_age.is_zero() {
            return Vec::new();
        }
        let readings = self.ready(uid).into_iter().map(|(name, ready)| usage::latest(name, ready, max_age, deadline));
        join_all(readings).await.into_iter().flatten().collect()
    }

    /// Measures the volumes that the pod keeps on the node's disk, however long that takes.
    pub async fn ephemeral_usage(&self, uid: &PodUid) -> Vec<VolumeUsage> {
        let readings = self.ready(uid).into_iter().map(|(name, ready)| usage::on_disk_now(name, ready));
        join_all(readings).await.into_iter().flatten().collect()
    }

    fn ready(&self, uid: &PodUid) -> BTreeMap<String, Arc<pod::ReadyVolume>> {
        let set = self.0.pods().get(uid).and_then(Weak::upgrade);
        set.map(|set| set.ready().clone()).unwrap_or_default()
    }
}
