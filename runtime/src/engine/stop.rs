//! Stopping and removing a container.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coracle_base::id::ContainerId;
use coracle_proto::Status;
use coracle_proto::cri::{ContainerEventType, ContainerState};
use coracle_proto::nri::Event;
use tokio::time::timeout;

use super::container::Container;
use super::exit::ExitWatcher;
use super::inventory::Inventory;
use super::records::Records;
use crate::error::{blocking, status};
use crate::process::Handle;
use crate::protocol::Job;
use crate::sys;

/// How long SIGKILL gets to take effect.
const KILL_TIMEOUT: Duration = Duration::from_secs(120);
/// How long gVisor gets to pass a signal on.
const GVISOR_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ContainerRemover {
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub images: coracle_images::Store,
    pub exits: Arc<ExitWatcher>,
}

impl ContainerRemover {
    /// Sends the stop signal, once, and SIGKILL after `grace` seconds.
    pub async fn stop_container(&self, container: &Container, grace: i64) -> Result<(), Status> {
        drop(container.operation_lock.lock().await);
        self.stop(container, grace).await
    }

    async fn stop(&self, container: &Container, grace: i64) -> Result<(), Status> {
        let Ok(process) = container.running() else { return Ok(()) };
        if grace > 0 {
            if !container.asked_to_stop.swap(true, Relaxed) {
                let stop_signal = container.record().stop_signal;
                self.signal(container, &process, stop_signal).await.map_err(status)?;
            }
            if timeout(Duration::from_secs(grace.unsigned_abs()), container.stopped()).await.is_ok() {
                return Ok(());
            }
        }
        container.killed.store(true, Relaxed);
        self.signal(container, &process, libc::SIGKILL).await.map_err(status)?;
        let late = |_| Status::deadline_exceeded(format!("container {} has not ended after SIGKILL", container.id));
        timeout(KILL_TIMEOUT, container.stopped()).await.map_err(late)
    }

    async fn signal(&self, container: &Container, process: &Handle, signal: i32) -> io::Result<()> {
        if !container.record().gvisor {
            return sys::signal(process, signal);
        }
        let job = Job::Signal { folder: self.exits.folders.run_of(&container.id), signal };
        let sent = Box::pin(async { self.exits.reaper.start_worker(&job, &[]).await?.reply().await });
        match timeout(GVISOR_TIMEOUT, sent).await {
            Ok(Ok(_)) => Ok(()),
            // It has just exited, or its sandbox hangs. Without its stand-in, it is deleted by force.
            _ if signal == libc::SIGKILL => sys::signal(process, signal),
            failed => {
                tracing::debug!("container {} did not take signal {signal}: {failed:?}", container.id);
                Ok(())
            }
        }
    }

    pub async fn remove_container(&self, container: &Container) -> Result<(), Status> {
        let mut removed = container.operation_lock.lock().await;
        if *removed {
            return Ok(());
        }
        self.stop(container, 0).await?;
        if container.state() == ContainerState::Created {
            self.exits.plugins.stop_container(container).await;
        }
        self.exits.clean_up(container).await.map_err(status)?;
        self.remove_files(&container.id).await.map_err(status)?;
        *removed = true;
        self.inventory.containers.remove(&container.id);
        self.inventory.announce_container(container, ContainerEventType::Deleted);
        self.exits.plugins.tell_of_container(Event::RemoveContainer, container).await;
        Ok(())
    }

    /// Removes a container's files, and lets go of its images.
    pub(super) async fn remove_files(&self, id: &ContainerId) -> io::Result<()> {
        self.records.discard(id).await?;
        let images = self.images.clone();
        let id = id.clone();
        blocking(move || {
            images.release(&id);
            Ok(())
        })
        .await
    }
}
