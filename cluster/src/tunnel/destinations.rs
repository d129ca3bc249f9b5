//! What a tunnel may dial: the node's own port, and what the operator has allowed.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::identity::NodeNames;

/// A range or an address with all its ports, or an address with one port.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Allowed {
    pub(super) range: IpNet,
    port: Option<u16>,
}

impl TryFrom<String> for Allowed {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        if let Ok(socket) = text.parse::<SocketAddr>() {
            return Ok(Self { range: socket.ip().into(), port: Some(socket.port()) });
        }
        let range = text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(Into::into));
        Ok(Self { range: range.with_context(|| format!("{text:?} is no range, address or ADDRESS:PORT"))?, port: None })
    }
}

impl From<Allowed> for String {
    fn from(Allowed { range, port }: Allowed) -> Self {
        port.map_or_else(|| range.to_string(), |port| SocketAddr::new(range.addr(), port).to_string())
    }
}

#[derive(Clone)]
pub struct Destinations {
    /// Where the node's HTTPS port listens.
    pub own: SocketAddr,
    pub names: watch::Receiver<NodeNames>,
    pub allowed: Vec<Allowed>,
}

impl Destinations {
    /// Where a request for `address` leads, if anywhere. No name is looked up, so none can lead elsewhere.
    pub(super) fn resolve(&self, network: &str, address: &str) -> Option<SocketAddr> {
        let (host, port) = address.rsplit_once(':').filter(|_| network == "tcp")?;
        let host = host.trim_matches(['[', ']']);
        let port: u16 = port.parse().ok()?;
        let ip = host.parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
        let names = self.names.borrow();
        let is_node = ip.is_some_and(|ip| ip.is_loopback()) || host == names.name || names.host_names.contains(host);
        if is_node && port == self.own.port() {
            let listens_everywhere = self.own.ip().is_unspecified();
            return Some(if listens_everywhere { (Ipv4Addr::LOCALHOST, port).into() } else { self.own });
        }
        let ip = ip?;
        let allows = |allowed: &Allowed| allowed.range.contains(&ip) && allowed.port.is_none_or(|only| only == port);
        self.allowed.iter().any(allows).then_some((ip, port).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(allowed: &[&str], address: &str) -> Option<String> {
        let names = NodeNames { name: "edge".into(), host_names: ["192.168.1.5".into()].into(), registered: true };
        let destinations = Destinations {
            own: "0.0.0.0:10250".parse().unwrap(),
            names: watch::channel(names).1,
            allowed: allowed.iter().map(|text| Allowed::try_from(text.to_string()).unwrap()).collect(),
        };
        assert_eq!(destinations.resolve("udp", address), None);
        destinations.resolve("tcp", address).map(|socket| socket.to_string())
    }

    #[test]
    fn by_default_only_the_nodes_own_port_is_reached() {
        for own in ["127.0.0.1:10250", "[::1]:10250", "edge:10250", "192.168.1.5:10250"] {
            assert_eq!(resolve(&[], own).as_deref(), Some("127.0.0.1:10250"), "{own}");
        }
        for other in ["127.0.0.1:22", "192.168.1.5:10248", "192.168.1.1:10250", "other:10250", "edge", ":10250", ""] {
            assert_eq!(resolve(&[], other), None, "{other}");
        }
    }

    #[test]
    fn an_operator_allows_ranges_and_single_ports() {
        let allowed = ["10.42.0.0/16", "192.168.1.5:9100"];
        let asked = ["10.42.3.4:443", "192.168.1.5:9100", "192.168.1.5:22", "edge:9100", "10.43.0.1:443"];
        assert_eq!(asked.map(|address| resolve(&allowed, address).is_some()), [true, true, false, false, false]);
        assert!(Allowed::try_from("everything".to_owned()).is_err());
    }
}
