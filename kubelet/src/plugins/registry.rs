//! Finds plugins by the sockets that they put in `plugins_registry`. A plugin is registered while its socket is there.

use std::collections::BTreeMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coracle_base::task;
use coracle_proto::grpc;
use coracle_proto::plugins::csi::{Node, NodeGetInfoResponse};
use coracle_proto::plugins::registration::{PluginInfo, Registration, RegistrationStatus};
use coracle_proto::plugins::{Empty, device};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::devices::DevicePlugins;
use super::health::Health;
use super::socket::{FolderWatch, call};
use crate::objects::{Server, path};
use crate::spec::seconds;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Covers the moment between the node's start and the return of the drivers that were there before.
const REGISTRATION_WAIT: Duration = Duration::from_secs(2);
/// How often the CSIDriver of a driver with a volume limit is read, while it asks for no updates of that limit.
const CSI_DRIVER_CHECK: Duration = Duration::from_secs(600);
const DEPTH_LIMIT: usize = 8;
pub(super) const DRA_V1: &str = "v1.DRAPlugin";
const DRA_BETA: &str = "v1beta1.DRAPlugin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Csi,
    Dra,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Driver {
    pub protocol: Protocol,
    pub name: String,
    pub endpoint: PathBuf,
    pub versions: Vec<String>,
    /// What a CSI driver calls this node.
    pub node_info: NodeGetInfoResponse,
}

/// The registered CSI and DRA drivers, oldest first. While a driver is upgraded, its name may be there twice.
#[derive(Clone, Default)]
pub struct Drivers(pub(super) watch::Sender<Vec<Arc<Driver>>>);

impl Drivers {
    pub async fn find(&self, protocol: Protocol, name: &str) -> Option<Arc<Driver>> {
        let newest = |all: &[Arc<Driver>]| all.iter().rfind(|it| it.protocol == protocol && it.name == name).cloned();
        let mut all = self.0.subscribe();
        newest(&tokio::time::timeout(REGISTRATION_WAIT, all.wait_for(|all| newest(all).is_some())).await.ok()?.ok()?)
    }

    /// The newest driver of each name.
    pub(super) fn all(&self, protocol: Protocol) -> BTreeMap<String, Arc<Driver>> {
        let all = self.0.borrow();
        all.iter().filter(|it| it.protocol == protocol).map(|it| (it.name.clone(), it.clone())).collect()
    }
}

/// Keeps a driver in the list.
struct RegisteredDriver(Drivers, Arc<Driver>);

impl RegisteredDriver {
    /// Asks a CSI driver for its limit of volumes as often as its `nodeAllocatableUpdatePeriodSeconds` says.
    async fn follow_volume_limit(&mut self, server: &Server) {
        let object = path("apis/storage.k8s.io/v1", &["csidrivers", &self.1.name]);
        let mut period = None;
        while server.exists() && self.1.node_info.max_volumes_per_node > 0 {
            match server.get(&object).await {
                Ok(found) => period = found.unwrap_or_default()["spec"]["nodeAllocatableUpdatePeriodSeconds"].as_i64(),
                Err(error) => tracing::debug!("cannot get CSIDriver {}: {error:#}", self.1.name),
            }
            tokio::time::sleep(period.map_or(CSI_DRIVER_CHECK, |period| seconds(period.max(1)))).await;
            if period.is_none() {
                continue;
            }
            match call("NodeGetInfo", TIMEOUT, grpc::Client::new(&self.1.endpoint).node_get_info(Empty {})).await {
                Ok(info) => self.set_volume_limit(info.max_volumes_per_node),
                Err(error) => tracing::warn!("CSI driver {} keeps its old volume limit: {error:#}", self.1.name),
            }
        }
    }

    fn set_volume_limit(&mut self, limit: i64) {
        if limit <= 0 || limit == self.1.node_info.max_volumes_per_node {
            return;
        }
        let before = self.1.clone();
        Arc::make_mut(&mut self.1).node_info.max_volumes_per_node = limit;
        self.0.0.send_modify(|all| {
            all.iter_mut().filter(|driver| Arc::ptr_eq(driver, &before)).for_each(|driver| *driver = self.1.clone());
        });
    }
}

impl Drop for RegisteredDriver {
    fn drop(&mut self) {
        self.0.0.send_modify(|all| all.retain(|driver| !Arc::ptr_eq(driver, &self.1)));
    }
}

/// A path, with the inode and time that tell one socket there from the next.
type Socket = (PathBuf, u64, i64, i64);

#[derive(Clone)]
pub(super) struct Registrar {
    pub drivers: Drivers,
    pub devices: Arc<DevicePlugins>,
    pub health: Health,
    pub server: Server,
}

impl Registrar {
    pub async fn run(self, folder: PathBuf, mut watch: FolderWatch) {
        let mut known: BTreeMap<Socket, AbortOnDropHandle<()>> = BTreeMap::new();
        loop {
            let folder = folder.clone();
            let scanned = task::spawn_blocking(move || {
                let mut sockets = Vec::new();
                if let Err(error) =
                    std::fs::create_dir_all(&folder).and_then(|()| scan(&folder, 0, &watch, &mut sockets))
                {
                    tracing::warn!("cannot look for plugins in {}: {error}", folder.display());
                }
                (watch, sockets)
            });
            let Ok((returned, sockets)) = scanned.await else { return };
            known.retain(|socket, _| sockets.contains(socket));
            for socket in sockets {
                let start = |(path, ..): &Socket| {
                    AbortOnDropHandle::new(task::spawn(self.clone().keep_registered(path.clone())))
                };
                known.entry(socket).or_insert_with_key(start);
            }
            watch = returned;
            watch.changed().await;
        }
    }

    async fn keep_registered(self, socket: PathBuf) {
        let mut pause = Duration::from_millis(25);
        let mut last_fault = String::new();
        let mut registered = loop {
            let fault = match self.register(&socket).await {
                Ok(registered) => break registered,
                Err(error) => format!("{error:#}"),
            };
            // A socket exists a moment before its plugin listens.
            if pause > Duration::from_secs(1) && fault != last_fault {
                tracing::warn!("the plugin at {} is not registered: {fault}", socket.display());
                last_fault = fault;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(120));
        };
        match &mut registered {
            Some(RegisteredDriver(_, driver)) if driver.protocol == Protocol::Dra => {
                Box::pin(self.health.follow(&driver.name, grpc::Client::new(&driver.endpoint))).await
            }
            Some(csi) => Box::pin(csi.follow_volume_limit(&self.server)).await,
            None => {}
        }
        std::future::pending().await
    }

    async fn register(&self, socket: &Path) -> Result<Option<RegisteredDriver>> {
        let client = grpc::Client::new(socket);
        let info = call("GetInfo", TIMEOUT, client.get_info(Empty {})).await?;
        let accepted = self.accept(&info, socket).await;
        let error = accepted.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
        let status = RegistrationStatus { plugin_registered: accepted.is_ok(), error };
        let notified = call("NotifyRegistrationStatus", TIMEOUT, client.notify_registration_status(status)).await;
        let registered = accepted?;
        notified?;
        tracing::info!("{} {} is registered", info.r#type, info.name);
        Ok(registered)
    }

    async fn accept(&self, info: &PluginInfo, socket: &Path) -> Result<Option<RegisteredDriver>> {
        let endpoint = info.endpoint.trim_start_matches("unix://");
        let endpoint = if endpoint.is_empty() { socket } else { Path::new(endpoint) }.to_owned();
        let name = info.name.clone();
        let versions = info.supported_versions.clone();
        let check_version = |wanted: &dyn Fn(&str) -> bool| {
            ensure!(versions.iter().any(|version| wanted(version)), "none of the versions {versions:?} is supported");
            Ok(())
        };
        let (protocol, node_info) = match info.r#type.as_str() {
            "CSIPlugin" => {
                check_version(&|version| version.trim_start_matches('v').starts_with("1."))?;
                let node_info =
                    call("NodeGetInfo", TIMEOUT, grpc::Client::new(&endpoint).node_get_info(Empty {})).await?;
                ensure!(!node_info.node_id.is_empty(), "NodeGetInfo gave no node ID");
                (Protocol::Csi, node_info)
            }
            "DRAPlugin" => check_version(&|version| [DRA_V1, DRA_BETA].contains(&version))
                .map(|()| (Protocol::Dra, <_>::default()))?,
            "DevicePlugin" => {
                check_version(&|version| version == device::VERSION)?;
                return self.devices.connect(name, &endpoint).await.map(|()| None);
            }
            other => bail!("no handler for plugins of type {other:?}"),
        };
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        ensure!(is_plain && !name.is_empty(), "{name:?} is not a driver's name");
        let driver = Arc::new(Driver { protocol, name, endpoint, versions, node_info });
        self.drivers.0.send_modify(|all| all.push(driver.clone()));
        Ok(Some(RegisteredDriver(self.drivers.clone(), driver)))
    }
}

fn scan(folder: &Path, depth: usize, watch: &FolderWatch, sockets: &mut Vec<Socket>) -> std::io::Result<()> {
    watch.add(folder)?;
    for entry in
        std::fs::read_dir(folder)?.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
    {
        match entry.path().metadata() {
            Ok(found) if found.file_type().is_socket() => {
                sockets.push((entry.path(), found.ino(), found.mtime(), found.mtime_nsec()));
            }
            // A folder that goes meanwhile brings an event, and so another scan.
            // Links to folders are not followed, since a few that lead back would make the scan endless.
            Ok(_) if entry.file_type().is_ok_and(|kind| kind.is_dir()) && depth < DEPTH_LIMIT => {
                drop(scan(&entry.path(), depth + 1, watch, sockets));
            }
            _ => {}
        }
    }
    Ok(())
}
