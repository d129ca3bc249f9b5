//! Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use coracle_kubelet::sources::manifest::Rules;
use coracle_net::Protocol;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::{decode, warn};
use crate::key::Key;

#[derive(Debug)]
pub struct Service {
    pub kind: ServiceType,
    /// Empty if its endpoints are written by hand.
    pub selector: Vec<(String, String)>,
    pub ports: Vec<Port>,
    /// Those that the manifest asks for.
    pub cluster_ips: Vec<IpAddr>,
    /// For each family that it asks for, whether that is IPv6.
    pub families: Vec<bool>,
    pub wants_both_families: bool,
    pub needs_both_families: bool,
    pub has_node_ports: bool,
    pub external_ips: Vec<IpAddr>,
    pub source_ranges: Vec<IpNet>,
    pub affinity_seconds: Option<u32>,
    pub keeps_client_address: bool,
    pub publishes_unready: bool,
}

#[derive(Debug, PartialEq)]
pub enum ServiceType {
    ClusterIp,
    Headless,
    NodePort,
    LoadBalancer,
    ExternalName(String),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    pub protocol: String,
    pub port: u16,
    /// A number, or the name of a container's port.
    pub target_port: Value,
    /// 0 leaves the choice to the node.
    pub node_port: u16,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Written {
    r#type: String,
    selector: BTreeMap<String, String>,
    ports: Vec<Port>,
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    ip_families: Vec<String>,
    ip_family_policy: String,
    external_name: String,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    #[serde(rename = "loadBalancerIP")]
    load_balancer_ip: String,
    load_balancer_source_ranges: Vec<String>,
    allocate_load_balancer_node_ports: Option<bool>,
    session_affinity: String,
    session_affinity_config: Value,
    external_traffic_policy: String,
    publish_not_ready_addresses: bool,
}

pub fn protocol(name: &str) -> Protocol {
    match name {
        "UDP" => Protocol::Udp,
        "SCTP" => Protocol::Sctp,
        _ => Protocol::Tcp,
    }
}

impl Port {
    /// Such as `80/TCP`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.port, self.protocol)
    }
}

impl Service {
    pub(super) fn read(key: &Key, mut spec: Value, rules: &mut Rules) -> Option<Self> {
        rules.label(&key.name, "metadata", "name");
        drop_what_one_box_has_no_use_for(&mut spec);
        let mut written: Written = decode(spec, "spec", rules)?;
        rules.one_of(Some(&written.r#type), &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"], "spec", "type");
        rules.one_of(Some(&written.session_affinity), &["None", "ClientIP"], "spec", "sessionAffinity");
        rules.one_of(Some(&written.external_traffic_policy), &["Cluster", "Local"], "spec", "externalTrafficPolicy");
        let policies = ["SingleStack", "PreferDualStack", "RequireDualStack"];
        rules.one_of(Some(&written.ip_family_policy), &policies, "spec", "ipFamilyPolicy");
        written.ip_families.iter().for_each(|it| rules.one_of(Some(it), &["IPv4", "IPv6"], "spec", "ipFamilies"));
        if !written.load_balancer_ip.is_empty() {
            warn(rules, "spec.loadBalancerIP", "is ignored: a LoadBalancer has the box's own addresses");
        }
        if written.cluster_ips.is_empty() && !written.cluster_ip.is_empty() {
            written.cluster_ips.push(written.cluster_ip.clone());
        }
        let is_headless = written.cluster_ips.extract_if(.., |address| address == "None").count() > 0;
        let kind = match written.r#type.as_str() {
            "NodePort" => ServiceType::NodePort,
            "LoadBalancer" => ServiceType::LoadBalancer,
            "ExternalName" => {
                let name = written.external_name.strip_suffix('.').unwrap_or(&written.external_name);
                rules.subdomain(name, "spec", "externalName");
                ServiceType::ExternalName(name.to_owned())
            }
            _ if is_headless => ServiceType::Headless,
            _ => ServiceType::ClusterIp,
        };
        let is_open = matches!(kind, ServiceType::NodePort | ServiceType::LoadBalancer);
        rules.require(!(is_open && is_headless), "spec", "clusterIP", "may not be None for this type");
        check_ports(&mut written.ports, is_open, rules);
        let mut addresses = |list: &[String], field| {
            list.iter().for_each(|address| rules.address(address, "spec", field));
            list.iter().filter_map(|address| address.parse().ok()).collect::<Vec<IpAddr>>()
        };
        let cluster_ips = addresses(&written.cluster_ips, "clusterIP");
        let external_ips = addresses(&written.external_ips, "externalIPs");
        let is_special = |address: &IpAddr| address.is_loopback() || address.is_unspecified() || address.is_multicast();
        rules.require(!external_ips.iter().any(is_special), "spec", "externalIPs", "must be ordinary addresses");
        let ranges = written.load_balancer_source_ranges.iter().map(|range| range.trim().parse().ok());
        let source_ranges: Option<Vec<IpNet>> = ranges.collect();
        rules.require(source_ranges.is_some(), "spec", "loadBalancerSourceRanges", "must be ranges such as 10.0.0.0/8");
        let timeout = written.session_affinity_config["clientIP"]["timeoutSeconds"].as_u64().unwrap_or(10800);
        let service = Self {
            has_node_ports: is_open && written.allocate_load_balancer_node_ports != Some(false),
            kind,
            selector: written.selector.into_iter().collect(),
            ports: written.ports,
            cluster_ips,
            families: written.ip_families.iter().map(|family| family == "IPv6").collect(),
            wants_both_families: written.ip_family_policy.ends_with("DualStack"),
            needs_both_families: written.ip_family_policy == "RequireDualStack",
            external_ips,
            source_ranges: source_ranges?,
            affinity_seconds: (written.session_affinity == "ClientIP").then_some(timeout.clamp(1, 86400) as u32),
            keeps_client_address: written.external_traffic_policy == "Local",
            publishes_unready: written.publish_not_ready_addresses,
        };
        rules.require(!service.has_address() || !service.ports.is_empty(), "spec", "ports", "must list a port");
        Some(service)
    }

    pub fn has_address(&self) -> bool {
        !matches!(self.kind, ServiceType::Headless | ServiceType::ExternalName(_))
    }

    pub fn selects(&self, labels: Option<&BTreeMap<String, String>>) -> bool {
        let has = |(key, value): &(String, String)| labels.and_then(|labels| labels.get(key)) == Some(value);
        !self.selector.is_empty() && self.selector.iter().all(has)
    }
}

/// These choose among nodes, or speak to an outside load balancer.
fn drop_what_one_box_has_no_use_for(spec: &mut Value) {
    const IDLE: [&str; 4] =
        ["internalTrafficPolicy", "trafficDistribution", "healthCheckNodePort", "loadBalancerClass"];
    let Some(fields) = spec.as_object_mut() else { return };
    fields.retain(|field, _| !IDLE.contains(&field.as_str()));
    let ports = fields.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten();
    ports.filter_map(Value::as_object_mut).for_each(|port| drop(port.remove("appProtocol")));
}

fn check_ports(ports: &mut [Port], is_open: bool, rules: &mut Rules) {
    let mut names = BTreeSet::new();
    let mut numbers = BTreeSet::new();
    let is_alone = ports.len() == 1;
    for (index, port) in ports.iter_mut().enumerate() {
        let at = &format!("spec.ports[{index}]");
        if port.protocol.is_empty() {
            port.protocol = "TCP".into();
        }
        if port.target_port.is_null() || port.target_port == 0 || port.target_port == "" {
            port.target_port = port.port.into();
        }
        rules.one_of(Some(&port.protocol), &["TCP", "UDP", "SCTP"], at, "protocol");
        rules.require(port.port > 0, at, "port", "must be between 1 and 65535");
        rules.require(numbers.insert(port.id()), at, "port", "is listed twice");
        let is_name = port.target_port.as_str().is_some_and(|name| name.contains(char::is_alphabetic));
        let is_target = is_name || port.target_port.as_u64().is_some_and(|number| number <= 65535);
        rules.require(is_target, at, "targetPort", "must be a number from 1 to 65535, or the name of a port");
        if !is_alone || !port.name.is_empty() {
            rules.label(&port.name, at, "name");
        }
        rules.require(names.insert(port.name.clone()), at, "name", "is used twice");
        rules.require(is_open || port.node_port == 0, at, "nodePort", "needs the type NodePort or LoadBalancer");
        let is_in_range = port.node_port == 0 || (30000..=32767).contains(&port.node_port);
        rules.require(is_in_range, at, "nodePort", "must be between 30000 and 32767; a LoadBalancer takes any port");
    }
}
