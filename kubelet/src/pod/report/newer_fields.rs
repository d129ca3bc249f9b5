//! The fields of a pod's status that came after 1.34. An older API server drops them.

use serde_json::{Value, json};

use super::ActualState;
use crate::pod::desired::DesiredPod;
use crate::resources;
use crate::spec::PodExt;

/// Adds them to the status of a patch.
pub fn add(patch: &mut Value, desired: &DesiredPod, actual: &ActualState) {
    add_pod_resources(patch, desired, actual);
    let resources =
        items(patch, "containerStatuses").flat_map(|container| items(container, "allocatedResourcesStatus"));
    for device in resources.flat_map(|resource| items(resource, "resources")) {
        if let Some((_, message)) = actual.health_messages.iter().find(|(id, _)| device["resourceID"] == **id) {
            device["message"] = message.as_str().into();
        }
    }
}

fn items<'a>(object: &'a mut Value, list: &'static str) -> impl Iterator<Item = &'a mut Value> {
    object.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
}

fn add_pod_resources(patch: &mut Value, desired: &DesiredPod, actual: &ActualState) {
    let Some(granted) = &desired.pod.spec().resources else { return };
    for (name, amount) in resources::requests(&desired.pod) {
        let is_count = name == "cpu" || name.contains('/');
        patch["allocatedResources"][name] = if is_count { amount.decimal() } else { amount.binary() }.0.into();
    }
    let has = |kind: &str| actual.status.conditions.iter().flatten().any(|condition| condition.type_ == kind);
    let has_seen_grant = actual.status.observed_generation == desired.pod.metadata.generation
        && has("PodResizePending") == desired.pending_resize.is_some();
    // Until a resize is done, the API server keeps the earlier figures.
    if has_seen_grant && !has("PodResizeInProgress") {
        patch["resources"] = json!(granted);
    }
}
