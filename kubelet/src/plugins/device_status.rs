//! The health of a pod's devices, as its status shows it in `allocatedResourcesStatus`.

use coracle_base::id::PodUid;
use coracle_proto::plugins::device;
use k8s_openapi::api::core::v1::{Pod, PodStatus, ResourceHealth, ResourceStatus};
use tokio::sync::watch;

use super::Devices;
use crate::spec::{PodExt, StatusExt};

fn add(all: &mut Option<Vec<ResourceStatus>>, name: &str, resource_id: String, health: &str) {
    let all = all.get_or_insert_default();
    if all.last().is_none_or(|last| last.name != name) {
        all.push(ResourceStatus { name: name.to_owned(), resources: None });
    }
    let Some(devices) = all.last_mut().map(|last| last.resources.get_or_insert_default()) else { return };
    // Several devices of a claim can have the same CDI name, and the API server refuses it twice.
    if devices.iter().all(|device| device.resource_id != resource_id) {
        devices.push(ResourceHealth { resource_id, health: Some(health.to_owned()) });
    }
}

impl Devices {
    /// Changes when the health of a device may have.
    pub(crate) fn health_changes(&self) -> watch::Receiver<()> {
        self.plugins.health_changed.subscribe()
    }

    /// The pods that have a device or a claim.
    pub(crate) fn users(&self) -> Vec<PodUid> {
        [self.plugins.holders(), self.claims.holders()].concat()
    }

    /// Fills in the status of a pod that has not ended. Returns the drivers' messages by ID, which the type has no field for.
    pub(crate) fn show_health(&self, pod: &Pod, status: &mut PodStatus) -> Vec<(String, String)> {
        let mut messages = Vec::new();
        let uid = pod.pod_uid();
        let has_ended = status.is_terminal();
        for container in status.container_statuses.iter_mut().flatten().filter(|_| !has_ended) {
            let shown = &mut container.allocated_resources_status;
            for (resource, device) in self.plugins.held_by(&uid, &container.name) {
                let health = match device.health.as_str() {
                    device::HEALTHY => "Healthy",
                    "" => "Unknown",
                    _ => "Unhealthy",
                };
                add(shown, &resource, device.id, health);
            }
            let resources = pod.containers().find(|of| of.name == container.name).and_then(|of| of.resources.as_ref());
            for wanted in resources.iter().flat_map(|of| of.claims.iter().flatten()) {
                let name = match wanted.request.as_deref().unwrap_or_default() {
                    "" => format!("claim:{}", wanted.name),
                    request => format!("claim:{}/{request}", wanted.name),
                };
                for (driver, devices) in self.claims.named(&uid, wanted).unwrap_or_default().drivers {
                    for device in devices {
                        let path = format!("{driver}/{}/{}", device.pool, device.device);
                        let (health, message) = self.health.of(&path);
                        let id = device.cdi_devices.into_iter().next().unwrap_or(path);
                        messages.extend((!message.is_empty()).then(|| (id.clone(), message)));
                        add(shown, &name, id, health);
                    }
                }
            }
        }
        messages
    }
}
