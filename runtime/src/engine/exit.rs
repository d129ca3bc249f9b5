//! Following a running container to its exit, and cleaning up after it.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coracle_base::task;
use coracle_proto::cri::{ContainerEventType, ContainerState};
use tokio::time::timeout;

use super::container::Container;
use super::inventory::Inventory;
use super::plugins::Plugins;
use super::records::{Copies, Records};
use super::stdio::Stdio;
use crate::error::{blocking, unless_missing};
use crate::folders::{Folders, file};
use crate::keeper::KeeperClient;
use crate::process::{Exit, Handle};
use crate::protocol::Job;
use crate::{locked, sys};

/// For the hooks and the external runtime's `delete` after an exit.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long an exit waits for the output before it to be written.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

/// How a container came to its end.
pub(super) enum Termination {
    Exited(Exit),
    NeverRan(String),
    /// By a reboot, or unseen by both the daemon and the reaper.
    Unknown,
}

pub struct ExitWatcher {
    pub folders: Folders,
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub reaper: Arc<KeeperClient>,
    pub stdio: Arc<Stdio>,
    pub plugins: Arc<Plugins>,
}

impl ExitWatcher {
    /// Publishes that the container runs, and later that it has exited.
    pub(super) fn adopt(self: &Arc<Self>, container: &Arc<Container>, process: Handle) {
        let process = Arc::new(process);
        container.process.send_replace(Some(process.clone()));
        {
            let mut record = container.record();
            record.status.set_state(ContainerState::Running);
            record.status.started_at = process.started.at;
        }
        self.inventory.announce_container(container, ContainerEventType::Started);
        let watcher = self.clone();
        let container = container.clone();
        task::spawn(async move {
            process.exited().await;
            let folder = watcher.folders.run_of(&container.id);
            let read_exit = || {
                let process = process.clone();
                let folder = folder.clone();
                blocking(move || Ok(process.exit(&folder)))
            };
            let mut exit = read_exit().await;
            if matches!(exit, Ok(None)) {
                // Init is reaping an orphan at this moment, and the kernel publishes the status after that.
                tokio::time::sleep(Duration::from_millis(20)).await;
                exit = read_exit().await;
            }
            // Only a daemon that is shutting down fails here. The next one finds the exit.
            let Ok(exit) = exit else { return };
            // Boxed, so that the waiting task stays small.
            Box::pin(watcher.finish(&container, exit.map_or(Termination::Unknown, Termination::Exited))).await;
        });
    }

    /// Whether the OOM killer has struck. systemd removes an empty scope at once, and then the pod's count must do.
    /// Blocks.
    fn ran_out_of_memory(&self, container: &Container, code: i32) -> bool {
        let record = container.record().clone();
        let sandbox = self.inventory.sandboxes.get(&container.sandbox_id).ok().filter(|_| record.gvisor);
        let leaf = sandbox.map_or_else(|| record.leaf.clone(), |sandbox| sandbox.record().leaf.clone());
        match leaf.group().ok().and_then(|group| group.oom_kills()) {
            Some(kills) => kills > 0 && code != 0,
            None => {
                let in_pod = record.leaf.parent().and_then(|pod| pod.oom_kills()).unwrap_or(0);
                code == 128 + libc::SIGKILL && in_pod > record.earlier_oom_kills && !container.killed.load(Relaxed)
            }
        }
    }

    pub(super) async fn finish(self: &Arc<Self>, container: &Arc<Container>, termination: Termination) {
        let mut out_of_memory = false;
        if let Termination::Exited(Exit { code, .. }) = termination {
            let container = container.clone();
            let watcher = self.clone();
            out_of_memory = blocking(move || Ok(watcher.ran_out_of_memory(&container, code))).await.unwrap_or(false);
        }
        let (code, at, reason, message) = match termination {
            Termination::Exited(Exit { code, at }) if out_of_memory => (code, at, "OOMKilled", String::new()),
            Termination::Exited(Exit { code, at }) => {
                (code, at, if code == 0 { "Completed" } else { "Error" }, String::new())
            }
            Termination::NeverRan(cause) => (128, sys::now(), "StartError", cause),
            Termination::Unknown => (255, sys::now(), "Unknown", String::new()),
        };
        // Without a PID namespace of its own, its other processes outlive the main one.
        let group = container.record().leaf.group();
        if let Err(error) = async { group?.empty().await }.await {
            tracing::warn!("container {}: {error}", container.id);
        }
        if locked(&container.streams).is_some() {
            let stdio = self.stdio.clone();
            let container = container.clone();
            // After the time limit it goes on in the background.
            let _ =
                timeout(LAST_OUTPUT_TIMEOUT, task::spawn(async move { stdio.finish_output(&container).await })).await;
        }
        {
            let mut record = container.record();
            let status = &mut record.status;
            status.set_state(ContainerState::Exited);
            status.finished_at = at.max(status.started_at);
            status.exit_code = code;
            status.reason = reason.into();
            status.message = message;
        }
        if let Err(error) = unless_missing(self.records.save(container, Copies::Both).await) {
            tracing::warn!("{error}");
        }
        self.plugins.stop_container(container).await;
        container.process.send_replace(None);
        self.inventory.announce_container(container, ContainerEventType::Stopped);
        self.clean_up_later(container);
    }

    pub(super) fn clean_up_later(self: &Arc<Self>, container: &Arc<Container>) {
        let watcher = self.clone();
        let container = container.clone();
        task::spawn(async move {
            if let Err(error) = watcher.clean_up(&container).await {
                tracing::warn!("container {}: {error}", container.id);
            }
        });
    }

    /// Runs the last hooks, or the external runtime's `delete`, of the container or gVisor sandbox in `folder`.
    pub(super) async fn release(&self, id: &str, folder: &Path) -> io::Result<()> {
        if tokio::fs::try_exists(folder.join(file::LAUNCH)).await? {
            let job = Job::Release { folder: folder.into() };
            let release = async { self.reaper.start_worker(&job, &[]).await?.reply().await };
            if let Err(error) = timeout(RELEASE_TIMEOUT, release).await.unwrap_or_else(|late| Err(late.into())) {
                tracing::warn!("container {id}: {error}");
            }
        }
        Ok(())
    }

    pub(super) async fn clean_up(&self, container: &Container) -> io::Result<()> {
        let mut cleaned = container.cleaned.lock().await;
        if *cleaned {
            return Ok(());
        }
        let record = container.record().clone();
        let folder = self.folders.run_of(&container.id);
        let launch = folder.join(file::LAUNCH);
        if record.needs_release && record.attempted_at != 0 {
            self.release(&container.id, &folder).await?;
        }
        record.leaf.remove().await?;
        // It holds the environment, and with it perhaps secrets.
        unless_missing(tokio::fs::remove_file(launch).await)?;
        *cleaned = true;
        Ok(())
    }
}
