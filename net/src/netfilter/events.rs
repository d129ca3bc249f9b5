//! The kernel's reports of changes to nftables, by any program.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SocketFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::message::{DATAGRAM_BYTES, each_message, find, socket, split_body};
use super::uapi::NFTA_TABLE_NAME;

pub struct Events(AsyncFd<OwnedFd>);

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let socket = socket(SocketFlags::NONBLOCK)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1)))?;
        // SAFETY: the registration owns the socket, which stays open and is never replaced.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    /// Returns when the `inet` table `name` has changed, or when reports were lost and so it may have.
    pub async fn changed(&self, name: &str) -> io::Result<()> {
        loop {
            let mut ready = self.0.ready(Interest::READABLE | Interest::ERROR).await?;
            let mut buffer = vec![0; DATAGRAM_BYTES];
            let mut has_changed = false;
            // One transaction makes many reports, which need one answer.
            loop {
                match net::recv(&self.0, &mut buffer[..], RecvFlags::empty()) {
                    Ok((received, _)) => has_changed |= mentions(&buffer[..received], name),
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

fn mentions(datagram: &[u8], table: &str) -> bool {
    each_message(datagram).filter_map(|(_, body)| split_body(body)).any(|(family, attributes)| {
        let name = find(attributes, NFTA_TABLE_NAME).and_then(|name| name.strip_suffix(&[0]));
        i32::from(family) == libc::NFPROTO_INET && name == Some(table.as_bytes())
    })
}
