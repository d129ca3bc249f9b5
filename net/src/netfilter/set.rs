//! Sets and maps, whose keys and values are fields of a packet in a row.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::message::{Attributes, attributes, each_attribute, find};
use super::transaction::{Step, in_table};
use super::uapi::*;

/// An element takes 164 bytes at most, so that this many stay within the 64 KiB of one attribute.
const ELEMENTS_PER_MESSAGE: usize = 256;
/// Each field begins at a register of its own.
pub const REGISTER_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Source(Family),
    Destination(Family),
    Protocol,
    DestinationPort,
}

impl Field {
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::Source(Family::Ipv4) | Self::Destination(Family::Ipv4) => 4,
            Self::Source(Family::Ipv6) | Self::Destination(Family::Ipv6) => 16,
            Self::Protocol => 1,
            Self::DestinationPort => 2,
        }
    }

    /// The number of the type by which `nft list` shows it. The kernel only keeps it.
    fn nft_type(self) -> u32 {
        const IPV4_ADDR: u32 = 7;
        const IPV6_ADDR: u32 = 8;
        const INET_PROTO: u32 = 12;
        const INET_SERVICE: u32 = 13;
        match self {
            Self::Source(Family::Ipv4) | Self::Destination(Family::Ipv4) => IPV4_ADDR,
            Self::Source(Family::Ipv6) | Self::Destination(Family::Ipv6) => IPV6_ADDR,
            Self::Protocol => INET_PROTO,
            Self::DestinationPort => INET_SERVICE,
        }
    }
}

/// What a [`Field`] holds.
#[derive(Clone, Copy)]
pub enum Value {
    Address(IpAddr),
    Protocol(u8),
    Port(u16),
}

impl Value {
    pub(super) fn encode(self) -> Vec<u8> {
        match self {
            Self::Address(IpAddr::V4(address)) => address.octets().into(),
            Self::Address(IpAddr::V6(address)) => address.octets().into(),
            Self::Protocol(number) => vec![number],
            Self::Port(port) => port.to_be_bytes().into(),
        }
    }
}

/// Encoded keys, each with its encoded value, which is empty in a set.
pub(super) type Elements = BTreeMap<Vec<u8>, Vec<u8>>;

/// It is a map if it has a `value`.
#[derive(Clone, Debug, PartialEq)]
pub struct Set {
    pub(super) name: String,
    pub(super) key: Vec<Field>,
    value: Vec<Field>,
    pub(super) elements: Elements,
}

impl Set {
    pub fn new(name: String, key: &[Field]) -> Self {
        Self::map(name, key, &[])
    }

    pub fn map(name: String, key: &[Field], value: &[Field]) -> Self {
        Self { name, key: key.into(), value: value.into(), elements: Elements::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    /// A key keeps the first value that it is given.
    pub fn insert(&mut self, key: &[Value], value: &[Value]) {
        self.elements.entry(concatenate(key)).or_insert_with(|| concatenate(value));
    }

    /// `id` must differ from that of every other set in the transaction.
    pub(super) fn steps(&self, table: &str, id: u32) -> Vec<Step> {
        let mut set = in_table(table).text(NFTA_SET_NAME, &self.name).number(NFTA_SET_ID, id);
        set = set.number(NFTA_SET_KEY_TYPE, nft_type(&self.key)).number(NFTA_SET_KEY_LEN, length(&self.key));
        if !self.value.is_empty() {
            set = set.number(NFTA_SET_FLAGS, libc::NFT_SET_MAP as u32);
            set = set.number(NFTA_SET_DATA_TYPE, nft_type(&self.value)).number(NFTA_SET_DATA_LEN, length(&self.value));
        }
        let mut steps = vec![(libc::NFT_MSG_NEWSET, set)];
        for part in Vec::from_iter(&self.elements).chunks(ELEMENTS_PER_MESSAGE) {
            let list = part.iter().fold(attributes(), |list, (key, value)| {
                let element = attributes().nested(NFTA_SET_ELEM_KEY, data(key));
                let element = if value.is_empty() { element } else { element.nested(NFTA_SET_ELEM_DATA, data(value)) };
                list.nested(NFTA_LIST_ELEM, element)
            });
            steps.push((libc::NFT_MSG_NEWSETELEM, self.element_list(table).nested(NFTA_SET_ELEM_LIST_ELEMENTS, list)));
        }
        steps
    }

    pub(super) fn element_list(&self, table: &str) -> Attributes {
        in_table(table).text(NFTA_SET_ELEM_LIST_SET, &self.name)
    }
}

/// The elements in one message of the kernel's list.
pub(super) fn decode_elements(message: &[u8]) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    each_attribute(find(message, NFTA_SET_ELEM_LIST_ELEMENTS).unwrap_or_default()).map(|(_, element)| {
        let part = |kind| find(element, kind).and_then(|data| find(data, NFTA_DATA_VALUE)).unwrap_or_default().to_vec();
        (part(NFTA_SET_ELEM_KEY), part(NFTA_SET_ELEM_DATA))
    })
}

pub(super) fn data(value: &[u8]) -> Attributes {
    attributes().bytes(NFTA_DATA_VALUE, value)
}

/// A field that stands alone has its own size, and one of several is padded to whole registers.
fn padded(bytes: usize, fields: usize) -> usize {
    if fields == 1 { bytes } else { bytes.next_multiple_of(REGISTER_BYTES) }
}

fn concatenate(values: &[Value]) -> Vec<u8> {
    let mut encoded = Vec::new();
    for value in values {
        encoded.extend(value.encode());
        encoded.resize(padded(encoded.len(), values.len()), 0);
    }
    encoded
}

fn length(fields: &[Field]) -> u32 {
    fields.iter().map(|field| padded(field.bytes(), fields.len()) as u32).sum()
}

fn nft_type(fields: &[Field]) -> u32 {
    const TYPE_BITS: u32 = 6;
    fields.iter().fold(0, |types, field| types << TYPE_BITS | field.nft_type())
}
