//! What a network needs to know of a pod.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use coracle_base::id::{PodUid, SandboxId};
use serde::{Deserialize, Serialize};

/// The name of a pod's link, inside its namespace.
pub const INTERFACE: &str = "eth0";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PodNetwork {
    /// The sandbox's ID: letters, digits, `-` and `_`.
    pub id: SandboxId,
    pub name: String,
    pub namespace: String,
    pub uid: PodUid,
    /// Where the network namespace is pinned.
    pub netns: PathBuf,
    pub ports: Vec<PortMapping>,
    /// For the policies alone, so they are not stored.
    #[serde(skip)]
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub dns: Dns,
    pub cgroup: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortMapping {
    pub protocol: Protocol,
    /// Zero for a port that is not published.
    pub host_port: u16,
    pub container_port: u16,
    /// None for every address of the host.
    pub host_ip: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl std::fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

impl PodNetwork {
    pub(crate) fn published_ports(&self) -> impl Iterator<Item = &PortMapping> {
        self.ports.iter().filter(|port| port.host_port != 0)
    }
}

impl PortMapping {
    pub(crate) fn collides(&self, other: &Self) -> bool {
        let shared = match (self.host_ip, other.host_ip) {
            (Some(a), Some(b)) => a.is_ipv4() == b.is_ipv4() && (a == b || a.is_unspecified() || b.is_unspecified()),
            _ => true,
        };
        shared && (self.protocol, self.host_port) == (other.protocol, other.host_port)
    }
}
