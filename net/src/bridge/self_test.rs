//! Whether the kernel has all that the bridge needs, tried in a network namespace that ends with the test.

use std::io;

use ipnet::IpNet;
use rtnetlink::{LinkBridge, LinkVeth};
use rustix::thread::UnshareFlags;

use super::leases::Lease;
use super::links::{BRIDGE, errno, on_own_thread, open};
use super::rules;
use crate::error::{Context, Error};
use crate::pod::{PortMapping, Protocol};

pub async fn run(subnet: IpNet) -> Result<(), Error> {
    let port = PortMapping { protocol: Protocol::Tcp, host_port: 80, container_port: 80, host_ip: None };
    let table =
        rules::table(&[Lease { addresses: vec![subnet], ports: vec![port], ..<_>::default() }], &[], &<_>::default());
    let (inside, written) = in_new_network(move || Ok((open()?, table.write()))).await?;
    let links = [("bridge", LinkBridge::new(BRIDGE).build()), ("veth", LinkVeth::new("outer", "inner").build())];
    for (kind, link) in links {
        let added = inside.link().add(link).execute().await;
        added.map_err(errno).context(format!("make a {kind} link (it needs the {kind} module)"))?;
    }
    written.context("write nftables rules (they need nf_tables with NAT and fib)")
}

pub async fn in_new_network<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let enter = move || {
        // SAFETY: only the network namespace is unshared, so descriptors stay valid in every thread.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        work()
    };
    on_own_thread(enter).await.context("make a network namespace")
}
