//! Keeps the node alive when memory, disk, inodes or PIDs run short.
//!
//! One loop reads the `signals`, when the kernel's `alarms` or a timer say so, and has them `judge`d. Each shortage is
//! answered by a task of its own (`evict`, by `ranking`), so that measuring a disk never delays the answer to memory.
//! `limits` holds pods to their own storage limits, `images` collects images, and `oom` reports system OOM kills.

mod alarms;
mod evict;
mod footprint;
mod images;
mod judge;
mod limits;
mod oom;
mod ranking;
mod signals;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use coracle_cluster::events::Recorder;
use coracle_proto::cri::{self, Cri};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Mutex, Notify};
use tokio::task::JoinSet;

use self::alarms::Alarms;
use self::judge::{FAST_TICK, Judge, Rule, SLOW_TICK};
pub use self::ranking::StaticPods;
pub use self::signals::Sensors;
use self::signals::{Readings, Resource};
use crate::config::Config;
use crate::node::Node;
use crate::pod_table::Pods;
use crate::spec::StatusExt;
use crate::volumes::Volumes;

pub struct Guard {
    config: Arc<Config>,
    cri: Cri,
    pods: Pods,
    events: Recorder,
    volumes: Volumes,
    sensors: Sensors,
    static_pods: StaticPods,
    history: Mutex<images::History>,
    image_disk_filled: Notify,
    unrelieved: evict::Unrelieved,
}

impl Guard {
    pub fn new(
        config: Arc<Config>,
        cri: Cri,
        pods: Pods,
        events: Recorder,
        volumes: Volumes,
        sensors: Sensors,
        static_pods: StaticPods,
    ) -> Self {
        Self {
            config,
            cri,
            pods,
            events,
            volumes,
            sensors,
            static_pods,
            history: Mutex::default(),
            image_disk_filled: Notify::new(),
            unrelieved: <_>::default(),
        }
    }

    /// Starts its tasks, which run for as long as the node does.
    pub fn start(self, node: Node) {
        let guard = Arc::new(self);
        tokio::spawn(oom::report(guard.events.clone()));
        tokio::spawn(guard.clone().watch(node));
        if guard.config.local_storage_capacity_isolation {
            tokio::spawn(guard.clone().enforce_limits());
        }
        tokio::spawn(async move {
            guard.find_image_disk().await;
            // Until every pod is known, an image that looks unused may not be.
            guard.pods.synced().await;
            guard.collect_images().await;
        });
    }

    async fn find_image_disk(&self) {
        loop {
            let answer = self.cri.images.image_fs_info(cri::ImageFsInfoRequest {}).await;
            if let Some(disk) = answer.ok().and_then(|answer| answer.image_filesystems.into_iter().next()?.fs_id) {
                self.sensors.image_dir.get_or_init(|| disk.mountpoint.into());
                return;
            }
            tokio::time::sleep(SLOW_TICK).await;
        }
    }

    async fn sensing<T: Default + Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Sensors) -> T + Send + 'static,
    ) -> T {
        let guard = self.clone();
        tokio::task::spawn_blocking(move || read(&guard.sensors)).await.unwrap_or_default()
    }

    async fn read(self: &Arc<Self>) -> Readings {
        self.sensing(Sensors::read).await
    }

    fn evictable(&self) -> Vec<Arc<Pod>> {
        let running = self.pods.list().into_iter().filter(|entry| !entry.status.is_terminal());
        running.map(|entry| entry.pod).filter(|pod| !self.static_pods.spares(pod)).collect()
    }

    async fn watch(self: Arc<Self>, node: Node) {
        let mut judge = Judge::new(&self.config);
        let mut alarms = Alarms::default();
        let mut pod_changes = self.pods.changes();
        let mut answers = JoinSet::new();
        let mut being_answered = BTreeSet::new();
        loop {
            let readings = self.read().await;
            let now = Instant::now();
            let verdict = judge.judge(&readings, now);
            node.report(|reported| reported.pressure = verdict.pressure);
            self.unrelieved.retain(&verdict.due);
            // One pod at a time for each resource, but a hard threshold does not wait out a soft one's grace.
            let group_of = |rule: &Rule| {
                let resource = rule.signal.resource();
                (if resource.is_on_disk() { Resource::Disk } else { resource }, rule.grace.is_some())
            };
            for group in verdict.due.iter().map(group_of) {
                if being_answered.contains(&(group.0, false)) || !being_answered.insert(group) {
                    continue;
                }
                let rules: Vec<Rule> = verdict.due.iter().copied().filter(|rule| group_of(rule) == group).collect();
                let guard = self.clone();
                answers.spawn(async move {
                    guard.relieve_any(rules).await;
                    group
                });
            }
            if self.is_image_disk_full(&readings) {
                self.image_disk_filled.notify_waiters();
            }
            alarms.set(&self, &readings, &judge.memory_headroom(&readings)).await;
            pod_changes.mark_unchanged();
            let has_pods = !self.evictable().is_empty();
            let patience = judge.patience(&readings, now);
            tokio::select! {
                () = tokio::time::sleep(if has_pods { patience } else { SLOW_TICK }) => {}
                Ok(()) = pod_changes.changed(), if !has_pods => {}
                () = alarms.rung() => {}
                Some(Ok(group)) = answers.join_next() => {
                    being_answered.remove(&group);
                }
            }
            tokio::time::sleep_until((now + FAST_TICK).into()).await;
        }
    }
}
