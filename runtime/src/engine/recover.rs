//! Start-up: the sandboxes and containers that an earlier daemon, or an earlier boot, left behind.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::id::{ContainerId, SandboxId};
use coracle_images::Store;
use coracle_net::Network;
use coracle_proto::cri::{ContainerState, PodSandboxState};
use futures::future::join_all;
use tokio_util::task::TaskTracker;

use super::container::{self, Container};
use super::exit::{ExitWatcher, Termination};
use super::inventory::Inventory;
use super::records::{Copies, Records};
use super::run_sandbox::watch_init;
use super::sandbox::{self, Sandbox};
use super::stop_sandbox::SandboxRemover;
use super::stream_ends::StreamEnds;
use crate::error::blocking;
use crate::folders::{self, Folders, file};
use crate::process::{self, Exit, Handle, Started};
use crate::{locked, sys};

/// How long start-up waits for workers that the last daemon left at work.
const WORKER_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Recovery {
    pub folders: Folders,
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub images: Store,
    pub network: Network,
    pub exits: Arc<ExitWatcher>,
    pub remover: Arc<SandboxRemover>,
}

enum FoundSandbox {
    /// With whether the disk lacks its latest record.
    Made(Arc<Sandbox>, bool),
    Unfinished(Arc<Sandbox>),
}

enum FoundContainer {
    /// It has no record, or no sandbox.
    Orphan,
    Listed {
        container: Arc<Container>,
        unsynced: bool,
        state: FoundState,
    },
}

enum FoundState {
    /// A start that was cut short never ran the command, so the container is as it was created.
    Created,
    Running(Handle),
    /// It has ended since the last daemon did.
    JustExited(Option<Exit>),
    Exited {
        needs_clean_up: bool,
    },
}

/// A worker holds a lock on the folder of what it is making.
fn wait_for_worker(folder: &Path, deadline: Instant) {
    let Ok(lock) = File::open(folder) else { return };
    while lock.try_lock().is_err() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A failure that concerns one sandbox or container must not keep the node from starting.
fn warn_of(id: &str, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("while recovering {id}: {error}");
    }
}

impl Recovery {
    /// Lists everything again. The returned tasks free the rest in the background, since a network plugin may hang.
    pub async fn run(self: Arc<Self>) -> io::Result<TaskTracker> {
        let deadline = Instant::now() + WORKER_TIMEOUT;
        let mut unfinished = Vec::new();
        let recovery = self.clone();
        for found in blocking(move || recovery.find_sandboxes(deadline)).await? {
            match found {
                FoundSandbox::Made(sandbox, unsynced) => self.list_sandbox(sandbox, unsynced).await,
                FoundSandbox::Unfinished(sandbox) => unfinished.push(sandbox),
            }
        }
        let recovery = self.clone();
        let containers = blocking(move || recovery.find_containers(deadline)).await?;
        join_all(containers.into_iter().map(|(id, found)| Box::pin(self.list_container(id, found)))).await;
        let recovery = self.clone();
        blocking(move || {
            let holders = recovery.inventory.containers.all();
            recovery.images.retain_holders(&holders.iter().map(|container| container.id.clone()).collect());
            Ok(())
        })
        .await?;

        let ready = self.inventory.sandboxes.select(|sandbox| sandbox.check_ready().is_ok());
        ready.iter().for_each(|sandbox| self.adopt_network(sandbox));
        let ready: HashSet<_> = ready.iter().map(|sandbox| sandbox.id.clone()).collect();
        let tasks = TaskTracker::new();
        tasks.spawn(async move {
            self.network.retain(&ready).await;
            for sandbox in unfinished {
                warn_of(&sandbox.id, self.remover.undo_sandbox(&sandbox).await);
            }
        });
        tasks.close();
        Ok(tasks)
    }

    /// Services and policies must know every running pod before they write their rules anew.
    fn adopt_network(&self, sandbox: &Sandbox) {
        let status = sandbox.record().status.clone();
        let network = status.network.unwrap_or_default();
        let addresses = std::iter::once(&network.ip).chain(network.additional_ips.iter().map(|other| &other.ip));
        let addresses: Vec<_> = addresses.filter_map(|address| address.parse().ok()).collect();
        let metadata = status.metadata.unwrap_or_default();
        let pod = coracle_net::PodNetwork {
            id: sandbox.id.clone(),
            name: metadata.name,
            namespace: metadata.namespace,
            uid: metadata.uid.into(),
            labels: super::run_sandbox::pod_labels(&status.labels),
            ..Default::default()
        };
        if !addresses.is_empty() {
            self.network.adopt(&pod, &addresses);
        }
    }

    /// Blocks.
    fn find_sandboxes(&self, deadline: Instant) -> io::Result<Vec<FoundSandbox>> {
        let trash = self.folders.trash();
        folders::names(&trash).iter().for_each(|name| self.records.delete(trash.join(name)));
        self.folders.ids().iter().map(|id| self.find_sandbox(id, deadline)).collect()
    }

    fn find_sandbox(&self, id: &SandboxId, deadline: Instant) -> io::Result<FoundSandbox> {
        let folder = self.folders.run_of(id);
        wait_for_worker(&folder, deadline);
        let init = process::load(&folder.join(file::STARTED)).ok().map(Handle::find).transpose()?.flatten();
        // A damaged id or cgroup would lead the clean-up to what belongs to others.
        let whole = |record: &sandbox::Record| {
            record.status.metadata.is_some() && record.status.id == **id && record.leaf.belongs_to(id)
        };
        let Some((record, on_disk)) = self.records.load(id, &whole) else {
            // All that is known of it follows from its id.
            init.iter().try_for_each(|init| sys::signal(init, libc::SIGKILL))?;
            let mut record = sandbox::Record::default();
            record.status.id = id.to_string();
            return Ok(FoundSandbox::Unfinished(Sandbox::new(record, &self.folders)));
        };
        let sandbox = Sandbox::new(record.clone(), &self.folders);
        if !record.made {
            return Ok(FoundSandbox::Unfinished(sandbox));
        }
        let options = record.namespaces();
        let intact = sandbox.files.are_pinned(&options) && (init.is_some() || !record.has_init());
        let ready = intact && record.status.state() == PodSandboxState::Ready;
        if !ready {
            sandbox.record().mark_stopped();
        }
        *locked(&sandbox.init) = init.map(Arc::new);
        Ok(FoundSandbox::Made(sandbox, ready && !on_disk))
    }

    async fn list_sandbox(&self, sandbox: Arc<Sandbox>, unsynced: bool) {
        if unsynced {
            warn_of(&sandbox.id, self.records.save(&sandbox, Copies::Both).await);
        }
        let name = sandbox.record().name();
        // Two records may hold one name after a removal that a power cut undid.
        let _ = self.inventory.sandboxes.reserve(name, &sandbox.id);
        self.inventory.sandboxes.insert(sandbox.clone());
        watch_init(&self.inventory, &sandbox);
    }

    /// Blocks.
    fn find_containers(&self, deadline: Instant) -> io::Result<Vec<(ContainerId, FoundContainer)>> {
        self.folders.ids().into_iter().map(|id| self.find_container(&id, deadline).map(|found| (id, found))).collect()
    }

    fn find_container(&self, id: &ContainerId, deadline: Instant) -> io::Result<FoundContainer> {
        let folder = self.folders.run_of(id);
        wait_for_worker(&folder, deadline);
        let started: Option<Started> = process::load(&folder.join(file::STARTED)).ok();
        let process = started.map(Handle::find).transpose()?.flatten();
        let whole = |record: &container::Record| record.status.id == **id && record.leaf.belongs_to(id);
        let has_sandbox = |id: &str| self.inventory.sandboxes.get(id).is_ok_and(|sandbox| *sandbox.id == *id);
        let loaded = self.records.load(id, &whole);
        let Some((mut record, on_disk)) = loaded.filter(|(record, _)| has_sandbox(&record.sandbox_id)) else {
            // Nobody could list or stop it, and the kubelet would start a second one.
            process.iter().try_for_each(|process| sys::signal(process, libc::SIGKILL))?;
            return Ok(FoundContainer::Orphan);
        };
        let launchable = folder.join(file::LAUNCH).exists();
        let mut streams = None;
        let state = if record.status.state() == ContainerState::Exited {
            FoundState::Exited { needs_clean_up: launchable }
        } else if started.is_none() && launchable {
            FoundState::Created
        } else {
            record.status.started_at = started.map_or(record.attempted_at, |started| started.at);
            streams = started.and_then(|_| StreamEnds::open(&folder, record.stdio()).ok());
            process.map_or_else(
                || FoundState::JustExited(process::load(&folder.join(file::EXIT)).ok()),
                FoundState::Running,
            )
        };
        let unsynced = !on_disk && record.attempted_at != 0;
        let container = Container::new(record);
        *locked(&container.streams) = streams.map(Arc::new);
        Ok(FoundContainer::Listed { container, unsynced, state })
    }

    async fn list_container(&self, id: ContainerId, found: FoundContainer) {
        let FoundContainer::Listed { container, unsynced, state } = found else {
            return warn_of(&id, self.remover.container_remover.remove_files(&id).await);
        };
        if unsynced {
            warn_of(&id, self.records.save(&container, Copies::Both).await);
        }
        let record = container.record().clone();
        // As for a sandbox, two records may hold one name.
        let _ = self.inventory.containers.reserve(record.name(), &id);
        self.inventory.containers.insert(container.clone());
        match state {
            FoundState::Created => warn_of(&id, record.leaf.remove().await),
            FoundState::Running(process) => self.exits.adopt(&container, process),
            FoundState::JustExited(exit) => {
                self.exits.finish(&container, exit.map_or(Termination::Unknown, Termination::Exited)).await
            }
            FoundState::Exited { needs_clean_up: true } => self.exits.clean_up_later(&container),
            FoundState::Exited { needs_clean_up: false } => {}
        }
    }
}
