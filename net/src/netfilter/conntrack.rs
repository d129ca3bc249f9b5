//! NAT is decided by a flow's first packet, and a UDP sender that never pauses never starts a new flow.

use std::io;

use super::message::{ACK, DUMP, attributes, exchange, find, message};

// From linux/netfilter/nfnetlink_conntrack.h.
const IPCTNL_MSG_CT_GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const IPCTNL_MSG_CT_DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_DST_PORT: u16 = 3;

/// Forgets the UDP flows to `ports`, so that their next packets meet the current rules.
pub fn forget_udp(ports: &[u16]) -> io::Result<()> {
    let matches = |tuple: &&[u8]| {
        let field = |kind| find(find(tuple, CTA_TUPLE_PROTO)?, kind);
        field(CTA_PROTO_NUM) == Some(&[libc::IPPROTO_UDP as u8])
            && ports.iter().any(|port| field(CTA_PROTO_DST_PORT) == Some(&port.to_be_bytes()))
    };
    let mut deletions = Vec::new();
    exchange(&message(IPCTNL_MSG_CT_GET, DUMP, 0, 0, &attributes())?, |family, flow| {
        if let Some(tuple) = find(flow, CTA_TUPLE_ORIG).filter(matches) {
            deletions.push(message(
                IPCTNL_MSG_CT_DELETE,
                ACK,
                family,
                0,
                &attributes().raw_nested(CTA_TUPLE_ORIG, tuple),
            ));
        }
    })?;
    deletions.into_iter().try_for_each(|deletion| match exchange(&deletion?, |_, _| {}) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        deleted => deleted,
    })
}
