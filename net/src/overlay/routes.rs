//! One route for each peer's pods.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::packet_route::route::{RouteMessage, RouteScope};
use rtnetlink::{Handle, RouteMessageBuilder};

use super::host::{Host, ROUTE_PROTOCOL, Route};
use super::model::{Peer, Tunnel};
use crate::bridge::links::errno;

/// Corrects the routes of the family of `own`. Returns a complaint for each peer whose route the kernel refuses.
pub async fn set_peers(
    netlink: &Handle,
    host: &Host,
    own: IpNet,
    device: Option<u32>,
    peers: &[&Peer],
) -> io::Result<Vec<String>> {
    let ours = host.routes.iter().filter(|it| it.is_ours && it.destination.addr().is_ipv4() == own.addr().is_ipv4());
    let mut stale: BTreeMap<_, _> = ours.map(|route| (route.destination, route)).collect();
    let mut complaints = Vec::new();
    for Peer { name, subnet, endpoint, .. } in peers {
        let gateway = match endpoint.tunnel {
            Tunnel::Vxlan { .. } => Some(subnet.network()),
            Tunnel::HostGw => Some(endpoint.address),
            Tunnel::Wireguard { .. } => None,
        };
        let is_right = |route: &&Route| route.gateway == gateway && (device.is_none() || route.link == device);
        if !stale.get(subnet).is_some_and(is_right) {
            let route = Route { destination: *subnet, gateway, link: device, is_ours: true };
            if let Err(cause) = netlink.route().add(message(&route)?).replace().execute().await.map_err(errno) {
                let hint = if device.is_none() { "; host-gw needs all nodes on one link" } else { "" };
                complaints.push(format!("the pod range {subnet} of node {name} gets no route: {cause}{hint}"));
                continue;
            }
        }
        stale.remove(subnet);
    }
    for route in stale.into_values() {
        delete(netlink, route.destination).await?;
    }
    Ok(complaints)
}

/// Deletes this node's route to `destination`, if there is one.
pub async fn delete(netlink: &Handle, destination: IpNet) -> io::Result<()> {
    // This scope matches every other.
    let route = to(destination)?.scope(RouteScope::NoWhere).build();
    match netlink.route().del(route).execute().await.map_err(errno) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
        deleted => deleted,
    }
}

fn to(destination: IpNet) -> io::Result<RouteMessageBuilder<IpAddr>> {
    let route = RouteMessageBuilder::<IpAddr>::new().protocol(ROUTE_PROTOCOL);
    route.destination_prefix(destination.network(), destination.prefix_len()).map_err(io::Error::other)
}

fn message(route: &Route) -> io::Result<RouteMessage> {
    let message = to(route.destination)?;
    let message = match route.gateway {
        Some(gateway) => message.gateway(gateway).map_err(io::Error::other)?,
        None => message.scope(RouteScope::Link),
    };
    Ok(match route.link {
        Some(link) if route.gateway.is_some() => message.output_interface(link).onlink().build(),
        Some(link) => message.output_interface(link).build(),
        None => message.build(),
    })
}
