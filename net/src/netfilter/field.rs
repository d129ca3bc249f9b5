//! The fields of a packet that rules look at, and their values.

use std::net::IpAddr;

/// Each field begins at a register of its own.
pub const REGISTER_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    /// The end of the name of a set or chain that serves one family.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Ipv4 => "v4",
            Self::Ipv6 => "v6",
        }
    }

    pub(super) fn number(self) -> u8 {
        match self {
            Self::Ipv4 => libc::NFPROTO_IPV4 as u8,
            Self::Ipv6 => libc::NFPROTO_IPV6 as u8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Source(Family),
    Destination(Family),
    Protocol,
    DestinationPort,
    InputInterface,
    OutputInterface,
    /// One of `count` numbers from `first` on, drawn anew for each packet.
    Random {
        first: u32,
        count: u32,
    },
}

impl Field {
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::Source(Family::Ipv4) | Self::Destination(Family::Ipv4) | Self::Random { .. } => 4,
            Self::Source(Family::Ipv6) | Self::Destination(Family::Ipv6) => 16,
            Self::Protocol => 1,
            Self::DestinationPort => 2,
            Self::InputInterface | Self::OutputInterface => libc::IFNAMSIZ,
        }
    }

    /// The number of the type by which `nft list` shows it. The kernel only keeps it.
    fn nft_type(self) -> u32 {
        const INTEGER: u32 = 4;
        const IPV4_ADDR: u32 = 7;
        const IPV6_ADDR: u32 = 8;
        const INET_PROTO: u32 = 12;
        const INET_SERVICE: u32 = 13;
        const IFNAME: u32 = 41;
        match self {
            Self::Source(Family::Ipv4) | Self::Destination(Family::Ipv4) => IPV4_ADDR,
            Self::Source(Family::Ipv6) | Self::Destination(Family::Ipv6) => IPV6_ADDR,
            Self::Protocol => INET_PROTO,
            Self::DestinationPort => INET_SERVICE,
            Self::InputInterface | Self::OutputInterface => IFNAME,
            Self::Random { .. } => INTEGER,
        }
    }

    /// The expression as `nft` notes it for `typeof`: its kind, and then its settings, by `nft`'s own numbers.
    fn nft_expression(self) -> Vec<u8> {
        const PAYLOAD: u32 = 7;
        const META: u32 = 9;
        const NUMGEN: u32 = 23;
        let (kind, settings) = match self {
            Self::Source(Family::Ipv4) => (PAYLOAD, vec![12, 11]),
            Self::Destination(Family::Ipv4) => (PAYLOAD, vec![12, 12]),
            Self::Source(Family::Ipv6) => (PAYLOAD, vec![13, 8]),
            Self::Destination(Family::Ipv6) => (PAYLOAD, vec![13, 9]),
            Self::DestinationPort => (PAYLOAD, vec![11, 2]),
            Self::Protocol => (META, vec![libc::NFT_META_L4PROTO as u32]),
            Self::InputInterface => (META, vec![libc::NFT_META_IIFNAME as u32]),
            Self::OutputInterface => (META, vec![libc::NFT_META_OIFNAME as u32]),
            Self::Random { .. } => (NUMGEN, vec![libc::NFT_NG_RANDOM as u32, 1, 0]),
        };
        nft_expression(kind, settings.iter().map(|setting| setting.to_ne_bytes().into()))
    }
}

/// What a [`Field`] holds.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Address(IpAddr),
    Protocol(u8),
    Port(u16),
    Interface(&'a str),
    Number(u32),
}

impl Value<'_> {
    pub(super) fn encode(self) -> Vec<u8> {
        match self {
            Self::Address(IpAddr::V4(address)) => address.octets().into(),
            Self::Address(IpAddr::V6(address)) => address.octets().into(),
            Self::Protocol(number) => vec![number],
            Self::Port(port) => port.to_be_bytes().into(),
            Self::Interface(name) => name.bytes().chain(std::iter::repeat(0)).take(libc::IFNAMSIZ).collect(),
            Self::Number(number) => number.to_ne_bytes().into(),
        }
    }
}

/// A field that stands alone has its own size, and one of several is padded to whole registers.
fn padded(bytes: usize, fields: usize) -> usize {
    if fields == 1 { bytes } else { bytes.next_multiple_of(REGISTER_BYTES) }
}

pub(super) fn concatenate(values: &[Value]) -> Vec<u8> {
    let mut encoded = Vec::new();
    for value in values {
        encoded.extend(value.encode());
        encoded.resize(padded(encoded.len(), values.len()), 0);
    }
    encoded
}

/// Undoes [`concatenate`]. It ends early if `encoded` is too short.
pub(super) fn split(fields: &[Field], mut encoded: &[u8]) -> Vec<Value<'static>> {
    let decode = |field: &Field| {
        let bytes = encoded.get(..field.bytes())?;
        encoded = encoded.get(padded(field.bytes(), fields.len())..).unwrap_or_default();
        Some(match (field, bytes) {
            (Field::Protocol, [number]) => Value::Protocol(*number),
            (Field::DestinationPort, _) => Value::Port(u16::from_be_bytes(bytes.try_into().ok()?)),
            (Field::Random { .. }, _) => Value::Number(u32::from_ne_bytes(bytes.try_into().ok()?)),
            _ => Value::Address(address(bytes)?),
        })
    };
    fields.iter().map_while(decode).collect()
}

pub(super) fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

pub(super) fn length(fields: &[Field]) -> u32 {
    fields.iter().map(|field| padded(field.bytes(), fields.len()) as u32).sum()
}

pub(super) fn nft_type(fields: &[Field]) -> u32 {
    const TYPE_BITS: u32 = 6;
    fields.iter().fold(0, |types, field| types << TYPE_BITS | field.nft_type())
}

/// A random number has no type with a name. Without this note, `nft -f` could not load what `nft list` printed.
pub(super) fn nft_typeof(fields: &[Field]) -> Vec<u8> {
    const CONCATENATION: u32 = 13;
    nft_expression(CONCATENATION, fields.iter().map(|field| field.nft_expression()))
}

fn nft_expression(kind: u32, parts: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let parts: Vec<u8> = parts.zip(0..).flat_map(|(part, at)| nft_note(at, &part)).collect();
    [nft_note(0, &kind.to_ne_bytes()), nft_note(1, &parts)].concat()
}

/// One entry of the user data that the kernel keeps for `nft`.
pub(super) fn nft_note(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}
