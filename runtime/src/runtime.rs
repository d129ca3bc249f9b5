//! Opening the runtime, and taking it apart.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use coracle_base::id::SandboxId;
use coracle_base::task;
use coracle_images::Store;
use coracle_net::Network;
use coracle_net::names::{self, NameServer};
use coracle_proto::cri::{self, Cri};
use coracle_proto::grpc;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::cgroups::{Driver, Leaf, layout};
use crate::engine::{PluginServer, Settings, formats};
use crate::error::{Context, blocking, remove_tree};
use crate::folders::{FolderId, Folders};
use crate::launch::Handler;
use crate::service::Service;
use crate::{keeper, nri, owner, sys, wiring};

/// In the run root.
const NAMES: &str = "names";

#[derive(Clone)]
pub struct Options {
    /// Records and writable layers.
    pub data_root: PathBuf,
    /// What dies with the boot, and `cri.sock`.
    pub run_root: PathBuf,
    pub images: coracle_images::Options,
    /// The runtime recovers it, once it owns the node's pods.
    pub network: Network,
    /// External OCI runtimes, by RuntimeClass handler.
    pub handlers: BTreeMap<String, Handler>,
    /// `None` turns NRI off.
    pub nri: Option<nri::Options>,
    pub cgroup_driver: Driver,
    /// Asks an owner that waits in [`Runtime::takeover_requested`] to give way.
    pub take_over: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            data_root: "/var/lib/coracle".into(),
            run_root: "/run/coracle".into(),
            images: Default::default(),
            network: Network::new(Default::default()),
            handlers: BTreeMap::new(),
            nri: None,
            cgroup_driver: Driver::of_host(),
            take_over: true,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("process {pid} owns the runtime already")]
    Owned { pid: u32 },
    #[error("the runtime needs root")]
    NotRoot,
    #[error(transparent)]
    Images(#[from] coracle_images::Error),
    #[error(transparent)]
    Network(#[from] coracle_net::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Options {
    /// Fails if a newer coracle wrote any record. It only reads, and blocks.
    pub fn check_format(&self) -> Result<(), Error> {
        Store::check_format(&self.images.root)?;
        self.network.check_format()?;
        Ok(formats::check_records(&Folders { data: self.data_root.clone(), run: self.run_root.clone() })?)
    }
}

/// The runtime, owned by this process and served on its socket. Containers go on when it is dropped.
pub struct Runtime {
    folders: Folders,
    service: Arc<Service>,
    /// Frees what an earlier daemon left.
    clean_up: TaskTracker,
    cri: Cri,
    _server: AbortOnDropHandle<()>,
    plugin_server: Option<PluginServer>,
    _lock: File,
}

impl Runtime {
    pub async fn open(options: Options) -> Result<Self, Error> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::NotRoot);
        }
        layout::get().check()?;
        sys::raise_file_limit();
        // Before the lock, which would make a newer `coracle runtime` give way.
        let unchecked = options.clone();
        blocking(move || Ok(unchecked.check_format())).await??;
        let folders = Folders { data: options.data_root, run: options.run_root };
        let lock = owner::acquire_lock(&folders.run, options.take_over).await?;
        formats::check_keeper(&folders).await?;
        let network = options.network;
        let store = blocking(move || Ok(Store::open(options.images))).await??;
        network.recover().await?;

        let socket = folders.run.join("cri.sock");
        let settings = Settings::new(options.cgroup_driver, options.handlers);
        let (service, clean_up) = wiring::open(&folders, settings, store, network).await?;
        let service = Arc::new(service);
        let plugin_server = match &options.nri {
            Some(nri) => Some(PluginServer::start(service.plugins.clone(), nri).await),
            None => None,
        };
        let images = service.images.clone();
        let cri = Cri { runtime: service.clone(), images: Arc::new(images), extras: Some(service.clone()) };
        let routes = vec![cri::runtime_routes(cri.runtime.clone()), cri::image_routes(cri.images.clone())];
        let server = AbortOnDropHandle::new(task::spawn(grpc::serve(owner::listen(&socket)?, routes)));
        Ok(Self { folders, service, clean_up, cri, _server: server, plugin_server, _lock: lock })
    }

    /// The runtime's services, as plain calls.
    pub fn cri(&self) -> Cri {
        self.cri.clone()
    }

    /// For new containers, and as the answer to RuntimeConfig. Without a running systemd, it stays cgroupfs.
    pub fn set_cgroup_driver(&self, driver: Driver) {
        self.service.settings.set_driver(driver);
    }

    pub fn network(&self) -> Network {
        self.service.network.clone()
    }

    /// Whether the built-in bridge serves while there is no CNI configuration.
    pub fn use_builtin_network(&self, wanted: bool) {
        self.service.network.use_builtin(wanted);
    }

    /// The server of the names under `domain`, for the pods of the built-in bridge. Nothing starts before they ask.
    pub fn name_server(&self, domain: String, resolv_conf: Option<PathBuf>) -> io::Result<NameServer> {
        let resolv_conf = resolv_conf.map(std::path::absolute).transpose()?;
        let settings =
            names::Settings { folder: self.folders.run.join(NAMES), domain, resolv_conf, build: keeper::build()? };
        let detach = |pid| Box::pin(keeper::leave_daemons_group(names::PROCESS, pid)) as _;
        Ok(NameServer::new(self.service.network.clone(), settings, detach))
    }

    /// Ends that server, which outlives the daemon.
    pub async fn stop_name_server(&self) -> Result<(), Error> {
        names::stop_server(&self.folders.run.join(NAMES)).await?;
        Ok(keeper::plain_group(names::PROCESS)?.group()?.remove().await?)
    }

    /// Returns when another process asks to own the runtime. This process should then exit.
    pub async fn takeover_requested(&self) -> io::Result<()> {
        owner::listen(&self.folders.run.join(owner::HAND_OVER))?.accept().await.map(drop)
    }

    /// Waits until every record has reached the disk.
    pub async fn flush(&self) {
        self.service.records.flush().await;
    }

    /// If no sandbox is left, stops the keeper and the name server, and removes the bridge, its rules, the runtime's cgroups and the run
    /// root. Tells whether it did. Images stay.
    pub async fn dismantle(&self) -> Result<bool, Error> {
        let Service { records, inventory, executor, stdio, network, .. } = &*self.service;
        self.clean_up.wait().await;
        records.flush().await;
        if !inventory.sandboxes.is_unused() {
            return Ok(false);
        }
        executor.idle_workers.clear();
        executor.reaper.stop(&self.folders.run).await?;
        stdio.writer.stop(&self.folders.run).await?;
        self.stop_name_server().await?;
        network.dismantle().await?;
        self.plugin_server.iter().try_for_each(PluginServer::remove_socket)?;
        let folders = self.folders.clone();
        blocking(move || {
            Leaf::remove_default_parent();
            // Fails, and so spares the rest, if a sandbox that could not be undone still has mounts there.
            let sandboxes = folders.run.join(SandboxId::PARENT);
            std::fs::remove_dir(&sandboxes).context(|| format!("remove {}", sandboxes.display()))?;
            remove_tree(&folders.run)
        })
        .await?;
        Ok(true)
    }
}
