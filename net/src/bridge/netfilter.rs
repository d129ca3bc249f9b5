//! Messages of netfilter's netlink family, and a blocking exchange of them.

use std::io;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

pub const ACK: u16 = libc::NLM_F_ACK as u16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
const HEADER: usize = 16;

/// Encoded attributes. Numbers are big-endian in this family.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes().iter().chain(&kind.to_ne_bytes()).chain(value));
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, inner: Self) -> Self {
        self.raw_nested(kind, &inner.0)
    }

    pub fn raw_nested(self, kind: u16, inner: &[u8]) -> Self {
        self.bytes(kind | NESTED, inner)
    }
}

/// The value of the attribute `kind` in encoded attributes.
pub fn find(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    while let [a, b, c, d, ..] = *attributes {
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & !NESTED == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
    None
}

/// One request. `kind` has the subsystem in its high byte.
pub fn message(kind: u16, flags: u16, family: u8, resource: u16, attributes: &Attributes) -> Vec<u8> {
    let length = (HEADER + 4 + attributes.0.len()) as u32;
    let flags = flags | libc::NLM_F_REQUEST as u16;
    let header = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
    [&header[..], &[family, 0], &resource.to_be_bytes(), &attributes.0].concat()
}

/// Sends `request` and reads until the first acknowledgement, error or end of a dump.
/// `each` gets the family and the attributes of every other answer.
pub fn exchange(request: &[u8], mut each: impl FnMut(u8, &[u8])) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(net::netlink::NETFILTER))?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(Duration::from_secs(10)))?;
    if request.len() > sockopt::socket_send_buffer_size(&socket)? / 2 {
        sockopt::set_socket_send_buffer_size_force(&socket, request.len() * 2)?;
    }
    net::send(&socket, request, SendFlags::empty())?;
    let mut buffer = vec![0; 32 << 10];
    loop {
        let (received, _) = rustix::io::retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..received];
        while let [a, b, c, d, e, f, ..] = *rest {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            match (i32::from(u16::from_ne_bytes([e, f])), rest.get(HEADER..length)) {
                (libc::NLMSG_DONE, _) | (libc::NLMSG_ERROR, Some([0, 0, 0, 0, ..])) => return Ok(()),
                (libc::NLMSG_ERROR, Some(&[a, b, c, d, ..])) => {
                    return Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])));
                }
                (_, Some([family, _, _, _, attributes @ ..])) => each(*family, attributes),
                _ => return Err(io::Error::new(io::ErrorKind::InvalidData, "a netlink answer is cut short")),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
