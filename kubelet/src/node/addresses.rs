//! Chooses the node's address: `--node-ip`, else what its name resolves to, else that of the default route.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use super::machine;
use crate::config::Config;

/// A box that boots offline must not wait for a name server.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
/// Interfaces of pod networks, whose addresses are not the node's.
const POD_INTERFACES: [&str; 7] = ["coracle", "cni", "flannel", "cali", "cilium", "kube-", "docker"];

#[derive(Default, PartialEq)]
struct Host {
    addresses: Vec<(String, IpAddr)>,
    /// Interfaces that have a default route, best first, each with whether the route is IPv6.
    default_routes: Vec<(String, bool)>,
}

/// Remembers its choice until the host's addresses or routes change.
#[derive(Default)]
pub struct Chooser(Option<(Host, IpAddr)>);

impl Chooser {
    pub async fn choose(&mut self, config: &Config) -> Vec<IpAddr> {
        if config.node_ips.first().is_some_and(|ip| !ip.is_unspecified()) {
            return config.node_ips.clone();
        }
        if let Ok(ip) = config.node_name.parse() {
            return vec![ip];
        }
        let host = Host::read();
        if let Some((_, ip)) = self.0.as_ref().filter(|(before, _)| *before == host) {
            return vec![*ip];
        }
        let lookup =
            tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((config.node_name.as_str(), 0))).await;
        let named: Vec<_> = lookup.into_iter().flatten().flatten().map(|socket| socket.ip()).collect();
        let ip = host.pick(&named, config.node_ips.first().is_some_and(IpAddr::is_ipv6));
        self.0 = Some((host, ip));
        vec![ip]
    }
}

impl Host {
    fn read() -> Self {
        let address = |entry: nix::ifaddrs::InterfaceAddress| {
            let socket = entry.address?;
            let v4 = socket.as_sockaddr_in().map(|v4| v4.ip()).filter(|ip| !ip.is_link_local()).map(IpAddr::V4);
            let v6 =
                socket.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6);
            Some((entry.interface_name, v4.or(v6).filter(|ip| !ip.is_loopback())?))
        };
        Self {
            addresses: nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(address).collect(),
            default_routes: default_routes(&machine::text("/proc/net/route"), &machine::text("/proc/net/ipv6_route")),
        }
    }

    fn pick(&self, named: &[IpAddr], prefer_v6: bool) -> IpAddr {
        let rank = |(interface, ip): &&(String, IpAddr)| {
            let route = self.default_routes.iter().position(|(by, v6)| by == interface && *v6 == ip.is_ipv6());
            let of_pods = POD_INTERFACES.iter().any(|prefix| interface.starts_with(prefix));
            (!named.contains(ip), route.is_none(), of_pods, ip.is_ipv6() != prefer_v6, route)
        };
        self.addresses.iter().min_by_key(rank).map_or(Ipv4Addr::LOCALHOST.into(), |(_, ip)| *ip)
    }
}

fn default_routes(v4: &str, v6: &str) -> Vec<(String, bool)> {
    let mut routes = Vec::new();
    for words in v4.lines().chain(v6.lines()).map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        match words[..] {
            [interface, "00000000", _, _, _, _, metric, "00000000", _, _, _] => {
                routes.push((metric.parse().ok(), interface, false));
            }
            [_, "00", _, _, _, metric, _, _, _, interface] if interface != "lo" => {
                routes.push((u32::from_str_radix(metric, 16).ok(), interface, true));
            }
            _ => {}
        }
    }
    routes.sort();
    routes.into_iter().map(|(_, interface, v6)| (interface.to_owned(), v6)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_beats_the_default_route_which_beats_any_address() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let addresses = [
            ("cni0", "10.244.0.1"),
            ("eth1", "10.1.0.2"),
            ("wwan0", "10.2.0.2"),
            ("eth0", "fd00::2"),
            ("eth0", "10.0.0.2"),
        ];
        let v4 = "wwan0 00000000 0100020A 0003 0 0 700 00000000 0 0 0\neth0 00000000 0100000A 0003 0 0 100 00000000 0 0 0\n\
                  eth1 0000010A 00000000 0001 0 0 0 00FFFFFF 0 0 0";
        let mut host = Host {
            addresses: addresses.map(|(name, address)| (name.to_owned(), ip(address))).into(),
            default_routes: default_routes(v4, "0 00 0 00 0 00000400 1 0 3 eth0\n0 00 0 00 0 ffffffff 1 0 3 lo"),
        };
        assert_eq!(host.pick(&[ip("127.0.1.1"), ip("10.1.0.2")], false), ip("10.1.0.2"));
        assert_eq!((host.pick(&[ip("127.0.1.1")], false), host.pick(&[], true)), (ip("10.0.0.2"), ip("fd00::2")));
        host.default_routes.clear();
        assert_eq!((host.pick(&[], false), Host::default().pick(&[], false)), (ip("10.1.0.2"), ip("127.0.0.1")));
    }
}
