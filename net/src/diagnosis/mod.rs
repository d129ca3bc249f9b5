//! What on this host stands in the way of the built-in network. Nothing here changes the host.

mod echo;
mod firewall;
mod modules;

use ipnet::IpNet;

pub use self::echo::answering;
pub use self::firewall::{Obstacle, forwarding_obstacle, port_obstacle};
pub use self::modules::{missing_for_policies, missing_for_services, try_backend};
use crate::error::Error;
use crate::overlay::{overlap, read_host};

/// A VPN that takes all traffic does so by two routes of half the addresses each, or by a few more.
const SHORTEST_REAL_PREFIX: u8 = 8;

/// A network that the host reaches, and the name of the link.
pub struct Reached {
    pub range: IpNet,
    pub link: String,
}

impl Reached {
    pub fn overlaps(&self, other: IpNet) -> bool {
        overlap(self.range, other)
    }
}

/// The networks of the host's addresses and routes, of every table, but for those of pods and the default route.
pub async fn reached_networks() -> Result<Vec<Reached>, Error> {
    let (_, host) = read_host().await?;
    let attached = host.addresses.iter().map(|address| (address.net.trunc(), address.link));
    let routed = host.routes.iter().filter(|route| !route.is_ours).filter_map(|it| Some((it.destination, it.link?)));
    let reached = |(range, link): (IpNet, u32)| {
        let link = host.link(link).filter(|link| !link.is_of_pods())?;
        (range.prefix_len() >= SHORTEST_REAL_PREFIX).then(|| Reached { range, link: link.name.clone() })
    };
    Ok(attached.chain(routed).filter_map(reached).collect())
}
