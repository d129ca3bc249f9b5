//! The server's sockets, in a network namespace of their own at the far end of a veth pair.
//!
//! So port 53 of the host stays free for its own resolver. The namespace and the pair go with the last socket.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use ipnet::IpNet;
use rtnetlink::packet_route::link::{InfoData, InfoKind, InfoVeth};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth, RouteMessageBuilder};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::bridge::links::{self, add_address, errno, on_own_thread};
use crate::error::{Context, Error};
use crate::pod::INTERFACE;

pub const LINK: &str = "coracle-dns";
/// Where the name server answers: the first, or the second on a box whose pods have only IPv6.
pub const ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(169, 254, 87, 53)), IpAddr::V6(Ipv6Addr::new(0xfd87, 0xc0ac, 0x1e, 0, 0, 0, 0, 0x53))];
/// The host's end of the pair.
pub const HOST_ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(169, 254, 87, 54)), IpAddr::V6(Ipv6Addr::new(0xfd87, 0xc0ac, 0x1e, 0, 0, 0, 0, 0x54))];
const PREFIX_LENGTHS: [u8; 2] = [30, 120];
pub const PORT: u16 = 53;

pub struct Sockets {
    pub udp: OwnedFd,
    pub tcp: OwnedFd,
}

impl Sockets {
    /// Whether these still take questions to `address`.
    pub fn serve(&self, address: IpAddr) -> bool {
        let bound = self.udp.try_clone().and_then(|socket| UdpSocket::from(socket).local_addr());
        bound.is_ok_and(|bound| bound.ip() == address) && links::index(LINK).is_ok()
    }
}

pub async fn open(address: IpAddr) -> Result<Sockets, Error> {
    links::delete(LINK).await?;
    connect(address).await.context(format!("make the name server's link {LINK}"))
}

async fn connect(address: IpAddr) -> io::Result<Sockets> {
    let family = usize::from(address.is_ipv6());
    let gateway = HOST_ADDRESSES[family];
    let with_range = |address| IpNet::new_assert(address, PREFIX_LENGTHS[family]);
    let (netns, inside) = on_own_thread(|| {
        // SAFETY: only the network namespace is unshared, and this thread ends with the closure.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        Ok((File::open("/proc/thread-self/ns/net")?, links::open()?))
    })
    .await?;

    let host = links::open()?;
    let peer = LinkUnspec::new_with_name(INTERFACE).setns_by_fd(netns.as_raw_fd()).build();
    let pair = LinkMessageBuilder::<LinkVeth>::new_with_info_kind(InfoKind::Veth);
    let pair = pair.set_info_data(InfoData::Veth(InfoVeth::Peer(peer))).name(LINK.to_owned()).up();
    host.link().add(pair.build()).execute().await.map_err(errno)?;
    add_address(&host, links::index(LINK)?, with_range(gateway)).await?;

    let link = within(&netns, || links::index(INTERFACE)).await?;
    inside.link().set(LinkUnspec::new_with_index(link).up().build()).execute().await.map_err(errno)?;
    add_address(&inside, link, with_range(address)).await?;
    let route = match gateway {
        IpAddr::V4(via) => RouteMessageBuilder::<Ipv4Addr>::new().gateway(via).output_interface(link).build(),
        IpAddr::V6(via) => RouteMessageBuilder::<Ipv6Addr>::new().gateway(via).output_interface(link).build(),
    };
    inside.route().add(route).execute().await.map_err(errno)?;
    within(&netns, move || {
        let udp = UdpSocket::bind((address, PORT))?;
        let tcp = TcpListener::bind((address, PORT))?;
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        Ok(Sockets { udp: udp.into(), tcp: tcp.into() })
    })
    .await
}

async fn within<T: Send + 'static>(
    netns: &File,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let netns = netns.try_clone()?;
    on_own_thread(move || {
        rustix::thread::move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    })
    .await
}
