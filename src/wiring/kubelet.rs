//! The parts that run pods, which a node and `coracle run` share.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coracle_base::task;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_kubelet::config::{self, CgroupDriver, Config};
use coracle_kubelet::credentials::{Keyring, Verifier};
use coracle_kubelet::node::Node;
use coracle_kubelet::pod::steps::{
    Cleaner, Prefetcher, Preparer, Puller, Resizer, RuntimeClient, SandboxCreator, Sizer, Starter, Steps, Stopper,
};
use coracle_kubelet::pod::{EditHandles, Edits, Supervisor, SupervisorHandles, WorkerHandles};
use coracle_kubelet::pod_table::Pods;
use coracle_kubelet::resources::{Cgroups, Pinning};
use coracle_kubelet::sources::offline::OfflinePods;
use coracle_kubelet::sources::{self, ManifestSink, RuntimeClasses, ServiceLinks, Source};
use coracle_net::names::NameServer;
use coracle_proto::cri::{self, Cri};
use coracle_runtime::cgroups::Driver;
use tokio::sync::mpsc;

use super::STATE;
use super::storage::{self, Storage};
use crate::settings::Settings;

/// In the state folder.
pub const MANIFEST_PODS: &str = "manifest-pods";
const POD_RANGES: &str = "pod-ranges.json";

pub struct Kubelet {
    pub pods: Pods,
    pub events: Recorder,
    pub node: Node,
    pub cgroups: Cgroups,
    pub pinning: Arc<Pinning>,
    pub storage: Storage,
    /// Takes the pods of manifests.
    pub manifest_sink: ManifestSink,
    pub prefetcher: Prefetcher,
    pub service_links: ServiceLinks,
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

/// Without them, the bridge could give no pod an address after a boot with no API server.
async fn keep_pod_ranges(node: Node, offline: OfflinePods) {
    let mut facts = node.facts();
    let mut kept = Vec::new();
    while let Ok(now) = facts.wait_for(|it| it.uid.is_some() && it.pod_ranges != kept).await.map(|it| it.clone()) {
        kept = now.pod_ranges.clone();
        offline.save_beside(POD_RANGES, kept.clone()).await;
    }
}

/// Starts the supervisor, and the API server's pods if there is a client. `manifests` are the other sources to come.
pub async fn start(
    live: &config::Live,
    settings: &Settings,
    cri: &Cri,
    client: Option<api::Client>,
    manifests: &[Source],
    name_server: Option<NameServer>,
) -> Result<Kubelet> {
    let config = live.borrow().clone();
    let events = Recorder::new(client.clone(), &config.node_name, config.event_record_qps, config.event_burst);
    let offline = match &client {
        Some(_) => OfflinePods::open(&Path::new(STATE).join("offline"), settings.offline_start),
        None => None,
    };
    let last_pod_ranges = if let Some(offline) = &offline { offline.load_beside(POD_RANGES).await } else { None };
    let node = Node::start(live.clone(), client.clone(), cri.clone(), events.clone(), last_pod_ranges).await;
    if let Some(offline) = offline.clone() {
        task::spawn(keep_pod_ranges(node.clone(), offline));
    }
    let capacity = node.facts().borrow().capacity.clone();
    let cgroups = Cgroups::open(&config, driver(cri, &config).await, &capacity).await?;
    let for_pinning = config.clone();
    let open_pinning = move || Pinning::open(&for_pinning, Path::new(STATE));
    let pinning = Arc::new(task::spawn_blocking(open_pinning).await??);
    let for_verifier = config.clone();
    let images = cri.images.clone();
    let open_verifier = move || Verifier::open(&for_verifier, images, Path::new(STATE).join("image-pulls.json"));
    let verifier = task::spawn_blocking(open_verifier).await??;
    let (pods, requests) = Pods::new();
    let storage = storage::open(live, settings, client.clone(), &node, &pods, &events).await?;
    let runtime = RuntimeClient { service: cri.runtime.clone(), timeout: config.runtime_request_timeout };
    let sizer = Sizer { config: config.clone(), cgroups: cgroups.clone(), pinning: pinning.clone() };
    let steps = Steps {
        preparer: Preparer {
            config: config.clone(),
            runtime_classes: RuntimeClasses::open(client.clone(), offline.clone()).await,
            cgroups: cgroups.clone(),
            pinning: pinning.clone(),
            volumes: storage.volumes.clone(),
            name_server,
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
            pinning: pinning.clone(),
            volumes: storage.volumes.clone(),
            devices: storage.devices.clone(),
        },
    };
    let service_links = steps.starter.services.clone();
    let steps = Arc::new(steps);
    let prefetcher = Prefetcher { steps: steps.clone(), events: events.clone(), objects: storage.objects.clone() };
    let for_workers = WorkerHandles {
        devices: steps.starter.devices.clone(),
        config: config.clone(),
        runtime,
        node: node.clone(),
        events: events.clone(),
        objects: storage.objects.clone(),
        sizer,
        steps,
    };
    let for_supervisor = SupervisorHandles {
        config: config.clone(),
        runtime: cri.runtime.clone(),
        node: node.clone(),
        events: events.clone(),
        cgroups: cgroups.clone(),
        pinning: pinning.clone(),
        devices: storage.devices.clone(),
    };
    let (updates, received) = mpsc::channel(4);
    let mut all = manifests.to_vec();
    if let Some(client) = &client {
        all.push(Source::Api);
        task::spawn(sources::api::follow(client.clone(), config.node_name.clone(), offline.clone(), updates.clone()));
    }
    task::spawn(
        Supervisor::new(for_supervisor, for_workers, pods.clone(), client, offline, &all).run(received, requests),
    );
    let (edited, edits) = mpsc::channel(4);
    let guards_edits = config.kubeconfig.is_none() && !config.run_once && manifests.contains(&Source::File);
    let manifest_sink = ManifestSink::new(if guards_edits { edited } else { updates.clone() }, storage.objects.clone());
    if guards_edits {
        let refusals = manifest_sink.refusals.clone();
        let handles = EditHandles { prefetcher: prefetcher.clone(), pods: pods.clone(), refusals, supervisor: updates };
        task::spawn(Edits::run(handles, Path::new(STATE).join(MANIFEST_PODS), edits));
    }
    Ok(Kubelet { pods, events, node, cgroups, pinning, storage, manifest_sink, prefetcher, service_links })
}
