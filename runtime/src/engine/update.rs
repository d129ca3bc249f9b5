//! Changing a container's limits.

use std::io;
use std::sync::Arc;

use coracle_proto::cri::{ContainerState, LinuxContainerResources};
use prost::Message;

use super::container::Container;
use super::records::{Copies, Records};
use crate::error::{blocking, unless_missing};

/// What is zero or empty in `change` stays as it is.
pub(super) fn merged(
    mut resources: LinuxContainerResources,
    change: LinuxContainerResources,
) -> io::Result<LinuxContainerResources> {
    if change.memory_limit_in_bytes != 0 {
        resources.memory_swap_limit_in_bytes = 0;
    }
    if !change.hugepage_limits.is_empty() {
        resources.hugepage_limits.clear();
    }
    resources.merge(&*LinuxContainerResources { oom_score_adj: 0, ..change }.encode_to_vec())?;
    Ok(resources)
}

pub(super) async fn update_limits(
    records: &Arc<Records>,
    container: &Arc<Container>,
    change: LinuxContainerResources,
    pids: Option<i64>,
) -> io::Result<()> {
    let has_limits = container.limits_lock.lock().await;
    let mut record = container.record().clone();
    let before = record.limits();
    let resources = merged(record.resources(), change)?;
    let pids_limit = pids.map_or(record.pids_limit, |limit| if limit > 0 { limit } else { -1 });
    record.set_resources(resources.clone());
    record.pids_limit = pids_limit;
    let state = record.status.state();
    if state == ContainerState::Running || state == ContainerState::Created && *has_limits {
        blocking(move || {
            let group = record.leaf.group()?;
            record.limits().apply(&group).inspect_err(|_| drop(before.apply(&group)))
        })
        .await?;
    }
    container.record().set_resources(resources);
    container.record().pids_limit = pids_limit;
    unless_missing(records.save(container, Copies::ThisBoot).await)
}

/// Keeps the kubelet's own request current, in a container whose limits a plugin has changed.
pub(super) async fn note_request(
    records: &Arc<Records>,
    container: &Arc<Container>,
    change: LinuxContainerResources,
) -> io::Result<()> {
    match container.record().status.resources.as_mut().and_then(|resources| resources.requested.as_deref_mut()) {
        Some(requested) => *requested = merged(requested.clone(), change)?,
        None => return Ok(()),
    }
    unless_missing(records.save(container, Copies::ThisBoot).await)
}
