//! NAT is decided by a flow's first packet, and a UDP sender that never pauses never starts a new flow.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::field::address;
use super::message::{ACK, DUMP, attributes, exchange, find, message};

// From linux/netfilter/nfnetlink_conntrack.h.
const IPCTNL_MSG_CT_GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const IPCTNL_MSG_CT_DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;

/// The attributes of one end of a tuple: its IPv4 address, its IPv6 address and its port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];

pub struct Flow {
    /// Where the sender sent it.
    pub destination: SocketAddr,
    /// Where NAT has taken it.
    pub server: SocketAddr,
}

fn host(tuple: &[u8], [ipv4, ipv6, _]: [u16; 3]) -> Option<IpAddr> {
    let addresses = find(tuple, CTA_TUPLE_IP)?;
    address(find(addresses, ipv4).or(find(addresses, ipv6))?)
}

fn end(tuple: &[u8], which @ [.., port]: [u16; 3]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(find(find(tuple, CTA_TUPLE_PROTO)?, port)?.try_into().ok()?);
    Some(SocketAddr::new(host(tuple, which)?, port))
}

/// Forgets the UDP flows to `ports`, so that their next packets meet the current rules.
pub fn forget_udp(ports: &[u16]) -> io::Result<()> {
    forget_udp_flows(&|flow| ports.contains(&flow.destination.port())).map(drop)
}

/// Returns how many there were.
pub fn forget_udp_flows(is_stale: &dyn Fn(&Flow) -> bool) -> io::Result<usize> {
    forget(&|original, reply| {
        find(find(original, CTA_TUPLE_PROTO)?, CTA_PROTO_NUM).filter(|number| *number == [libc::IPPROTO_UDP as u8])?;
        Some(is_stale(&Flow { destination: end(original, DESTINATION)?, server: end(reply, SOURCE)? }))
    })
}

/// Forgets every connection, of any protocol, that has one of `addresses` at an end.
pub fn forget_addresses(addresses: &[IpAddr]) -> io::Result<()> {
    let is_from = |tuple: &[u8]| host(tuple, SOURCE).is_some_and(|source| addresses.contains(&source));
    forget(&|original, reply| Some(is_from(original) || is_from(reply))).map(drop)
}

/// Is given a connection's tuple in each direction.
type Choice<'a> = &'a dyn Fn(&[u8], &[u8]) -> Option<bool>;

fn forget(is_stale: Choice) -> io::Result<usize> {
    let deletion = |flow: &[u8]| {
        let tuple = find(flow, CTA_TUPLE_ORIG)?;
        is_stale(tuple, find(flow, CTA_TUPLE_REPLY)?)?.then(|| {
            let named = attributes().raw_nested(CTA_TUPLE_ORIG, tuple);
            find(flow, CTA_ZONE).into_iter().fold(named, |named, zone| named.bytes(CTA_ZONE, zone))
        })
    };
    let mut deletions = Vec::new();
    exchange(&message(IPCTNL_MSG_CT_GET, DUMP, 0, 0, &attributes())?, |family, flow| {
        deletions.extend(deletion(flow).map(|flow| (family, flow)));
    })?;
    for (family, flow) in &deletions {
        match exchange(&message(IPCTNL_MSG_CT_DELETE, ACK, *family, 0, flow)?, |_, _| {}) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            deleted => deleted?,
        }
    }
    Ok(deletions.len())
}
