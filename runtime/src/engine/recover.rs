//! Start-up: what an earlier daemon, or an earlier boot, left behind.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_proto::cri::{ContainerState, NamespaceMode, PodSandboxState};
use futures::future::join_all;

use super::life::Ending;
use super::sandbox_files::{Files, NETWORK_PINS};
use super::stdio::Held;
use super::{Container, Engine, Sandbox, container, sandbox};
use crate::fault::{Context, remove_tree};
use crate::folders::{Folders, Kind, file, shared};
use crate::locked;
use crate::process::{self, Handle, Started};

/// How long start-up waits for workers that the last daemon left at work.
const PATIENCE: Duration = Duration::from_secs(20);

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}

pub fn prepare_folders(folders: &Folders) -> io::Result<()> {
    let kinds = [Kind::Sandbox, Kind::Container].map(Kind::folder);
    let of_this_boot = kinds.iter().chain(&[shared::PIDS, shared::SECCOMP]).map(|name| folders.run.join(name));
    // The run root need not be a tmpfs.
    let note = folders.run.join("boot");
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let noted = fs::read(&note).unwrap_or_default();
    if noted != boot {
        if !noted.is_empty() {
            let mut stale = of_this_boot.clone().chain([folders.run.join(shared::LOG_JOURNAL)]);
            stale.try_for_each(|path| remove_tree(&path))?;
        }
        remove_tree(&note)?;
        fs::write(&note, boot).context(|| format!("write {}", note.display()))?;
    }
    let private =
        of_this_boot.chain(kinds.map(|name| folders.data.join(name))).chain([folders.trash(), folders.stage()]);
    for (folder, mode) in private.map(|folder| (folder, 0o700)).chain([(NETWORK_PINS.into(), 0o755)]) {
        if fs::symlink_metadata(&folder).is_ok_and(|about| !about.is_dir() && !about.is_symlink()) {
            tracing::warn!("{} is not a folder, and is replaced", folder.display());
            remove_tree(&folder)?;
        }
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(&folder)
            .context(|| format!("create {}", folder.display()))?;
    }
    // The root of a pod's user namespace has to pass through it to reach the stage.
    fs::set_permissions(&folders.run, fs::Permissions::from_mode(0o711))
}

/// A worker holds a lock on the folder of what it is making.
async fn await_worker(folder: &Path, deadline: Instant) {
    let Ok(lock) = File::open(folder) else { return };
    while lock.try_lock().is_err() && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// The ids that have a folder under either root.
pub fn ids_in(folders: &Folders, kind: Kind) -> BTreeSet<String> {
    let all = [&folders.run, &folders.data].into_iter().flat_map(|root| names(&root.join(kind.folder())));
    all.filter(|name| name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())).collect()
}

/// A failure that concerns one sandbox or container must not keep the node from starting.
fn warn_of(id: &str, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("while recovering {id}: {error}");
    }
}

impl Engine {
    pub(super) async fn recover(self: &Arc<Self>) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        names(&self.folders.trash()).iter().for_each(|name| self.archive.delete(self.folders.trash().join(name)));
        let mut unfinished = Vec::new();
        for id in ids_in(&self.folders, Kind::Sandbox) {
            await_worker(&self.folders.run_of(Kind::Sandbox, &id), deadline).await;
            unfinished.extend(self.recover_sandbox(&id)?);
        }
        let containers = ids_in(&self.folders, Kind::Container);
        let recovered = join_all(containers.iter().map(|id| Box::pin(self.recover_container(id, deadline)))).await;
        recovered.into_iter().collect::<io::Result<()>>()?;
        self.images.retain_holders(&self.containers.all().iter().map(|container| container.id.clone()).collect());

        let ready = self.sandboxes.select(|sandbox| sandbox.check_ready().is_ok());
        let engine = self.clone();
        let ready = ready.iter().map(|sandbox| sandbox.id.as_str().into()).collect::<HashSet<_>>();
        self.sweep.spawn(async move {
            engine.network.retain(&ready).await;
            for sandbox in unfinished {
                if let Err(error) = engine.undo_sandbox(&sandbox).await {
                    tracing::warn!("cannot undo the unfinished sandbox {}: {error}", sandbox.id);
                }
            }
        });
        self.sweep.close();
        Ok(())
    }

    /// Lists the sandbox again, or returns it if it has to be undone.
    fn recover_sandbox(self: &Arc<Self>, id: &str) -> io::Result<Option<Arc<Sandbox>>> {
        // A damaged id or cgroup would lead the clean-up to what belongs to others.
        let whole = |record: &sandbox::Record| {
            record.status.metadata.is_some() && record.status.id == id && record.leaf.belongs_to(id)
        };
        let Some((mut record, on_disk)) = self.archive.load(Kind::Sandbox, id, &whole) else {
            // All that is known of it follows from its id.
            let init = process::load(&self.folders.run_of(Kind::Sandbox, id).join(file::STARTED)).ok();
            init.map(Handle::find)
                .transpose()?
                .flatten()
                .iter()
                .try_for_each(|init| crate::sys::signal(init, libc::SIGKILL))?;
            let mut record = sandbox::Record::default();
            record.status.id = id.into();
            return Ok(Some(Sandbox::new(record, &self.folders)));
        };
        if !record.made {
            return Ok(Some(Sandbox::new(record, &self.folders)));
        }
        let files = Files::of(&self.folders, id);
        let options = record.namespaces();
        let init = process::load(&files.run.join(file::STARTED)).ok().map(Handle::find).transpose()?.flatten();
        let whole = files.are_pinned(&options) && (init.is_some() || options.pid() != NamespaceMode::Pod);
        if !whole || record.status.state() != PodSandboxState::Ready {
            record.mark_stopped();
        } else if !on_disk {
            warn_of(id, self.archive.keep(Kind::Sandbox, id, &record));
        }
        // Two records may hold one name after a removal that a power cut undid.
        let _ = self.sandboxes.reserve(record.name(), id);
        let sandbox = Sandbox::new(record, &self.folders);
        *locked(&sandbox.init) = init.map(Arc::new);
        self.sandboxes.insert(id, sandbox.clone());
        self.watch_init(&sandbox);
        Ok(None)
    }

    async fn recover_container(self: &Arc<Self>, id: &str, deadline: Instant) -> io::Result<()> {
        let folder = self.folders.run_of(Kind::Container, id);
        await_worker(&folder, deadline).await;
        let started: Option<Started> = process::load(&folder.join(file::STARTED)).ok();
        let process = started.map(Handle::find).transpose()?.flatten();
        let whole = |record: &container::Record| record.status.id == id && record.leaf.belongs_to(id);
        let has_sandbox = |id: &str| self.sandboxes.get(id).is_ok_and(|sandbox| sandbox.id == id);
        let loaded = self.archive.load(Kind::Container, id, &whole);
        let Some((mut record, on_disk)) = loaded.filter(|(record, _)| has_sandbox(&record.sandbox_id)) else {
            // Nobody could list or stop it, and the kubelet would start a second one.
            process.iter().try_for_each(|process| crate::sys::signal(process, libc::SIGKILL))?;
            if let Err(error) = self.forget_container(id).await {
                tracing::warn!("cannot remove what is left of container {id}: {error}");
            }
            return Ok(());
        };
        let launchable = folder.join(file::LAUNCH).exists();
        let exited = record.status.state() == ContainerState::Exited;
        if !on_disk && record.attempted_at != 0 {
            warn_of(id, self.archive.keep(Kind::Container, id, &record));
        }
        if !exited && (started.is_some() || !launchable) {
            record.status.started_at = started.map_or(record.attempted_at, |started| started.at);
        }
        let _ = self.containers.reserve(record.name(), id);
        let container = Container::new(record.clone());
        self.containers.insert(id, container.clone());
        if exited {
            if launchable {
                self.clean_up_later(&container);
            }
            return Ok(());
        }
        if started.is_none() && launchable {
            // A start that was cut short never ran the command, so the container is as it was created.
            if let Err(error) = record.leaf.remove().await {
                tracing::warn!("container {id}: {error}");
            }
            return Ok(());
        }
        *locked(&container.streams) = started.and_then(|_| Held::open(&folder, &record).ok()).map(Arc::new);
        match process {
            Some(process) => {
                self.reaper.warm();
                self.writer.warm();
                self.adopt(&container, process);
            }
            None => {
                self.finish(&container, process::load(&folder.join(file::EXIT)).map_or(Ending::Unknown, Ending::Exited))
                    .await
            }
        }
        Ok(())
    }
}
