//! Keeps the node alive when memory, disk, inodes or PIDs run short.
//!
//! The `monitor` reads the `signals` when the `memory_notifiers` or a timer say so, and compares them with the
//! `thresholds`. Each shortage gets a task of its own, so that measuring a disk never delays the answer to memory:
//! `reclaim` frees what no pod needs, chooses a pod by `ranking`, and has `evict` stop it.
//! `limits` holds pods to their own storage limits, `images` collects images, and `oom` reports system OOM kills.

mod disk_usage;
mod evict;
mod images;
mod limits;
mod memory_notifiers;
mod monitor;
mod oom;
mod ranking;
mod reclaim;
mod signals;
mod thresholds;

use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_cluster::events::Recorder;
use coracle_proto::cri::Cri;

use self::disk_usage::DiskMeter;
use self::evict::Evictor;
use self::images::ImageCollector;
use self::monitor::Monitor;
pub use self::ranking::StaticPods;
use self::reclaim::Reclaimer;
use self::signals::SignalReader;
use crate::config::Config;
use crate::node::Node;
use crate::pod_table::Pods;
use crate::resources::Cgroups;
use crate::volumes::Volumes;

pub struct PressureHandles {
    pub config: Arc<Config>,
    pub cri: Cri,
    pub node: Node,
    pub pods: Pods,
    pub events: Recorder,
    pub volumes: Volumes,
    pub cgroups: Cgroups,
    pub static_pods: StaticPods,
}

/// Starts the tasks, which run for as long as the node does.
pub fn start(handles: PressureHandles) {
    let PressureHandles { config, cri, node, pods, events, volumes, cgroups, static_pods } = handles;
    let signals = SignalReader::new(&cgroups, config.root_dir.clone());
    let disk_meter = DiskMeter { config: config.clone(), runtime: cri.runtime.clone(), volumes: volumes.clone() };
    let evictor = Arc::new(Evictor {
        config: config.clone(),
        runtime: cri.runtime.clone(),
        pods: pods.clone(),
        events: events.clone(),
        volumes,
        static_pods,
    });
    let images = ImageCollector::start(config.clone(), cri, pods.clone(), events.clone(), signals.clone());
    if config.local_storage_capacity_isolation {
        // Limits hold even where volumes' figures are turned off.
        let period = Some(config.volume_stats_agg_period).filter(|period| !period.is_zero());
        let period = period.unwrap_or(Duration::from_secs(60));
        task::spawn(limits::enforce(period, signals.clone(), disk_meter.clone(), evictor.clone()));
    }
    task::spawn(oom::report(events.clone()));
    let reclaimer = Arc::new(Reclaimer {
        max_pod_grace_period: config.eviction_max_pod_grace_period,
        signals: signals.clone(),
        images: images.clone(),
        evictor: evictor.clone(),
        unrelieved: <_>::default(),
        disk_meter,
        cgroups,
        events,
    });
    let thresholds = thresholds::Thresholds::new(&config);
    task::spawn(Monitor { thresholds, signals, node, evictor, reclaimer, images }.run(pods.changes()));
}
