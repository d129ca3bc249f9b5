//! The kernel's reports of changes to nftables, by any program.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::c_int;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SocketFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::message::{DATAGRAM_BYTES, each_message, find, socket, split_body};
use super::transaction::Connection;
use super::uapi::NFTA_TABLE_NAME;

pub struct Events(AsyncFd<OwnedFd>);

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let socket = socket(SocketFlags::NONBLOCK)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1)))?;
        // SAFETY: the registration owns the socket, which stays open and is never replaced.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    /// The kernel keeps back the reports of what is changed through `connection`.
    pub(super) fn ignore(&self, connection: &Connection) -> io::Result<()> {
        const PORT_OFFSET: u32 = 12;
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, PORT_OFFSET),
            step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, connection.port()?.to_be()),
            step(libc::BPF_RET | libc::BPF_K, 0, 0),
            step(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
        ];
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let value = (&raw const filter).cast();
        let size = size_of_val(&filter) as libc::socklen_t;
        // SAFETY: the socket is open, and the kernel copies the program, which outlives the call.
        let code =
            unsafe { libc::setsockopt(self.0.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size) };
        if code < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Returns when a table called `name` has changed, or when reports were lost and so it may have.
    pub async fn changed(&self, name: &str) -> io::Result<()> {
        self.reported(&|_, attributes| names(attributes, NFTA_TABLE_NAME, name)).await
    }

    /// Like `changed`, for any report that `matters`. That gets its kind, such as `NFT_MSG_NEWTABLE`, and attributes.
    pub(super) async fn reported(&self, matters: &(dyn Fn(c_int, &[u8]) -> bool + Sync)) -> io::Result<()> {
        let any_matters = |datagram: &[u8]| {
            each_message(datagram).any(|(kind, body)| {
                split_body(body).is_some_and(|(_, attributes)| matters((kind & 0xff).into(), attributes))
            })
        };
        loop {
            let mut ready = self.0.ready(Interest::READABLE | Interest::ERROR).await?;
            let mut buffer = vec![0; DATAGRAM_BYTES];
            let mut has_changed = false;
            // One transaction makes many reports, which need one answer.
            loop {
                match net::recv(&self.0, &mut buffer[..], RecvFlags::empty()) {
                    Ok((received, _)) => has_changed |= any_matters(&buffer[..received]),
                    Err(Errno::NOBUFS) => has_changed = true,
                    Err(Errno::AGAIN) => break,
                    Err(error) => return Err(error.into()),
                }
            }
            ready.clear_ready();
            if has_changed {
                return Ok(());
            }
        }
    }
}

/// Whether the attribute `kind` is the text `name`.
pub(super) fn names(attributes: &[u8], kind: u16, name: &str) -> bool {
    find(attributes, kind).and_then(|text| text.strip_suffix(&[0])) == Some(name.as_bytes())
}
