//! A WireGuard device's key and peers, over generic netlink. All calls block.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;

use ipnet::IpNet;
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlHeader, GenlMessage};
use netlink_packet_wireguard::{
    WireguardAddressFamily as Family, WireguardAllowedIp, WireguardAllowedIpAttr as RangeAttribute,
    WireguardAttribute as Attribute, WireguardCmd as Command, WireguardMessage, WireguardPeer,
    WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags as PeerFlags,
};
use rtnetlink::packet_core::{
    Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, ParseableParametrized,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_GENERIC;

use super::model::{Key, Peer, Tunnel};

/// Keeps the mapping of a NAT in front of this node open, so that peers can call in. It is k3s's value.
const KEEPALIVE_SECONDS: u16 = 25;

pub struct Settings {
    pub device: u32,
    pub private_key: Key,
    pub port: u16,
    pub peers: Vec<Peer>,
    /// The peers of the last call, which may have been an earlier process's.
    pub previous: Vec<Peer>,
}

/// Returns the device's public key, which the kernel derives.
pub fn configure(settings: &Settings) -> io::Result<Key> {
    let family = family_id()?;
    let call = |cmd, flags, mut attributes: Vec<_>| {
        attributes.insert(0, Attribute::IfIndex(settings.device));
        exchange(family, flags, WireguardMessage { cmd, attributes })
    };
    // The kernel keeps its sessions if these are what it has.
    let identity = vec![Attribute::PrivateKey(settings.private_key), Attribute::ListenPort(settings.port)];
    call(Command::SetDevice, NLM_F_ACK, identity)?;
    let mut public_key = None;
    let mut present = BTreeMap::new();
    for attribute in call(Command::GetDevice, NLM_F_DUMP, vec![])?.into_iter().flat_map(|part| part.attributes) {
        match attribute {
            Attribute::PublicKey(key) => public_key = Some(key),
            Attribute::Peers(peers) => present.extend(peers.into_iter().filter_map(parse)),
            _ => {}
        }
    }
    for change in changes(present, &settings.peers, &settings.previous) {
        call(Command::SetDevice, NLM_F_ACK, vec![Attribute::Peers(vec![change])])?;
    }
    public_key.ok_or_else(|| io::Error::other("the device has no key"))
}

/// A peer's key and its ranges.
fn parse(WireguardPeer(attributes): WireguardPeer) -> Option<(Key, Vec<WireguardAllowedIp>)> {
    let mut key = None;
    let mut ranges = Vec::new();
    for attribute in attributes {
        match attribute {
            PeerAttribute::PublicKey(found) => key = Some(found),
            PeerAttribute::AllowedIps(found) => ranges = found,
            _ => {}
        }
    }
    Some((key?, ranges))
}

/// The kernel has learnt from their packets where peers behind NAT really are. So an address is set only when it is
/// news, and never because the kernel's differs.
fn changes(
    mut present: BTreeMap<Key, Vec<WireguardAllowedIp>>,
    peers: &[Peer],
    previous: &[Peer],
) -> Vec<WireguardPeer> {
    let announced: BTreeMap<_, _> = previous.iter().map(|peer| (peer.endpoint.tunnel, peer.endpoint.address)).collect();
    let mut changes = Vec::new();
    for Peer { subnet, endpoint, .. } in peers {
        let Tunnel::Wireguard { key, port } = endpoint.tunnel else { continue };
        let ranges = present.remove(&key);
        let has_moved = ranges.is_none() || announced.get(&endpoint.tunnel) != Some(&endpoint.address);
        let range = range_attributes(*subnet);
        let has_range = matches!(ranges.as_deref(), Some([only]) if range.iter().all(|part| only.0.contains(part)));
        if has_moved || !has_range {
            let mut change = vec![
                PeerAttribute::PublicKey(key),
                PeerAttribute::Flags(PeerFlags::ReplaceAllowedIps),
                PeerAttribute::AllowedIps(vec![WireguardAllowedIp(range)]),
                PeerAttribute::PersistentKeepalive(KEEPALIVE_SECONDS),
            ];
            change.extend(has_moved.then(|| PeerAttribute::Endpoint(SocketAddr::new(endpoint.address, port))));
            changes.push(WireguardPeer(change));
        }
    }
    let remove = |key| WireguardPeer(vec![PeerAttribute::PublicKey(key), PeerAttribute::Flags(PeerFlags::RemoveMe)]);
    present.into_keys().map(remove).chain(changes).collect()
}

fn range_attributes(range: IpNet) -> Vec<RangeAttribute> {
    let family = if range.addr().is_ipv4() { Family::Ipv4 } else { Family::Ipv6 };
    vec![
        RangeAttribute::Family(family),
        RangeAttribute::IpAddr(range.network()),
        RangeAttribute::Cidr(range.prefix_len()),
    ]
}

fn family_id() -> io::Result<u16> {
    let name = GenlCtrlAttrs::FamilyName(WireguardMessage::family_name().into());
    let answers = exchange(0, NLM_F_ACK, GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas: vec![name] })?;
    let id = |attribute| if let GenlCtrlAttrs::FamilyId(id) = attribute { Some(id) } else { None };
    answers.into_iter().flat_map(|answer| answer.nlas).find_map(id).ok_or(io::ErrorKind::Unsupported.into())
}

/// Sends one request, and reads its answers up to the acknowledgement or the end of the dump.
fn exchange<T>(family: u16, flags: u16, payload: T) -> io::Result<Vec<T>>
where
    T: GenlFamily + Emitable + ParseableParametrized<[u8], GenlHeader> + Debug,
{
    let mut payload = GenlMessage::from_payload(payload);
    payload.set_resolved_family_id(family);
    let mut request = NetlinkMessage::from(payload);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(NETLINK_GENERIC)?;
    socket.send(&bytes, 0)?;
    let mut answers = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let answer = NetlinkMessage::<GenlMessage<T>>::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((answer.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match answer.payload {
                NetlinkPayload::InnerMessage(message) => answers.push(message.payload),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => return Ok(answers),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::model::Endpoint;
    use super::*;

    fn peer(key: u8, address: &str) -> Peer {
        let tunnel = Tunnel::Wireguard { key: [key; 32], port: 51820 };
        let endpoint = Endpoint { address: address.parse().unwrap(), tunnel };
        Peer { name: String::new(), subnet: "10.244.1.0/24".parse().unwrap(), endpoint, other_addresses: vec![] }
    }

    #[test]
    fn an_endpoint_is_set_only_when_it_is_news() {
        let old = [peer(1, "192.168.1.2")];
        let present = || BTreeMap::from([([1; 32], vec![WireguardAllowedIp(range_attributes(old[0].subnet))])]);
        let sets_endpoint = |changes: Vec<WireguardPeer>| -> Vec<bool> {
            changes.iter().map(|change| change.0.iter().any(|it| matches!(it, PeerAttribute::Endpoint(_)))).collect()
        };
        assert!(changes(present(), &old, &old).is_empty());
        assert_eq!(sets_endpoint(changes(BTreeMap::new(), &old, &old)), [true]);
        assert_eq!(sets_endpoint(changes(present(), &[peer(1, "192.168.1.3")], &old)), [true]);
        assert_eq!(sets_endpoint(changes(present(), &[peer(2, "192.168.1.2")], &old)), [false, true]);
    }
}
