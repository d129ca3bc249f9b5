//! A supervisor with real workers and steps, on a fake runtime and in a temporary folder.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coracle_cluster::events::Recorder;
use coracle_proto::cri::Cri;
use coracle_runtime::cgroups::Driver;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::fake_runtime::FakeRuntime;
use crate::config::Config;
use crate::credentials::{Keyring, Verifier};
use crate::node::Node;
use crate::objects::Objects;
use crate::plugins::{Devices, HostDevices};
use crate::pod::steps::*;
use crate::pod::{Supervisor, SupervisorHandles, WorkerHandles};
use crate::pod_table::Pods;
use crate::resources::{Cgroups, Pinning};
use crate::sources::{Listing, RuntimeClasses, ServiceLinks, Source, Update};
use crate::volumes::Volumes;

/// The node has one of these.
pub const DEVICE: &str = "example.com/null";

pub struct TestNode {
    pub runtime: Arc<FakeRuntime>,
    pub pods: Pods,
    pub events: Recorder,
    pub folder: TempDir,
    updates: mpsc::Sender<Update>,
    supervisor: JoinHandle<()>,
}

/// Waits for a condition. The limit only keeps a broken test from hanging.
pub async fn until(what: &str, condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(60), waiting).await.is_ok(), "never: {what}");
}

impl TestNode {
    pub async fn start() -> Self {
        Self::start_on(Arc::new(FakeRuntime::new()), tempfile::tempdir().unwrap()).await
    }

    /// A new daemon, which finds what this one leaves.
    pub async fn restart(self) -> Self {
        self.supervisor.abort();
        assert!(self.supervisor.await.unwrap_err().is_cancelled());
        Self::start_on(self.runtime, self.folder).await
    }

    async fn start_on(fake: Arc<FakeRuntime>, folder: TempDir) -> Self {
        let mut config = Config::default();
        config.node_name = "box".into();
        config.node_ips = vec!["192.0.2.1".parse().unwrap()];
        config.root_dir = folder.path().into();
        config.pod_logs_dir = folder.path().join("logs");
        config.resolv_conf = None;
        config.cgroups_per_qos = false;
        let live = config.fixed();
        let config = live.borrow().clone();
        let cri = Cri { runtime: fake.clone(), images: fake.clone(), extras: None };
        let events = Recorder::new(None, "box", 0, 0);
        let node = Node::start(live.clone(), None, cri.clone(), events.clone(), None).await;
        let cgroups = Cgroups::open(&config, Driver::Cgroupfs, &BTreeMap::new()).await.unwrap();
        let pinning = Arc::new(Pinning::open(&config, folder.path()).unwrap());
        let verifier = Verifier::open(&config, cri.images.clone(), folder.path().join("image-pulls.json")).unwrap();
        let objects = Objects::new(None);
        let server = objects.server().clone();
        let host_devices = [(DEVICE.to_owned(), HostDevices { paths: vec!["/dev/null".into()], shares: None })];
        let devices = Devices::open(folder.path(), host_devices.into(), node.clone(), server.clone()).unwrap();
        until("the device is counted", || node.current().allocatable.contains_key(DEVICE)).await;
        let volumes = Volumes::open(live.clone(), server, node.clone(), devices.drivers(), events.clone()).await;
        let runtime = RuntimeClient { service: cri.runtime.clone(), timeout: config.runtime_request_timeout };
        let sizer = Sizer { config: config.clone(), cgroups: cgroups.clone(), pinning: pinning.clone() };
        let steps = Steps {
            preparer: Preparer {
                config: config.clone(),
                runtime_classes: RuntimeClasses::open(None, None).await,
                cgroups: cgroups.clone(),
                pinning: pinning.clone(),
                volumes: volumes.clone(),
                name_server: None,
            },
            sandbox_creator: SandboxCreator {
                config: config.clone(),
                runtime: runtime.clone(),
                node: node.clone(),
                devices: devices.clone(),
            },
            starter: Starter {
                config: config.clone(),
                runtime: runtime.clone(),
                node: node.clone(),
                extras: cri.extras.clone(),
                puller: Puller::new(&config, &cri, Keyring::new(live.clone(), None).unwrap(), verifier),
                services: ServiceLinks::start(None, None),
                devices: devices.clone(),
                sizer: sizer.clone(),
            },
            resizer: Resizer { runtime: runtime.clone(), sizer: sizer.clone() },
            stopper: Stopper { runtime: runtime.clone(), node: node.clone() },
            cleaner: Cleaner {
                config: config.clone(),
                runtime: runtime.clone(),
                cgroups: cgroups.clone(),
                pinning: pinning.clone(),
                volumes: volumes.clone(),
                devices: devices.clone(),
            },
        };
        let for_workers = WorkerHandles {
            devices: devices.clone(),
            config: config.clone(),
            runtime,
            node: node.clone(),
            events: events.clone(),
            objects: objects.clone(),
            sizer,
            steps: Arc::new(steps),
        };
        let for_supervisor = SupervisorHandles {
            config: config.clone(),
            runtime: cri.runtime.clone(),
            node: node.clone(),
            events: events.clone(),
            cgroups: cgroups.clone(),
            pinning: pinning.clone(),
            devices: devices.clone(),
        };
        let (pods, requests) = Pods::new();
        let (updates, received) = mpsc::channel(4);
        let supervisor = Supervisor::new(for_supervisor, for_workers, pods.clone(), None, None, &[Source::File]);
        let supervisor = tokio::spawn(supervisor.run(received, requests));
        Self { runtime: fake, pods, events, folder, updates, supervisor }
    }

    /// Makes these the pods of the manifest folder.
    pub async fn list(&self, pods: &[&Pod]) {
        let pods = pods.iter().copied().cloned().collect();
        let listing = Listing { source: Source::File, pods, spared: Vec::new(), complete: true };
        assert!(self.updates.send(Update::Listed(listing)).await.is_ok());
    }

    pub fn status(&self, name: &str) -> Arc<PodStatus> {
        self.pods.find("shop", name).map(|entry| entry.status).unwrap_or_default()
    }

    pub async fn reaches(&self, name: &str, phase: &str) {
        until(&format!("{name} is {phase}"), || self.status(name).phase.as_deref() == Some(phase)).await;
    }

    pub async fn called(&self, call: &str, times: usize) {
        until(call, || self.runtime.count(call) >= times).await;
    }

    pub async fn becomes_empty(&self) {
        until("no pod is left", || self.pods.list().is_empty() && self.runtime.state().sandboxes.is_empty()).await;
    }
}
