//! A container from its start to its removal.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coracle_proto::Status;
use coracle_proto::cri::{self, ContainerEventType, ContainerState};
use tokio::time::timeout;

use super::stdio::{self, Held};
use super::{Container, Engine, Sandbox};
use crate::cgroups::{Limits, devices};
use crate::fault::{Context, blocking, status, unless_missing};
use crate::folders::{Kind, file, shared};
use crate::keeper::protocol::{Answer, Job, Order};
use crate::launch::Launch;
use crate::process::{Exit, Handle};
use crate::{blank, locked, sys};

/// For a start, a hook after an exit, and the effect of SIGKILL.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long an exit waits for the output before it to be written.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// How a container came to its end.
pub(super) enum Ending {
    Exited(Exit),
    NeverRan(String),
    /// By a reboot, or unseen by both the daemon and the reaper.
    Unknown,
}

impl Engine {
    fn announce_container(&self, container: &Container, kind: ContainerEventType) {
        if let Ok(sandbox) = self.sandboxes.get(&container.sandbox_id) {
            self.announce(&sandbox, &container.id, kind);
        }
    }

    pub async fn start_container(self: Arc<Self>, container: Arc<Container>) -> Result<(), Status> {
        let sandbox = self.sandboxes.get(&container.sandbox_id)?;
        let _sandbox_gate = sandbox.gate.read().await;
        let removed = container.gate.lock().await;
        if *removed || container.state() != ContainerState::Created {
            return Err(Status::failed_precondition(format!("container {} is not in the created state", container.id)));
        }
        sandbox.check_ready()?;
        let turn = self.starts.acquire().await;
        let launched = timeout(PATIENCE, self.launch(&sandbox, &container)).await;
        drop(turn);
        match launched.unwrap_or_else(|_| Err(io::Error::other("the start did not finish in two minutes"))) {
            Ok(process) => {
                self.adopt(&container, process);
                Ok(())
            }
            Err(error) => {
                self.finish(&container, Ending::NeverRan(error.to_string())).await;
                Err(Status::unknown(error.to_string()))
            }
        }
    }

    async fn launch(&self, sandbox: &Sandbox, container: &Container) -> io::Result<Handle> {
        static OOM_SCORE_WARNING: Once = Once::new();
        let folder = self.folders.run_of(Kind::Container, &container.id);
        let record = {
            let mut record = container.record();
            record.attempted_at = sys::now();
            record.earlier_oom_kills = record.leaf.parent().and_then(|pod| pod.oom_kills()).unwrap_or(0);
            self.archive.keep(Kind::Container, &container.id, &*record)?;
            record.clone()
        };
        let neighbour = match record.pids_of.as_str() {
            "" => None,
            id if id == sandbox.id => Some(locked(&sandbox.init).clone()),
            id => Some(self.containers.get(id).and_then(|target| target.running()).ok()),
        };
        let neighbour = neighbour
            .map(|it| it.ok_or_else(|| io::Error::other("the PID namespace to join has ended")))
            .transpose()?;
        let (held, ends) = stdio::create(&folder, &record).context(|| "make the standard streams")?;
        *locked(&container.streams) = held.map(Arc::new);
        self.watch_output(container).await?;

        let scratch = self.folders.run.join(shared::STAGE);
        let blank = self.blank.get_or_try_init(|| blocking(move || blank::make(&scratch))).await?;
        let fds = [blank].into_iter().chain(&ends).map(AsFd::as_fd);
        let fds: Vec<_> = fds.chain(neighbour.as_deref().map(AsFd::as_fd)).collect();
        let worker = self.reaper.work(&Job::Start { folder: folder.clone() }, &fds).await?;
        drop(ends);
        let (Answer::NeedsGroup { pid }, _) = worker.answer().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let outside = self.handler(&sandbox.record().status.runtime_handler)?.is_some();
        let group = record.leaf.create(pid, outside).await?;
        let limits = Limits::of_container(&record.resources());
        blocking(move || {
            limits.apply(&group)?;
            let launch = Launch::load(&folder)?;
            // An outside runtime filters devices itself.
            let rules = launch.device_rules.filter(|_| launch.handler.is_none());
            rules.map_or(Ok(()), |rules| devices::restrict(&group, &rules))
        })
        .await?;
        worker.send(&Job::Proceed, &[]).await?;

        let (Answer::Started { process, oom_score_refused }, fds) = worker.answer().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        if oom_score_refused {
            OOM_SCORE_WARNING
                .call_once(|| tracing::warn!("cannot lower containers' oom_score_adj without CAP_SYS_RESOURCE"));
        }
        let mut fds = fds.into_iter();
        let handle = fds.next().ok_or_else(|| io::Error::other("the daemon is out of file descriptors"))?;
        if let Some(terminal) = fds.next() {
            *locked(&container.streams) = Some(Arc::new(Held::terminal(terminal)));
            self.watch_output(container).await?;
        }
        Handle::new(process, handle)
    }

    /// Publishes that the container runs, and later that it has exited.
    pub(super) fn adopt(self: &Arc<Self>, container: &Arc<Container>, process: Handle) {
        let process = Arc::new(process);
        container.process.send_replace(Some(process.clone()));
        {
            let mut record = container.record();
            record.status.set_state(ContainerState::Running);
            record.status.started_at = process.started.at;
        }
        self.announce_container(container, ContainerEventType::Started);
        let engine = self.clone();
        let container = container.clone();
        tokio::spawn(async move {
            process.exited().await;
            let folder = engine.folders.run_of(Kind::Container, &container.id);
            let mut exit = process.exit(&folder);
            if exit.is_none() {
                // Init is reaping an orphan at this moment, and the kernel publishes the status after that.
                tokio::time::sleep(Duration::from_millis(20)).await;
                exit = process.exit(&folder);
            }
            // Boxed, so that the waiting task stays small.
            Box::pin(engine.finish(&container, exit.map_or(Ending::Unknown, Ending::Exited))).await;
        });
    }

    /// Whether the OOM killer has struck. systemd removes an empty scope at once, and then the pod's count must do.
    fn ran_out_of_memory(container: &Container, code: i32) -> bool {
        let record = container.record();
        match record.leaf.group().ok().and_then(|group| group.oom_kills()) {
            Some(kills) => kills > 0 && code != 0,
            None => {
                let in_pod = record.leaf.parent().and_then(|pod| pod.oom_kills()).unwrap_or(0);
                code == 128 + libc::SIGKILL && in_pod > record.earlier_oom_kills && !container.killed.load(Relaxed)
            }
        }
    }

    pub(super) async fn finish(self: &Arc<Self>, container: &Arc<Container>, ending: Ending) {
        let (code, at, reason, message) = match ending {
            Ending::Exited(Exit { code, at }) if Self::ran_out_of_memory(container, code) => {
                (code, at, "OOMKilled", String::new())
            }
            Ending::Exited(Exit { code, at }) => {
                (code, at, if code == 0 { "Completed" } else { "Error" }, String::new())
            }
            Ending::NeverRan(cause) => (128, sys::now(), "StartError", cause),
            Ending::Unknown => (255, sys::now(), "Unknown", String::new()),
        };
        // Without a PID namespace of its own, its other processes outlive the main one.
        let group = container.record().leaf.group();
        if let Err(error) = async { group?.empty().await }.await {
            tracing::warn!("container {}: {error}", container.id);
        }
        if locked(&container.streams).is_some() {
            let engine = self.clone();
            let container = container.clone();
            let drained = tokio::spawn(async move {
                // A writer that dies meanwhile leaves the output in the pipes, for the next one.
                for _ in 0..3 {
                    let order = Order::Finish { id: container.id.clone() };
                    if engine.watch_output(&container).await.is_ok() && engine.writer.ask(&order, &[]).await.is_ok() {
                        break;
                    }
                }
                locked(&container.streams).take();
            });
            let _ = timeout(LAST_OUTPUT, drained).await;
        }
        {
            let mut record = container.record();
            let status = &mut record.status;
            status.set_state(ContainerState::Exited);
            (status.exit_code, status.finished_at) = (code, at.max(status.started_at));
            (status.reason, status.message) = (reason.into(), message);
            if let Err(error) = unless_missing(self.archive.keep(Kind::Container, &container.id, &*record)) {
                tracing::warn!("{error}");
            }
        }
        container.process.send_replace(None);
        self.announce_container(container, ContainerEventType::Stopped);
        self.clean_up_later(container);
    }

    pub(super) fn clean_up_later(self: &Arc<Self>, container: &Arc<Container>) {
        let engine = self.clone();
        let container = container.clone();
        tokio::spawn(async move {
            if let Err(error) = engine.clean_up(&container).await {
                tracing::warn!("container {}: {error}", container.id);
            }
        });
    }

    async fn clean_up(&self, container: &Container) -> io::Result<()> {
        let mut cleaned = container.cleaned.lock().await;
        if *cleaned {
            return Ok(());
        }
        let record = container.record().clone();
        let folder = self.folders.run_of(Kind::Container, &container.id);
        let launch = folder.join(file::LAUNCH);
        if record.needs_release && record.attempted_at != 0 && launch.exists() {
            let release = async { self.reaper.work(&Job::Release { folder }, &[]).await?.answer().await };
            if let Err(error) = timeout(PATIENCE, release).await.unwrap_or_else(|late| Err(late.into())) {
                tracing::warn!("container {}: {error}", container.id);
            }
        }
        record.leaf.remove().await?;
        // It holds the environment, and with it perhaps secrets.
        unless_missing(std::fs::remove_file(launch))?;
        *cleaned = true;
        Ok(())
    }

    /// Sends the stop signal, once, and SIGKILL after `grace` seconds.
    pub async fn stop_container(&self, container: &Container, grace: i64) -> Result<(), Status> {
        drop(container.gate.lock().await);
        Self::stop(container, grace).await
    }

    async fn stop(container: &Container, grace: i64) -> Result<(), Status> {
        let Ok(process) = container.running() else { return Ok(()) };
        if grace > 0 {
            if !container.asked_to_stop.swap(true, Relaxed) {
                sys::signal(&*process, container.record().stop_signal).map_err(status)?;
            }
            if timeout(Duration::from_secs(grace.unsigned_abs()), container.stopped()).await.is_ok() {
                return Ok(());
            }
        }
        container.killed.store(true, Relaxed);
        sys::signal(&*process, libc::SIGKILL).map_err(status)?;
        let late = |_| Status::deadline_exceeded(format!("container {} has not ended after SIGKILL", container.id));
        timeout(PATIENCE, container.stopped()).await.map_err(late)
    }

    pub async fn remove_container(&self, container: &Container) -> Result<(), Status> {
        let mut removed = container.gate.lock().await;
        if *removed {
            return Ok(());
        }
        Self::stop(container, 0).await?;
        self.clean_up(container).await.map_err(status)?;
        self.forget_container(&container.id).await.map_err(status)?;
        *removed = true;
        self.containers.remove(&container.id);
        self.announce_container(container, ContainerEventType::Deleted);
        Ok(())
    }

    /// Zero and empty fields stay as they are.
    pub async fn update_container(
        &self,
        container: &Container,
        change: cri::LinuxContainerResources,
    ) -> Result<(), Status> {
        let _gate = container.gate.lock().await;
        let mut resources = container.record().resources();
        let leaf = container.record().leaf.clone();
        let before = Limits::of_container(&resources);
        if change.memory_limit_in_bytes != 0 {
            resources.memory_swap_limit_in_bytes = 0;
        }
        if !change.hugepage_limits.is_empty() {
            resources.hugepage_limits.clear();
        }
        let change = cri::LinuxContainerResources { oom_score_adj: 0, ..change };
        prost::Message::merge(&mut resources, &*prost::Message::encode_to_vec(&change))
            .map_err(|error| Status::internal(error.to_string()))?;
        if container.running().is_ok() {
            let after = Limits::of_container(&resources);
            let applied = blocking(move || {
                let group = leaf.group()?;
                after.apply(&group).inspect_err(|_| drop(before.apply(&group)))
            });
            applied.await.map_err(status)?;
        }
        let mut record = container.record();
        record.status.resources = Some(cri::ContainerResources { linux: Some(resources) });
        unless_missing(self.archive.note(Kind::Container, &container.id, &*record)).map_err(status)
    }
}
