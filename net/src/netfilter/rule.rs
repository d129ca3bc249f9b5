//! A rule: conditions on a packet, and then what is done with it.

use ipnet::IpNet;
use libc::c_int;

use super::message::{Attributes, attributes};
use super::set::{Family, Field, REGISTER_BYTES, Set, Value, data};
use super::uapi::*;

/// The first of the 32-bit registers. A longer value runs on into the next ones.
const REGISTER: u32 = libc::NFT_REG32_00 as u32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule(pub(super) Attributes);

impl Rule {
    fn expression(self, name: &str, settings: Attributes) -> Self {
        let expression = attributes().text(NFTA_EXPR_NAME, name).nested(NFTA_EXPR_DATA, settings);
        Self(self.0.nested(NFTA_LIST_ELEM, expression))
    }

    fn meta(self, key: c_int, register: u32) -> Self {
        self.expression("meta", attributes().number(NFTA_META_DREG, register).number(NFTA_META_KEY, key as u32))
    }

    fn load(self, field: Field, register: u32) -> Self {
        // Where each field is in its header.
        let (header, offset) = match field {
            Field::Protocol => return self.meta(libc::NFT_META_L4PROTO, register),
            Field::Source(Family::Ipv4) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 12),
            Field::Destination(Family::Ipv4) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 16),
            Field::Source(Family::Ipv6) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 8),
            Field::Destination(Family::Ipv6) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 24),
            Field::DestinationPort => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2),
        };
        let payload = attributes()
            .number(NFTA_PAYLOAD_DREG, register)
            .number(NFTA_PAYLOAD_BASE, header as u32)
            .number(NFTA_PAYLOAD_OFFSET, offset)
            .number(NFTA_PAYLOAD_LEN, field.bytes() as u32);
        self.expression("payload", payload)
    }

    fn mask(self, mask: &[u8]) -> Self {
        let bitwise = attributes()
            .number(NFTA_BITWISE_SREG, REGISTER)
            .number(NFTA_BITWISE_DREG, REGISTER)
            .number(NFTA_BITWISE_LEN, mask.len() as u32)
            .nested(NFTA_BITWISE_MASK, data(mask))
            .nested(NFTA_BITWISE_XOR, data(&vec![0; mask.len()]));
        self.expression("bitwise", bitwise)
    }

    fn equals(self, value: &[u8]) -> Self {
        let comparison = attributes().number(NFTA_CMP_SREG, REGISTER).number(NFTA_CMP_OP, libc::NFT_CMP_EQ as u32);
        self.expression("cmp", comparison.nested(NFTA_CMP_DATA, data(value)))
    }

    /// Loads the set's key from the packet, and begins the expression that looks it up.
    fn look_up(mut self, set: &Set) -> (Self, Attributes) {
        let mut register = REGISTER;
        for field in &set.key {
            self = self.load(*field, register);
            register = after(register, *field);
        }
        (self, attributes().text(NFTA_LOOKUP_SET, &set.name).number(NFTA_LOOKUP_SREG, REGISTER))
    }

    fn verdict(self, verdict: Attributes) -> Self {
        let immediate = attributes().number(NFTA_IMMEDIATE_DREG, libc::NFT_REG_VERDICT as u32);
        let verdict = attributes().nested(NFTA_DATA_VERDICT, verdict);
        self.expression("immediate", immediate.nested(NFTA_IMMEDIATE_DATA, verdict))
    }

    fn in_range(self, field: fn(Family) -> Field, range: IpNet) -> Self {
        let family = Family::of(range.addr());
        let loaded = self.family(family).load(field(family), REGISTER);
        loaded.mask(&Value::Address(range.netmask()).encode()).equals(&Value::Address(range.network()).encode())
    }

    /// It must come before a set or map with addresses in it.
    pub fn family(self, family: Family) -> Self {
        self.meta(libc::NFT_META_NFPROTO, REGISTER).equals(&[protocol_number(family)])
    }

    pub fn source(self, range: IpNet) -> Self {
        self.in_range(Field::Source, range)
    }

    pub fn destination(self, range: IpNet) -> Self {
        self.in_range(Field::Destination, range)
    }

    pub fn in_set(self, set: &Set) -> Self {
        let (rule, lookup) = self.look_up(set);
        rule.expression("lookup", lookup)
    }

    pub fn arrives_on(self, interface: &str) -> Self {
        let name = format!("{interface:\0<width$}", width = libc::IFNAMSIZ);
        self.meta(libc::NFT_META_IIFNAME, REGISTER).equals(name.as_bytes())
    }

    pub fn for_this_host(self) -> Self {
        let lookup = attributes()
            .number(NFTA_FIB_DREG, REGISTER)
            .number(NFTA_FIB_RESULT, NFT_FIB_RESULT_ADDRTYPE)
            .number(NFTA_FIB_FLAGS, NFTA_FIB_F_DADDR);
        self.expression("fib", lookup).equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    pub fn was_dnatted(self) -> Self {
        let status = attributes().number(NFTA_CT_DREG, REGISTER).number(NFTA_CT_KEY, libc::NFT_CT_STATUS as u32);
        self.expression("ct", status).mask(&IPS_DST_NAT.to_ne_bytes()).equals(&IPS_DST_NAT.to_ne_bytes())
    }

    /// Sends a packet that is in `map` to the address and port that the map has for it.
    pub fn dnat(self, family: Family, map: &Set) -> Self {
        let (rule, lookup) = self.look_up(map);
        let nat = attributes()
            .number(NFTA_NAT_TYPE, libc::NFT_NAT_DNAT as u32)
            .number(NFTA_NAT_FAMILY, protocol_number(family).into())
            .number(NFTA_NAT_REG_ADDR_MIN, REGISTER)
            .number(NFTA_NAT_REG_PROTO_MIN, after(REGISTER, Field::Destination(family)));
        rule.expression("lookup", lookup.number(NFTA_LOOKUP_DREG, REGISTER)).expression("nat", nat)
    }

    pub fn masquerade(self) -> Self {
        self.expression("masq", attributes())
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(attributes().number(NFTA_VERDICT_CODE, libc::NFT_JUMP as u32).text(NFTA_VERDICT_CHAIN, chain))
    }

    pub fn accept(self) -> Self {
        self.verdict(attributes().number(NFTA_VERDICT_CODE, libc::NF_ACCEPT as u32))
    }

    pub fn drop(self) -> Self {
        self.verdict(attributes().number(NFTA_VERDICT_CODE, libc::NF_DROP as u32))
    }
}

/// The register that follows `field`, if that begins at `register`.
fn after(register: u32, field: Field) -> u32 {
    register + field.bytes().div_ceil(REGISTER_BYTES) as u32
}

fn protocol_number(family: Family) -> u8 {
    match family {
        Family::Ipv4 => libc::NFPROTO_IPV4 as u8,
        Family::Ipv6 => libc::NFPROTO_IPV6 as u8,
    }
}
