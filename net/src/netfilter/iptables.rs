//! Other programs' tables: empty chains in those that `iptables-nft` shares, and the traces of kube-proxy.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::events::names;
use super::transaction::{commit, exists, in_table};
use super::uapi::{NFTA_CHAIN_NAME, NFTA_TABLE_NAME};

const KUBE_PROXY_TABLE: &str = "kube-proxy";
/// In the table `nat`, in the modes iptables and IPVS.
const KUBE_PROXY_CHAIN: &str = "KUBE-SERVICES";
const FAMILIES: [libc::c_int; 2] = [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6];

/// Makes an empty chain in the IPv4 and IPv6 tables called `table`, as `iptables-nft -N` does. It blocks.
pub fn ensure_chain(table: &str, chain: &str) -> io::Result<()> {
    let chain = in_table(table).text(NFTA_CHAIN_NAME, chain);
    for family in FAMILIES {
        if !exists(libc::NFT_MSG_GETCHAIN, family, &chain)? {
            commit(family, &[(libc::NFT_MSG_NEWTABLE, in_table(table)), (libc::NFT_MSG_NEWCHAIN, chain.clone())])?;
        }
    }
    Ok(())
}

/// Undoes [`ensure_chain`]. The tables stay, since others share them. It blocks.
pub fn remove_chain(table: &str, chain: &str) -> io::Result<()> {
    let chain = in_table(table).text(NFTA_CHAIN_NAME, chain);
    for family in FAMILIES {
        // A kernel that cannot be asked has no such chain.
        if exists(libc::NFT_MSG_GETCHAIN, family, &chain).unwrap_or(false) {
            commit(family, &[(libc::NFT_MSG_DELCHAIN, chain.clone())])?;
        }
    }
    Ok(())
}

/// Names kube-proxy's rules, if the kernel has any. It blocks.
pub fn kube_proxy_rules() -> Option<&'static str> {
    let any = |get, name| FAMILIES.into_iter().any(|family| exists(get, family, &name).unwrap_or(false));
    if any(libc::NFT_MSG_GETTABLE, in_table(KUBE_PROXY_TABLE)) {
        return Some("the nftables table kube-proxy");
    }
    let is_in_legacy = || legacy_nat().is_some_and(|rules| contains(&rules, KUBE_PROXY_CHAIN.as_bytes()));
    (any(libc::NFT_MSG_GETCHAIN, in_table("nat").text(NFTA_CHAIN_NAME, KUBE_PROXY_CHAIN)) || is_in_legacy())
        .then_some("the iptables chain KUBE-SERVICES")
}

/// Whether a report from the kernel says that kube-proxy's rules have come or gone.
pub(super) fn concerns_kube_proxy(kind: libc::c_int, attributes: &[u8]) -> bool {
    match kind {
        libc::NFT_MSG_NEWTABLE | libc::NFT_MSG_DELTABLE => names(attributes, NFTA_TABLE_NAME, KUBE_PROXY_TABLE),
        libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_DELCHAIN => names(attributes, NFTA_CHAIN_NAME, KUBE_PROXY_CHAIN),
        _ => false,
    }
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// The IPv4 table `nat` of `iptables-legacy`, as the kernel keeps it.
fn legacy_nat() -> Option<Vec<u8>> {
    // From linux/netfilter_ipv4/ip_tables.h. Both requests begin with the table's name.
    const IPT_SO_GET_INFO: libc::c_int = 64;
    const IPT_SO_GET_ENTRIES: libc::c_int = 65;
    const NAME_BYTES: usize = 32;
    const INFO_BYTES: usize = 84;
    const ENTRIES_OFFSET: usize = (NAME_BYTES + 4).next_multiple_of(align_of::<u64>());
    // To ask for a table that is not there would make it.
    std::fs::read_to_string("/proc/thread-self/net/ip_tables_names").ok()?.lines().find(|name| *name == "nat")?;
    let socket = net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
    let ask = |request, bytes: usize, size: [u8; 4]| {
        let mut buffer = vec![0; bytes];
        buffer[..3].copy_from_slice(b"nat");
        buffer[NAME_BYTES..][..4].copy_from_slice(&size);
        let mut length = bytes as libc::socklen_t;
        let value = buffer.as_mut_ptr().cast();
        // SAFETY: the socket is open, and the kernel writes at most `length` bytes, which the buffer has.
        let code = unsafe { libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, request, value, &mut length) };
        (code == 0).then_some(buffer)
    };
    let size = *ask(IPT_SO_GET_INFO, INFO_BYTES, [0; 4])?.last_chunk()?;
    ask(IPT_SO_GET_ENTRIES, ENTRIES_OFFSET + u32::from_ne_bytes(size) as usize, size)
}
