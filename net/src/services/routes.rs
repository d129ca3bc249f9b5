//! Routes to the Service ranges. A program on the host needs a route before its packet is translated, and a lone box
//! loses its default route with its uplink.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::RouteMessageBuilder;

use crate::bridge::links::{self, BRIDGE, errno};

/// Any route of the host's own to the same range comes first.
const METRIC: u32 = 1 << 30;

/// They lead to the bridge, and end with it.
pub async fn set(ranges: &[IpNet], are_wanted: bool) -> io::Result<()> {
    let Ok(bridge) = links::index(BRIDGE) else { return Ok(()) };
    let netlink = links::open()?;
    for range in ranges {
        let route = RouteMessageBuilder::<IpAddr>::new().output_interface(bridge).priority(METRIC);
        let route = route.destination_prefix(range.network(), range.prefix_len()).map_err(io::Error::other)?.build();
        let outcome = match are_wanted {
            true => netlink.route().add(route).replace().execute().await,
            false => netlink.route().del(route).execute().await,
        };
        match outcome.map_err(errno) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}
