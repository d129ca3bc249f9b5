//! Changes to nftables, which the kernel applies all or not at all, and questions about it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use libc::c_int;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SocketFlags};

use super::message::{
    ACK, Attributes, DUMP, MESSAGE_HEADER_BYTES, attributes, exchange, message, outcome, send, socket,
};
use super::uapi::NFTA_TABLE_NAME;
use crate::error::locked;

const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_APPEND) as u16;
const CREATING: [c_int; 5] = [
    libc::NFT_MSG_NEWTABLE,
    libc::NFT_MSG_NEWCHAIN,
    libc::NFT_MSG_NEWRULE,
    libc::NFT_MSG_NEWSET,
    libc::NFT_MSG_NEWSETELEM,
];

/// A kind of message, such as `NFT_MSG_NEWRULE`, and what it says.
pub type Step = (c_int, Attributes);

pub fn in_table(name: &str) -> Attributes {
    attributes().text(NFTA_TABLE_NAME, name)
}

fn request(kind: c_int, flags: u16, family: c_int, attributes: &Attributes) -> io::Result<Vec<u8>> {
    message((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, family as u8, 0, attributes)
}

/// Closing a socket waits until the kernel has freed what was deleted through it, so frequent changes keep one open.
pub struct Connection(Mutex<OwnedFd>);

/// One connection for all who hold this, open while any of them uses it.
#[derive(Clone, Default)]
pub struct SharedConnection(Arc<Mutex<Weak<Connection>>>);

impl SharedConnection {
    pub(super) fn open(&self) -> io::Result<Arc<Connection>> {
        let mut shared = locked(&self.0);
        let connection = shared.upgrade().map_or_else(|| Connection::open().map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&connection);
        Ok(connection)
    }
}

impl Connection {
    pub fn open() -> io::Result<Self> {
        let socket = socket(SocketFlags::NONBLOCK)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self(Mutex::new(socket)))
    }

    /// The number by which the kernel's reports name this connection.
    pub fn port(&self) -> io::Result<u32> {
        Ok(SocketAddrNetlink::try_from(net::getsockname(&*locked(&self.0))?)?.pid())
    }

    /// Applies the steps for each family, all in one transaction.
    pub fn commit(&self, steps: &[(c_int, impl AsRef<[Step]>)]) -> io::Result<()> {
        let edge = |kind| message(kind as u16, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u16, &attributes());
        let mut batch = edge(libc::NFNL_MSG_BATCH_BEGIN)?;
        for (family, steps) in steps {
            for (kind, attributes) in steps.as_ref() {
                batch.extend(request(*kind, if CREATING.contains(kind) { CREATE } else { 0 }, *family, attributes)?);
            }
        }
        batch.extend(edge(libc::NFNL_MSG_BATCH_END)?);
        let socket = locked(&self.0);
        send(&socket, &batch)?;
        Self::first_error(&socket)
    }

    /// The kernel does the work inside the send, and answers only the steps that fail.
    fn first_error(socket: &OwnedFd) -> io::Result<()> {
        let mut first = Ok(());
        let mut has_overflowed = false;
        // An answer repeats its step, which is cut off here.
        let mut answer = [0; 64];
        loop {
            match net::recv(socket, &mut answer[..], RecvFlags::empty()) {
                Ok(_) => first = first.and(outcome(&answer[MESSAGE_HEADER_BYTES..])),
                Err(Errno::NOBUFS) => has_overflowed = true,
                Err(Errno::AGAIN) if has_overflowed => return first.and(Err(Errno::NOBUFS.into())),
                Err(Errno::AGAIN) => return first,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub fn commit(family: c_int, steps: &[Step]) -> io::Result<()> {
    Connection::open()?.commit(&[(family, steps)])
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
