//! The device, peers and routes of one address family.

use ipnet::IpNet;
use rtnetlink::Handle;

use super::device::Device;
use super::host::Host;
use super::model::{Backend, Endpoint, Peer, Tunnel};
use super::plan::Uplink;
use super::saved::Saved;
use super::{routes, vxlan, wireguard};
use crate::error::{Context, Error, blocking};

pub struct Family<'a> {
    pub backend: Backend,
    pub subnet: IpNet,
    pub uplink: Uplink,
    pub peers: Vec<&'a Peer>,
}

impl Family<'_> {
    /// Returns what peers must know of this node.
    pub async fn correct(
        &self,
        netlink: &Handle,
        host: &Host,
        saved: &Saved,
        complaints: &mut Vec<String>,
    ) -> Result<Endpoint, Error> {
        let Self { backend, subnet, uplink, peers } = self;
        let mut device = None;
        let mut tunnel = Tunnel::HostGw;
        if let Some((name, port)) = backend.device(subnet.addr()).zip(backend.port(subnet.addr())) {
            // Peers know the address of a device that flannel has left behind.
            let mac = host.link_named(name).and_then(|link| link.mac[..].try_into().ok()).unwrap_or(saved.mac);
            let index = Device { backend: *backend, name, subnet: *subnet, uplink, mac }.ensure(netlink, host).await?;
            device = Some(index);
            let configured = if *backend == Backend::Vxlan {
                vxlan::set_peers(netlink, index, peers).await.map(|()| Tunnel::Vxlan { mac })
            } else {
                let settings = wireguard::Settings {
                    device: index,
                    private_key: saved.private_key,
                    port,
                    peers: peers.iter().copied().cloned().collect(),
                    previous: saved.topology.peers.clone(),
                };
                blocking(move || wireguard::configure(&settings)).await.map(|key| Tunnel::Wireguard { key, port })
            };
            tunnel = configured.context(format!("set the peers of {name}"))?;
        }
        complaints
            .extend(routes::set_peers(netlink, host, *subnet, device, peers).await.context("correct the routes")?);
        Ok(Endpoint { address: uplink.address, tunnel })
    }
}
