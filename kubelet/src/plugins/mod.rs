//! Plugins, and the devices that they give to pods.
//!
//! - `registry` finds CSI and DRA drivers, and `csi_node` and `resource_slices` tell the cluster of them.
//! - `devices` holds the device plugins and the host devices; `claims` is dynamic resource allocation.
//! - `health` hears from DRA drivers, and `device_status` shows the health of a pod's devices.
//! - `pod_resources` tells others who holds what.

mod claims;
mod csi_node;
mod device_status;
mod devices;
mod health;
mod pod_resources;
mod registry;
mod resource_slices;
mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_base::id::PodUid;
use coracle_base::task;
use coracle_proto::cri;
use coracle_proto::plugins::device::ContainerAllocateResponse;
use k8s_openapi::api::core::v1::{Container, Pod};
use tokio::sync::watch;

use self::claims::Claims;
use self::devices::DevicePlugins;
pub(crate) use self::devices::TooFewDevices;
pub use self::devices::host::HostDevices;
use self::health::Health;
use self::registry::Registrar;
pub use self::registry::{Drivers, Protocol};
use self::socket::FolderWatch;
pub use self::socket::{RpcError, call};
use crate::node::Node;
use crate::objects::Server;
use crate::pod_table::Pods;
use crate::resources::{Containers, NodeSet, Pinning, Supply};
use crate::spec::PodExt;

/// What a container gets with its devices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceOptions {
    pub envs: Vec<cri::KeyValue>,
    pub mounts: Vec<cri::Mount>,
    pub devices: Vec<cri::Device>,
    pub cdi_devices: Vec<cri::CdiDevice>,
    pub annotations: BTreeMap<String, String>,
}

impl DeviceOptions {
    /// Where two plugins name the same thing, the first one's stands.
    fn add(&mut self, answer: ContainerAllocateResponse) {
        for (key, value) in answer.envs {
            if self.envs.iter().all(|known| known.key != key) {
                self.envs.push(cri::KeyValue { key, value: value.into() });
            }
        }
        for mount in answer.mounts {
            if self.mounts.iter().all(|known| known.container_path != mount.container_path) {
                let container_path = mount.container_path;
                let host_path = mount.host_path;
                let readonly = mount.read_only;
                self.mounts.push(cri::Mount { container_path, host_path, readonly, ..cri::Mount::default() });
            }
        }
        for device in answer.devices {
            if self.devices.iter().all(|known| known.container_path != device.container_path) {
                let container_path = device.container_path;
                let host_path = device.host_path;
                let permissions = device.permissions;
                self.devices.push(cri::Device { container_path, host_path, permissions });
            }
        }
        for (key, value) in answer.annotations {
            self.annotations.entry(key).or_insert(value);
        }
        answer.cdi_devices.into_iter().for_each(|device| self.add_cdi(device.name));
    }

    fn add_cdi(&mut self, name: String) {
        if self.cdi_devices.iter().all(|known| known.name != name) {
            self.cdi_devices.push(cri::CdiDevice { name });
        }
    }
}

#[derive(Clone)]
pub struct Devices {
    plugins: Arc<DevicePlugins>,
    claims: Arc<Claims>,
    drivers: Drivers,
    health: Health,
}

impl Devices {
    /// Reads the assignments in `state`, and offers the host devices. It blocks, and needs a tokio runtime.
    pub fn open(state: &Path, host: BTreeMap<String, HostDevices>, node: Node, server: Server) -> Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("read the boot ID")?;
        let boot_id = boot_id.trim().to_owned();
        let drivers = Drivers::default();
        let plugins = DevicePlugins::load(state.join("devices.json"), node, boot_id.clone());
        plugins.offer_host_devices(host)?;
        let claims = Claims::load(state.join("claims.json"), server, drivers.clone(), boot_id);
        Ok(Self { health: Health::new(plugins.health_changed.clone()), plugins, claims, drivers })
    }

    pub fn drivers(&self) -> Drivers {
        self.drivers.clone()
    }

    /// Opens the plugins' sockets and folders. It blocks, and needs a tokio runtime.
    pub fn serve(&self, root: &Path, pods: Pods, pinning: Arc<Pinning>) -> Result<()> {
        let registrar = Registrar {
            drivers: self.drivers(),
            devices: self.plugins.clone(),
            health: self.health.clone(),
            server: self.claims.server.clone(),
        };
        task::spawn(registrar.run(root.join("plugins_registry"), FolderWatch::new()?));
        // Drivers' manifests mount this folder with the type Directory.
        std::fs::create_dir_all(root.join("plugins"))
            .with_context(|| format!("create plugins in {}", root.display()))?;
        self.plugins.serve()?;
        pod_resources::serve(&root.join("pod-resources/kubelet.sock"), self.clone(), pods, pinning)
    }

    /// Keeps the cluster told of this node's drivers.
    pub fn announce(&self, server: Server, node: Node) {
        task::spawn(resource_slices::delete_stale(self.drivers(), server.clone(), node.facts().borrow().name.clone()));
        task::spawn(csi_node::keep_current(self.drivers(), server, node));
    }

    /// Whether the container asks for a device of a plugin or of the host.
    pub(crate) fn are_wanted_by(&self, container: &Container) -> bool {
        !self.plugins.wanted_by(container).is_empty()
    }

    /// Waits until no other pod is being aligned with the devices that this one wants. Hold the result until it is.
    pub(crate) async fn take_turns(&self, pod: &Pod) -> Vec<tokio::sync::OwnedMutexGuard<()>> {
        self.plugins.take_turns(pod).await
    }

    /// On which NUMA nodes the devices are that these containers want.
    pub(crate) fn supplies(&self, pod: &Pod, containers: Containers) -> Vec<Supply> {
        self.plugins.supplies(pod, containers)
    }

    /// Assigns the container's devices, from the nodes `near` if it can. The error may be a [`TooFewDevices`].
    pub(crate) async fn assign(&self, pod: &Pod, container: &Container, near: NodeSet) -> Result<()> {
        Box::pin(self.plugins.assign(pod, container, near)).await
    }

    /// Takes back what [`Devices::assign`] gave to a pod.
    pub(crate) fn unassign(&self, uid: &PodUid) {
        self.plugins.release(uid);
    }

    /// The UIDs of the pods that have devices assigned.
    pub(crate) fn holders(&self) -> Vec<PodUid> {
        self.plugins.holders()
    }

    /// Changes when a pod gives up its devices.
    pub(crate) fn freed(&self) -> watch::Receiver<()> {
        self.plugins.freed.subscribe()
    }

    /// What [`Devices::assign`] would say to a pod that does not fit for lack of `resource`, if that is a device.
    pub(crate) fn shortage(&self, pod: &Pod, resource: &str) -> Option<String> {
        self.plugins.shortage(pod, resource)
    }

    /// Has the pod's ResourceClaims prepared, before its sandbox. An error means `FailedPrepareDynamicResources`.
    pub async fn prepare(&self, pod: &Pod) -> Result<()> {
        self.plugins.expire_old_answers(&pod.pod_uid()).await;
        Box::pin(self.claims.prepare(pod, true)).await
    }

    /// Call it once for each start of the container.
    pub async fn device_options(&self, pod: &Pod, container: &str) -> Result<DeviceOptions> {
        let mut device_options = DeviceOptions::default();
        let Some(container) = pod.containers().find(|candidate| candidate.name == container) else {
            return Ok(device_options);
        };
        Box::pin(self.plugins.for_start(pod, container))
            .await?
            .into_iter()
            .for_each(|answer| device_options.add(answer));
        // It costs nothing if the claims are prepared, and mends a state file that was lost under a running sandbox.
        Box::pin(self.claims.prepare(pod, false)).await?;
        let claimed =
            self.claims.held_by(&pod.pod_uid(), container).into_iter().flat_map(|claim| claim.drivers.into_values());
        claimed.flatten().flat_map(|device| device.cdi_devices).for_each(|name| device_options.add_cdi(name));
        Ok(device_options)
    }

    /// Frees what a pod held, once its containers have stopped. It fails while a DRA driver cannot let go.
    pub async fn release(&self, uid: &PodUid) -> Result<()> {
        self.plugins.release(uid);
        self.claims.release(uid).await
    }

    /// Frees, in the background, what is held by pods other than these.
    pub fn retain(&self, uids: &BTreeSet<PodUid>) {
        let holders: BTreeSet<PodUid> = self.plugins.holders().into_iter().chain(self.claims.holders()).collect();
        for uid in holders.into_iter().filter(|uid| !uids.contains(uid)) {
            self.plugins.release(&uid);
            let devices = self.clone();
            task::spawn(async move {
                let mut pause = Duration::from_secs(1);
                while let Err(error) = devices.release(&uid).await {
                    tracing::warn!("cannot free the claims of departed pod {uid}: {error:#}");
                    tokio::time::sleep(pause).await;
                    pause = (pause * 2).min(Duration::from_secs(120));
                }
            });
        }
    }
}
