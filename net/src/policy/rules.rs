//! The parts of the policies' table. No I/O.
//!
//! An isolated pod has a chain for each direction, which tries the chain of each policy that selects it, and then
//! refuses. The two directions are separate base chains, so that both ends must accept.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::bridge::links::BRIDGE;
use crate::model::{Labels, Name, NamedPort, Peer, Policy, PolicyPort, PolicyRule};
use crate::netfilter::{ChainType, Data, Family, Field, Hook, Rule, Set, Table, Value, address_name, name_for};
use crate::pod::Protocol;

#[derive(Clone, Copy, Debug)]
enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    fn rules(self, policy: &Policy) -> Option<&[PolicyRule]> {
        match self {
            Self::Ingress => policy.ingress.as_deref(),
            Self::Egress => policy.egress.as_deref(),
        }
    }

    /// The field that has the selected pod's address, and the one that has its peer's.
    fn ends(self, family: Family) -> (Field, Field) {
        match self {
            Self::Ingress => (Field::Destination(family), Field::Source(family)),
            Self::Egress => (Field::Source(family), Field::Destination(family)),
        }
    }

    fn isolated(self, family: Family) -> Set {
        Set::jumps(format!("{}-isolated-{}", self.name(), family.suffix()), &[self.ends(family).0])
    }
}

/// A pod that has an address.
#[derive(Clone, Copy)]
pub struct Holder<'a> {
    pub namespace: &'a str,
    pub namespace_labels: Option<&'a Labels>,
    pub labels: &'a Labels,
    pub ports: &'a [NamedPort],
}

/// A policy that is in the kernel.
pub struct Active {
    pub policy: Arc<Policy>,
    namespace: String,
    /// In the names of its sets and chains. An edited policy gets new ones, since a set of ranges is not edited.
    label: String,
}

fn rule() -> Rule {
    Rule::default()
}

pub fn add_frame(table: &mut Table, name_servers: &[SocketAddr]) {
    let always = [rule().established().accept(), rule().family(Family::Ipv6).neighbour_discovery().accept()];
    let judge =
        |direction: Direction| Family::BOTH.map(|family| rule().family(family).jump_by(&direction.isolated(family)));
    let mut to_name_servers = Vec::new();
    for (server, protocol) in name_servers.iter().flat_map(|server| [(server, Protocol::Udp), (server, Protocol::Tcp)])
    {
        let to = rule().destination(server.ip().into()).protocol(protocol as u8);
        to_name_servers.push(to.ports(server.port(), server.port()).accept());
    }
    let hook = |number| Some(Hook { chain_type: ChainType::Filter, number, priority: libc::NF_IP_PRI_FILTER });
    // What the host itself sends passes neither hook, so it reaches every pod, as probes must.
    let egress = [&always[..], &to_name_servers, &judge(Direction::Egress)].concat();
    table.add_chain("ingress", hook(libc::NF_INET_FORWARD), [&always[..], &judge(Direction::Ingress)].concat());
    table.add_chain("egress", hook(libc::NF_INET_FORWARD), egress.clone());
    table.add_chain("egress-to-host", hook(libc::NF_INET_LOCAL_IN), egress);
    for direction in Direction::BOTH {
        Family::BOTH.into_iter().for_each(|family| table.add_set(direction.isolated(family)));
    }
    table.add_chain("refuse", None, Rule::refusal());
}

/// Isolates a local pod's address in each direction that one of `policies` limits.
pub fn add_isolation(table: &mut Table, address: IpAddr, policies: &[&Active]) {
    for direction in Direction::BOTH {
        let limiting = policies.iter().filter(|active| direction.rules(&active.policy).is_some());
        let mut rules: Vec<_> = limiting.map(|active| rule().jump(&active.chain(direction))).collect();
        if !rules.is_empty() {
            // A pod is never kept from itself, not even through its Service. Only on the bridge is its source certain.
            let to_itself = rule().arrives_on(BRIDGE).source(address.into()).destination(address.into());
            rules.extend([to_itself.was_dnatted().accept(), rule().jump("refuse")]);
            let chain = format!("pod-{}-{}", direction.name(), address_name(address));
            table.add_chain(&chain, None, rules);
            table.add_element(&direction.isolated(Family::of(address)), &[Value::Address(address)], Data::Jump(chain));
        }
    }
}

/// The addresses of `range` that are in none of `except`.
fn subtract(range: IpNet, except: &[IpNet]) -> Vec<IpNet> {
    let inside: Vec<_> = except.iter().copied().filter(|hole| range.contains(hole)).collect();
    if except.iter().any(|hole| hole.contains(&range)) {
        Vec::new()
    } else if inside.is_empty() {
        vec![range]
    } else {
        range.subnets(range.prefix_len() + 1).into_iter().flatten().flat_map(|half| subtract(half, &inside)).collect()
    }
}

impl Active {
    pub fn new(name: &Name, policy: Arc<Policy>) -> Self {
        Self { label: name_for(name.as_str(), &policy), namespace: name.namespace().into(), policy }
    }

    pub fn selects(&self, pod: &Holder) -> bool {
        pod.namespace == self.namespace && self.policy.pods.matches(pod.labels)
    }

    fn chain(&self, direction: Direction) -> String {
        format!("{}-{}", direction.name(), self.label)
    }

    fn set_name(&self, direction: Direction, number: usize, what: &str, family: Family) -> String {
        format!("{}-{number}-{what}-{}", self.chain(direction), family.suffix())
    }

    fn peer_pods(&self, direction: Direction, number: usize, family: Family) -> Set {
        Set::new(self.set_name(direction, number, "pods", family), &[direction.ends(family).1])
    }

    /// Where the ports are that a rule gives by name.
    fn named_ports(&self, direction: Direction, number: usize, family: Family) -> Set {
        let key = [Field::Destination(family), Field::Protocol, Field::DestinationPort];
        Set::new(self.set_name(direction, number, "ports", family), &key)
    }

    /// Its chains, and its sets without any pod in them.
    pub fn add_rules(&self, table: &mut Table) {
        for direction in Direction::BOTH {
            let Some(allowed) = direction.rules(&self.policy) else { continue };
            let mut rules = Vec::new();
            for ((number, allowed), family) in
                allowed.iter().enumerate().flat_map(|it| Family::BOTH.map(|family| (it, family)))
            {
                let has_named_ports = allowed.ports.iter().any(|port| matches!(port, PolicyPort::Named { .. }));
                let named_ports = has_named_ports.then(|| self.named_ports(direction, number, family));
                for peer in self.peer_conditions(table, direction, number, allowed, family) {
                    if allowed.ports.is_empty() {
                        rules.push(peer.clone().accept());
                    }
                    for port in &allowed.ports {
                        if let PolicyPort::Range { protocol, first, last } = *port {
                            rules.push(peer.clone().protocol(protocol as u8).ports(first, last).accept());
                        }
                    }
                    rules.extend(named_ports.iter().map(|ports| peer.clone().in_set(ports).accept()));
                }
                named_ports.into_iter().for_each(|ports| table.add_set(ports));
            }
            table.add_chain(&self.chain(direction), None, rules);
        }
    }

    /// A packet's peer is allowed if it meets any one of them.
    fn peer_conditions(
        &self,
        table: &mut Table,
        direction: Direction,
        number: usize,
        allowed: &PolicyRule,
        family: Family,
    ) -> Vec<Rule> {
        if allowed.peers.is_empty() {
            return vec![rule().family(family)];
        }
        let mut sets = Vec::new();
        if allowed.peers.iter().any(|peer| matches!(peer, Peer::Pods { .. })) {
            sets.push(self.peer_pods(direction, number, family));
        }
        let name = self.set_name(direction, number, "blocks", family);
        let blocks = Set::ranges(name, direction.ends(family).1, &blocks(allowed));
        sets.extend(Some(blocks).filter(|blocks| !blocks.is_empty()));
        let conditions = sets.iter().map(|set| rule().family(family).in_set(set)).collect();
        sets.into_iter().for_each(|set| table.add_set(set));
        conditions
    }

    /// Puts an address into the sets that name it. While several pods claim it, it has only what all of them have.
    pub fn add_peer(&self, table: &mut Table, address: IpAddr, holders: &[Holder]) {
        let Some(first) = holders.first() else { return };
        let family = Family::of(address);
        for direction in Direction::BOTH {
            for (number, allowed) in direction.rules(&self.policy).into_iter().flatten().enumerate() {
                let is_peer = holders.iter().all(|pod| allowed.peers.iter().any(|peer| self.names(peer, pod)));
                if is_peer {
                    table.add_element(
                        &self.peer_pods(direction, number, family),
                        &[Value::Address(address)],
                        Data::None,
                    );
                }
                let may_be_destination = matches!(direction, Direction::Egress) || self.selects(first);
                let is_named = |port: &&NamedPort| {
                    let named = PolicyPort::Named { protocol: port.protocol, name: port.name.clone() };
                    allowed.ports.contains(&named) && holders.iter().all(|pod| pod.ports.contains(port))
                };
                for port in first.ports.iter().filter(|_| may_be_destination).filter(is_named) {
                    let key = [Value::Address(address), Value::Protocol(port.protocol as u8), Value::Port(port.port)];
                    table.add_element(&self.named_ports(direction, number, family), &key, Data::None);
                }
            }
        }
    }

    fn names(&self, peer: &Peer, pod: &Holder) -> bool {
        let Peer::Pods { namespaces, pods } = peer else { return false };
        let is_in_namespace = match (namespaces, pod.namespace_labels) {
            (None, _) => pod.namespace == self.namespace,
            (Some(selector), Some(labels)) => selector.matches(labels),
            // A namespace whose labels are not known yet must not pass for one that lacks a label.
            (Some(selector), None) => selector.0.is_empty(),
        };
        is_in_namespace && pods.matches(pod.labels)
    }
}

fn blocks(allowed: &PolicyRule) -> Vec<IpNet> {
    let of_peer = |peer: &Peer| match peer {
        Peer::Block { range, except } => subtract(range.trunc(), except),
        Peer::Pods { .. } => Vec::new(),
    };
    allowed.peers.iter().flat_map(of_peer).collect()
}
