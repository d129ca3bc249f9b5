//! All sandboxes and containers, and the events that tell of their changes.

use std::sync::Arc;

use coracle_base::id::SandboxId;
use coracle_proto::cri::{ContainerEventResponse, ContainerEventType};

use super::container::Container;
use super::events::Subscribers;
use super::sandbox::Sandbox;
use super::table::{Owner, Table};
use crate::sys;

#[derive(Default)]
pub struct Inventory {
    pub sandboxes: Table<Sandbox>,
    pub containers: Table<Container>,
    pub events: Subscribers,
}

impl Inventory {
    pub fn containers_of(&self, sandbox: &SandboxId) -> Vec<Arc<Container>> {
        self.containers.of(&Owner::Sandbox(sandbox.clone()))
    }

    pub(super) fn announce_sandbox(&self, sandbox: &Sandbox, kind: ContainerEventType) {
        self.announce(sandbox, &sandbox.id, kind);
    }

    pub(super) fn announce_container(&self, container: &Container, kind: ContainerEventType) {
        if let Ok(sandbox) = self.sandboxes.get(&container.sandbox_id) {
            self.announce(&sandbox, &container.id, kind);
        }
    }

    /// CRI has one field for the id of either kind.
    fn announce(&self, sandbox: &Sandbox, id: &str, kind: ContainerEventType) {
        self.events.publish(|| {
            let status = sandbox.record().status.clone();
            ContainerEventResponse {
                container_id: id.into(),
                container_event_type: kind.into(),
                created_at: sys::now(),
                pod_sandbox_status: Some(status),
                containers_statuses: self
                    .containers_of(&sandbox.id)
                    .iter()
                    .map(|it| it.record().status.clone())
                    .collect(),
            }
        });
    }
}
