//! The elements of sets, to and from the kernel.

use std::collections::BTreeMap;
use std::io;

use libc::c_int;

use super::field::{Value, concatenate, nft_note};
use super::message::{Attributes, attributes, each_attribute, find};
use super::name::plain;
use super::transaction::{Step, in_table, list};
use super::uapi::*;

/// An element takes 400 bytes at most, so that this many stay within the 64 KiB of one attribute.
const ELEMENTS_PER_MESSAGE: usize = 128;
/// The most that `nft` reads back.
const COMMENT_BYTES: usize = 127;

/// By encoded key.
pub(super) type Elements = BTreeMap<Vec<u8>, Data>;

/// What an element has beside its key.
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    None,
    Value(Vec<u8>),
    Jump(String),
    Comment(String),
    /// The key is the first that is past a range.
    RangeEnd,
    ExpiresInMilliseconds(u64),
}

impl Data {
    pub fn comment(text: &str) -> Self {
        Self::Comment(plain(text, COMMENT_BYTES))
    }

    pub fn values(values: &[Value]) -> Self {
        if values.is_empty() { Self::None } else { Self::Value(concatenate(values)) }
    }
}

pub(super) fn data(value: &[u8]) -> Attributes {
    attributes().bytes(NFTA_DATA_VALUE, value)
}

pub(super) fn verdict(code: c_int, chain: Option<&str>) -> Attributes {
    let verdict = attributes().number(NFTA_VERDICT_CODE, code as u32);
    let verdict = chain.into_iter().fold(verdict, |verdict, chain| verdict.text(NFTA_VERDICT_CHAIN, chain));
    attributes().nested(NFTA_DATA_VERDICT, verdict)
}

fn encode(key: &[u8], beside: &Data) -> Attributes {
    let element = attributes().nested(NFTA_SET_ELEM_KEY, data(key));
    match beside {
        Data::None => element,
        Data::Value(value) => element.nested(NFTA_SET_ELEM_DATA, data(value)),
        Data::Jump(chain) => element.nested(NFTA_SET_ELEM_DATA, verdict(libc::NFT_JUMP, Some(chain))),
        Data::Comment(text) => element.bytes(NFTA_SET_ELEM_USERDATA, &nft_note(0, &[text.as_bytes(), &[0]].concat())),
        Data::RangeEnd => element.number(NFTA_SET_ELEM_FLAGS, libc::NFT_SET_ELEM_INTERVAL_END as u32),
        Data::ExpiresInMilliseconds(left) => element.bytes(NFTA_SET_ELEM_TIMEOUT, &left.to_be_bytes()),
    }
}

fn decode(element: &[u8]) -> Option<(Vec<u8>, Data)> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
    let beside = each_attribute(element).find_map(|(kind, value)| match kind {
        NFTA_SET_ELEM_DATA => match find(value, NFTA_DATA_VALUE) {
            Some(value) => Some(Data::Value(value.into())),
            None => Some(Data::Jump(text(find(find(value, NFTA_DATA_VERDICT)?, NFTA_VERDICT_CHAIN)?))),
        },
        NFTA_SET_ELEM_USERDATA => Some(Data::Comment(text(value.strip_prefix(&[0])?.get(1..)?))),
        NFTA_SET_ELEM_FLAGS => Some(Data::RangeEnd),
        NFTA_SET_ELEM_EXPIRATION => {
            Some(Data::ExpiresInMilliseconds(u64::from_be_bytes(value.try_into().ok()?).max(1)))
        }
        _ => None,
    });
    Some((find(find(element, NFTA_SET_ELEM_KEY)?, NFTA_DATA_VALUE)?.into(), beside.unwrap_or(Data::None)))
}

/// `kind` is `NFT_MSG_NEWSETELEM` or `NFT_MSG_DELSETELEM`.
pub(super) fn steps(kind: c_int, table: &str, set: &str, elements: &[(&Vec<u8>, &Data)]) -> Vec<Step> {
    let step = |part: &[(&Vec<u8>, &Data)]| {
        let list = part.iter().fold(attributes(), |list, (key, beside)| {
            let is_needed = kind == libc::NFT_MSG_NEWSETELEM || **beside == Data::RangeEnd;
            list.nested(NFTA_LIST_ELEM, encode(key, if is_needed { beside } else { &Data::None }))
        });
        (kind, in_table(table).text(NFTA_SET_ELEM_LIST_SET, set).nested(NFTA_SET_ELEM_LIST_ELEMENTS, list))
    };
    elements.chunks(ELEMENTS_PER_MESSAGE).map(step).collect()
}

/// What the kernel has in a set, which need not exist.
pub(super) fn read(family: c_int, table: &str, set: &str) -> io::Result<Elements> {
    let mut elements = Elements::new();
    list(libc::NFT_MSG_GETSETELEM, family, &in_table(table).text(NFTA_SET_ELEM_LIST_SET, set), |message| {
        let listed = each_attribute(find(message, NFTA_SET_ELEM_LIST_ELEMENTS).unwrap_or_default());
        elements.extend(listed.filter_map(|(_, element)| decode(element)));
    })?;
    Ok(elements)
}
