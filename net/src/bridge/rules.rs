//! The rules that follow from the leases. No I/O.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::nftables::{Hook, Rule, Table};
use super::{BRIDGE, Lease};

const LOOPBACK: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::LOCALHOST), 8);
const MULTICAST: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8),
];

pub fn table(leases: &[Lease], no_masquerade: &[IpNet]) -> Table {
    let rule = Rule::default;
    // The kernel cannot route ::1 off the host, so that address is left to the host's own listeners.
    let mut host_ports = vec![rule().destination(IpAddr::from(Ipv6Addr::LOCALHOST).into()).accept()];
    let mut outgoing = Vec::new();
    for lease in leases.iter().filter(|lease| !lease.ports.is_empty()) {
        for address in &lease.addresses {
            let pod = address.addr();
            for port in lease.ports.iter().filter(|port| port.host_ip.is_none_or(|ip| ip.is_ipv4() == pod.is_ipv4())) {
                let to_host = match port.host_ip.filter(|ip| !ip.is_unspecified()) {
                    Some(ip) => rule().destination(ip.into()),
                    None => rule().family_of(pod),
                };
                host_ports.push(to_host.port(port.protocol, port.host_port).redirect(pod, port.container_port));
            }
            // Answers to a neighbour or to 127.0.0.1 must come back through the host to be translated.
            for near in [Some(*address), pod.is_ipv4().then_some(LOOPBACK)].into_iter().flatten() {
                outgoing.push(rule().source(near).destination(pod.into()).was_redirected().masquerade());
            }
        }
    }
    let subnets: BTreeSet<_> = leases.iter().flat_map(|lease| &lease.addresses).map(IpNet::trunc).collect();
    outgoing
        .extend(subnets.iter().chain(no_masquerade).chain(&MULTICAST).map(|range| rule().destination(*range).accept()));
    outgoing.extend(subnets.iter().map(|subnet| rule().source(*subnet).masquerade()));
    // route_localnet would otherwise open the host's loopback services to pods.
    let guard = [rule().arrives_on(BRIDGE).destination(LOOPBACK), rule().arrives_on(BRIDGE).source(LOOPBACK)];

    let mut table = Table::default();
    let to_host_ports = || vec![rule().for_this_host().jump("host-ports")];
    table.chain("host-ports", None, host_ports);
    table.chain("guard", Some(Hook("filter", libc::NF_INET_PRE_ROUTING, -300)), guard.map(Rule::discard).into());
    table.chain("prerouting", Some(Hook("nat", libc::NF_INET_PRE_ROUTING, -100)), to_host_ports());
    table.chain("output", Some(Hook("nat", libc::NF_INET_LOCAL_OUT, -100)), to_host_ports());
    table.chain("postrouting", Some(Hook("nat", libc::NF_INET_POST_ROUTING, 100)), outgoing);
    table
}
