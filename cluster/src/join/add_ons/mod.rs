//! Decides whether a node of a kubeadm cluster runs the built-in network, or leaves the job to the cluster's add-ons.

mod daemon_set;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use coracle_net::overlay::Backend;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use self::daemon_set::{Role, lands_on, network_named_in, role};
use super::contact::{self, Found, items, text};
use super::{Applicant, NetworkPlan, Progress, node};
use crate::api::Route;
use crate::overlay;

/// On each node whose pods are on the built-in network.
pub const BUILTIN_LABEL: (&str, &str) = ("coracle.io/network", "builtin");
pub const DAEMON_SET_RIGHTS: &str = include_str!("rights.yaml");
const BACKEND_TYPE: &str = "flannel.alpha.coreos.com/backend-type";
const FOR_SERVICES: [&str; 2] = ["/api/v1/services", "/apis/discovery.k8s.io/v1/endpointslices"];
const FOR_POLICIES: [&str; 3] = ["/apis/networking.k8s.io/v1/networkpolicies", "/api/v1/pods", "/api/v1/namespaces"];
/// What flannel's configuration calls, beside the plugin that its DaemonSet brings.
const FLANNEL_PLUGINS: [&str; 3] = ["bridge", "host-local", "portmap"];

/// What the node may see of the cluster. A list is None if it may not read it.
struct View<'a> {
    nodes: Option<&'a [Value]>,
    daemon_sets: Option<&'a [Value]>,
    reads_services: bool,
    /// Whether kubeadm was given a pod range.
    has_pod_ranges: bool,
    cni_configuration: Option<&'a Path>,
    name: &'a str,
    /// As they would be with the built-in network.
    labels: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq)]
enum Choice {
    Builtin { backend: Backend, kube_proxy_lands: bool },
    AddOns { because: String, plugins: &'static [&'static str] },
}

/// The backend of the other nodes, or the name of one that the built-in network lacks.
pub fn backend_of(nodes: &[Value], own_name: &str) -> Result<Option<Backend>, String> {
    let others = nodes.iter().filter(|node| node["metadata"]["name"] != own_name);
    let named = others.filter(|node| node["metadata"]["annotations"][BACKEND_TYPE].is_string());
    // A node that is long gone may have an earlier backend.
    let name = named.max_by_key(|node| node::is_ready(node)).map(|node| &node["metadata"]["annotations"][BACKEND_TYPE]);
    name.map(|name| Backend::deserialize(name.clone()).map_err(|_| name.to_string())).transpose()
}

/// Networks write annotations on each Node, and give the reason of its NetworkUnavailable condition.
fn network_of(node: &Value) -> Option<&'static str> {
    let keys = node["metadata"]["annotations"].as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    let reasons = items(&node["status"]["conditions"]).iter().map(|condition| text(&condition["reason"]));
    keys.chain(reasons).find_map(network_named_in)
}

/// Why the other nodes' network is one in which this node could not be an equal, if it is.
fn foreign_network(nodes: &[Value], own_name: &str) -> Option<String> {
    let others = nodes.iter().filter(|node| node["metadata"]["name"] != own_name);
    let read = others.clone().filter_map(|node| serde_json::from_value::<overlay::Node>(node.clone()).ok());
    let peers: Vec<_> = read.flat_map(|node| Vec::from_iter(overlay::peers(&node))).collect();
    if peers.iter().any(Result::is_ok) {
        return None;
    }
    if let Some(Err(cause)) = peers.first() {
        return Some(format!("the built-in network cannot talk to the cluster's flannel: {cause:#}"));
    }
    // A kubelet is Ready only once its runtime has a network.
    let has_network = |node: &&Value| {
        node::is_ready(node) && !text(&node["status"]["nodeInfo"]["containerRuntimeVersion"]).is_empty()
    };
    let is_builtin = |node: &Value| node["metadata"]["labels"][BUILTIN_LABEL.0] == BUILTIN_LABEL.1;
    let stranger = others.clone().find(has_network).filter(|_| !others.clone().any(is_builtin))?;
    Some(format!("node {} has a network that is not flannel", text(&stranger["metadata"]["name"])))
}

fn decide(view: &View) -> Choice {
    let add_ons = |because: String, plugins| Choice::AddOns { because, plugins };
    let daemon_sets = view.daemon_sets.unwrap_or_default();
    let roles: Vec<_> = daemon_sets.iter().filter_map(|set| Some((role(set)?, set))).collect();
    let by_daemon_set = roles.iter().find_map(|(role, _)| match role {
        Role::OtherNetwork(name) => Some(name.as_str()),
        _ => None,
    });
    if let Some(network) = by_daemon_set.or_else(|| view.nodes?.iter().find_map(network_of)) {
        let plugins: &[&str] = if network == "Cilium" { &[] } else { &["portmap"] };
        return add_ons(format!("the cluster runs {network}"), plugins);
    }
    if let Some(file) = view.cni_configuration {
        return add_ons(format!("this box has the CNI configuration {}", file.display()), &[]);
    }
    let (Some(nodes), Some(_), true) = (view.nodes, view.daemon_sets, view.reads_services) else {
        let because = "the cluster's admin has not applied what `coracle join --print-manifest` prints";
        return add_ons(because.into(), &FLANNEL_PLUGINS);
    };
    if !view.has_pod_ranges && !nodes.iter().any(|node| node["spec"]["podCIDR"].is_string()) {
        return add_ons("the cluster gives its nodes no podCIDR".into(), &[]);
    }
    let mut landing = roles.iter().filter(|(_, set)| lands_on(set, view.name, &view.labels));
    if let Some((role, set)) = landing.clone().find(|(role, _)| *role != Role::KubeProxy) {
        let name = text(&set["metadata"]["name"]);
        let (key, value) = BUILTIN_LABEL;
        let because = format!("the DaemonSet {name} is not kept off nodes with the label {key}={value}");
        return add_ons(because, if *role == Role::Flannel { &FLANNEL_PLUGINS } else { &[] });
    }
    match backend_of(nodes, view.name) {
        Ok(_) if let Some(because) = foreign_network(nodes, view.name) => add_ons(because, &[]),
        Ok(backend) => {
            Choice::Builtin { backend: backend.unwrap_or(Backend::Vxlan), kube_proxy_lands: landing.next().is_some() }
        }
        Err(name) => add_ons(format!("the built-in network lacks flannel's {name} backend"), &FLANNEL_PLUGINS),
    }
}

async fn may_list(route: &Route, paths: &[&str]) -> Result<bool> {
    for path in paths {
        if !matches!(contact::get(route, &format!("{path}?limit=1")).await?, Found::Object(_)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Those that DaemonSets select by: the kubelet's own, those of an earlier Node of this name, and the operator's.
fn future_labels(applicant: &Applicant, nodes: &[Value]) -> BTreeMap<String, String> {
    let name = applicant.node.name.as_str();
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let earlier = nodes.iter().filter(|node| node["metadata"]["name"] == name);
    let earlier = earlier.flat_map(|node| node["metadata"]["labels"].as_object()).flatten();
    let own = [
        ("kubernetes.io/os", "linux"),
        ("beta.kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", arch),
        ("beta.kubernetes.io/arch", arch),
        ("kubernetes.io/hostname", name),
        BUILTIN_LABEL,
    ];
    let all = earlier.map(|(key, value)| (key.as_str(), text(value))).chain(own);
    all.map(|(key, value)| (key.to_owned(), value.to_owned())).chain(applicant.node.labels.clone()).collect()
}

/// `route` signs in as the node.
pub async fn choose(
    route: &Route,
    nodes: Option<&[Value]>,
    pod_ranges: Vec<IpNet>,
    applicant: &Applicant,
    progress: &dyn Progress,
) -> Result<NetworkPlan> {
    let daemon_sets = contact::list(route, "/apis/apps/v1/daemonsets").await?;
    let view = View {
        nodes,
        daemon_sets: daemon_sets.as_deref(),
        reads_services: may_list(route, &FOR_SERVICES).await?,
        has_pod_ranges: !pod_ranges.is_empty(),
        cni_configuration: applicant.cni_configuration.as_deref(),
        name: &applicant.node.name,
        labels: future_labels(applicant, nodes.unwrap_or_default()),
    };
    let (backend, kube_proxy_lands) = match decide(&view) {
        Choice::Builtin { backend, kube_proxy_lands } => (backend, kube_proxy_lands),
        Choice::AddOns { because, plugins } => {
            progress.step(&format!("Pods and Services use the cluster's own add-ons, since {because}."));
            warn_of_missing(plugins, applicant, progress);
            return Ok(NetworkPlan { pod_ranges, ..NetworkPlan::default() });
        }
    };
    progress.step(&format!("Pods use the built-in network, with flannel's {backend} backend."));
    if kube_proxy_lands {
        progress.step("Services are left to the cluster's kube-proxy, whose DaemonSet is not kept off this node.");
    }
    let policy = may_list(route, &FOR_POLICIES).await?;
    if !policy {
        progress.warn("The node may not read NetworkPolicies, Pods and Namespaces, so it enforces no policy.");
    }
    let others = nodes.unwrap_or_default().iter().filter(|node| node["metadata"]["name"] != view.name);
    let mut strangers =
        others.filter(|node| node::is_ready(node) && node["metadata"]["annotations"][BACKEND_TYPE].is_null());
    if let Some(stranger) = strangers.next() {
        let name = text(&stranger["metadata"]["name"]);
        progress.warn(&format!("Node {name} runs no flannel, so its pods are reached only by routes of your own."));
    }
    Ok(NetworkPlan { backend: Some(backend), services: !kube_proxy_lands, policy, pod_ranges })
}

fn warn_of_missing(plugins: &[&str], applicant: &Applicant, progress: &dyn Progress) {
    let is_missing = |plugin: &&str| !applicant.cni_plugin_folders.iter().any(|folder| folder.join(plugin).is_file());
    let missing: Vec<_> = plugins.iter().copied().filter(is_missing).collect();
    if !missing.is_empty() {
        progress.warn(&format!(
            "This box lacks CNI plugins that such add-ons call: {}. Put them in /opt/cni/bin, or install Debian's \
             containernetworking-plugins.",
            missing.join(", ")
        ));
    }
}
