//! The tunnel's device. One that is already right is left alone, so that a restart loses no packet.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{InfoVxlan, LinkMessage};
use rtnetlink::{Handle, LinkUnspec, LinkVxlan, LinkWireguard};

use super::host::{Host, Link, OWNER};
use super::model::{Backend, Mac, VXLAN_ID};
use super::plan::Uplink;
use crate::bridge::links::{self, errno};
use crate::error::{Context, Error};

pub struct Device<'a> {
    pub backend: Backend,
    pub name: &'static str,
    pub subnet: IpNet,
    pub uplink: &'a Uplink,
    /// For VXLAN.
    pub mac: Mac,
}

impl Device<'_> {
    /// Returns its index.
    pub async fn ensure(&self, netlink: &Handle, host: &Host) -> Result<u32, Error> {
        let Self { backend, name, .. } = self;
        let existing = host.link_named(name).filter(|link| self.can_keep(link));
        if existing.is_none() {
            links::delete(name).await?;
            let added = netlink.link().add(self.message()).execute().await;
            added.map_err(errno).context(format!("make {name} (it needs the {backend} module)"))?;
        }
        self.configure(netlink, host, existing).await.context(format!("set {name} up"))
    }

    fn vxlan_settings(&self) -> [InfoVxlan; 4] {
        let local = match self.uplink.address {
            IpAddr::V4(address) => InfoVxlan::Local(address),
            IpAddr::V6(address) => InfoVxlan::Local6(address),
        };
        let port = self.backend.port(self.uplink.address).unwrap_or_default();
        [InfoVxlan::Id(VXLAN_ID), InfoVxlan::Port(port), InfoVxlan::Learning(false), local]
    }

    fn can_keep(&self, link: &Link) -> bool {
        let is_bound_elsewhere =
            |setting: &InfoVxlan| matches!(setting, InfoVxlan::Link(to) if *to != self.uplink.index);
        self.backend == Backend::Wireguard
            || self.vxlan_settings().iter().all(|setting| link.vxlan.contains(setting))
                && !link.vxlan.iter().any(is_bound_elsewhere)
    }

    /// Unlike flannel's, a VXLAN device is not bound to the uplink, and so outlives a modem's link that comes and goes.
    fn message(&self) -> LinkMessage {
        if self.backend == Backend::Wireguard {
            return LinkWireguard::new(self.name).build();
        }
        let [_id, others @ ..] = self.vxlan_settings();
        let link = LinkVxlan::new(self.name, VXLAN_ID).address(self.mac.into());
        others.into_iter().fold(link, |link, setting| link.append_info_data(setting)).build()
    }

    async fn configure(&self, netlink: &Handle, host: &Host, existing: Option<&Link>) -> io::Result<u32> {
        let index = links::index(self.name)?;
        let mtu = self.uplink.pod_mtu;
        if !existing.is_some_and(|link| link.is_ours && link.is_up && link.mtu == mtu) {
            links::refuse_router_advertisements(self.name);
            let settings = LinkUnspec::new_with_index(index).alias(OWNER).mtu(mtu);
            netlink.link().set(settings.up().build()).execute().await.map_err(errno)?;
        }
        // The host sends from it, so that answers come back through the tunnel.
        let wanted = IpNet::from(self.subnet.network());
        let present: Vec<_> = host.addresses.iter().filter(|it| it.link == index).map(|it| it.net).collect();
        if !present.contains(&wanted) {
            links::add_address(netlink, index, wanted).await?;
        }
        // Only now, since the kernel drops a device's routes with its last address.
        for stale in present.iter().filter(|net| **net != wanted) {
            netlink.address().del(address_message(index, *stale)).execute().await.map_err(errno)?;
        }
        Ok(index)
    }
}

fn address_message(link: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = if net.addr().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    message.header.index = link;
    message.header.prefix_len = net.prefix_len();
    message.attributes.push(AddressAttribute::Local(net.addr()));
    message
}
