//! Who may ask the server, and how much of it each may hold.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use nix::sys::socket::SockaddrStorage;

use super::link;
use crate::bridge::links::BRIDGE;

/// Strangers cannot make the server list the host's links more often than this.
const REREAD_AFTER: Duration = Duration::from_secs(1);

/// The host and the pods on its bridge. A neighbour could route its questions through the host, and gets no answer.
#[derive(Default)]
pub struct Clients {
    pod_ranges: RefCell<Vec<IpNet>>,
    read_at: Cell<Option<Instant>>,
}

impl Clients {
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.pod_ranges.borrow().clone()
    }

    pub fn includes(&self, client: IpAddr) -> bool {
        let is_pod = || self.pod_ranges.borrow().iter().any(|range| range.contains(&client));
        if link::HOST_ADDRESSES.contains(&client) || is_pod() {
            return true;
        }
        if self.read_at.get().is_none_or(|at| at.elapsed() >= REREAD_AFTER) {
            self.read_at.set(Some(Instant::now()));
            self.pod_ranges.replace(bridge_ranges());
        }
        is_pod()
    }
}

/// The bridge keeps an address in every range that a pod has had since the boot.
fn bridge_ranges() -> Vec<IpNet> {
    let ip = |address: Option<SockaddrStorage>| {
        let address = address?;
        let ipv4 = address.as_sockaddr_in().map(|address| IpAddr::V4(address.ip()));
        ipv4.or(address.as_sockaddr_in6().map(|address| IpAddr::V6(address.ip())))
    };
    let own = nix::ifaddrs::getifaddrs().into_iter().flatten().filter(|entry| entry.interface_name == BRIDGE);
    own.filter_map(|entry| IpNet::with_netmask(ip(entry.address)?, ip(entry.netmask)?).ok()).collect()
}

/// A bound on what is under way, of which one client gets at most a quarter.
pub struct Quota {
    limit: usize,
    holders: Rc<RefCell<Vec<IpAddr>>>,
}

pub struct Permit {
    client: IpAddr,
    holders: Rc<RefCell<Vec<IpAddr>>>,
}

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self { limit, holders: Rc::default() }
    }

    pub fn take(&self, client: IpAddr) -> Option<Permit> {
        let mut holders = self.holders.borrow_mut();
        let own = holders.iter().filter(|holder| **holder == client).count();
        (holders.len() < self.limit && own < self.limit / 4).then(|| {
            holders.push(client);
            Permit { client, holders: self.holders.clone() }
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut holders = self.holders.borrow_mut();
        if let Some(at) = holders.iter().position(|holder| *holder == self.client) {
            holders.swap_remove(at);
        }
    }
}
