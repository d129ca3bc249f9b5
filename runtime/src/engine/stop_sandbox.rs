//! Stopping and removing a sandbox.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use coracle_net::Network;
use coracle_proto::Status;
use coracle_proto::cri::{ContainerEventType, PodSandboxState};
use coracle_proto::nri::Event;
use futures::future::join_all;

use super::inventory::Inventory;
use super::plugins::Plugins;
use super::records::{Copies, Records};
use super::sandbox::Sandbox;
use super::stop::ContainerRemover;
use crate::error::{Context, blocking, status, unless_missing};
use crate::{locked, sys};

pub struct SandboxRemover {
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub network: Network,
    pub plugins: Arc<Plugins>,
    pub container_remover: Arc<ContainerRemover>,
}

impl SandboxRemover {
    async fn release_sandbox(&self, sandbox: &Arc<Sandbox>) -> io::Result<()> {
        let record = sandbox.record().clone();
        if record.has_init() && !record.leaf.path.is_empty() {
            if record.gvisor {
                self.container_remover.exits.release(&sandbox.id, &sandbox.files.run).await?;
            }
            let init = locked(&sandbox.init).take();
            init.iter().try_for_each(|init| sys::signal(init.as_fd(), libc::SIGKILL))?;
            record.leaf.remove().await?;
        }
        let detached = self.network.detach(&sandbox.id).await;
        detached.map_err(|error| io::Error::other(error.to_string())).context(|| "take down the pod's network")?;
        let sandbox = sandbox.clone();
        blocking(move || sandbox.files.unmount()).await
    }

    pub(super) async fn undo_sandbox(&self, sandbox: &Arc<Sandbox>) -> io::Result<()> {
        self.release_sandbox(sandbox).await?;
        self.records.discard(&sandbox.id).await
    }

    pub async fn stop_sandbox(&self, sandbox: &Arc<Sandbox>) -> Result<(), Status> {
        let mut released = sandbox.operation_lock.write().await;
        if *released {
            return Ok(());
        }
        let containers = self.inventory.containers_of(&sandbox.id);
        join_all(containers.iter().map(|container| self.container_remover.stop_container(container, 0)))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        // gVisor lets go of a container only while its sandbox runs.
        for container in containers.iter().filter(|it| it.record().gvisor && it.record().attempted_at != 0) {
            self.container_remover.exits.clean_up(container).await.map_err(status)?;
        }
        // Plugins hear of it once, while the pod has its network. One whose PID 1 has died is not ready already.
        let is_news = sandbox.check_ready().is_ok() || locked(&sandbox.init).is_some();
        if is_news {
            self.plugins.tell_of_pod(Event::StopPodSandbox, sandbox).await;
        }
        // Noted first, so that a daemon killed halfway does not find a ready sandbox with no network.
        let changed = sandbox.check_ready().is_ok();
        sandbox.record().status.set_state(PodSandboxState::NotReady);
        unless_missing(self.records.save(sandbox, Copies::ThisBoot).await).map_err(status)?;
        let result = self.release_sandbox(sandbox).await;
        if result.is_ok() {
            *released = true;
            sandbox.record().mark_stopped();
        }
        if changed {
            self.inventory.announce_sandbox(sandbox, ContainerEventType::Stopped);
        }
        result.map_err(status)
    }

    pub async fn remove_sandbox(&self, sandbox: &Arc<Sandbox>) -> Result<(), Status> {
        self.stop_sandbox(sandbox).await?;
        let _lock = sandbox.operation_lock.write().await;
        for container in self.inventory.containers_of(&sandbox.id) {
            self.container_remover.remove_container(&container).await?;
        }
        self.records.discard(&sandbox.id).await.map_err(status)?;
        if self.inventory.sandboxes.remove(&sandbox.id) {
            self.inventory.announce_sandbox(sandbox, ContainerEventType::Deleted);
            self.plugins.tell_of_pod(Event::RemovePodSandbox, sandbox).await;
        }
        Ok(())
    }
}
