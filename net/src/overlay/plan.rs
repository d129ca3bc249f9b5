//! Which link carries the tunnel, and which peers get a route. No I/O.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::host::{Host, Link, Route};
use super::model::{Backend, Peer, Topology, Tunnel, overlap};

/// The kernel turns IPv6 off on a link with less.
const LEAST_MTU_V6: u32 = 1280;
const LEAST_MTU_V4: u32 = 576;
const ETHERNET_MTU: u32 = 1500;
/// The most that a veth pair takes.
const LARGEST_MTU: u32 = 65535;

/// The way out for one family.
#[derive(Debug, PartialEq)]
pub struct Uplink {
    pub name: String,
    pub index: u32,
    pub address: IpAddr,
    /// The largest packet of a pod that fits.
    pub pod_mtu: u32,
}

/// Prefers an address of the node, then another one on the same link, then one on the link that was used `last`.
///
/// No other link will do: if a VPN that carried the node's address goes down, its traffic must not move to the WAN.
pub fn uplink(backend: Backend, subnet: IpNet, host: &Host, node: &[IpAddr], last: Option<&str>) -> Option<Uplink> {
    let rank_of = |ip: IpAddr| node.iter().position(|other| *other == ip);
    let node_links: Vec<_> =
        host.addresses.iter().filter(|address| rank_of(address.net.addr()).is_some()).map(|it| it.link).collect();
    let (address, link) = host
        .own_addresses()
        .filter(|(address, _)| address.net.addr().is_ipv4() == subnet.addr().is_ipv4())
        .filter(|(_, link)| node_links.contains(&link.index) || last == Some(&link.name))
        .min_by_key(|(address, link)| {
            let rank = rank_of(address.net.addr()).unwrap_or(usize::MAX);
            (rank, !node_links.contains(&link.index), !address.is_lasting)
        })?;
    // An address on the loopback device is reached through some other link.
    let mtu = if link.name == "lo" { ETHERNET_MTU } else { link.mtu };
    let least = if subnet.addr().is_ipv4() { LEAST_MTU_V4 } else { LEAST_MTU_V6 };
    let pod_mtu = mtu.saturating_sub(backend.overhead(subnet.addr())).clamp(least, LARGEST_MTU);
    Some(Uplink { name: link.name.clone(), index: link.index, address: address.net.addr(), pod_mtu })
}

/// One MTU serves both families of a pod.
pub fn pod_mtu(uplinks: &[Uplink], subnets: &[IpNet]) -> Option<u32> {
    let smallest = uplinks.iter().map(|uplink| uplink.pod_mtu).min()?;
    Some(if subnets.iter().any(|subnet| subnet.addr().is_ipv6()) { smallest.max(LEAST_MTU_V6) } else { smallest })
}

/// The peers that can be given a route, and why each of the others cannot. Of two that clash, a `known` one wins.
pub fn peers(
    backend: Backend,
    topology: &Topology,
    known: &[Peer],
    cluster: &[IpNet],
    host: &Host,
) -> (Vec<Peer>, Vec<String>) {
    let own_addresses: Vec<_> = host.own_addresses().map(|(address, _)| address.net.addr()).collect();
    let mut gateways = BTreeSet::new();
    let mut tunnels = BTreeSet::new();
    let mut usable = Vec::new();
    let mut refusals = Vec::new();
    let is_foreign =
        |route: &&Route| !route.is_ours && !route.link.and_then(|it| host.link(it)).is_some_and(Link::is_of_pods);
    let foreign: Vec<_> = host.routes.iter().filter(is_foreign).collect();
    let known: BTreeSet<_> = known.iter().map(|peer| (&peer.name, peer.subnet, peer.endpoint.tunnel)).collect();
    let mut candidates = Vec::from_iter(&topology.peers);
    candidates.sort_by_key(|peer| !known.contains(&(&peer.name, peer.subnet, peer.endpoint.tunnel)));
    for peer in candidates {
        let Peer { name, subnet, endpoint, .. } = peer;
        let is_of_family = |range: &&IpNet| range.addr().is_ipv4() == subnet.addr().is_ipv4();
        let Some(own) = topology.subnets.iter().find(is_of_family) else { continue };
        let mut ranges = cluster.iter().filter(is_of_family).peekable();
        let tunnel = (subnet.addr().is_ipv4(), endpoint.tunnel);
        // flannel or an operator may have left a route that leads to this very node.
        let leads_elsewhere = |route: &&&Route| {
            !route.gateway.is_some_and(|ip| ip == endpoint.address || peer.other_addresses.contains(&ip))
        };
        let cause = if endpoint.tunnel.backend() != backend {
            format!("it uses {}, and this node {backend}", endpoint.tunnel.backend())
        } else if overlap(*own, *subnet) {
            format!("it overlaps this node's {own}")
        } else if ranges.peek().is_some() && !ranges.any(|range| range.contains(subnet)) {
            "it is outside network.clusterSubnets".to_owned()
        } else if let Some(ip) = own_addresses.iter().chain([&endpoint.address]).find(|ip| subnet.contains(*ip)) {
            format!("it holds {ip}, which is a node's address")
        } else if let Some(ip) = foreign.iter().filter_map(|route| route.gateway).find(|ip| subnet.contains(ip)) {
            format!("it holds {ip}, which is a gateway of this host")
        } else if foreign.iter().filter(leads_elsewhere).any(|route| route.destination == *subnet) {
            "this host already has another route to that range".to_owned()
        } else if gateways.contains(&subnet.network()) {
            "another node has the same range".to_owned()
        } else if endpoint.tunnel != Tunnel::HostGw && tunnels.contains(&tunnel) {
            "another node has the same MAC address or key, as after copying a disk".to_owned()
        } else {
            gateways.insert(subnet.network());
            tunnels.insert(tunnel);
            usable.push(peer.clone());
            continue;
        };
        refusals.push(format!("the pod range {subnet} of node {name} gets no route: {cause}"));
    }
    usable.sort_by_key(|peer| peer.subnet);
    (usable, refusals)
}

#[cfg(test)]
mod tests {
    use super::super::host::Address;
    use super::super::model::Endpoint;
    use super::*;

    fn host() -> Host {
        let links = [(1, "eth0", 1500), (2, "vpn0", 1280), (3, "flannel.1", 1450)];
        let addresses = [
            (1, "192.0.2.9/24", false),
            (1, "192.0.2.1/24", true),
            (1, "2001:db8::abcd/64", false),
            (1, "2001:db8::1/64", true),
            (2, "100.64.0.1/32", true),
            (2, "fd7a::1/128", true),
            (3, "10.244.0.0/32", true),
        ];
        Host {
            links: links.map(|(index, name, mtu)| Link { index, name: name.into(), mtu, ..<_>::default() }).into(),
            addresses: addresses
                .map(|(link, net, is_lasting)| Address { link, net: net.parse().unwrap(), is_lasting })
                .into(),
            routes: [("0.0.0.0/0", "10.1.1.1"), ("10.7.0.0/24", "100.64.0.9"), ("10.244.1.0/24", "10.9.0.2")]
                .map(|(to, via)| Route {
                    destination: to.parse().unwrap(),
                    gateway: via.parse().ok(),
                    link: Some(1),
                    is_ours: false,
                })
                .into(),
        }
    }

    #[test]
    fn the_uplink_is_the_link_of_the_nodes_address() {
        for (subnet, node, last, want) in [
            ("10.244.0.0/24", "192.0.2.9", None, Some(("192.0.2.9", 1450))),
            ("fd00::/64", "192.0.2.9", None, Some(("2001:db8::1", 1430))),
            ("10.244.0.0/24", "100.64.0.1", Some("eth0"), Some(("100.64.0.1", 1230))),
            ("fd00::/64", "100.64.0.1", Some("eth0"), Some(("fd7a::1", 1280))),
            ("10.244.0.0/24", "192.0.2.77", Some("eth0"), Some(("192.0.2.1", 1450))),
            ("10.244.0.0/24", "100.64.0.77", Some("vpn1"), None),
            ("10.244.0.0/24", "10.244.0.0", None, None),
        ] {
            let found = uplink(Backend::Vxlan, subnet.parse().unwrap(), &host(), &[node.parse().unwrap()], last);
            let want = want.map(|(address, mtu)| (address.parse().unwrap(), mtu));
            assert_eq!(found.map(|uplink| (uplink.address, uplink.pod_mtu)), want, "{subnet} {node}");
        }
    }

    #[test]
    fn a_peer_that_would_take_others_traffic_is_refused() {
        let peer = |subnet: &str, tunnel| Peer {
            name: "other".into(),
            subnet: subnet.parse().unwrap(),
            endpoint: Endpoint { address: "10.9.0.2".parse().unwrap(), tunnel },
            other_addresses: Vec::new(),
        };
        let vxlan = |number| Tunnel::Vxlan { mac: [number; 6] };
        let good = peer("10.244.1.0/24", vxlan(2));
        for (bad, cluster, cause) in [
            (peer("10.244.2.0/24", Tunnel::HostGw), None, "it uses host-gw"),
            (peer("0.0.0.0/1", vxlan(4)), None, "overlaps this node's"),
            (peer("10.245.0.0/24", vxlan(4)), Some("10.244.0.0/16"), "outside"),
            (peer("192.0.2.0/24", vxlan(4)), Some("fd00::/48"), "a node's address"),
            (peer("10.9.0.0/24", vxlan(4)), None, "holds 10.9.0.2"),
            (peer("10.1.1.0/28", vxlan(4)), None, "a gateway of this host"),
            (peer("10.7.0.0/24", vxlan(4)), None, "another route"),
            (peer("10.244.1.0/25", vxlan(4)), None, "the same range"),
            (peer("10.244.2.0/24", vxlan(2)), None, "the same MAC"),
        ] {
            let subnets = vec!["10.244.0.0/24".parse().unwrap()];
            let topology = Topology { subnets, peers: vec![bad, good.clone()], ..<_>::default() };
            let cluster = Vec::from_iter(cluster.map(|range: &str| range.parse().unwrap()));
            let (usable, refusals) = peers(Backend::Vxlan, &topology, std::slice::from_ref(&good), &cluster, &host());
            assert_eq!(usable, std::slice::from_ref(&good));
            assert!(refusals[0].contains(cause), "{refusals:?}");
        }
    }
}
