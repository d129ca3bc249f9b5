//! Which pod has which address and host ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use coracle_base::id::SandboxId;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::pod::{PodNetwork, PortMapping};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lease {
    /// As `namespace/name`, for messages.
    pub pod: String,
    /// Each with the length of its subnet.
    pub addresses: Vec<IpNet>,
    pub ports: Vec<PortMapping>,
    /// Where the pod's network namespace is pinned. A record of release 0.1 does not say.
    #[serde(default)]
    pub netns: Option<PathBuf>,
}

pub struct Leases {
    by_sandbox: BTreeMap<SandboxId, Lease>,
    /// Sandboxes on their way out: they hold their addresses, and no longer their ports.
    leaving: BTreeSet<SandboxId>,
    /// Addresses are given in turn, so that a new pod does not get traffic meant for the last one.
    next_offset: u128,
}

/// The address `offset` places into `subnet`.
fn nth(subnet: IpNet, offset: u128) -> IpNet {
    let address = match subnet.network() {
        IpAddr::V4(start) => Ipv4Addr::from_bits(start.to_bits() | offset as u32).into(),
        IpAddr::V6(start) => Ipv6Addr::from_bits(start.to_bits() | offset).into(),
    };
    IpNet::new_assert(address, subnet.prefix_len())
}

/// The bridge's address in `subnet`.
pub fn gateway(subnet: IpNet) -> IpNet {
    nth(subnet, 1)
}

impl Leases {
    pub fn new(by_sandbox: BTreeMap<SandboxId, Lease>) -> Self {
        Self { by_sandbox, leaving: BTreeSet::new(), next_offset: 0 }
    }

    pub fn active(&self) -> Vec<Lease> {
        self.by_sandbox.iter().filter(|(id, _)| !self.leaving.contains(*id)).map(|(_, lease)| lease.clone()).collect()
    }

    pub fn namespaces(&self) -> Vec<(SandboxId, PathBuf)> {
        self.by_sandbox.iter().filter_map(|(id, lease)| Some((id.clone(), lease.netns.clone()?))).collect()
    }

    pub fn outside(&self, subnets: &[IpNet]) -> Vec<SandboxId> {
        let is_outside = |lease: &Lease| lease.addresses.iter().any(|address| !subnets.contains(&address.trunc()));
        self.by_sandbox.iter().filter(|(_, lease)| is_outside(lease)).map(|(id, _)| id.clone()).collect()
    }

    pub fn reserve(&mut self, pod: &PodNetwork, subnets: &[IpNet]) -> Result<Lease, Error> {
        let mut asked = BTreeMap::<u16, Vec<&PortMapping>>::new();
        pod.published_ports().for_each(|port| asked.entry(port.host_port).or_default().push(port));
        let collides =
            |held: &&PortMapping| asked.get(&held.host_port).into_iter().flatten().any(|port| held.collides(port));
        for lease in self.active() {
            if let Some(held) = lease.ports.iter().find(collides) {
                return Err(Error::PortTaken { port: held.host_port, pod: lease.pod });
            }
        }
        let taken: BTreeSet<_> = self.by_sandbox.values().flat_map(|lease| &lease.addresses).map(IpNet::addr).collect();
        let free = |subnet: &IpNet| {
            // The first two addresses and the last are the network's, the gateway's and broadcast.
            let room = (1u128 << (subnet.max_prefix_len() - subnet.prefix_len()).min(32)).saturating_sub(3);
            let mut candidates = (0..room).map(|step| nth(*subnet, 2 + (self.next_offset + step) % room));
            candidates.find(|address| !taken.contains(&address.addr())).ok_or(Error::SubnetFull(*subnet))
        };
        let lease = Lease {
            pod: format!("{}/{}", pod.namespace, pod.name),
            addresses: subnets.iter().map(free).collect::<Result<_, _>>()?,
            ports: pod.published_ports().copied().collect(),
            netns: Some(pod.netns.clone()),
        };
        self.next_offset += 1;
        self.by_sandbox.insert(pod.id.clone(), lease.clone());
        Ok(lease)
    }

    pub fn withdraw_ports(&mut self, id: &SandboxId) -> Option<Lease> {
        let lease = self.by_sandbox.get(id)?.clone();
        self.leaving.insert(id.clone());
        Some(lease)
    }

    pub fn remove(&mut self, id: &SandboxId) {
        self.by_sandbox.remove(id);
        self.leaving.remove(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::Protocol;

    #[test]
    fn no_address_is_given_twice_and_none_is_lost() {
        let subnets = ["10.0.0.8/29".parse().unwrap(), "fd00::/64".parse().unwrap()];
        let mut leases = Leases::new(BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let id = SandboxId::from(random.u8(..8).to_string());
            if leases.withdraw_ports(&id).is_some() {
                leases.remove(&id);
                continue;
            }
            let full = leases.active().len() == 5;
            assert_eq!(leases.reserve(&PodNetwork { id, ..<_>::default() }, &subnets).is_err(), full);
            let held: BTreeSet<_> =
                leases.active().iter().flat_map(|lease| &lease.addresses).map(IpNet::addr).collect();
            assert_eq!(held.len(), leases.active().len() * 2);
            assert!(held.iter().all(|ip| !matches!(ip, IpAddr::V4(ip) if !(10..=14).contains(&ip.octets()[3]))));
        }
    }

    #[test]
    fn a_host_port_is_shared_only_across_addresses_or_protocols() {
        let mut leases = Leases::new(BTreeMap::new());
        let mut reserve = |protocol, ip: &str| {
            let ports = vec![PortMapping { protocol, host_port: 80, container_port: 80, host_ip: ip.parse().ok() }];
            leases.reserve(&PodNetwork { id: format!("{protocol:?}{ip}").into(), ports, ..<_>::default() }, &[]).is_ok()
        };
        let tries =
            [(Protocol::Tcp, "10.0.0.1"), (Protocol::Tcp, "10.0.0.2"), (Protocol::Udp, ""), (Protocol::Tcp, "0.0.0.0")];
        assert_eq!(tries.map(|(protocol, ip)| reserve(protocol, ip)), [true, true, true, false]);
    }
}
