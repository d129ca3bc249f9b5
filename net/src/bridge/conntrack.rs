//! NAT is decided by a flow's first packet, and a UDP sender that never pauses never starts a new flow.

use std::io;

use super::netfilter::{ACK, Attributes, exchange, find, message};

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const TUPLE_ORIG: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const PROTO_NUM: u16 = 1;
const PROTO_DST_PORT: u16 = 3;

/// Forgets the UDP flows to `ports`, so that their next packets meet the current rules.
pub fn forget_udp(ports: &[u16]) -> io::Result<()> {
    if ports.is_empty() {
        return Ok(());
    }
    let matches = |tuple: &&[u8]| {
        let field = |kind| find(find(tuple, TUPLE_PROTO)?, kind);
        field(PROTO_NUM) == Some(&[libc::IPPROTO_UDP as u8])
            && ports.iter().any(|port| field(PROTO_DST_PORT) == Some(&port.to_be_bytes()))
    };
    let mut deletions = Vec::new();
    exchange(&message(GET, libc::NLM_F_DUMP as u16, 0, 0, &Attributes::default()), |family, flow| {
        if let Some(tuple) = find(flow, TUPLE_ORIG).filter(matches) {
            deletions.push(message(DELETE, ACK, family, 0, &Attributes::default().raw_nested(TUPLE_ORIG, tuple)));
        }
    })?;
    deletions.iter().try_for_each(|deletion| match exchange(deletion, |_, _| {}) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        deleted => deleted,
    })
}
