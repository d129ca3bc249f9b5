//! A strategic merge patch that sets the node's part of a pod's status and leaves what others wrote.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::{PodCondition, PodStatus};
use serde_json::{Value, json};

use crate::pod::status::OWN_CONDITIONS;

fn is_own(condition: &PodCondition) -> bool {
    OWN_CONDITIONS.contains(&condition.type_.as_str()) || condition.reason.as_deref() == Some("TerminationByKubelet")
}

/// Every field that the node owns. A null removes one.
fn own_part(status: &PodStatus) -> Value {
    let conditions = status.conditions.iter().flatten().filter(|condition| is_own(condition)).map(|condition| {
        json!({
            "type": condition.type_,
            "status": condition.status,
            "reason": condition.reason,
            "message": condition.message,
            "lastTransitionTime": condition.last_transition_time,
            "observedGeneration": condition.observed_generation,
        })
    });
    json!({
        "phase": status.phase,
        "reason": status.reason,
        "message": status.message,
        "observedGeneration": status.observed_generation,
        "startTime": status.start_time,
        "qosClass": status.qos_class,
        "hostIP": status.host_ip,
        "hostIPs": status.host_ips,
        "podIP": status.pod_ip,
        "podIPs": status.pod_ips,
        "conditions": conditions.collect::<Vec<_>>(),
        "initContainerStatuses": status.init_container_statuses,
        "containerStatuses": status.container_statuses,
        "ephemeralContainerStatuses": status.ephemeral_container_statuses,
    })
}

/// Equal for two statuses whose own parts are.
pub fn digest(status: &PodStatus) -> u64 {
    let mut part = own_part(status);
    if let Some(conditions) = part["conditions"].as_array_mut() {
        conditions.sort_by_key(|condition| condition["type"].to_string());
    }
    let mut hasher = DefaultHasher::new();
    part.hash(&mut hasher);
    hasher.finish()
}

/// `earlier` are the statuses that the API server may have now. Lists that merge by key need orders to shed entries.
pub fn patch(uid: &str, status: &PodStatus, earlier: &[Option<&PodStatus>]) -> Value {
    let mut part = own_part(status);
    let earlier = earlier.iter().flatten();
    let has =
        |status: &PodStatus, kind: &str| status.conditions.iter().flatten().any(|condition| condition.type_ == kind);
    if let Some(conditions) = part["conditions"].as_array_mut() {
        let dropped = ["PodResizePending", "PodResizeInProgress"].into_iter();
        let dropped = dropped.filter(|kind| !has(status, kind) && earlier.clone().any(|old| has(old, kind)));
        conditions.extend(dropped.map(|kind| json!({"type": kind, "$patch": "delete"})));
    }
    for (field, replaced) in [
        ("podIPs", earlier.clone().any(|old| old.pod_ips.is_some() && old.pod_ips != status.pod_ips)),
        ("hostIPs", earlier.clone().any(|old| old.host_ips.is_some() && old.host_ips != status.host_ips)),
    ] {
        if let Some(list) = part[field].as_array_mut().filter(|_| replaced) {
            list.push(json!({"$patch": "replace"}));
        }
    }
    json!({"metadata": {"uid": uid}, "status": part})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(conditions: &[&str], ip: &str) -> PodStatus {
        let conditions: Vec<_> = conditions.iter().map(|kind| json!({"type": kind, "status": "True"})).collect();
        serde_json::from_value(json!({"conditions": conditions, "podIPs": [{"ip": ip}]})).unwrap()
    }

    #[test]
    fn others_conditions_and_their_order_do_not_count() {
        let ours = digest(&status(&["Ready", "Initialized"], "10.0.0.2"));
        assert_eq!(ours, digest(&status(&["Initialized", "x.test/gate", "DisruptionTarget", "Ready"], "10.0.0.2")));
        assert_ne!(ours, digest(&status(&["Initialized"], "10.0.0.2")));
    }

    #[test]
    fn an_old_address_and_a_finished_resize_are_removed() {
        let old = status(&["PodResizePending", "x.test/gate"], "10.0.0.2");
        let patch = patch("u1", &status(&[], "10.0.0.3"), &[Some(&old), None]);
        assert_eq!(patch["status"]["conditions"], json!([{"type": "PodResizePending", "$patch": "delete"}]));
        assert_eq!(patch["status"]["podIPs"], json!([{"ip": "10.0.0.3"}, {"$patch": "replace"}]));
    }
}
