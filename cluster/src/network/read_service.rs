//! A Service or an EndpointSlice, as the network's model has it. No I/O.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use coracle_net::model::{Endpoint, Name, NamedPort, Service, ServicePort, Slice, TrafficPolicy};
use serde::{Deserialize, Serialize};

use super::object::{Object, address, or_default, protocol, range, read};

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const DEFAULT_AFFINITY_SECONDS: u32 = 10800;

/// What a Service or a slice means depends on the node that reads it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Viewpoint {
    pub node: String,
    pub zone: Option<String>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<String>,
    #[serde(rename = "clusterIPs", deserialize_with = "or_default")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs", deserialize_with = "or_default")]
    external_ips: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    load_balancer_source_ranges: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    ports: Vec<Port>,
    internal_traffic_policy: Option<TrafficPolicy>,
    external_traffic_policy: Option<TrafficPolicy>,
    session_affinity: Option<String>,
    #[serde(deserialize_with = "or_default")]
    session_affinity_config: AffinityConfig,
    health_check_node_port: Option<u16>,
}

#[derive(Default, Deserialize)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIp {
    timeout_seconds: Option<u32>,
}

/// Of a Service or of a slice.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<u16>,
    node_port: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    #[serde(deserialize_with = "or_default")]
    load_balancer: Balancer,
}

#[derive(Default, Deserialize)]
struct Balancer {
    #[serde(default, deserialize_with = "or_default")]
    ingress: Vec<Ingress>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ingress {
    ip: Option<String>,
    ip_mode: Option<String>,
}

/// A whole Service object. None if it has no address, as a headless one or an ExternalName.
pub fn read_service(object: &serde_json::Value) -> Result<Option<Service>> {
    service(&Object::of(object)?, &Viewpoint::default())
}

pub(super) fn service(object: &Object, viewpoint: &Viewpoint) -> Result<Option<Service>> {
    let spec: Spec = read(&object.spec, "spec")?;
    let cluster_ips = if spec.cluster_ips.is_empty() { spec.cluster_ip.as_slice() } else { &spec.cluster_ips };
    if spec.kind.as_deref() == Some("ExternalName")
        || cluster_ips.first().is_none_or(|ip| ip == "None" || ip.is_empty())
    {
        return Ok(None);
    }
    let addresses = |texts: &[String], field| texts.iter().map(|text| address(text, field)).collect::<Result<Vec<_>>>();
    let mut ports = Vec::with_capacity(spec.ports.len());
    for port in spec.ports {
        let number = port.port.unwrap_or_default();
        ensure!(number != 0, "spec.ports: a port has no number");
        ports.push(ServicePort {
            protocol: protocol(port.protocol.as_deref())?,
            name: port.name.unwrap_or_default(),
            port: number,
            node_port: port.node_port.filter(|number| *number != 0),
            balancer_port: None,
        });
    }
    // A balancer in the mode Proxy must get the packets itself.
    let ingress = read::<Status>(&object.status, "status")?.load_balancer.ingress.into_iter();
    let ingress =
        ingress.filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy")).filter_map(|ingress| ingress.ip);
    let balancer_ips = addresses(&Vec::from_iter(ingress.filter(|ip| !ip.is_empty())), "status.loadBalancer.ingress")?;
    let source_ranges =
        spec.load_balancer_source_ranges.iter().map(|text| range(text, "spec.loadBalancerSourceRanges"));
    let mut source_ranges = source_ranges.collect::<Result<Vec<_>>>()?;
    // A node that holds the balancer's address calls from that address.
    if viewpoint.addresses.iter().any(|own| source_ranges.iter().any(|range| range.contains(own))) {
        source_ranges.extend(balancer_ips.iter().copied().map(ipnet::IpNet::from));
    }
    let timeout = spec.session_affinity_config.client_ip.and_then(|config| config.timeout_seconds);
    let timeout = timeout.filter(|seconds| *seconds != 0).unwrap_or(DEFAULT_AFFINITY_SECONDS);
    Ok(Some(Service {
        cluster_ips: addresses(cluster_ips, "spec.clusterIPs")?,
        external_ips: addresses(&spec.external_ips, "spec.externalIPs")?,
        balancer_ips,
        source_ranges,
        ports,
        internal_policy: spec.internal_traffic_policy.unwrap_or_default(),
        external_policy: spec.external_traffic_policy.unwrap_or_default(),
        affinity_seconds: (spec.session_affinity.as_deref() == Some("ClientIP")).then_some(timeout),
        health_check_port: spec.health_check_node_port.filter(|number| *number != 0),
    }))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OwnedSlice {
    pub service: Name,
    pub slice: Arc<Slice>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceEndpoint {
    #[serde(deserialize_with = "or_default")]
    addresses: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    conditions: Conditions,
    node_name: Option<String>,
    target_ref: Option<Reference>,
    #[serde(deserialize_with = "or_default")]
    hints: Hints,
}

#[derive(Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hints {
    #[serde(deserialize_with = "or_default")]
    for_zones: Vec<Reference>,
    #[serde(deserialize_with = "or_default")]
    for_nodes: Vec<Reference>,
}

#[derive(Deserialize)]
struct Reference {
    kind: Option<String>,
    name: Option<String>,
    uid: Option<String>,
}

/// None for one that belongs to no Service, or that lists host names.
pub(super) fn slice(object: &Object, viewpoint: &Viewpoint) -> Result<Option<OwnedSlice>> {
    let Some(service) = object.metadata.labels.get(SERVICE_NAME_LABEL) else { return Ok(None) };
    if read::<String>(&object.address_type, "addressType")? == "FQDN" {
        return Ok(None);
    }
    let mut ports = Vec::new();
    for port in read::<Vec<Port>>(&object.ports, "ports")? {
        let Some(number) = port.port.filter(|number| *number != 0) else { continue };
        let protocol = protocol(port.protocol.as_deref())?;
        ports.push(NamedPort { name: port.name.unwrap_or_default(), protocol, port: number });
    }
    ports.shrink_to_fit();
    let listed = read::<Vec<SliceEndpoint>>(&object.endpoints, "endpoints")?;
    let mut endpoints = Vec::with_capacity(listed.len());
    for endpoint in listed {
        let Some(first) = endpoint.addresses.first() else { continue };
        let names = |hints: &[Reference], own: Option<&String>| {
            (!hints.is_empty()).then(|| own.is_some() && hints.iter().any(|hint| hint.name.as_ref() == own))
        };
        let local = endpoint.node_name.as_ref() == Some(&viewpoint.node);
        let pod = endpoint.target_ref.filter(|target| local && target.kind.as_deref() == Some("Pod"));
        endpoints.push(Endpoint {
            address: address(first, "endpoints.addresses")?,
            ready: endpoint.conditions.ready.unwrap_or(true),
            serving: endpoint.conditions.serving.unwrap_or(true),
            terminating: endpoint.conditions.terminating.unwrap_or(false),
            local,
            for_this_node: names(&endpoint.hints.for_nodes, Some(&viewpoint.node)),
            for_this_zone: names(&endpoint.hints.for_zones, viewpoint.zone.as_ref()),
            pod: pod.and_then(|pod| pod.uid).map(|uid| Box::new(uid.into())),
        });
    }
    let service = Name::new(&object.metadata.namespace, service);
    Ok(Some(OwnedSlice { service, slice: Arc::new(Slice { ports, endpoints }) }))
}

#[derive(Default, Deserialize)]
struct ServiceCidr {
    #[serde(default, deserialize_with = "or_default")]
    cidrs: Vec<String>,
}

pub(super) fn service_ranges(object: &Object) -> Result<Vec<ipnet::IpNet>> {
    read::<ServiceCidr>(&object.spec, "spec")?.cidrs.iter().map(|text| range(text, "spec.cidrs")).collect()
}
