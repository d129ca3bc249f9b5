//! What a DaemonSet does for the network, and whether it would put a pod on this node.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::join::contact::{items, text};

/// Pod networks that are known by a word in the name of a DaemonSet, of its image, or of what they write on a Node.
const NETWORKS: [(&str, &str); 9] = [
    ("calico", "Calico"),
    ("canal", "Calico"),
    ("cilium", "Cilium"),
    ("weave-net", "Weave"),
    ("kube-router", "kube-router"),
    ("antrea", "Antrea"),
    ("kube-ovn", "Kube-OVN"),
    ("ovnkube", "OVN-Kubernetes"),
    ("kindnet", "kindnet"),
];

#[derive(Debug, PartialEq)]
pub enum Role {
    KubeProxy,
    Flannel,
    /// A pod network that the built-in one cannot talk to, by name.
    OtherNetwork(String),
    /// It writes a CNI configuration, which may be a whole network or only a link in a chain.
    InstallsCni,
}

pub fn network_named_in(words: &str) -> Option<&'static str> {
    let words = words.to_lowercase();
    NETWORKS.iter().find(|(word, _)| words.contains(word)).map(|(_, name)| *name)
}

pub fn role(daemon_set: &Value) -> Option<Role> {
    let pod = &daemon_set["spec"]["template"]["spec"];
    let name = text(&daemon_set["metadata"]["name"]);
    let images = items(&pod["containers"]).iter().map(|container| text(&container["image"]));
    let words = images.fold(name.to_owned(), |words, image| words + " " + image);
    let installs_cni =
        items(&pod["volumes"]).iter().any(|volume| text(&volume["hostPath"]["path"]).starts_with("/etc/cni"));
    match network_named_in(&words) {
        // Cilium's makers also publish Tetragon, which only watches.
        Some(network) if installs_cni || network_named_in(name).is_some() => Some(Role::OtherNetwork(network.into())),
        _ if words.contains("flannel") => Some(Role::Flannel),
        _ if words.contains("kube-proxy") => Some(Role::KubeProxy),
        _ => installs_cni.then_some(Role::InstallsCni),
    }
}

/// Taints are left aside, since they come and go and network add-ons tolerate them all.
pub fn lands_on(daemon_set: &Value, node_name: &str, labels: &BTreeMap<String, String>) -> bool {
    let pod = &daemon_set["spec"]["template"]["spec"];
    let mut selector = pod["nodeSelector"].as_object().into_iter().flatten();
    let terms = &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    let matches = |term: &Value| {
        let label = |rule: &Value| labels.get(text(&rule["key"])).map(String::as_str);
        items(&term["matchExpressions"]).iter().all(|rule| may_hold(rule, label(rule)))
            && items(&term["matchFields"]).iter().all(|rule| may_hold(rule, Some(node_name)))
    };
    selector.all(|(key, value)| labels.get(key).is_some_and(|own| value == own))
        && (terms.is_null() || items(terms).iter().any(matches))
}

fn may_hold(rule: &Value, own: Option<&str>) -> bool {
    let is_listed = own.is_some_and(|own| items(&rule["values"]).iter().any(|value| value == own));
    match text(&rule["operator"]) {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "DoesNotExist" => own.is_none(),
        _ => own.is_some(),
    }
}
