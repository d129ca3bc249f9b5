//! Changing a container's limits.

use std::sync::Arc;

use coracle_proto::{Status, cri};

use super::container::Container;
use super::records::{Copies, Records};
use crate::cgroups::Limits;
use crate::error::{blocking, status, unless_missing};

/// Zero and empty fields stay as they are.
pub async fn update_container(
    records: &Arc<Records>,
    container: &Arc<Container>,
    change: cri::LinuxContainerResources,
) -> Result<(), Status> {
    let _lock = container.operation_lock.lock().await;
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
    container.record().status.resources = Some(cri::ContainerResources { linux: Some(resources) });
    unless_missing(records.save(container, Copies::ThisBoot).await).map_err(status)
}
