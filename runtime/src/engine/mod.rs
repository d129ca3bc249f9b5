//! Sandboxes and containers, and what happens to them. `service` puts CRI's calls on top.

mod archive;
mod container;
mod create;
mod events;
mod exec;
pub mod formats;
mod life;
mod recover;
mod sandbox;
mod sandbox_files;
mod stdio;
mod table;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use coracle_images::Store;
use coracle_net::Network;
use coracle_proto::Status;
use coracle_proto::cri::LogGrowth;
use tokio::sync::{OnceCell, Semaphore, broadcast, mpsc};

pub use self::container::Container;
pub use self::sandbox::Sandbox;
use self::table::Table;
use crate::cgroups::Driver;
use crate::fault::refusal;
use crate::folders::Folders;
use crate::keeper::{Link, Report, Role, Spares};
use crate::launch::{Handler, accounts};

/// The handler names that mean the built-in runtime.
pub const BUILT_IN: [&str; 2] = ["", "runc"];

pub struct Engine {
    pub folders: Folders,
    pub driver: Mutex<Driver>,
    pub handlers: BTreeMap<String, Handler>,
    pub network: Network,
    pub sandboxes: Table<Sandbox>,
    pub containers: Table<Container>,
    pub events: events::Subscribers,
    pub growth: broadcast::Sender<LogGrowth>,
    pub reaper: Link,
    pub writer: Link,
    pub spares: Spares,
    /// Frees what an earlier daemon left, in the background, since a network plugin may hang.
    pub sweep: tokio_util::task::TaskTracker,
    images: Store,
    accounts: accounts::Cache,
    archive: Arc<archive::Archive>,
    /// Starts are bound by the processor, so more at once would only delay them all.
    starts: Semaphore,
    /// The mount namespace from which containers' own are copied.
    blank: OnceCell<OwnedFd>,
}

fn new_id() -> io::Result<String> {
    let mut bytes = [0; 32];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes)
        .map_err(|_| io::Error::other("the kernel gives no random numbers"))?;
    Ok(hex::encode(bytes))
}

impl Engine {
    /// Picks up whatever an earlier daemon left.
    pub async fn open(
        folders: Folders,
        driver: Driver,
        handlers: BTreeMap<String, Handler>,
        images: Store,
        network: Network,
    ) -> io::Result<Arc<Self>> {
        recover::prepare_folders(&folders)?;
        let (reports, reported) = mpsc::channel(64);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let engine = Arc::new(Self {
            reaper: Link::new(Role::Reaper, folders.run.clone(), None),
            writer: Link::new(Role::Writer, folders.run.clone(), Some(reports)),
            archive: Arc::new(archive::Archive::new(folders.clone())),
            folders,
            driver: Mutex::new(driver),
            handlers,
            network,
            sandboxes: Table::new("sandbox"),
            containers: Table::new("container"),
            events: Default::default(),
            growth: broadcast::Sender::new(256),
            images,
            accounts: Default::default(),
            sweep: Default::default(),
            spares: Spares::default(),
            blank: OnceCell::new(),
            starts: Semaphore::new(cores * 2),
        });
        engine.recover().await?;
        tokio::spawn(Self::follow_writer(Arc::downgrade(&engine), reported));
        Ok(engine)
    }

    async fn follow_writer(engine: std::sync::Weak<Self>, mut reported: mpsc::Receiver<Report>) {
        while let (Some(report), Some(engine)) = (reported.recv().await, engine.upgrade()) {
            match report {
                Report::Grown { id, size } => drop(engine.growth.send(LogGrowth { container_id: id, size })),
                // Apart from this loop, which the link waits for.
                Report::Connected => drop(tokio::spawn(async move {
                    for container in engine.containers.all() {
                        if let Err(error) = engine.watch_output(&container).await {
                            tracing::warn!("container {}: {error}", container.id);
                        }
                    }
                })),
            }
        }
    }

    fn handler(&self, name: &str) -> io::Result<Option<Handler>> {
        match self.handlers.get(name) {
            None if !BUILT_IN.contains(&name) => Err(refusal(format!("no runtime handler {name:?} is configured"))),
            configured => Ok(configured.cloned()),
        }
    }

    /// The path by which CRI's clients know the file system of images and writable layers.
    pub fn image_root(&self) -> &std::path::Path {
        &self.images.options().root
    }

    pub fn containers_of(&self, sandbox_id: &str) -> Vec<Arc<Container>> {
        let mut found = self.containers.of(sandbox_id);
        // A label could name a sandbox.
        found.retain(|container| container.sandbox_id == sandbox_id);
        found
    }

    /// Waits until every record has reached the disk and everything removed has left it.
    pub async fn settle(&self) {
        self.archive.settle().await;
    }
}

/// Runs a change to its end, even if the caller stops waiting.
pub async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    let change: futures::future::BoxFuture<_> = Box::pin(change);
    tokio::spawn(change).await.map_err(|error| Status::internal(error.to_string()))?
}
