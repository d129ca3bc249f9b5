//! The parts that run pods, which a node and `coracle run` share.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_kubelet::config::{self, CgroupDriver, Config};
use coracle_kubelet::credentials::Keyring;
use coracle_kubelet::node::Node;
use coracle_kubelet::plugins::ExclusiveCpus;
use coracle_kubelet::pod::{Equipment, Puller, Supervisor};
use coracle_kubelet::pod_table::Pods;
use coracle_kubelet::resources::{Cgroups, Cpus};
use coracle_kubelet::sources::offline::OfflinePods;
use coracle_kubelet::sources::{self, Cluster, Outlet, Source};
use coracle_proto::cri::{self, Cri};
use coracle_runtime::cgroups::Driver;
use tokio::sync::mpsc;

use super::STATE;
use super::storage::{self, Storage};
use crate::settings::Settings;

pub struct Kubelet {
    pub pods: Pods,
    pub events: Recorder,
    pub node: Node,
    pub cgroups: Cgroups,
    pub cpus: Arc<Cpus>,
    pub storage: Storage,
    /// Takes the pods of manifests.
    pub outlet: Outlet,
}

pub fn configured_driver(config: &Config) -> Driver {
    match config.cgroup_driver {
        CgroupDriver::Systemd => Driver::Systemd,
        CgroupDriver::Cgroupfs => Driver::Cgroupfs,
    }
}

/// The runtime's word, where it gives one, overrides the configuration's.
async fn driver(cri: &Cri, config: &Config) -> Driver {
    let answer = cri.runtime.runtime_config(cri::RuntimeConfigRequest {}).await;
    match answer.ok().and_then(|answer| answer.linux).map(|linux| linux.cgroup_driver()) {
        Some(cri::CgroupDriver::Systemd) => Driver::Systemd,
        Some(cri::CgroupDriver::Cgroupfs) => Driver::Cgroupfs,
        None => configured_driver(config),
    }
}

/// Starts the supervisor, and the API server's pods if there is a client. `manifests` are the other sources to come.
pub async fn start(
    live: &config::Live,
    settings: &Settings,
    cri: &Cri,
    client: Option<api::Client>,
    manifests: &[Source],
) -> Result<Kubelet> {
    let config = live.borrow().clone();
    let events = Recorder::new(client.clone(), &config.node_name, config.event_record_qps, config.event_burst);
    let node = Node::start(live.clone(), client.clone(), cri.clone(), events.clone()).await;
    let capacity = node.facts().borrow().capacity.clone();
    let cgroups = Cgroups::open(&config, driver(cri, &config).await, &capacity).await?;
    let cpus = Arc::new(Cpus::open(&config, Path::new(STATE).join("cpus.json"))?);
    let (pods, endings) = Pods::new();
    let storage = storage::open(live, settings, client.clone(), &node, &pods, &events).await?;
    let offline = match &client {
        Some(_) => OfflinePods::open(&Path::new(STATE).join("offline"), settings.offline_start)?,
        None => None,
    };
    let equipment = Equipment {
        config: live.clone(),
        cri: cri.clone(),
        events: events.clone(),
        node: node.clone(),
        cluster: Cluster::start(client.clone(), offline.clone()),
        objects: storage.objects.clone(),
        volumes: storage.volumes.clone(),
        devices: storage.devices.clone(),
        cgroups: cgroups.clone(),
        cpus: cpus.clone(),
        puller: Puller::new(&config, Keyring::new(live.clone(), client.clone())?),
    };
    let (updates, received) = mpsc::channel(4);
    let mut all = manifests.to_vec();
    if let Some(client) = &client {
        all.push(Source::Api);
        tokio::spawn(sources::api::follow(client.clone(), config.node_name.clone(), offline.clone(), updates.clone()));
    }
    tokio::spawn(Supervisor::new(equipment, pods.clone(), client, offline, &all).run(received, endings));
    let outlet = Outlet::new(updates, storage.objects.clone());
    Ok(Kubelet { pods, events, node, cgroups, cpus, storage, outlet })
}

impl ExclusiveCpus for Cpus {
    fn allocatable(&self) -> Vec<i64> {
        self.assignable().into_iter().map(i64::from).collect()
    }

    fn held_by(&self, pod_uid: &str, container: &str) -> Vec<i64> {
        self.exclusive(pod_uid, container).into_iter().flatten().map(i64::from).collect()
    }
}
