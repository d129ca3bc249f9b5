//! What stands in the way of pods' packets: missing modules, the host's firewall, and ranges that overlap.

use std::collections::BTreeSet;

use coracle_cluster::join::NetworkPlan;
use coracle_kubelet::config::Config;
use coracle_net::diagnosis::{self, Obstacle};
use coracle_net::overlay::Backend;
use coracle_net::{Error, Network};
use ipnet::IpNet;

use super::finding::Finding;
use super::rights::{Jobs, Reader};
use super::tunnel;
use crate::settings::Settings;

pub async fn examine(config: &Config, settings: &Settings, cluster: Reader) -> Vec<Finding> {
    let standalone = config.kubeconfig.is_none();
    let chosen = &settings.network;
    let network = Network::new(chosen.options(standalone));
    let uses_bridge = config.external_runtime().is_none() && network.uses_bridge().await;
    let jobs = Jobs {
        backend: chosen.backend.filter(|_| uses_bridge && !standalone),
        services: chosen.services.unwrap_or(standalone),
        policies: chosen.policy.unwrap_or(standalone && config.external_runtime().is_none()),
    };
    let mut findings = modules(jobs).await;
    let mut ranges = Vec::new();
    let mut pod_cidr = config.pod_cidr.clone().unwrap_or_default();
    if !standalone && (uses_bridge || jobs.services || jobs.policies) {
        findings.extend(cluster.examine(jobs).await);
        ranges.extend(described("the Service range", &cluster.service_ranges().await));
        if let Some(own) = cluster.nodes(Some(&config.node_name)).await.first() {
            pod_cidr = Vec::from_iter(own.subnets().iter().map(IpNet::to_string)).join(",");
        }
    }
    if standalone && jobs.services {
        ranges.extend(described("the Service range", &settings.service_ranges()));
    }
    // The check of the configuration names a malformed one.
    network.set_pod_cidr(&pod_cidr).ok();
    let subnets = network.bridge_subnets().await.filter(|_| uses_bridge).unwrap_or_default();
    ranges.extend(described("the pod range", &subnets));
    if let Some(backend) = jobs.backend {
        let mut others = cluster.nodes(None).await;
        others.retain(|node| node.name() != config.node_name);
        ranges.extend(described("the cluster's pod range", &chosen.cluster_subnets));
        for node in &others {
            ranges.extend(described(&format!("node {}'s pod range", node.name()), &node.subnets()));
        }
        findings.extend(tunnel::examine(backend, &subnets, &others).await);
    }
    findings.extend(overlaps(&ranges).await);
    findings.extend(firewall(jobs.backend, &subnets));
    findings
}

/// Before the node has a pod range of its own. A cluster's add-ons see to their own network.
pub async fn examine_plan(plan: &NetworkPlan) -> Vec<Finding> {
    let mut findings = modules(Jobs { backend: plan.backend, services: plan.services, policies: plan.policy }).await;
    if plan.backend.is_some() {
        findings.extend(overlaps(&described("the cluster's pod range", &plan.pod_ranges)).await);
        findings.extend(firewall(plan.backend, &plan.pod_ranges));
    }
    findings
}

async fn modules(jobs: Jobs) -> Vec<Finding> {
    const CHECK: &str = "modules";
    const MEND: &str = "Install the modules of the running kernel, or build it with them.";
    let mut findings = Vec::new();
    if let Some(backend) = jobs.backend
        && let Err(cause) = diagnosis::try_backend(backend).await
    {
        findings.push(Finding::fault(CHECK, cause.to_string(), MEND));
    }
    // The check of namespaces names a kernel that allows no trial.
    let lack = |missing: Result<Vec<&str>, Error>, result: &str| {
        let missing = missing.ok().filter(|missing| !missing.is_empty())?;
        Some(Finding::warning(CHECK, format!("the kernel lacks {}, so {result}", missing.join(", ")), MEND))
    };
    if jobs.services {
        findings.extend(lack(diagnosis::missing_for_services().await, "Services may not answer"));
    }
    if jobs.policies {
        findings
            .extend(lack(diagnosis::missing_for_policies().await, "a pod that a NetworkPolicy selects does not start"));
    }
    findings
}

fn described(what: &str, ranges: &[IpNet]) -> Vec<(IpNet, String)> {
    ranges.iter().map(|range| (*range, format!("{what} {range}"))).collect()
}

/// Each range comes with the words for it.
async fn overlaps(ranges: &[(IpNet, String)]) -> Vec<Finding> {
    const CHECK: &str = "ranges";
    let reached = match diagnosis::reached_networks().await {
        Ok(reached) => reached,
        Err(cause) => return vec![Finding::warning(CHECK, cause.to_string(), "Run doctor again.")],
    };
    let examine = |(range, words): &(IpNet, String)| {
        let other = reached.iter().find(|other| other.overlaps(*range))?;
        Some(Finding::warning(
            CHECK,
            format!("{words} overlaps {}, which this host reaches through {}", other.range, other.link),
            "Addresses in both cannot be told apart. Move that network, or this range. With no cluster, \
             network.subnets and applications.serviceRanges set the ranges.",
        ))
    };
    ranges.iter().filter_map(examine).collect()
}

fn firewall(backend: Option<Backend>, subnets: &[IpNet]) -> Vec<Finding> {
    // An `inet` table stands in the way of both families.
    let mut found = BTreeSet::new();
    for subnet in subnets {
        // The check of the pod network names a kernel without nftables.
        if let Ok(Some(Obstacle { table, chain })) = diagnosis::forwarding_obstacle(*subnet) {
            found.insert((
                format!("chain {chain} of table {table} drops forwarded packets, and no rule there allows the pods'"),
                "Allow coracle0 in and out there, as with `iptables -I FORWARD -i coracle0 -j ACCEPT` and the same with -o."
                    .to_owned(),
            ));
        }
        if let Some(port) = backend.and_then(|backend| backend.port(subnet.addr()))
            && let Ok(Some(Obstacle { table, chain })) = diagnosis::port_obstacle(subnet.addr(), port)
        {
            found.insert((
                format!("chain {chain} of table {table} drops UDP port {port}, at which the tunnel ends"),
                format!("Allow it from the other nodes, as with `iptables -I INPUT -p udp --dport {port} -j ACCEPT`."),
            ));
        }
    }
    found.into_iter().map(|(detail, mend)| Finding::warning("firewall", detail, mend)).collect()
}
