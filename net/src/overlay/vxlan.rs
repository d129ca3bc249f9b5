//! A VXLAN device's peers. A route leads to the first address of a peer's range, a neighbour entry from there to its
//! MAC address, and a forwarding entry from that to the node's address. Nothing is learnt from packets.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};

use super::model::{Mac, Peer, Tunnel};
use crate::bridge::links::errno;

#[derive(Clone, Copy, PartialEq)]
enum Table {
    Neighbours,
    Forwarding,
}

/// Both tables pair a MAC address with an IP address.
type Entry = (Mac, IpAddr);

pub async fn set_peers(netlink: &Handle, device: u32, peers: &[&Peer]) -> io::Result<()> {
    for table in [Table::Neighbours, Table::Forwarding] {
        let entry = |peer: &&Peer| {
            let Tunnel::Vxlan { mac } = peer.endpoint.tunnel else { return None };
            Some((mac, if table == Table::Neighbours { peer.subnet.network() } else { peer.endpoint.address }))
        };
        correct(netlink, device, table, peers.iter().filter_map(entry).collect()).await?;
    }
    Ok(())
}

async fn correct(netlink: &Handle, device: u32, table: Table, mut missing: BTreeSet<Entry>) -> io::Result<()> {
    let family = if table == Table::Forwarding { AddressFamily::Bridge } else { AddressFamily::Unspec };
    let mut stale = Vec::new();
    let mut listed = netlink.neighbours().get().set_address_family(family).execute();
    while let Some(message) = listed.try_next().await.map_err(errno)? {
        let is_permanent = u16::from(message.header.state) & u16::from(NeighbourState::Permanent) != 0;
        if message.header.ifindex == device && is_permanent && parse(&message).is_some_and(|it| !missing.remove(&it)) {
            stale.push(message);
        }
    }
    for mut message in stale {
        message
            .attributes
            .retain(|it| matches!(it, NeighbourAttribute::Destination(_) | NeighbourAttribute::LinkLayerAddress(_)));
        netlink.neighbours().del(message).execute().await.map_err(errno)?;
    }
    for (mac, ip) in missing {
        let request = match table {
            Table::Neighbours => netlink.neighbours().add(device, ip).link_layer_address(&mac),
            Table::Forwarding => {
                netlink.neighbours().add_bridge(device, &mac).destination(ip).flags(NeighbourFlags::Own)
            }
        };
        request.replace().execute().await.map_err(errno)?;
    }
    Ok(())
}

fn parse(message: &NeighbourMessage) -> Option<Entry> {
    let mut mac = None;
    let mut ip = None;
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = Mac::try_from(&bytes[..]).ok(),
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => ip = Some(IpAddr::V4(*address)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => ip = Some(IpAddr::V6(*address)),
            // A forwarding entry does not say its family.
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
                ip = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok();
            }
            _ => {}
        }
    }
    mac.zip(ip)
}
