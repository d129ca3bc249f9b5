//! Warns of what will not work between this box and the rest of the cluster.
//!
//! No server tells a client from which address it sees it, so NAT is inferred from the two ends' addresses.

use std::net::IpAddr;

use coracle_net::overlay::Backend;
use ipnet::IpNet;
use serde_json::Value;

use super::contact::{items, text};
use super::{Applicant, Progress};
use crate::api::Address;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    SameLink,
    /// From a public address.
    Routed,
    /// Between private networks, where a router may or may not translate.
    MaybeNat,
    Nat,
}

fn is_private(ip: IpAddr) -> bool {
    match ip {
        // Carriers translate 100.64.0.0/10.
        IpAddr::V4(ip) => ip.is_private() || (ip.octets()[0] == 100 && ip.octets()[1] & 0xc0 == 64),
        IpAddr::V6(ip) => ip.is_unique_local(),
    }
}

fn path(own: IpAddr, links: &[IpNet], server: &[IpAddr]) -> Path {
    if server.iter().any(|ip| links.iter().any(|link| link.contains(ip))) {
        Path::SameLink
    } else if !is_private(own) {
        Path::Routed
    } else if server.is_empty() || server.iter().copied().any(is_private) {
        Path::MaybeNat
    } else {
        Path::Nat
    }
}

fn path_warnings(path: Path, backend: Option<Backend>, has_tunnel: bool) -> Vec<String> {
    let premise = match path {
        Path::Routed if backend == Some(Backend::HostGw) => "This box is not on the server's link, so",
        Path::SameLink | Path::Routed => return Vec::new(),
        Path::MaybeNat => {
            "This box has a private address, and a router lies between it and the server. If that does NAT,"
        }
        Path::Nat => "This box is behind NAT, so",
    };
    let cut_off = |name: &str, limit: &str| {
        format!(
            "{premise} its pods will not reach those of other nodes: the cluster's {name} backend {limit}. The \
             wireguard backend or a VPN can."
        )
    };
    let pods = match backend {
        Some(Backend::Vxlan) => Some(cut_off("vxlan", "cannot cross NAT")),
        Some(Backend::HostGw) => Some(cut_off("host-gw", "cannot cross NAT or any other router")),
        Some(Backend::Wireguard) | None => None,
    };
    let streams = (!has_tunnel && path != Path::Routed)
        .then(|| format!("{premise} `kubectl logs` and `exec` will not reach it without --konnectivity."));
    pods.into_iter().chain(streams).collect()
}

fn address_warnings(applicant: &Applicant, nodes: &[Value]) -> Vec<String> {
    let mut warnings = Vec::new();
    for node in nodes.iter().filter(|node| node["metadata"]["name"] != applicant.node.name) {
        let theirs = items(&node["status"]["addresses"]).iter().flat_map(|entry| text(&entry["address"]).parse());
        if let Some(shared) = theirs.into_iter().find(|ip: &IpAddr| applicant.addresses.contains(ip)) {
            warnings.push(format!(
                "Node {} has the same address, {shared}. The API server finds a node by its address, so `kubectl \
                 logs` and `exec` will reach only one of the two. Give this box an address of its own, and name it \
                 with --node-ip.",
                text(&node["metadata"]["name"])
            ));
        }
    }
    warnings
}

pub async fn warn(
    server: &Address,
    applicant: &Applicant,
    backend: Option<Backend>,
    has_tunnel: bool,
    nodes: &[Value],
    progress: &dyn Progress,
) {
    // Behind a proxy, the name may not resolve here.
    let resolved = tokio::net::lookup_host((server.host(), server.port())).await;
    let resolved: Vec<_> = resolved.into_iter().flatten().map(|socket| socket.ip()).collect();
    let path = applicant.addresses.first().map_or(Path::MaybeNat, |own| path(*own, &applicant.links, &resolved));
    for warning in path_warnings(path, backend, has_tunnel).into_iter().chain(address_warnings(applicant, nodes)) {
        progress.warn(&warning);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nat_is_inferred_from_the_two_addresses() {
        for (own, server, expected) in [
            ("192.168.1.5/24", "192.168.1.1", Path::SameLink),
            ("192.168.1.5/24", "10.0.0.1", Path::MaybeNat),
            ("192.168.1.5/24", "203.0.113.1", Path::Nat),
            ("100.70.0.5/32", "203.0.113.1", Path::Nat),
            ("198.51.100.5/24", "203.0.113.1", Path::Routed),
        ] {
            let link: IpNet = own.parse().unwrap();
            assert_eq!(path(link.addr(), &[link], &[server.parse().unwrap()]), expected, "{own} to {server}");
        }
    }

    #[test]
    fn only_wireguard_with_a_tunnel_is_quiet_behind_nat() {
        let count = |path, backend, has_tunnel| path_warnings(path, Some(backend), has_tunnel).len();
        assert_eq!([count(Path::Nat, Backend::Vxlan, false), count(Path::Nat, Backend::Vxlan, true)], [2, 1]);
        assert_eq!([count(Path::Nat, Backend::Wireguard, true), count(Path::SameLink, Backend::HostGw, false)], [0, 0]);
        assert_eq!([count(Path::Routed, Backend::HostGw, false), count(Path::Routed, Backend::Vxlan, false)], [1, 0]);
    }
}
