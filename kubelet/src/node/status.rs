//! The Node object that the facts call for, and the patches that lead to it. No I/O.

use std::collections::BTreeMap;

use coracle_proto::cri;
use k8s_openapi::api::core::v1::{
    ContainerImage, DaemonEndpoint, Node, NodeAddress, NodeCondition, NodeDaemonEndpoints, NodeFeatures,
    NodeRuntimeHandler, NodeRuntimeHandlerFeatures, NodeSpec, NodeStatus, NodeSwapStatus, NodeSystemInfo, Taint,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde_json::{Value, json};

use super::{Facts, Reported, Resources, capacity, machine};
use crate::config::Config;
use crate::spec::lookup;

const ATTACH_DETACH: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
const PROVIDED_IP: &str = "alpha.kubernetes.io/provided-node-ip";
const NAMES_PER_IMAGE: usize = 5;
/// The labels that are kept up on an existing object. The others are set only at its creation.
const KEPT_LABELS: [&str; 11] = [
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
];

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

/// `status.declaredFeatures`, in order. From 1.36 the control plane sends a pod, a resize or a WebSocket that needs one of
/// them only to a node that lists it.
pub fn declared_features(status: &NodeStatus) -> Value {
    let all = [
        "ExtendWebSocketsToKubelet",
        "InPlacePodLevelResourcesVerticalScaling",
        "InPlacePodVerticalScalingInitContainers",
        "RestartAllContainersOnContainerExits",
    ];
    // Streams are passed on as they come, and another runtime may lack kubectl's WebSocket protocols.
    let runtime = status.node_info.as_ref().map(|info| &info.container_runtime_version);
    let is_own_runtime = runtime.is_some_and(|runtime| runtime.starts_with("coracle://"));
    all[usize::from(!is_own_runtime)..].into()
}

/// The object to register.
pub fn new_object(config: &Config, wanted: &NodeStatus, now: &Time) -> Node {
    let uninitialized = config.cloud_provider.as_ref().map(|_| Taint {
        key: "node.cloudprovider.kubernetes.io/uninitialized".into(),
        value: Some("true".into()),
        effect: "NoSchedule".into(),
        time_added: None,
    });
    let annotations = annotations(config).into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
    Node {
        metadata: ObjectMeta {
            name: Some(config.node_name.clone()),
            labels: Some(labels(config)),
            annotations: Some(annotations.collect()),
            ..ObjectMeta::default()
        },
        spec: Some(NodeSpec {
            taints: Some(config.register_with_taints.iter().cloned().chain(uninitialized).collect()),
            provider_id: config.provider_id.clone(),
            ..NodeSpec::default()
        }),
        status: Some(stamped(wanted, &NodeStatus::default(), now)),
    }
}

/// What to mend in an existing object's metadata. As upstream, a label that an administrator changes later stays so
/// until the node starts again, unless it is one of the platform's.
pub fn metadata_patch(config: &Config, metadata: &ObjectMeta, first_sight: bool) -> Option<Value> {
    let is_kept = |key: &str| {
        if first_sight { KEPT_LABELS.contains(&key) } else { platform_labels().iter().any(|(own, _)| *own == key) }
    };
    let mut patch = Value::Null;
    for (key, value) in labels(config) {
        if is_kept(&key) && lookup(&metadata.labels, &key) != Some(&value) {
            patch["labels"][key] = value.into();
        }
    }
    for (key, value) in annotations(config) {
        if lookup(&metadata.annotations, key) != value.as_deref() {
            patch["annotations"][key] = value.into();
        }
    }
    Some(patch).filter(|patch| !patch.is_null())
}

pub fn node_info(fixed: &NodeSystemInfo, facts: &Facts, swap: i64) -> NodeSystemInfo {
    NodeSystemInfo {
        container_runtime_version: format!("{}://{}", facts.runtime_name, facts.runtime_version),
        swap: (swap > 0).then_some(NodeSwapStatus { capacity: Some(swap) }),
        ..fixed.clone()
    }
}

/// The largest images, each with its digests before its tags. A negative `most` is no limit.
pub fn images(mut images: Vec<cri::Image>, most: i32) -> Vec<ContainerImage> {
    images.sort_by(|a, b| (b.size, &a.id).cmp(&(a.size, &b.id)));
    let entry = |image: cri::Image| ContainerImage {
        names: Some(image.repo_digests.into_iter().chain(image.repo_tags).take(NAMES_PER_IMAGE).collect()),
        size_bytes: Some(image.size.cast_signed()),
    };
    images.into_iter().take(most.try_into().unwrap_or(usize::MAX)).map(entry).collect()
}

/// The status, without the times of its conditions.
pub fn wanted(
    config: &Config,
    facts: &Facts,
    reported: &Reported,
    info: NodeSystemInfo,
    images: &[ContainerImage],
) -> NodeStatus {
    let quantities = |resources: &Resources| {
        Some(resources.iter().map(|(name, amount)| (name.clone(), capacity::quantity(name, *amount))).collect())
    };
    let handlers = facts.handlers.iter().map(|(name, features)| NodeRuntimeHandler {
        name: Some(name.clone()),
        features: Some(NodeRuntimeHandlerFeatures {
            recursive_read_only_mounts: Some(features.recursive_read_only_mounts),
            user_namespaces: Some(features.user_namespaces),
        }),
    });
    let ips = facts.ips.iter().map(|ip| ("InternalIP", ip.to_string()));
    let addresses = ips
        .chain([("Hostname", facts.name.clone())])
        .map(|(kind, address)| NodeAddress { type_: kind.into(), address });
    NodeStatus {
        capacity: quantities(&facts.capacity),
        allocatable: quantities(&facts.allocatable),
        conditions: Some(conditions(facts)),
        daemon_endpoints: Some(NodeDaemonEndpoints {
            kubelet_endpoint: Some(DaemonEndpoint { port: config.port.into() }),
        }),
        node_info: Some(info),
        images: Some(images.to_vec()),
        runtime_handlers: Some(handlers.collect()),
        features: Some(NodeFeatures { supplemental_groups_policy: Some(facts.supplemental_groups_policy) }),
        addresses: (config.cloud_provider.is_none() || !config.node_ips.is_empty()).then(|| addresses.collect()),
        volumes_in_use: reported.volumes_in_use.as_ref().map(|volumes| volumes.iter().cloned().collect()),
        ..NodeStatus::default()
    }
}

fn conditions(facts: &Facts) -> Vec<NodeCondition> {
    let either = |kind: &str, holds, yes: (&str, &str), no: (&str, &str)| {
        let (status, (reason, message)) = if holds { ("True", yes) } else { ("False", no) };
        NodeCondition {
            type_: kind.into(),
            status: status.into(),
            reason: Some(reason.into()),
            message: Some(message.into()),
            ..NodeCondition::default()
        }
    };
    let shutdown = facts.shutting_down.then_some("node is shutting down");
    let faults: Vec<_> =
        [facts.runtime_error.as_deref(), facts.network_error.as_deref(), shutdown].into_iter().flatten().collect();
    let fault = faults.join(", ");
    vec![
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
            ("KubeletNotReady", &fault),
        ),
    ]
}

fn condition<'a>(status: &'a NodeStatus, kind: &str) -> Option<&'a NodeCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

/// The condition of `current` that has the type and the status of `ours`.
fn unchanged<'a>(current: &'a NodeStatus, ours: &NodeCondition) -> Option<&'a NodeCondition> {
    condition(current, &ours.type_).filter(|theirs| theirs.status == ours.status)
}

/// The wanted conditions that stand otherwise in `current`.
pub fn transitions<'a>(wanted: &'a NodeStatus, current: &NodeStatus) -> Vec<&'a NodeCondition> {
    wanted.conditions.iter().flatten().filter(|ours| unchanged(current, ours).is_none()).collect()
}

fn stamped(wanted: &NodeStatus, current: &NodeStatus, now: &Time) -> NodeStatus {
    let mut status = wanted.clone();
    for ours in status.conditions.iter_mut().flatten() {
        let since = unchanged(current, ours).and_then(|theirs| theirs.last_transition_time.as_ref());
        ours.last_transition_time = Some(since.unwrap_or(now).clone());
        ours.last_heartbeat_time = Some(now.clone());
    }
    status
}

/// A strategic merge patch of the status, from `current` to `wanted`. Other writers' conditions and resources stay.
///
/// It is JSON because no type can say its nulls, which remove, and its directives.
pub fn patch(config: &Config, wanted: &NodeStatus, current: &NodeStatus, now: &Time) -> Value {
    let mut status = stamped(wanted, current, now);
    let cloud_owns_addresses = config.cloud_provider.is_some() && current.addresses.iter().flatten().next().is_some();
    status.addresses.take_if(|_| cloud_owns_addresses);
    let mut patch = json!(status);
    let before = json!(current);
    if let Some(fields) = patch.as_object_mut() {
        fields.retain(|name, value| before[name] != *value);
    }
    let has = |resources: &Option<BTreeMap<String, _>>, name: &str| {
        resources.as_ref().is_some_and(|all| all.contains_key(name))
    };
    for (section, ours, theirs) in
        [("capacity", &wanted.capacity, &current.capacity), ("allocatable", &wanted.allocatable, &current.allocatable)]
    {
        for name in theirs.iter().flat_map(BTreeMap::keys) {
            // An extended resource in the capacity alone was added a moment ago, and is not yet in the facts.
            if !has(ours, name) && (!name.contains('/') || !has(&current.capacity, name)) {
                patch[section][name] = Value::Null;
            }
        }
    }
    let has_swap = |status: &NodeStatus| status.node_info.as_ref().is_some_and(|info| info.swap.is_some());
    if has_swap(current) && !has_swap(wanted) {
        patch["nodeInfo"]["swap"] = Value::Null;
    }
    if let Some(addresses) = patch.get_mut("addresses").and_then(Value::as_array_mut) {
        // Addresses merge by type, which would lose one of two InternalIPs.
        addresses.push(json!({"$patch": "replace"}));
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted_for(config: &Config, network_error: Option<&str>) -> NodeStatus {
        let ips = vec!["10.0.0.1".parse().unwrap(), "fd00::1".parse().unwrap()];
        let facts = Facts { ips, network_error: network_error.map(Into::into), ..<_>::default() };
        wanted(config, &facts, &<_>::default(), <_>::default(), &[])
    }

    fn at(second: i64) -> Time {
        Time(jiff::Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn only_a_condition_that_changes_gets_a_new_transition_time() {
        let config = Config::default();
        let current = new_object(&config, &wanted_for(&config, Some("no network")), &at(1)).status.unwrap();
        let wanted = wanted_for(&config, None);
        let patch = patch(&config, &wanted, &current, &at(2));
        assert_eq!(patch.as_object().unwrap().keys().collect::<Vec<_>>(), ["conditions"]);
        let patched = serde_json::from_value(patch).unwrap();
        let since = |kind| condition(&patched, kind).unwrap().last_transition_time.clone().unwrap();
        assert_eq!((since("Ready"), since("DiskPressure")), (at(2), at(1)));
        assert_eq!(transitions(&wanted, &current).len(), 1);
    }

    #[test]
    fn a_cloud_controller_keeps_its_addresses() {
        let mut config = Config::default();
        let current =
            serde_json::from_value(json!({"addresses": [{"type": "ExternalIP", "address": "192.0.2.1"}]})).unwrap();
        let addresses =
            |config: &Config| patch(config, &wanted_for(config, None), &current, &at(0))["addresses"].clone();
        assert_eq!(addresses(&config)[3], json!({"$patch": "replace"}));

        config.cloud_provider = Some("external".into());
        config.node_ips = vec!["10.0.0.1".parse().unwrap()];
        assert_eq!(addresses(&config), Value::Null);
        let object = new_object(&config, &wanted_for(&config, None), &at(0));
        assert_eq!(lookup(&object.metadata.annotations, PROVIDED_IP), Some("10.0.0.1"));
        assert_eq!(metadata_patch(&config, &object.metadata, true), None);
        assert_eq!(object.spec.unwrap().taints.unwrap()[0].key, "node.cloudprovider.kubernetes.io/uninitialized");
    }

    #[test]
    fn what_the_machine_no_longer_has_is_removed() {
        let config = Config::default();
        let current = json!({"capacity": {"hugepages-2Mi": "2Mi", "example.com/new": "1"}, "nodeInfo": {"swap": {"capacity": 1}}});
        let patch = patch(&config, &wanted_for(&config, None), &serde_json::from_value(current).unwrap(), &at(0));
        assert_eq!(patch["capacity"], json!({"hugepages-2Mi": null}));
        assert_eq!(patch["nodeInfo"].get("swap"), Some(&Value::Null));
    }
}
