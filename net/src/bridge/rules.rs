//! The table that follows from the leases. No I/O.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::leases::Lease;
use super::links::BRIDGE;
use super::other_nodes::OtherNodes;
use crate::netfilter::{ChainType, Family, Field, Hook, Rule, Set, Table, Value};

pub const TABLE: &str = "coracle";
const HOST_PORTS_CHAIN: &str = "host-ports";
/// Services mark the packets that they will masquerade themselves, here as with kube-proxy.
const SERVICE_MASQUERADE_MARK: u32 = 0x4000;
/// On a connection's first packet, from its host port until it leaves.
const HOST_PORT_MARK: u32 = 0x1000;
const LOOPBACK: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::LOCALHOST), 8);
const MULTICAST: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8),
];

/// The host ports of one family. A packet finds its own by one look-up, however many there are.
struct HostPorts {
    /// Those that name one address of the host.
    on_one_address: Set,
    on_every_address: Set,
}

impl HostPorts {
    fn of(leases: &[Lease], family: Family, suffix: &str) -> Self {
        let address = Field::Destination(family);
        let key = [address, Field::Protocol, Field::DestinationPort];
        let target = [address, Field::DestinationPort];
        let mut on_one_address = Set::map(format!("address-ports-{suffix}"), &key, &target);
        let mut on_every_address = Set::map(format!("ports-{suffix}"), &key[1..], &target);
        for lease in leases {
            for pod in lease.addresses.iter().map(IpNet::addr).filter(|pod| Family::of(*pod) == family) {
                for port in lease.ports.iter().filter(|port| port.host_ip.is_none_or(|ip| Family::of(ip) == family)) {
                    let protocol = Value::Protocol(port.protocol as u8);
                    let host_port = Value::Port(port.host_port);
                    let target = [Value::Address(pod), Value::Port(port.container_port)];
                    match port.host_ip.filter(|ip| !ip.is_unspecified()) {
                        Some(ip) => on_one_address.insert(&[Value::Address(ip), protocol, host_port], &target),
                        None => on_every_address.insert(&[protocol, host_port], &target),
                    }
                }
            }
        }
        Self { on_one_address, on_every_address }
    }
}

pub fn table(leases: &[Lease], no_masquerade: &[IpNet], other_nodes: &OtherNodes) -> Table {
    let rule = Rule::default;
    let subnets: BTreeSet<_> = leases.iter().flat_map(|lease| &lease.addresses).map(IpNet::trunc).collect();
    let mut table = Table::new(TABLE);
    // The kernel cannot route ::1 off the host, so that address is left to the host's own listeners.
    let mut host_ports = vec![rule().destination(IpAddr::from(Ipv6Addr::LOCALHOST).into()).accept()];
    // Whoever set the mark must clear it, or else the tunnel's own packet would be masqueraded too.
    let mut outgoing = vec![rule().marked(SERVICE_MASQUERADE_MARK).accept()];
    for (family, suffix) in [(Family::Ipv4, "v4"), (Family::Ipv6, "v6")] {
        let HostPorts { on_one_address, on_every_address } = HostPorts::of(leases, family, suffix);
        let maps = [&on_one_address, &on_every_address].into_iter().filter(|map| !map.is_empty());
        host_ports.extend(maps.map(|map| rule().family(family).dnat(family, map)));
        [on_one_address, on_every_address].into_iter().for_each(|set| table.add_set(set));
    }
    if leases.iter().any(|lease| !lease.ports.is_empty()) {
        let unmark = |rule: Rule| rule.marked(HOST_PORT_MARK).mark(HOST_PORT_MARK, false);
        host_ports.insert(1, rule().mark(HOST_PORT_MARK, true));
        host_ports.push(unmark(rule()));
        // Answers to a neighbour or to 127.0.0.1 must come back through the host to be translated.
        outgoing.extend(subnets.iter().chain([&LOOPBACK]).map(|near| unmark(rule().source(*near)).masquerade()));
        outgoing.push(unmark(rule()));
    }
    outgoing.extend(other_nodes.masquerade_rules(&mut table));
    other_nodes.guard_tunnel(&mut table);
    let unmasqueraded = subnets.iter().chain(no_masquerade).chain(&MULTICAST);
    outgoing.extend(unmasqueraded.map(|range| rule().destination(*range).accept()));
    outgoing.extend(subnets.iter().map(|subnet| rule().source(*subnet).masquerade()));
    // route_localnet would otherwise open the host's loopback services to pods.
    let guard = [rule().arrives_on(BRIDGE).destination(LOOPBACK), rule().arrives_on(BRIDGE).source(LOOPBACK)];

    let nat = |number, priority| Some(Hook { chain_type: ChainType::Nat, number, priority });
    let raw = Hook { chain_type: ChainType::Filter, number: libc::NF_INET_PRE_ROUTING, priority: libc::NF_IP_PRI_RAW };
    let to_host_ports = || vec![rule().for_this_host().jump(HOST_PORTS_CHAIN)];
    table.add_chain(HOST_PORTS_CHAIN, None, host_ports);
    table.add_chain("guard", Some(raw), guard.map(Rule::drop).into());
    table.add_chain("prerouting", nat(libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_NAT_DST), to_host_ports());
    table.add_chain("output", nat(libc::NF_INET_LOCAL_OUT, libc::NF_IP_PRI_NAT_DST), to_host_ports());
    table.add_chain("postrouting", nat(libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC), outgoing);
    table
}
