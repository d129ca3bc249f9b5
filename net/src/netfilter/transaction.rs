//! Changes to nftables, which the kernel applies all or not at all, and questions about it.

use std::io;

use libc::c_int;

use super::message::{ACK, Attributes, DUMP, attributes, exchange, message};
use super::uapi::NFTA_TABLE_NAME;

const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_APPEND) as u16;

/// A kind of message, such as `NFT_MSG_NEWRULE`, and what it says.
pub type Step = (c_int, Attributes);

pub fn in_table(name: &str) -> Attributes {
    attributes().text(NFTA_TABLE_NAME, name)
}

fn request(kind: c_int, flags: u16, family: c_int, attributes: &Attributes) -> io::Result<Vec<u8>> {
    message((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, family as u8, 0, attributes)
}

pub fn commit(family: c_int, steps: &[Step]) -> io::Result<()> {
    let edge = |kind| message(kind as u16, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u16, &attributes());
    let mut batch = edge(libc::NFNL_MSG_BATCH_BEGIN)?;
    for (at, (kind, attributes)) in steps.iter().enumerate() {
        let create = if matches!(*kind, libc::NFT_MSG_DELTABLE | libc::NFT_MSG_DELCHAIN) { 0 } else { CREATE };
        // Errors are answered in order and unasked, so the last step's acknowledgement speaks for all.
        let acknowledge = if at + 1 == steps.len() { ACK } else { 0 };
        batch.extend(request(*kind, create | acknowledge, family, attributes)?);
    }
    batch.extend(edge(libc::NFNL_MSG_BATCH_END)?);
    exchange(&batch, |_, _| {})
}

pub fn exists(get: c_int, family: c_int, name: &Attributes) -> io::Result<bool> {
    match exchange(&request(get, ACK, family, name)?, |_, _| {}) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        answer => answer.map(|()| true),
    }
}

/// Gives `each` the attributes of every object in `parent`, which need not exist.
pub fn list(get: c_int, family: c_int, parent: &Attributes, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    match exchange(&request(get, DUMP, family, parent)?, |_, object| each(object)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        listed => listed,
    }
}
