//! The parts that run pods, which a node and `coracle run` share.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_kubelet::config::{self, CgroupDriver, Config};
use coracle_kubelet::credentials::{Keyring, Verifier};
use coracle_kubelet::node::Node;
use coracle_kubelet::pod::steps::{
    Cleaner, Preparer, Puller, Resizer, RuntimeClient, SandboxCreator, Sizer, Starter, Steps, Stopper,
};
use coracle_kubelet::pod::{Supervisor, SupervisorHandles, WorkerHandles};
use coracle_kubelet::pod_table::Pods;
use coracle_kubelet::resources::{Cgroups, Cpus};
use coracle_kubelet::sources::offline::OfflinePods;
use coracle_kubelet::sources::{self, ManifestSink, RuntimeClasses, ServiceLinks, Source};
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
    pub manifest_sink: ManifestSink,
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
    let for_cpus = config.clone();
    let open_cpus = move || Cpus::open(&for_cpus, Path::new(STATE).join("cpus.json"));
    let cpus = Arc::new(tokio::task::spawn_blocking(open_cpus).await??);
    let for_verifier = config.clone();
    let images = cri.images.clone();
    let open_verifier = move || Verifier::open(&for_verifier, images, Path::new(STATE).join("image-pulls.json"));
    let verifier = tokio::task::spawn_blocking(open_verifier).await??;
    let (pods, terminations) = Pods::new();
    let storage = storage::open(live, settings, client.clone(), &node, &pods, &events).await?;
    let offline = match &client {
        Some(_) => OfflinePods::open(&Path::new(STATE).join("offline"), settings.offline_start),
        None => None,
    };
    let runtime = RuntimeClient { service: cri.runtime.clone(), timeout: config.runtime_request_timeout };
    let sizer = Sizer { config: config.clone(), cgroups: cgroups.clone(), cpus: cpus.clone() };
    let steps = Steps {
        preparer: Preparer {
            config: config.clone(),
            runtime_classes: RuntimeClasses::open(client.clone(), offline.clone()).await,
            cgroups: cgroups.clone(),
            cpus: cpus.clone(),
            volumes: storage.volumes.clone(),
        },
        sandbox_creator: SandboxCreator {
            config: config.clone(),
            runtime: runtime.clone(),
            node: node.clone(),
            devices: storage.devices.clone(),
        },
        starter: Starter {
            config: config.clone(),
            runtime: runtime.clone(),
            node: node.clone(),
            extras: cri.extras.clone(),
            puller: Puller::new(&config, cri, Keyring::new(live.clone(), client.clone())?, verifier),
            services: ServiceLinks::start(client.clone(), offline.clone()),
            devices: storage.devices.clone(),
            sizer: sizer.clone(),
        },
        resizer: Resizer { runtime: runtime.clone(), sizer: sizer.clone() },
        stopper: Stopper { runtime: runtime.clone(), node: node.clone() },
        cleaner: Cleaner {
            config: config.clone(),
            runtime: runtime.clone(),
            cgroups: cgroups.clone(),
            cpus: cpus.clone(),
            volumes: storage.volumes.clone(),
            devices: storage.devices.clone(),
        },
    };
    let for_workers = WorkerHandles {
        config: config.clone(),
        runtime,
        node: node.clone(),
        events: events.clone(),
        objects: storage.objects.clone(),
        sizer,
        steps: Arc::new(steps),
    };
    let for_supervisor = SupervisorHandles {
        config: config.clone(),
        runtime: cri.runtime.clone(),
        node: node.clone(),
        events: events.clone(),
        cgroups: cgroups.clone(),
        cpus: cpus.clone(),
        devices: storage.devices.clone(),
    };
    let (updates, received) = mpsc::channel(4);
    let mut all = manifests.to_vec();
    if let Some(client) = &client {
        all.push(Source::Api);
        tokio::spawn(sources::api::follow(client.clone(), config.node_name.clone(), offline.clone(), updates.clone()));
    }
    tokio::spawn(
        Supervisor::new(for_supervisor, for_workers, pods.clone(), client, offline, &all).run(received, terminations),
    );
    let manifest_sink = ManifestSink::new(updates, storage.objects.clone());
    Ok(Kubelet { pods, events, node, cgroups, cpus, storage, manifest_sink })
}
