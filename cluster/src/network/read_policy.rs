//! A NetworkPolicy or a pod, as the network's model has it. No I/O.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use coracle_net::model::{NamedPort, Peer, Pod, Policy, PolicyPort, PolicyRule, Requirement, Selector};
use serde::Deserialize;
use serde_json::Value;

use super::object::{Object, address, or_default, protocol, range, read};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(deserialize_with = "or_default")]
    pod_selector: LabelSelector,
    #[serde(deserialize_with = "or_default")]
    policy_types: Vec<PolicyType>,
    /// Read only if the policy has their type.
    ingress: Value,
    egress: Value,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum PolicyType {
    Ingress,
    Egress,
}

/// In these, a field that is not known may be one that narrows what is allowed.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    #[serde(alias = "from", alias = "to", deserialize_with = "or_default")]
    peers: Vec<RulePeer>,
    #[serde(deserialize_with = "or_default")]
    ports: Vec<RulePort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RulePeer {
    pod_selector: Option<LabelSelector>,
    namespace_selector: Option<LabelSelector>,
    ip_block: Option<Block>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Block {
    cidr: String,
    #[serde(default, deserialize_with = "or_default")]
    except: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RulePort {
    protocol: Option<String>,
    #[serde(default)]
    port: Value,
    end_port: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct LabelSelector {
    #[serde(deserialize_with = "or_default")]
    match_labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    match_expressions: Vec<Expression>,
}

#[derive(Deserialize)]
struct Expression {
    key: String,
    operator: String,
    #[serde(default, deserialize_with = "or_default")]
    values: Vec<String>,
}

/// A whole NetworkPolicy object. One that cannot be read allows nothing, and comes with its fault.
pub fn read_policy(object: &Value) -> (Policy, Option<anyhow::Error>) {
    Object::of(object).map_or_else(|fault| (deny_all(), Some(fault)), |object| policy(&object))
}

fn deny_all() -> Policy {
    Policy { pods: Selector::default(), ingress: Some(Vec::new()), egress: Some(Vec::new()) }
}

/// What can be read of the pods and directions that it limits still holds.
pub(super) fn policy(object: &Object) -> (Policy, Option<anyhow::Error>) {
    let spec = match read::<Spec>(&object.spec, "spec") {
        Ok(spec) => spec,
        Err(fault) => return (deny_all(), Some(fault)),
    };
    let has_egress_rules = !spec.egress.is_null() && spec.egress.as_array().is_none_or(|rules| !rules.is_empty());
    let limits =
        |kind, by_default| if spec.policy_types.is_empty() { by_default } else { spec.policy_types.contains(&kind) };
    let mut policy = Policy {
        pods: Selector::default(),
        ingress: limits(PolicyType::Ingress, true).then(Vec::new),
        egress: limits(PolicyType::Egress, has_egress_rules).then(Vec::new),
    };
    let fill = || {
        policy.pods = selector(spec.pod_selector).map_err(|fault| fault.context("spec.podSelector"))?;
        let ingress = policy.ingress.as_ref().map(|_| rules(spec.ingress, "spec.ingress")).transpose()?;
        let egress = policy.egress.as_ref().map(|_| rules(spec.egress, "spec.egress")).transpose()?;
        policy.ingress = ingress;
        policy.egress = egress;
        Ok(())
    };
    let fault = fill().err();
    (policy, fault)
}

fn rules(list: Value, field: &'static str) -> Result<Vec<PolicyRule>> {
    let rule = |rule: Option<Rule>| {
        let Rule { peers, ports } = rule.unwrap_or_default();
        let peers = peers.into_iter().map(peer).collect::<Result<_>>()?;
        Ok(PolicyRule { peers, ports: ports.into_iter().map(port).collect::<Result<_>>()? })
    };
    let read =
        || serde_json::from_value::<Option<Vec<_>>>(list)?.into_iter().flatten().map(rule).collect::<Result<_>>();
    read().map_err(|fault| fault.context(field))
}

fn peer(peer: RulePeer) -> Result<Peer> {
    match peer {
        RulePeer { ip_block: Some(block), pod_selector: None, namespace_selector: None } => {
            let except = block.except.iter().map(|text| range(text, "ipBlock.except")).collect::<Result<_>>()?;
            Ok(Peer::Block { range: range(&block.cidr, "ipBlock.cidr")?, except })
        }
        RulePeer { ip_block: Some(_), .. } => bail!("a peer has both an ipBlock and a selector"),
        RulePeer { pod_selector: None, namespace_selector: None, .. } => bail!("a peer is empty"),
        RulePeer { pod_selector, namespace_selector, .. } => Ok(Peer::Pods {
            namespaces: namespace_selector.map(selector).transpose()?,
            pods: selector(pod_selector.unwrap_or_default())?,
        }),
    }
}

fn port(port: RulePort) -> Result<PolicyPort> {
    let protocol = protocol(port.protocol.as_deref())?;
    match (port.port, port.end_port) {
        (Value::Null, None) => Ok(PolicyPort::Range { protocol, first: 0, last: u16::MAX }),
        (Value::String(name), None) => Ok(PolicyPort::Named { protocol, name }),
        (number, end) => {
            let first = number.as_u64().and_then(|number| u16::try_from(number).ok());
            let first = first.ok_or_else(|| anyhow!("port: {number} is not a port's number"))?;
            let last = end.unwrap_or(first);
            ensure!(first <= last, "endPort: {last} is less than the port {first}");
            Ok(PolicyPort::Range { protocol, first, last })
        }
    }
}

fn selector(selector: LabelSelector) -> Result<Selector> {
    let equalities = selector.match_labels.into_iter().map(|(key, value)| Ok(Requirement::In(key, vec![value])));
    let expressions =
        selector.match_expressions.into_iter().map(|Expression { key, operator, values }| match &*operator {
            "In" => Ok(Requirement::In(key, values)),
            "NotIn" => Ok(Requirement::NotIn(key, values)),
            "Exists" => Ok(Requirement::Exists(key)),
            "DoesNotExist" => Ok(Requirement::DoesNotExist(key)),
            _ => Err(anyhow!("matchExpressions: {operator:?} is not an operator")),
        });
    equalities.chain(expressions).collect::<Result<_>>().map(Selector)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    restart_policy: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPort {
    name: Option<String>,
    protocol: Option<String>,
    container_port: u16,
}

#[derive(Default, Deserialize)]
struct PodStatus {
    #[serde(default, rename = "podIPs")]
    ips: Vec<PodIp>,
}

#[derive(Deserialize)]
struct PodIp {
    ip: String,
}

/// None for a pod on its host's network, and for another node's while it has no address.
pub(super) fn pod(object: &Object, node: &str) -> Result<Option<Pod>> {
    let spec: PodSpec = read(&object.spec, "spec")?;
    let is_local = spec.node_name == node;
    let ips = if is_local { Vec::new() } else { read::<PodStatus>(&object.status, "status")?.ips };
    if spec.host_network || !is_local && ips.is_empty() {
        return Ok(None);
    }
    let sidecars = spec.init_containers.into_iter().filter(|container| container.restart_policy.is_some());
    let mut ports = Vec::new();
    for port in spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports) {
        let protocol = protocol(port.protocol.as_deref())?;
        ports.extend(port.name.map(|name| NamedPort { name, protocol, port: port.container_port }));
    }
    ports.shrink_to_fit();
    let metadata = &object.metadata;
    let uid = metadata.annotations.mirror_of.as_ref().unwrap_or(&metadata.uid);
    Ok(Some(Pod {
        uid: if is_local { uid.as_str().into() } else { <_>::default() },
        labels: metadata.labels.clone().into(),
        addresses: ips.iter().map(|it| address(&it.ip, "status.podIPs")).collect::<Result<_>>()?,
        ports,
    }))
}
