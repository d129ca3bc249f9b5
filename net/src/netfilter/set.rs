//! Sets and maps, whose keys and values are fields of a packet in a row.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::element::{self, Data, Elements};
use super::field::{Field, Value, concatenate, length, nft_note, nft_type, nft_typeof, split};
use super::transaction::{Step, in_table};
use super::uapi::*;

type Values = Vec<Value<'static>>;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    Keys,
    Map(Vec<Field>),
    /// A map to chains.
    Jumps,
    Ranges,
    /// Packets add its keys, which then expire.
    Learned,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Set {
    pub(super) name: String,
    pub(super) key: Vec<Field>,
    pub(super) kind: Kind,
    pub(super) elements: Elements,
}

impl Set {
    fn of(name: String, key: &[Field], kind: Kind) -> Self {
        Self { name, key: key.into(), kind, elements: Elements::new() }
    }

    pub fn new(name: String, key: &[Field]) -> Self {
        Self::of(name, key, Kind::Keys)
    }

    pub fn map(name: String, key: &[Field], value: &[Field]) -> Self {
        Self::of(name, key, Kind::Map(value.into()))
    }

    pub fn jumps(name: String, key: &[Field]) -> Self {
        Self::of(name, key, Kind::Jumps)
    }

    pub fn learned(name: String, key: &[Field]) -> Self {
        Self::of(name, key, Kind::Learned)
    }

    /// The addresses of `ranges`, which may overlap. Those of another family than the field's are left out.
    pub fn ranges(name: String, field: Field, ranges: &[IpNet]) -> Self {
        let number = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let key = |number: u128| number.to_be_bytes()[16 - field.bytes()..].to_vec();
        let mut set = Self::of(name, &[field], Kind::Ranges);
        let aggregated = IpNet::aggregate(&ranges.iter().map(IpNet::trunc).collect());
        for range in aggregated.iter().filter(|range| usize::from(range.max_prefix_len()) == field.bytes() * 8) {
            // A range that begins where the last one ended carries it on.
            let first = key(number(range.network()));
            if set.elements.remove(&first).is_none() {
                set.elements.insert(first, Data::None);
            }
            // One that reaches the last address has no end.
            let end = key(number(range.broadcast()).wrapping_add(1));
            if end.iter().any(|byte| *byte != 0) {
                set.elements.insert(end, Data::RangeEnd);
            }
        }
        set
    }

    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    /// A key keeps the first value that it is given.
    pub fn insert(&mut self, key: &[Value], value: &[Value]) {
        self.elements.entry(concatenate(key)).or_insert_with(|| Data::values(value));
    }

    /// The elements that the kernel has for this set in the `inet` table `table`: each key, its value, and the rest.
    pub fn read(&self, table: &str) -> io::Result<Vec<(Values, Values, Data)>> {
        let decode = |(key, data): (Vec<u8>, Data)| match (&self.kind, &data) {
            (Kind::Map(fields), Data::Value(value)) => (split(&self.key, &key), split(fields, value), data),
            _ => (split(&self.key, &key), Vec::new(), data),
        };
        Ok(element::read(libc::NFPROTO_INET, table, &self.name)?.into_iter().map(decode).collect())
    }

    /// `id` must differ from that of every other set in the transaction.
    pub(super) fn definition(&self, table: &str, id: u32) -> Step {
        let set = in_table(table).text(NFTA_SET_NAME, &self.name).number(NFTA_SET_ID, id);
        let set = set.number(NFTA_SET_KEY_TYPE, nft_type(&self.key)).number(NFTA_SET_KEY_LEN, length(&self.key));
        let flagged = |flags: libc::c_int| set.clone().number(NFTA_SET_FLAGS, flags as u32);
        let set = match &self.kind {
            // Without the note, `nft` prints a lone name backwards, and cannot load a saved copy of the host's rules.
            Kind::Keys if matches!(self.key[..], [Field::InputInterface | Field::OutputInterface]) => {
                let order = nft_note(NFTNL_UDATA_SET_KEYBYTEORDER, &BYTEORDER_HOST_ENDIAN.to_ne_bytes());
                flagged(0).bytes(NFTA_SET_USERDATA, &order)
            }
            Kind::Keys => flagged(0),
            Kind::Ranges => flagged(libc::NFT_SET_INTERVAL),
            Kind::Jumps => flagged(libc::NFT_SET_MAP).number(NFTA_SET_DATA_TYPE, NFT_DATA_VERDICT),
            // Given a size, the kernel would take the memory for it at once. With none, the set grows up to 65,535 keys.
            Kind::Learned => flagged(libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL),
            Kind::Map(value) => {
                let map = flagged(libc::NFT_SET_MAP).number(NFTA_SET_DATA_TYPE, nft_type(value));
                let map = map.number(NFTA_SET_DATA_LEN, length(value));
                if self.key.iter().any(|field| matches!(field, Field::Random { .. })) {
                    let key = nft_note(NFTNL_UDATA_SET_KEY_TYPEOF, &nft_typeof(&self.key));
                    let value = nft_note(NFTNL_UDATA_SET_DATA_TYPEOF, &nft_typeof(value));
                    map.bytes(NFTA_SET_USERDATA, &[key, value].concat())
                } else {
                    map
                }
            }
        };
        (libc::NFT_MSG_NEWSET, set)
    }
}
