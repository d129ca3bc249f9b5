//! Services and NetworkPolicies, as the settings describe them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coracle_base::task;
use coracle_cluster::api::Client;
use coracle_cluster::identity::{self, ClientSettings};
use coracle_cluster::network::services::{LocalPod, LocalPods, Viewpoint};
use coracle_cluster::network::{OfflineFolders, policies, services};
use coracle_kubelet::config::Config;
use coracle_kubelet::node::{Facts, Node};
use coracle_kubelet::pod_table::{Entry, Pods};
use coracle_kubelet::spec::PodExt;
use coracle_net::{Network, Policies, Services, names};
use coracle_runtime::Runtime;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tracing::warn;

use super::cluster::ControlPlane;
use super::kubelet::Kubelet;
use super::{RUN, STATE};
use crate::settings::Settings;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// The logins with which the network reads a cluster.
pub struct Clients {
    /// Services, EndpointSlices and ServiceCIDRs.
    pub services: Client,
    /// NetworkPolicies, pods and namespaces.
    pub policies: Client,
    /// The other Nodes.
    pub nodes: Client,
}

impl Clients {
    /// That of `network.kubeconfig`, or else the two that k3s gives, or else the node's own. None on a standalone node.
    pub fn of(config: &Config, settings: &Settings, control_plane: Option<&ControlPlane>) -> Result<Option<Self>> {
        let Some(control_plane) = control_plane else { return Ok(None) };
        let mut client = control_plane.client.clone();
        if let Some(kubeconfig) = settings.network.kubeconfig.clone() {
            let settings = ClientSettings {
                node_name: config.node_name.clone(),
                kubeconfig,
                bootstrap_kubeconfig: None,
                cert_dir: config.cert_dir.clone(),
                rotate_certificates: false,
                servers: Default::default(),
                requests_per_second: config.kube_api_qps.unwrap_or(0),
                request_burst: config.kube_api_burst,
            };
            client = identity::connect(settings).context("network.kubeconfig")?;
        } else if let Some(agent) = &control_plane.k3s {
            let controller = agent.controller_client();
            return Ok(Some(Self { services: agent.proxy_client(), policies: controller.clone(), nodes: controller }));
        }
        Ok(Some(Self { services: client.clone(), policies: client.clone(), nodes: client }))
    }
}

/// Each handle is there if the node does that job.
#[derive(Clone)]
pub struct NodeNetwork {
    pub services: Option<Services>,
    pub policies: Option<Policies>,
}

impl NodeNetwork {
    /// Call it before any pod is started: from then on, pods wait for the policies.
    pub fn prepare(config: &Config, settings: &Settings, runtime: Option<&Runtime>) -> Result<Self> {
        let standalone = config.kubeconfig.is_none();
        let runtime = runtime.filter(|_| config.external_runtime().is_none());
        let network = runtime.map_or_else(|| Network::new(settings.network.options(standalone)), Runtime::network);
        let has_services = settings.network.services.unwrap_or(standalone);
        let has_policies = settings.network.policy.unwrap_or(standalone && runtime.is_some());
        ensure!(
            !has_policies || runtime.is_some(),
            "network.policy needs the built-in runtime: another would start a pod before its rules are in place"
        );
        let services = network.services();
        let policies = network.policies();
        if has_services {
            services.set_node_port_ranges(settings.network.node_port_addresses.clone());
        }
        if has_services && standalone {
            services.route_service_ranges();
        }
        if has_services && runtime.is_none() {
            services.expect_foreign_pods();
        }
        if has_policies {
            policies.await_sync();
        }
        if has_policies && super::runtime::serves_names(config) {
            policies.allow_name_server(names::ADDRESSES.map(|address| (address, names::PORT).into()).into());
        }
        task::spawn(remove_rules((!has_services).then(|| services.clone()), (!has_policies).then(|| policies.clone())));
        Ok(Self { services: has_services.then_some(services), policies: has_policies.then_some(policies) })
    }

    pub fn start(&self, settings: &Settings, clients: Option<&Clients>, kubelet: &Kubelet) {
        // With no cluster, the applications feed the network.
        let Some(clients) = clients else { return };
        let folders = || OfflineFolders { lasting: Path::new(STATE).join("offline"), of_this_boot: RUN.into() };
        let offline = settings.offline_start.then(folders);
        if let Some(network) = self.policies.clone() {
            let node = kubelet.node.current().name.clone();
            task::spawn(policies::follow(clients.policies.clone(), network, node, offline.clone()));
        }
        if let Some(network) = self.services.clone() {
            let (viewpoint, is_leaving) = follow_node(&kubelet.node, network.clone());
            let settings = services::Settings {
                viewpoint,
                is_leaving,
                node_port_ranges: settings.network.node_port_addresses.clone(),
                offline,
                local_pods: local_pods(kubelet.pods.clone()),
            };
            task::spawn(services::follow(clients.services.clone(), network, settings));
        }
    }
}

/// They may be left from before the settings changed.
async fn remove_rules(services: Option<Services>, policies: Option<Policies>) {
    if let Some(services) = services {
        services.turn_off().await.unwrap_or_else(|cause| warn!("{cause}"));
    }
    if let Some(policies) = policies {
        policies.turn_off().await.unwrap_or_else(|cause| warn!("{cause}"));
    }
}

/// Passes on what Services need to know of the node: where it is, and whether it is about to go.
fn follow_node(node: &Node, network: Services) -> (watch::Receiver<Viewpoint>, watch::Receiver<bool>) {
    let viewpoint_of = |facts: &Facts| Viewpoint {
        node: facts.name.clone(),
        zone: facts.labels.get(ZONE_LABEL).cloned(),
        addresses: facts.ips.clone(),
    };
    let mut facts = node.facts();
    let (viewpoint, seen_viewpoint) = watch::channel(viewpoint_of(&facts.borrow()));
    let (is_leaving, seen_is_leaving) = watch::channel(false);
    facts.mark_changed();
    task::spawn(async move {
        while facts.changed().await.is_ok() {
            let facts = facts.borrow_and_update().clone();
            viewpoint.send_replace(viewpoint_of(&facts));
            is_leaving
                .send_replace(facts.shutting_down || facts.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT));
            network.set_pod_ranges(facts.pod_ranges.iter().filter_map(|range| range.parse().ok()).collect());
        }
    });
    (seen_viewpoint, seen_is_leaving)
}

fn local_pods(pods: Pods) -> BoxStream<'static, LocalPods> {
    let describe = |entry: Entry| {
        let addresses = entry.status.pod_ips.iter().flatten().filter_map(|it| it.ip.parse().ok()).collect();
        let ready = entry.status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        let uid = entry.mirror_uid.map_or_else(|| entry.pod.pod_uid(), Into::into);
        (uid, LocalPod { addresses, ready })
    };
    let mut changes = pods.changes();
    changes.mark_changed();
    let next = move |(pods, mut changes): (Pods, watch::Receiver<()>)| async move {
        changes.changed().await.ok()?;
        Some((pods.list().into_iter().map(describe).collect(), (pods, changes)))
    };
    futures::stream::unfold((pods, changes), next).boxed()
}
