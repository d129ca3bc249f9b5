//! Stopping and removing a container.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coracle_base::id::ContainerId;
use coracle_proto::Status;
use coracle_proto::cri::ContainerEventType;
use tokio::time::timeout;

use super::container::Container;
use super::exit::ExitWatcher;
use super::inventory::Inventory;
use super::records::Records;
use crate::error::{blocking, status};
use crate::sys;

/// How long SIGKILL gets to take effect.
const KILL_TIMEOUT: Duration = Duration::from_secs(120);

/// Sends the stop signal, once, and SIGKILL after `grace` seconds.
pub async fn stop_container(container: &Container, grace: i64) -> Result<(), Status> {
    drop(container.operation_lock.lock().await);
    stop(container, grace).await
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
    timeout(KILL_TIMEOUT, container.stopped()).await.map_err(late)
}

pub struct ContainerRemover {
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub images: coracle_images::Store,
    pub exits: Arc<ExitWatcher>,
}

impl ContainerRemover {
    pub async fn remove_container(&self, container: &Container) -> Result<(), Status> {
        let mut removed = container.operation_lock.lock().await;
        if *removed {
            return Ok(());
        }
        stop(container, 0).await?;
        self.exits.clean_up(container).await.map_err(status)?;
        self.remove_files(&container.id).await.map_err(status)?;
        *removed = true;
        self.inventory.containers.remove(&container.id);
        self.inventory.announce_container(container, ContainerEventType::Deleted);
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
