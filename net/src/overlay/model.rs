//! The nodes of a cluster, as far as the way to their pods goes.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// flannel's defaults, which its annotations assume.
pub const VXLAN_ID: u32 = 1;
pub const VXLAN_PORT: u16 = 8472;
const WIREGUARD_PORT: u16 = 51820;
const WIREGUARD_PORT_V6: u16 = 51821;

pub type Mac = [u8; 6];
pub type Key = [u8; 32];

/// How packets travel between nodes. Every node of a cluster must use the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    Vxlan,
    HostGw,
    /// The alias is k3s's name for it.
    #[serde(alias = "wireguard-native")]
    Wireguard,
}

impl Backend {
    pub const ALL: [Self; 3] = [Self::Vxlan, Self::HostGw, Self::Wireguard];

    pub fn name(self) -> &'static str {
        match self {
            Self::Vxlan => "vxlan",
            Self::HostGw => "host-gw",
            Self::Wireguard => "wireguard",
        }
    }

    /// The tunnel's device for the family of `address`.
    pub fn device(self, address: IpAddr) -> Option<&'static str> {
        match (self, address) {
            (Self::HostGw, _) => None,
            (Self::Vxlan, IpAddr::V4(_)) => Some("flannel.1"),
            (Self::Vxlan, IpAddr::V6(_)) => Some("flannel-v6.1"),
            (Self::Wireguard, IpAddr::V4(_)) => Some("flannel-wg"),
            (Self::Wireguard, IpAddr::V6(_)) => Some("flannel-wg-v6"),
        }
    }

    pub(super) fn devices(self, subnets: &[IpNet]) -> Vec<&'static str> {
        subnets.iter().filter_map(|subnet| self.device(subnet.addr())).collect()
    }

    /// The tunnel's UDP port for the family of `address`.
    pub fn port(self, address: IpAddr) -> Option<u16> {
        match (self, address) {
            (Self::HostGw, _) => None,
            (Self::Vxlan, _) => Some(VXLAN_PORT),
            (Self::Wireguard, IpAddr::V4(_)) => Some(WIREGUARD_PORT),
            (Self::Wireguard, IpAddr::V6(_)) => Some(WIREGUARD_PORT_V6),
        }
    }

    /// The bytes that the tunnel adds to each packet.
    pub(super) fn overhead(self, address: IpAddr) -> u32 {
        match (self, address) {
            (Self::HostGw, _) => 0,
            (Self::Vxlan, IpAddr::V4(_)) => 50,
            (Self::Vxlan, IpAddr::V6(_)) => 70,
            (Self::Wireguard, _) => 80,
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// What a backend must know of a node, beside its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tunnel {
    Vxlan { mac: Mac },
    HostGw,
    Wireguard { key: Key, port: u16 },
}

impl Tunnel {
    pub fn backend(self) -> Backend {
        match self {
            Self::Vxlan { .. } => Backend::Vxlan,
            Self::HostGw => Backend::HostGw,
            Self::Wireguard { .. } => Backend::Wireguard,
        }
    }
}

/// Where a node takes the packets for its pods of one family.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub tunnel: Tunnel,
}

/// Another node, in one family.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub subnet: IpNet,
    pub endpoint: Endpoint,
    /// A node with several addresses may send from these too.
    pub other_addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    /// This node's pod ranges, at most one of each family.
    pub subnets: Vec<IpNet>,
    /// The addresses by which the cluster knows this node, best first. They choose the uplink.
    pub addresses: Vec<IpAddr>,
    pub peers: Vec<Peer>,
}

pub fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}
