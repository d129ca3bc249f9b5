//! The bridge, veth pairs, addresses and routes, by rtnetlink.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use coracle_base::id::SandboxId;
use coracle_base::task;
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags};
use rtnetlink::packet_route::link::{InfoData, InfoKind, InfoVeth};
use rtnetlink::{Handle, LinkBridge, LinkBridgePort, LinkMessageBuilder, LinkUnspec, LinkVeth, RouteMessageBuilder};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::LinkNameSpaceType;

use super::leases::{Lease, gateway};
use crate::error::{Context, Error, blocking};
use crate::pod::{INTERFACE, PodNetwork};

pub const BRIDGE: &str = "coracle0";

fn control_socket() -> io::Result<rustix::fd::OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

/// Brings up `lo` in the calling thread's network namespace.
pub fn loopback_up() -> io::Result<()> {
    // SAFETY: ifreq is plain data, for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as libc::c_short;
    let socket = control_socket()?;
    // SAFETY: the socket is open, and SIOCSIFFLAGS reads one ifreq, which outlives the call.
    let failed = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } < 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(crate) fn index(name: &str) -> io::Result<u32> {
    Ok(rustix::net::netdevice::name_to_index(control_socket()?, name)?)
}

pub fn has_bridge() -> bool {
    index(BRIDGE).is_ok()
}

/// A connection in the calling thread's namespace. It closes with its handle.
pub(crate) fn open() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    task::spawn(connection);
    Ok(handle)
}

/// Runs `work`, which changes its network namespace, so that no pooled thread is left there.
pub(crate) async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let runtime = tokio::runtime::Handle::current();
    let work = move || {
        let _context = runtime.enter();
        work()
    };
    blocking(|| std::thread::Builder::new().spawn(work)?.join().map_err(|_| io::Error::other("the thread failed"))?)
        .await
}

pub(crate) fn errno(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}

/// An interface's name has 15 characters.
pub fn veth_name(id: &SandboxId) -> String {
    format!("vc{id:.13}")
}

/// The device in which what a pod sends waits for its bandwidth.
pub fn queue_name(id: &SandboxId) -> String {
    format!("vq{id:.13}")
}

/// The same address always has the same MAC address, so that neighbour caches stay right when it is given again.
fn mac(address: Option<IpNet>) -> Vec<u8> {
    let octets = match address.map_or(Ipv4Addr::UNSPECIFIED.into(), |address| address.addr()) {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    [&[0x02], &octets[11..]].concat()
}

pub(crate) async fn add_address(handle: &Handle, link: u32, address: IpNet) -> io::Result<()> {
    let mut request = handle.address().add(link, address.addr(), address.prefix_len()).replace();
    if address.addr().is_ipv6() {
        // The leases rule out a duplicate, and detection would keep the address unusable for a second.
        request.message_mut().header.flags |= AddressHeaderFlags::Nodad;
    }
    request.execute().await.map_err(errno)
}

/// Wherever br_netfilter is loaded, packets between two pods pass the IP rules, whatever the host's other bridges do.
fn filtered(bridge: LinkMessageBuilder<LinkBridge>) -> LinkMessageBuilder<LinkBridge> {
    bridge.nf_call_iptables(true).nf_call_ip6tables(true)
}

/// For a bridge that was made without that.
pub async fn filter_bridge() -> io::Result<()> {
    let Ok(bridge) = index(BRIDGE) else { return Ok(()) };
    let link = filtered(LinkMessageBuilder::<LinkBridge>::new(BRIDGE)).index(bridge).build();
    open()?.link().change(link).execute().await.map_err(errno)
}

pub fn has_link(name: &str) -> bool {
    index(name).is_ok()
}

/// Sets a switch of a link in the calling thread's namespace. A kernel without IPv6 has none.
fn set_ipv6(link: &str, switch: &str, value: &str) {
    std::fs::write(format!("/proc/sys/net/ipv6/conf/{link}/{switch}"), value).ok();
}

/// A pod could otherwise make itself the host's router.
pub fn refuse_router_advertisements(link: &str) {
    set_ipv6(link, "accept_ra", "0");
}

async fn ensure_bridge(host: &Handle, lease: &Lease, mtu: u32) -> io::Result<u32> {
    if !has_bridge() {
        let address = mac(lease.addresses.first().copied().map(gateway));
        match host
            .link()
            .add(filtered(LinkBridge::new(BRIDGE)).address(address).mtu(mtu).up().build())
            .execute()
            .await
            .map_err(errno)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            added => added?,
        }
        refuse_router_advertisements(BRIDGE);
    }
    let bridge = index(BRIDGE)?;
    for address in &lease.addresses {
        add_address(host, bridge, gateway(*address)).await?;
    }
    Ok(bridge)
}

/// Removes the bridge's addresses in other ranges than `subnets`. One that is no gateway's is not ours, and stays.
pub async fn remove_other_gateways(subnets: &[IpNet]) -> io::Result<()> {
    let Ok(bridge) = index(BRIDGE) else { return Ok(()) };
    let host = open()?;
    let present = host.address().get().set_link_index_filter(bridge).execute();
    for message in present.try_collect::<Vec<_>>().await.map_err(errno)? {
        let address = message.attributes.iter().find_map(|attribute| match attribute {
            AddressAttribute::Address(address) => IpNet::new(*address, message.header.prefix_len).ok(),
            _ => None,
        });
        if address.is_some_and(|address| address == gateway(address) && !subnets.contains(&address.trunc())) {
            host.address().del(message).execute().await.map_err(errno)?;
        }
    }
    Ok(())
}

pub async fn connect(pod: &PodNetwork, lease: &Lease, mtu: u32) -> Result<(), Error> {
    let host = open().context("open a netlink socket")?;
    let bridge = ensure_bridge(&host, lease, mtu)
        .await
        .context(format!("make the bridge {BRIDGE} (it needs the bridge module)"))?;
    let netns = File::open(&pod.netns).context(format!("open {}", pod.netns.display()))?;
    let name = veth_name(&pod.id);
    let pair = async {
        let peer = LinkUnspec::new_with_name(INTERFACE).address(mac(lease.addresses.first().copied())).mtu(mtu);
        let peer = InfoData::Veth(InfoVeth::Peer(peer.setns_by_fd(netns.as_raw_fd()).build()));
        let ours = LinkMessageBuilder::<LinkVeth>::new_with_info_kind(InfoKind::Veth).set_info_data(peer);
        host.link()
            .add(ours.name(name.clone()).mtu(mtu).controller(bridge).up().build())
            .execute()
            .await
            .map_err(errno)?;
        // A port only passes frames on. With addresses, it would add routes that every change of a link walks through.
        set_ipv6(&name, "disable_ipv6", "1");
        // Lets a pod reach itself through its host port or its Service.
        host.link().set_port(LinkBridgePort::new(index(&name)?).hairpin(true).build()).execute().await.map_err(errno)
    };
    let made = pair.await;
    let is_full = made.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EXFULL));
    let hint = if is_full { "a bridge takes at most 1,023 pods" } else { "it needs the veth module" };
    made.context(format!("make the veth pair {name} ({hint})"))?;
    configure_inside(netns, lease).await.context(format!("configure {INTERFACE} in {}", pod.netns.display()))
}

/// A connection in a pod's namespace, and the index of its link there.
async fn open_inside(netns: File) -> io::Result<(Handle, u32)> {
    on_own_thread(move || {
        rustix::thread::move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network))?;
        // The bridge would copy each of these questions to every pod. No address is given twice, and no router answers.
        set_ipv6(INTERFACE, "accept_dad", "0");
        set_ipv6(INTERFACE, "router_solicitations", "0");
        Ok((open()?, index(INTERFACE)?))
    })
    .await
}

/// Changes the MTU of both ends of a pod's link.
pub async fn set_pod_mtu(id: &SandboxId, netns: &Path, mtu: u32) -> io::Result<()> {
    let (inside, link) = open_inside(File::open(netns)?).await?;
    set_mtu(&inside, link, mtu).await?;
    set_mtu(&open()?, index(&veth_name(id))?, mtu).await
}

pub async fn set_mtu(handle: &Handle, link: u32, mtu: u32) -> io::Result<()> {
    handle.link().set(LinkUnspec::new_with_index(link).mtu(mtu).build()).execute().await.map_err(errno)
}

async fn configure_inside(netns: File, lease: &Lease) -> io::Result<()> {
    let (inside, link) = open_inside(netns).await?;
    inside.link().set(LinkUnspec::new_with_index(link).up().build()).execute().await.map_err(errno)?;
    for address in &lease.addresses {
        add_address(&inside, link, *address).await?;
        let route = match gateway(*address).addr() {
            IpAddr::V4(via) => RouteMessageBuilder::<Ipv4Addr>::new().gateway(via).output_interface(link).build(),
            IpAddr::V6(via) => RouteMessageBuilder::<Ipv6Addr>::new().gateway(via).output_interface(link).build(),
        };
        inside.route().add(route).execute().await.map_err(errno)?;
    }
    Ok(())
}

/// Whether this is the name of the bridge or of a pod's link, and not one such as `vcan0`.
pub fn is_pod_link(name: &str) -> bool {
    name == BRIDGE || name.len() == 15 && (name.starts_with("vc") || name.starts_with("vq"))
}

/// Deletes a link, if it exists.
pub async fn delete(name: &str) -> Result<(), Error> {
    let wanted = name.to_owned();
    // The kernel does the work inside the send, and waits there for an RCU grace period.
    let delete = move || {
        let link = index(&wanted)?;
        let (connection, handle, _) = rtnetlink::new_connection()?;
        let request = Box::pin(handle.link().del(link).execute());
        match tokio::runtime::Handle::current().block_on(futures::future::select(request, connection)) {
            futures::future::Either::Left((answer, _)) => answer.map_err(errno),
            futures::future::Either::Right(_) => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    };
    match blocking(delete).await {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        deleted => deleted.context(format!("delete the link {name}")),
    }
}
