//! The host's links, addresses and routes, as plain values.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::Handle;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType};

use crate::bridge::links::{errno, is_pod_link};

/// The alias of the devices that this node made or took over.
pub const OWNER: &str = "coracle";
/// Marks this node's routes: `ip route show proto 87`. iproute2 has no name for the number.
pub const ROUTE_PROTOCOL: RouteProtocol = RouteProtocol::Other(87);

#[derive(Default)]
pub struct Host {
    pub links: Vec<Link>,
    /// Those that other hosts could use.
    pub addresses: Vec<Address>,
    /// The unicast routes of every table.
    pub routes: Vec<Route>,
}

#[derive(Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub mac: Vec<u8>,
    pub is_up: bool,
    pub is_ours: bool,
    pub vxlan: Vec<InfoVxlan>,
}

pub struct Address {
    pub link: u32,
    pub net: IpNet,
    /// False for a secondary, temporary or deprecated address.
    pub is_lasting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub link: Option<u32>,
    pub is_ours: bool,
}

impl Host {
    pub async fn read(netlink: &Handle) -> io::Result<Self> {
        let mut host = Self::default();
        let mut links = netlink.link().get().execute();
        while let Some(link) = links.try_next().await.map_err(errno)? {
            host.links.push(link.into());
        }
        let mut addresses = netlink.address().get().execute();
        while let Some(address) = addresses.try_next().await.map_err(errno)? {
            host.addresses.extend(Address::parse(&address));
        }
        let mut routes = netlink.route().get(RouteMessage::default()).execute();
        while let Some(route) = routes.try_next().await.map_err(errno)? {
            host.routes.extend(Route::parse(&route));
        }
        Ok(host)
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    /// The addresses that belong to no pod network, each with its link.
    pub fn own_addresses(&self) -> impl Iterator<Item = (&Address, &Link)> {
        let with_links = self.addresses.iter().filter_map(|address| Some((address, self.link(address.link)?)));
        with_links.filter(|(_, link)| !link.is_of_pods())
    }
}

impl Link {
    /// Whether it is a part of this node's pod network, or of a common add-on's.
    pub fn is_of_pods(&self) -> bool {
        is_pod_link(&self.name) || ["flannel", "cni", "kube-"].iter().any(|prefix| self.name.starts_with(prefix))
    }
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let is_up = message.header.flags.contains(LinkFlags::Up);
        let mut link = Self { index: message.header.index, is_up, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Address(mac) => link.mac = mac,
                LinkAttribute::IfAlias(alias) => link.is_ours = alias == OWNER,
                LinkAttribute::LinkInfo(parts) => {
                    for part in parts {
                        if let LinkInfo::Data(InfoData::Vxlan(settings)) = part {
                            link.vxlan = settings;
                        }
                    }
                }
                _ => {}
            }
        }
        link
    }
}

impl Address {
    pub fn parse(message: &AddressMessage) -> Option<Self> {
        let header = &message.header;
        let mut address = None;
        for attribute in &message.attributes {
            match attribute {
                // On a point-to-point link, the other attribute is the far end.
                AddressAttribute::Local(local) => address = Some(*local),
                AddressAttribute::Address(any) => address = address.or(Some(*any)),
                _ => {}
            }
        }
        let is_local = matches!(header.scope, AddressScope::Link | AddressScope::Host);
        if is_local || header.flags.contains(AddressHeaderFlags::Dadfailed) {
            return None;
        }
        // For IPv6 the first flag means temporary.
        let is_lasting = !header.flags.intersects(AddressHeaderFlags::Secondary | AddressHeaderFlags::Deprecated);
        Some(Self { link: header.index, net: IpNet::new(address?, header.prefix_len).ok()?, is_lasting })
    }
}

impl Route {
    pub fn parse(message: &RouteMessage) -> Option<Self> {
        let header = &message.header;
        let mut destination = match header.address_family {
            _ if header.kind != RouteType::Unicast => return None,
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let ip = |address: &RouteAddress| match address {
            RouteAddress::Inet(address) => Some(IpAddr::V4(*address)),
            RouteAddress::Inet6(address) => Some(IpAddr::V6(*address)),
            _ => None,
        };
        let mut gateway = None;
        let mut link = None;
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip(address)?,
                RouteAttribute::Gateway(address) => gateway = ip(address),
                RouteAttribute::Oif(index) => link = Some(*index),
                _ => {}
            }
        }
        if matches!(destination, IpAddr::V6(address) if address.is_unicast_link_local()) {
            return None;
        }
        let destination = IpNet::new(destination, header.destination_prefix_length).ok()?;
        Some(Self { destination, gateway, link, is_ours: header.protocol == ROUTE_PROTOCOL })
    }
}
