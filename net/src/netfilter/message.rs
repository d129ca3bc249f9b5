//! Messages of netfilter's netlink family, and a blocking exchange of them.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

pub const ACK: u16 = libc::NLM_F_ACK as u16;
pub const DUMP: u16 = libc::NLM_F_DUMP as u16;
/// The most that the kernel puts into one datagram.
pub const DATAGRAM_BYTES: usize = 32 << 10;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
pub const MESSAGE_HEADER_BYTES: usize = 16;
const FAMILY_HEADER_BYTES: usize = 4;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Encoded attributes. Numbers are big-endian in this family.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes {
    encoded: Vec<u8>,
    /// An attribute's length has 16 bits. One that is longer is left out, and no message can then be made.
    has_overflowed: bool,
}

pub fn attributes() -> Attributes {
    Attributes::default()
}

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        match u16::try_from(ATTRIBUTE_HEADER_BYTES + value.len()) {
            Ok(length) => self.encoded.extend(length.to_ne_bytes().iter().chain(&kind.to_ne_bytes()).chain(value)),
            Err(_) => self.has_overflowed = true,
        }
        self.encoded.resize(self.encoded.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(mut self, kind: u16, inner: Self) -> Self {
        self.has_overflowed |= inner.has_overflowed;
        self.raw_nested(kind, &inner.encoded)
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.encoded.len()
    }

    pub fn raw_nested(self, kind: u16, inner: &[u8]) -> Self {
        self.bytes(kind | NESTED, inner)
    }
}

/// The kind and value of each of the encoded attributes.
pub fn each_attribute(mut encoded: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d, ..] = *encoded else { return None };
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = encoded.get(ATTRIBUTE_HEADER_BYTES..length)?;
        encoded = encoded.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & !NESTED, value))
    })
}

pub fn find(encoded: &[u8], kind: u16) -> Option<&[u8]> {
    each_attribute(encoded).find(|(other, _)| *other == kind).map(|(_, value)| value)
}

/// One request. `kind` has the subsystem in its high byte.
pub fn message(kind: u16, flags: u16, family: u8, resource: u16, attributes: &Attributes) -> io::Result<Vec<u8>> {
    if attributes.has_overflowed {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "a netlink attribute is longer than 64 KiB"));
    }
    let length = (MESSAGE_HEADER_BYTES + FAMILY_HEADER_BYTES + attributes.encoded.len()) as u32;
    let flags = flags | libc::NLM_F_REQUEST as u16;
    let header = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
    Ok([&header[..], &[family, 0], &resource.to_be_bytes(), &attributes.encoded].concat())
}

/// The kind and the body of each message in a datagram.
pub fn each_message(mut datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d, e, f, ..] = *datagram else { return None };
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let body = datagram.get(MESSAGE_HEADER_BYTES..length)?;
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([e, f]), body))
    })
}

/// The family and the attributes in the body of a message.
pub fn split_body(body: &[u8]) -> Option<(u8, &[u8])> {
    Some((*body.first()?, body.get(FAMILY_HEADER_BYTES..)?))
}

pub fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let protocol = Some(net::netlink::NETFILTER);
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags | SocketFlags::CLOEXEC, protocol)?)
}

pub fn send(socket: &OwnedFd, request: &[u8]) -> io::Result<()> {
    if request.len() > sockopt::socket_send_buffer_size(socket)? / 2 {
        sockopt::set_socket_send_buffer_size_force(socket, request.len() * 2)?;
    }
    Ok(net::send(socket, request, SendFlags::empty()).map(drop)?)
}

/// What the body of an acknowledgement says.
pub fn outcome(body: &[u8]) -> io::Result<()> {
    match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Sends `request` and reads until the first acknowledgement, error or end of a dump.
/// `each` gets the family and the attributes of every other answer.
pub fn exchange(request: &[u8], mut each: impl FnMut(u8, &[u8])) -> io::Result<()> {
    let socket = socket(SocketFlags::empty())?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(ANSWER_TIMEOUT))?;
    send(&socket, request)?;
    let mut buffer = vec![0; DATAGRAM_BYTES];
    loop {
        let (received, _) = rustix::io::retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        for (kind, body) in each_message(&buffer[..received]) {
            if matches!(i32::from(kind), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return outcome(body);
            }
            if let Some((family, attributes)) = split_body(body) {
                each(family, attributes);
            }
        }
    }
}
