//! Starting a container that has been created.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::Duration;

use coracle_proto::Status;
use coracle_proto::cri::ContainerState;
use coracle_proto::nri::Event;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::timeout;

use super::container::Container;
use super::exit::{ExitWatcher, Termination};
use super::inventory::Inventory;
use super::records::{Copies, Records};
use super::sandbox::Sandbox;
use super::stdio::Stdio;
use super::stream_ends::{self, StreamEnds};
use crate::cgroups::devices;
use crate::error::{Context, blocking};
use crate::folders::{Folders, shared};
use crate::keeper::{self, KeeperClient};
use crate::launch::Launch;
use crate::process::Handle;
use crate::protocol::{Job, Reply};
use crate::{empty_namespace, locked, sys};

const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct ContainerStarter {
    pub folders: Folders,
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub reaper: Arc<KeeperClient>,
    pub stdio: Arc<Stdio>,
    pub exits: Arc<ExitWatcher>,
    /// Starts are bound by the processor, so more at once would only delay them all.
    pub permits: Semaphore,
    /// The mount namespace from which containers' own are copied.
    pub empty_namespace: OnceCell<OwnedFd>,
}

impl ContainerStarter {
    pub async fn start_container(self: Arc<Self>, container: Arc<Container>) -> Result<(), Status> {
        let sandbox = self.inventory.sandboxes.get(&container.sandbox_id)?;
        let _sandbox_lock = sandbox.operation_lock.read().await;
        let removed = container.operation_lock.lock().await;
        if *removed || container.state() != ContainerState::Created {
            return Err(Status::failed_precondition(format!("container {} is not in the created state", container.id)));
        }
        sandbox.check_ready()?;
        let permit = self.permits.acquire().await;
        let launched = timeout(START_TIMEOUT, self.launch(&sandbox, &container)).await;
        drop(permit);
        match launched.unwrap_or_else(|_| Err(io::Error::other("the start did not finish in two minutes"))) {
            Ok(process) => {
                self.exits.adopt(&container, process);
                self.exits.plugins.tell_of_container(Event::PostStartContainer, &container).await;
                Ok(())
            }
            Err(error) => {
                self.exits.finish(&container, Termination::NeverRan(error.to_string())).await;
                Err(Status::unknown(error.to_string()))
            }
        }
    }

    async fn launch(&self, sandbox: &Sandbox, container: &Arc<Container>) -> io::Result<Handle> {
        static OOM_SCORE_WARNING: Once = Once::new();
        let folder = self.folders.run_of(&container.id);
        let pod_group = container.record().leaf.parent();
        let earlier_oom_kills = blocking(move || Ok(pod_group.and_then(|pod| pod.oom_kills()).unwrap_or(0))).await?;
        container.record().earlier_oom_kills = earlier_oom_kills;
        container.record().attempted_at = sys::now();
        self.records.save(container, Copies::Both).await?;
        let record = container.record().clone();
        let pid_namespace_member = match record.pids_of.as_str() {
            "" => None,
            _ if record.gvisor => None,
            id if id == &*sandbox.id => Some(locked(&sandbox.init).clone()),
            id => Some(self.inventory.containers.get(id).and_then(|target| target.running()).ok()),
        };
        let pid_namespace_member = pid_namespace_member
            .map(|it| it.ok_or_else(|| io::Error::other("the PID namespace to join has ended")))
            .transpose()?;
        let own_folder = folder.clone();
        let mode = record.stdio();
        let log = record.status.log_path.clone();
        let make_streams = move || {
            // Not sooner: to a kubelet, a log with no container says that the container has run.
            if !log.is_empty() {
                keeper::open_log(Path::new(&log))?;
            }
            let streams = stream_ends::create(&own_folder, mode).context(|| "make the standard streams")?;
            Ok((streams, Launch::load(&own_folder)?))
        };
        let ((held, ends), launch) = blocking(make_streams).await?;
        *locked(&container.streams) = held.map(Arc::new);
        self.stdio.watch_output(container).await?;

        let scratch = self.folders.run.join(shared::STAGE);
        let empty_namespace =
            self.empty_namespace.get_or_try_init(|| blocking(move || empty_namespace::make(&scratch))).await?;
        let fds = [empty_namespace].into_iter().chain(&ends).map(AsFd::as_fd);
        let fds: Vec<_> = fds.chain(pid_namespace_member.as_deref().map(AsFd::as_fd)).collect();
        let pause = self.exits.plugins.want(Event::StartContainer).await;
        let worker = self.reaper.start_worker(&Job::Start { folder, pause }, &fds).await?;
        drop(ends);
        let (Reply::NeedsGroup { pid }, _) = worker.reply().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };

        let group = record.leaf.create(pid, launch.handler.is_some()).await?;
        let mut has_limits = container.limits_lock.lock().await;
        let limits = container.record().limits();
        blocking(move || {
            limits.apply(&group)?;
            // An external runtime filters devices itself.
            let rules = launch.device_rules.filter(|_| launch.handler.is_none());
            rules.map_or(Ok(()), |rules| devices::restrict(&group, &rules))
        })
        .await?;
        *has_limits = true;
        drop(has_limits);
        worker.send(&Job::Proceed, &[]).await?;
        if pause {
            let (Reply::Paused { pid }, _) = worker.reply().await? else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            self.exits.plugins.start_container(container, pid).await?;
            worker.send(&Job::Proceed, &[]).await?;
        }

        let (Reply::Started { process, oom_score_refused }, fds) = worker.reply().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        if oom_score_refused {
            OOM_SCORE_WARNING
                .call_once(|| tracing::warn!("cannot lower containers' oom_score_adj without CAP_SYS_RESOURCE"));
        }
        let mut fds = fds.into_iter();
        let handle = fds.next().ok_or_else(|| io::Error::other("the daemon is out of file descriptors"))?;
        if let Some(terminal) = fds.next() {
            *locked(&container.streams) = Some(Arc::new(StreamEnds::terminal(terminal)));
            self.stdio.watch_output(container).await?;
        }
        Handle::new(process, handle)
    }
}
