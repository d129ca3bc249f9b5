//! The Node object that the facts call for, and the patches that lead to it. No I/O.

use std::collections::BTreeMap;

use coracle_proto::cri;
use serde_json::{Value, json};

use super::{Facts, Reported, Resources, capacity, machine};
use crate::config::Config;

const ATTACH_DETACH: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
const PROVIDED_IP: &str = "alpha.kubernetes.io/provided-node-ip";
const NAMES_PER_IMAGE: usize = 5;

fn platform_labels() -> [(&'static str, &'static str); 4] {
    let arch = machine::architecture();
    [
        ("kubernetes.io/os", "linux"),
        ("beta.kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", arch),
        ("beta.kubernetes.io/arch", arch),
    ]
}

pub fn labels(config: &Config) -> BTreeMap<String, String> {
    let own = platform_labels().into_iter().chain([("kubernetes.io/hostname", config.node_name.as_str())]);
    own.map(|(key, value)| (key.to_owned(), value.to_owned())).chain(config.node_labels.clone()).collect()
}

/// The annotations that the kubelet owns; None for one that must be absent.
fn annotations(config: &Config) -> [(&'static str, Option<String>); 2] {
    let given: Vec<_> = config.node_ips.iter().filter(|ip| !ip.is_unspecified()).map(ToString::to_string).collect();
    [
        (ATTACH_DETACH, config.enable_controller_attach_detach.then(|| "true".to_owned())),
        (PROVIDED_IP, (config.cloud_provider.is_some() && !given.is_empty()).then(|| given.join(","))),
    ]
}

/// The object to register.
pub fn new_object(config: &Config, wanted: &Value, now: &str) -> Value {
    let mut taints = json!(config.register_with_taints);
    if let (Some(_), Some(taints)) = (&config.cloud_provider, taints.as_array_mut()) {
        taints.push(
            json!({"key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule"}),
        );
    }
    let annotations: BTreeMap<_, _> = annotations(config).into_iter().filter(|(_, value)| value.is_some()).collect();
    let mut status = wanted.clone();
    stamp(&mut status, &Value::Null, now);
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": config.node_name, "labels": labels(config), "annotations": annotations},
        "spec": {"taints": taints, "providerID": config.provider_id},
        "status": status,
    })
}

/// What to mend in an existing object's metadata. Configured labels and taints apply only at creation.
pub fn metadata_patch(config: &Config, object: &Value) -> Option<Value> {
    let labels = platform_labels().map(|(key, value)| ("labels", key, json!(value)));
    let annotations = annotations(config).map(|(key, value)| ("annotations", key, json!(value)));
    let mut patch = Value::Null;
    for (section, key, value) in labels.into_iter().chain(annotations) {
        if object["metadata"][section][key] != value {
            patch["metadata"][section][key] = value;
        }
    }
    Some(patch).filter(|patch| !patch.is_null())
}

pub fn node_info(fixed: &Value, facts: &Facts, swap: i64) -> Value {
    let mut info = fixed.clone();
    info["containerRuntimeVersion"] = json!(format!("{}://{}", facts.runtime_name, facts.runtime_version));
    info["swap"] = if swap > 0 { json!({"capacity": swap}) } else { Value::Null };
    info
}

/// The largest images, each with its digests before its tags. A negative `most` is no limit.
pub fn images(mut images: Vec<cri::Image>, most: i32) -> Vec<Value> {
    images.sort_by(|a, b| (b.size, &a.id).cmp(&(a.size, &b.id)));
    let entry = |image: cri::Image| {
        let names: Vec<_> = image.repo_digests.into_iter().chain(image.repo_tags).take(NAMES_PER_IMAGE).collect();
        json!({"names": names, "sizeBytes": image.size})
    };
    images.into_iter().take(most.try_into().unwrap_or(usize::MAX)).map(entry).collect()
}

/// The status, without the times of its conditions.
pub fn wanted(config: &Config, facts: &Facts, reported: &Reported, info: Value, images: &[Value]) -> Value {
    let quantities = |resources: &Resources| -> Value {
        resources.iter().map(|(name, amount)| (name.as_str(), capacity::quantity(name, *amount).0)).collect()
    };
    let handlers = facts.handlers.iter().map(|(name, features)| {
        let mounts = features.recursive_read_only_mounts;
        let users = features.user_namespaces;
        json!({"name": name, "features": {"recursiveReadOnlyMounts": mounts, "userNamespaces": users}})
    });
    let mut status = json!({
        "capacity": quantities(&facts.capacity),
        "allocatable": quantities(&facts.allocatable),
        "conditions": conditions(facts),
        "daemonEndpoints": {"kubeletEndpoint": {"Port": config.port}},
        "nodeInfo": info,
        "images": images,
        "runtimeHandlers": handlers.collect::<Value>(),
        "features": {"supplementalGroupsPolicy": facts.supplemental_groups_policy},
    });
    if config.cloud_provider.is_none() || !config.node_ips.is_empty() {
        let ips = facts.ips.iter().map(|ip| json!({"type": "InternalIP", "address": ip}));
        status["addresses"] = ips.chain([json!({"type": "Hostname", "address": facts.name})]).collect();
    }
    if let Some(volumes) = &reported.volumes_in_use {
        status["volumesInUse"] = json!(volumes);
    }
    status
}

fn conditions(facts: &Facts) -> Value {
    let condition = |kind, holds, (reason, message): (&str, &str)| json!({"type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": message});
    let either = |kind, holds, yes, no| condition(kind, holds, if holds { yes } else { no });
    let shutdown = facts.shutting_down.then_some("node is shutting down");
    let faults: Vec<_> =
        [facts.runtime_error.as_deref(), facts.network_error.as_deref(), shutdown].into_iter().flatten().collect();
    let fault = faults.join(", ");
    json!([
        either(
            "MemoryPressure",
            facts.pressure.memory,
            ("KubeletHasInsufficientMemory", "kubelet has insufficient memory available"),
            ("KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
        ),
        either(
            "DiskPressure",
            facts.pressure.disk,
            ("KubeletHasDiskPressure", "kubelet has disk pressure"),
            ("KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
        ),
        either(
            "PIDPressure",
            facts.pressure.pids,
            ("KubeletHasInsufficientPID", "kubelet has insufficient PID available"),
            ("KubeletHasSufficientPID", "kubelet has sufficient PID available"),
        ),
        either(
            "Ready",
            faults.is_empty(),
            ("KubeletReady", "kubelet is posting ready status"),
            ("KubeletNotReady", &fault)
        ),
    ])
}

fn condition<'a>(status: &'a Value, kind: &Value) -> &'a Value {
    let found = status["conditions"].as_array().and_then(|all| all.iter().find(|condition| condition["type"] == *kind));
    found.unwrap_or(&Value::Null)
}

/// The wanted conditions that stand otherwise in `current`.
pub fn transitions<'a>(wanted: &'a Value, current: &Value) -> Vec<&'a Value> {
    let all = wanted["conditions"].as_array().into_iter().flatten();
    all.filter(|ours| condition(current, &ours["type"])["status"] != ours["status"]).collect()
}

fn stamp(status: &mut Value, current: &Value, now: &str) {
    for ours in status["conditions"].as_array_mut().into_iter().flatten() {
        let theirs = condition(current, &ours["type"]);
        let since = theirs["lastTransitionTime"].as_str().filter(|_| theirs["status"] == ours["status"]);
        ours["lastTransitionTime"] = json!(since.unwrap_or(now));
        ours["lastHeartbeatTime"] = json!(now);
    }
}

/// A strategic merge patch from `current` to `wanted`. Other writers' conditions and resources stay.
pub fn patch(config: &Config, wanted: &Value, current: &Value, now: &str) -> Value {
    let mut status = wanted.clone();
    stamp(&mut status, current, now);
    for section in ["capacity", "allocatable"] {
        for name in current[section].as_object().into_iter().flat_map(|resources| resources.keys()) {
            // An extended resource in the capacity alone was added a moment ago, and is not yet in the facts.
            if wanted[section][name].is_null() && (!name.contains('/') || current["capacity"][name].is_null()) {
                status[section][name] = Value::Null;
            }
        }
    }
    let cloud_owns_addresses = config.cloud_provider.is_some() && current["addresses"][0].is_object();
    if let Some(fields) = status.as_object_mut() {
        fields.retain(|name, value| current[name] != *value && !(name == "addresses" && cloud_owns_addresses));
    }
    if let Some(addresses) = status.get_mut("addresses").and_then(Value::as_array_mut) {
        // Addresses merge by type, which would lose one of two InternalIPs.
        addresses.push(json!({"$patch": "replace"}));
    }
    json!({"status": status})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted_for(config: &Config, network_error: Option<&str>) -> Value {
        let ips = vec!["10.0.0.1".parse().unwrap(), "fd00::1".parse().unwrap()];
        let facts = Facts { ips, network_error: network_error.map(Into::into), ..<_>::default() };
        wanted(config, &facts, &<_>::default(), json!({}), &[])
    }

    #[test]
    fn only_a_condition_that_changes_gets_a_new_transition_time() {
        let config = Config::default();
        let current = new_object(&config, &wanted_for(&config, Some("no network")), "then")["status"].take();
        let wanted = wanted_for(&config, None);
        let patch = patch(&config, &wanted, &current, "now");
        let since = |kind| condition(&patch["status"], &json!(kind))["lastTransitionTime"].clone();
        assert_eq!((since("Ready"), since("DiskPressure")), (json!("now"), json!("then")));
        assert_eq!(transitions(&wanted, &current).len(), 1);
        assert_eq!(patch["status"].as_object().unwrap().keys().collect::<Vec<_>>(), ["conditions"]);
    }

    #[test]
    fn a_cloud_controller_keeps_its_addresses() {
        let mut config = Config::default();
        let current = json!({"addresses": [{"type": "ExternalIP", "address": "192.0.2.1"}]});
        let addresses =
            |config: &Config| patch(config, &wanted_for(config, None), &current, "")["status"]["addresses"].clone();
        assert_eq!(addresses(&config)[3], json!({"$patch": "replace"}));

        (config.cloud_provider, config.node_ips) = (Some("external".into()), vec!["10.0.0.1".parse().unwrap()]);
        assert_eq!(addresses(&config), Value::Null);
        let object = new_object(&config, &wanted_for(&config, None), "");
        assert_eq!(object["metadata"]["annotations"][PROVIDED_IP], "10.0.0.1");
        assert_eq!(object["spec"]["taints"][0]["key"], "node.cloudprovider.kubernetes.io/uninitialized");
        assert_eq!(metadata_patch(&config, &object), None);
    }
}
