//! Ends UDP flows that lead to an endpoint that no longer serves, or that began before their Service.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use tracing::warn;

use super::frontend::{Frontend, Place};
use crate::netfilter::Family;
use crate::netfilter::conntrack::{self, Flow};
use crate::pod::Protocol;
use crate::series;

/// The endpoints that may keep their flows, sorted, for each frontend that has changed.
pub type Serving = BTreeMap<Frontend, Vec<SocketAddr>>;

/// It blocks.
pub fn forget_stale(serving: &Serving) {
    if serving.is_empty() {
        return;
    }
    let own =
        if serving.keys().any(|frontend| matches!(frontend.place, Place::Host(_))) { own_addresses() } else { vec![] };
    let is_stale = |Flow { destination, server }: &Flow| {
        let at = |place| serving.get(&Frontend { place, protocol: Protocol::Udp, port: destination.port() });
        let on_host = || at(Place::Host(Family::of(destination.ip()))).filter(|_| own.contains(&destination.ip()));
        at(Place::Address(destination.ip())).or_else(on_host).is_some_and(|kept| kept.binary_search(server).is_err())
    };
    match conntrack::forget_udp_flows(&is_stale) {
        Ok(count) => series::DELETED_FLOWS.add(&[], count as u64),
        Err(cause) => warn!("UDP flows to Services keep their old endpoint until they pause: {cause}"),
    }
}

fn own_addresses() -> Vec<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    addresses
        .filter_map(|it| it.as_sockaddr_in().map(|v4| v4.ip().into()).or(it.as_sockaddr_in6().map(|v6| v6.ip().into())))
        .collect()
}
