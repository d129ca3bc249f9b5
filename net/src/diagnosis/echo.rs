//! ICMP echo, which most firewalls let through and which leaves no line in a peer's log.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

const ROUNDS: u8 = 3;
const ROUND_TIME: Duration = Duration::from_secs(1);
/// The type of a request and of a reply, for IPv4 and for IPv6.
const TYPES_V4: (u8, u8) = (8, 0);
const TYPES_V6: (u8, u8) = (128, 129);

/// Those of `addresses` that answer. It blocks, for some seconds if one does not.
pub fn answering(addresses: &BTreeSet<IpAddr>) -> io::Result<BTreeSet<IpAddr>> {
    let (mut silent_v4, mut silent_v6) = addresses.iter().partition(|address| address.is_ipv4());
    ask(true, &mut silent_v4)?;
    ask(false, &mut silent_v6)?;
    Ok(&(addresses - &silent_v4) - &silent_v6)
}

/// Removes each address that answers from `silent`.
fn ask(is_v4: bool, silent: &mut BTreeSet<IpAddr>) -> io::Result<()> {
    if silent.is_empty() {
        return Ok(());
    }
    let (family, protocol, (request, reply)) = if is_v4 {
        (AddressFamily::INET, ipproto::ICMP, TYPES_V4)
    } else {
        (AddressFamily::INET6, ipproto::ICMPV6, TYPES_V6)
    };
    // std has no raw sockets, and its calls for datagrams suit them.
    let socket = UdpSocket::from(socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(protocol))?);
    socket.set_read_timeout(Some(ROUND_TIME / 10))?;
    // All but the type is zero, so its complement is the checksum. For IPv6 the kernel fills that in.
    let message = [request, 0, !request, 0xff, 0, 0, 0, 0];
    for _ in 0..ROUNDS {
        // One that cannot be sent to stays silent.
        silent.iter().for_each(|address| drop(socket.send_to(&message, SocketAddr::new(*address, 0))));
        let deadline = Instant::now() + ROUND_TIME;
        while !silent.is_empty() && Instant::now() < deadline {
            let mut packet = [0; 128];
            let Ok((_, from)) = socket.recv_from(&mut packet) else { continue };
            // Only IPv4 hands its header over.
            let header = if is_v4 { usize::from(packet[0] & 0x0f) * 4 } else { 0 };
            if packet[header] == reply {
                silent.remove(&from.ip());
            }
        }
    }
    Ok(())
}
