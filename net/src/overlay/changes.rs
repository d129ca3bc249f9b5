//! The kernel's reports of changes to links, addresses and routes, by any program.

use std::io;
use std::time::Duration;

use coracle_base::task;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage;
use tokio_util::task::AbortOnDropHandle;

use super::host::{Address, Link, Route};
use crate::bridge::links::{self, BRIDGE, is_pod_link};

/// A DHCP client changes a link in several steps, which need one answer.
const SETTLE_TIME: Duration = Duration::from_millis(100);

pub struct Changes {
    relevant: BoxStream<'static, ()>,
    _connection: AbortOnDropHandle<()>,
}

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route};
        let groups = [MulticastGroup::Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route];
        let (connection, _, reports) = rtnetlink::new_multicast_connection(&groups)?;
        let relevant = reports.filter_map(|(report, _)| std::future::ready(matters(report.payload).then_some(())));
        Ok(Self { relevant: relevant.boxed(), _connection: AbortOnDropHandle::new(task::spawn(connection)) })
    }

    /// Returns when the host has changed in more than its pods.
    pub async fn next(&mut self) -> io::Result<()> {
        self.relevant.next().await.ok_or(io::ErrorKind::ConnectionAborted)?;
        tokio::time::sleep(SETTLE_TIME).await;
        while let Some(Some(())) = self.relevant.next().now_or_never() {}
        Ok(())
    }
}

fn matters(report: NetlinkPayload<RouteNetlinkMessage>) -> bool {
    use RouteNetlinkMessage::{DelAddress, DelLink, DelRoute, NewAddress, NewLink, NewRoute};
    // Each new pod renews the bridge's addresses.
    let is_elsewhere = |link: Option<u32>| link.is_none() || link != links::index(BRIDGE).ok();
    match report {
        NetlinkPayload::InnerMessage(NewLink(link) | DelLink(link)) => {
            let link = Link::from(link);
            // A wireless driver reports each scan as a link with no MTU.
            !is_pod_link(&link.name) && link.mtu != 0
        }
        NetlinkPayload::InnerMessage(NewAddress(address) | DelAddress(address)) => {
            Address::parse(&address).is_some_and(|address| is_elsewhere(Some(address.link)))
        }
        NetlinkPayload::InnerMessage(NewRoute(route) | DelRoute(route)) => {
            Route::parse(&route).is_some_and(|route| is_elsewhere(route.link))
        }
        // Reports were lost.
        _ => true,
    }
}
