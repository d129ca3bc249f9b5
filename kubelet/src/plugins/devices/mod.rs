//! The devices that the node has to give: those that device plugins list, and the host devices of its settings.

mod assign;
pub(super) mod host;
mod locality;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use coracle_base::id::PodUid;
use coracle_base::task;
use coracle_proto::plugins::Empty;
use coracle_proto::plugins::device::{self, Device, DevicePlugin, DevicePluginOptions, RegisterRequest, Registration};
use coracle_proto::{Status, grpc};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::assign::PodDevices;
pub use self::assign::TooFewDevices;
use super::socket::{call, listen};
use crate::node::{DeviceCount, Node};
use crate::saved_state::SavedState;

/// Plugins have this path built in, whatever the node's root folder is.
const FOLDER: &str = "/var/lib/kubelet/device-plugins";
const FORMAT: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long the devices of a departed plugin still count as capacity.
const CAPACITY_GRACE: Duration = Duration::from_secs(300);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct DeviceState {
    /// Every resource that a plugin has offered, so that it is known before the plugin is back.
    resources: BTreeSet<String>,
    pods: BTreeMap<PodUid, PodDevices>,
}

#[derive(Clone, Default)]
enum Provider {
    #[default]
    Absent,
    Host,
    Plugin(grpc::Client, DevicePluginOptions),
}

#[derive(Default)]
struct DeviceResource {
    provider: Provider,
    /// In the order in which they are given out.
    devices: Vec<Device>,
    listening: Option<AbortOnDropHandle<()>>,
    /// Held by the pod that is being aligned with these devices.
    turn: Arc<tokio::sync::Mutex<()>>,
}

pub(super) struct DevicePlugins {
    node: Node,
    boot_id: String,
    resources: Mutex<BTreeMap<String, DeviceResource>>,
    state: SavedState<DeviceState>,
    /// Changes when a pod gives up its devices.
    pub freed: watch::Sender<()>,
    pub health_changed: watch::Sender<()>,
}

fn is_healthy(device: &&Device) -> bool {
    device.health == device::HEALTHY
}

/// Whether a plugin may offer a resource of this name.
fn is_extended(name: &str) -> bool {
    let is_plain =
        |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b));
    name.split_once('/').is_some_and(|(domain, rest)| {
        is_plain(domain)
            && is_plain(rest)
            && rest.len() <= 63
            && !domain.ends_with("kubernetes.io")
            && !domain.starts_with("requests.")
    })
}

impl DevicePlugins {
    /// It blocks.
    pub fn load(file: PathBuf, node: Node, boot_id: String) -> Arc<Self> {
        let plugins = Self {
            node,
            boot_id,
            resources: Mutex::default(),
            state: SavedState::load(file, FORMAT),
            freed: <_>::default(),
            health_changed: <_>::default(),
        };
        let known = plugins.state.lock().resources.clone();
        known.iter().for_each(|resource| plugins.edit(resource, |_| {}));
        Arc::new(plugins)
    }

    fn resources(&self) -> MutexGuard<'_, BTreeMap<String, DeviceResource>> {
        self.resources.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn edit(&self, resource: &str, edit: impl FnOnce(&mut DeviceResource)) {
        let mut resources = self.resources();
        let entry = resources.entry(resource.to_owned()).or_default();
        edit(entry);
        self.health_changed.send_replace(());
        let count = DeviceCount {
            all: entry.devices.len() as i64,
            healthy: entry.devices.iter().filter(is_healthy).count() as i64,
        };
        self.node.report(|reported| {
            reported.devices.insert(resource.to_owned(), count);
        });
    }

    /// The healthy devices, by resource.
    pub fn allocatable(&self) -> Vec<(String, Device)> {
        let resources = self.resources();
        let healthy = resources
            .iter()
            .flat_map(|(name, entry)| entry.devices.iter().filter(is_healthy).map(move |it| (name, it)));
        healthy.map(|(name, device)| (name.clone(), device.clone())).collect()
    }

    /// Takes registrations. Plugins from before register again when they find their sockets gone. It blocks.
    pub fn serve(self: &Arc<Self>) -> Result<()> {
        for entry in std::fs::read_dir(FOLDER).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_socket()) {
                std::fs::remove_file(entry.path())?;
            }
        }
        let routes = device::registration_routes(Arc::new(RegistrationServer(self.clone())));
        task::spawn(coracle_proto::grpc::serve(listen(&Path::new(FOLDER).join("kubelet.sock"))?, vec![routes]));
        Ok(())
    }

    /// Makes the plugin at `socket` the provider of `resource`, in place of an earlier one.
    pub async fn connect(self: &Arc<Self>, resource: String, socket: &Path) -> Result<()> {
        ensure!(is_extended(&resource), "the ResourceName {resource:?} is invalid");
        let is_host = self.resources().get(&resource).is_some_and(|entry| matches!(entry.provider, Provider::Host));
        ensure!(!is_host, "{resource} is among the hostDevices of the node's settings");
        let client = grpc::Client::new(socket);
        // Some plugins register a moment before they listen.
        let mut pauses = [10, 50, 250, 1000, 3000].into_iter();
        let options = loop {
            match (
                call("GetDevicePluginOptions", TIMEOUT, client.get_device_plugin_options(Empty {})).await,
                pauses.next(),
            ) {
                (Err(_), Some(pause)) => tokio::time::sleep(Duration::from_millis(pause)).await,
                (options, _) => break options?,
            }
        };
        let is_new = self.state.lock().resources.insert(resource.clone());
        if is_new && let Err(error) = self.state.save().await {
            tracing::warn!("cannot remember the resource {resource}: {error:#}");
        }
        self.edit(&resource, |entry| {
            entry.provider = Provider::Plugin(client.clone(), options);
            entry.listening = Some(AbortOnDropHandle::new(task::spawn(self.clone().follow(resource.clone(), client))));
        });
        Ok(())
    }

    async fn follow(self: Arc<Self>, resource: String, client: grpc::Client) {
        let follow = async {
            let mut lists = client.list_and_watch(Empty {}).await?;
            while let Some(list) = lists.next().await {
                let mut devices = list?.devices;
                let mut seen = BTreeSet::new();
                devices.retain(|device| seen.insert(device.id.clone()));
                self.edit(&resource, |entry| entry.devices = devices);
            }
            Ok::<_, Status>(())
        };
        let cause = follow.await.map_or_else(|status| status.message().to_owned(), |()| "it ended its list".to_owned());
        tracing::warn!("the device plugin for {resource} is gone: {cause}");
        self.edit(&resource, |entry| {
            entry.provider = Provider::Absent;
            entry.devices.iter_mut().for_each(|device| device.health.clear());
        });
        tokio::time::sleep(CAPACITY_GRACE).await;
        self.edit(&resource, |entry| entry.devices.clear());
    }
}

struct RegistrationServer(Arc<DevicePlugins>);

#[async_trait::async_trait]
impl Registration for RegistrationServer {
    async fn register(&self, request: RegisterRequest) -> Result<Empty, Status> {
        let RegisterRequest { version, endpoint, resource_name, .. } = request;
        let register = async {
            ensure!(version == device::VERSION, "API version {version:?} is not supported; use {}", device::VERSION);
            let socket = Path::new(FOLDER).join(endpoint.trim_start_matches('/'));
            self.0.connect(resource_name.clone(), &socket).await
        };
        let registered = register.await.map_err(|error| Status::unknown(format!("{error:#}")));
        match &registered {
            Ok(()) => tracing::info!("the device plugin for {resource_name} is registered"),
            Err(status) => tracing::warn!("the device plugin for {resource_name:?} is refused: {}", status.message()),
        }
        registered.map(|()| Empty {})
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_plugin_cannot_take_a_native_resource() {
        assert!(super::is_extended("nvidia.com/gpu"));
        for name in
            ["cpu", "kubernetes.io/x", "a.kubernetes.io/x", "requests.a.com/x", "a.com/", "a.com/b/c", "a.com/b c"]
        {
            assert!(!super::is_extended(name), "{name}");
        }
    }
}
