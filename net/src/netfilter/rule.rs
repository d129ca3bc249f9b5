//! A rule: conditions on a packet, and then what is done with it, which is in `statement`.

use ipnet::IpNet;
use libc::c_int;

use super::element::data;
use super::field::{Family, Field, REGISTER_BYTES, Value};
use super::message::{Attributes, attributes};
use super::set::Set;
use super::uapi::*;

/// The first of the 32-bit registers. A longer value runs on into the next ones.
pub(super) const REGISTER: u32 = libc::NFT_REG32_00 as u32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule(pub(super) Attributes);

impl Rule {
    pub(super) fn expression(self, name: &str, settings: Attributes) -> Self {
        let expression = attributes().text(NFTA_EXPR_NAME, name).nested(NFTA_EXPR_DATA, settings);
        Self(self.0.nested(NFTA_LIST_ELEM, expression))
    }

    pub(super) fn meta(self, key: c_int, register: u32) -> Self {
        self.expression("meta", attributes().number(NFTA_META_DREG, register).number(NFTA_META_KEY, key as u32))
    }

    fn payload(self, header: c_int, offset: u32, bytes: usize, register: u32) -> Self {
        let payload = attributes()
            .number(NFTA_PAYLOAD_DREG, register)
            .number(NFTA_PAYLOAD_BASE, header as u32)
            .number(NFTA_PAYLOAD_OFFSET, offset)
            .number(NFTA_PAYLOAD_LEN, bytes as u32);
        self.expression("payload", payload)
    }

    fn load(self, field: Field, register: u32) -> Self {
        // Where each field is in its header.
        let (header, offset) = match field {
            Field::Protocol => return self.meta(libc::NFT_META_L4PROTO, register),
            Field::InputInterface => return self.meta(libc::NFT_META_IIFNAME, register),
            Field::OutputInterface => return self.meta(libc::NFT_META_OIFNAME, register),
            Field::Random { first, count } => {
                let random = attributes().number(NFTA_NG_DREG, register).number(NFTA_NG_MODULUS, count);
                let random = random.number(NFTA_NG_TYPE, libc::NFT_NG_RANDOM as u32).number(NFTA_NG_OFFSET, first);
                return self.expression("numgen", random);
            }
            Field::Source(Family::Ipv4) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 12),
            Field::Destination(Family::Ipv4) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 16),
            Field::Source(Family::Ipv6) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 8),
            Field::Destination(Family::Ipv6) => (libc::NFT_PAYLOAD_NETWORK_HEADER, 24),
            Field::DestinationPort => (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2),
        };
        self.payload(header, offset, field.bytes(), register)
    }

    /// Loads fields of the packet into registers in a row.
    pub(super) fn load_all(mut self, fields: &[Field]) -> Self {
        let mut register = REGISTER;
        for field in fields {
            self = self.load(*field, register);
            register = after(register, *field);
        }
        self
    }

    pub(super) fn bitwise(self, mask: &[u8], flipped: &[u8]) -> Self {
        let bitwise = attributes()
            .number(NFTA_BITWISE_SREG, REGISTER)
            .number(NFTA_BITWISE_DREG, REGISTER)
            .number(NFTA_BITWISE_LEN, mask.len() as u32)
            .nested(NFTA_BITWISE_MASK, data(mask))
            .nested(NFTA_BITWISE_XOR, data(flipped));
        self.expression("bitwise", bitwise)
    }

    fn compare(self, operator: c_int, value: &[u8]) -> Self {
        let comparison = attributes().number(NFTA_CMP_SREG, REGISTER).number(NFTA_CMP_OP, operator as u32);
        self.expression("cmp", comparison.nested(NFTA_CMP_DATA, data(value)))
    }

    fn equals(self, value: &[u8]) -> Self {
        self.compare(libc::NFT_CMP_EQ, value)
    }

    fn has_any_bit(self, bits: u32) -> Self {
        self.bitwise(&bits.to_ne_bytes(), &[0; 4]).compare(libc::NFT_CMP_NEQ, &[0; 4])
    }

    fn between(self, first: &[u8], last: &[u8]) -> Self {
        if first == last {
            return self.equals(first);
        }
        self.compare(libc::NFT_CMP_GTE, first).compare(libc::NFT_CMP_LTE, last)
    }

    pub(super) fn look_up(self, set: &Set, settings: Attributes) -> Self {
        let lookup = settings.text(NFTA_LOOKUP_SET, &set.name).number(NFTA_LOOKUP_SREG, REGISTER);
        self.load_all(&set.key).expression("lookup", lookup)
    }

    fn in_range(self, field: fn(Family) -> Field, range: IpNet) -> Self {
        let family = Family::of(range.addr());
        let mask = Value::Address(range.netmask()).encode();
        let masked = self.family(family).load(field(family), REGISTER).bitwise(&mask, &vec![0; mask.len()]);
        masked.equals(&Value::Address(range.network()).encode())
    }

    fn conntrack(self, key: c_int) -> Self {
        self.expression("ct", attributes().number(NFTA_CT_DREG, REGISTER).number(NFTA_CT_KEY, key as u32))
    }

    fn has_local(self, which_address: u32) -> Self {
        let lookup = attributes()
            .number(NFTA_FIB_DREG, REGISTER)
            .number(NFTA_FIB_RESULT, NFT_FIB_RESULT_ADDRTYPE)
            .number(NFTA_FIB_FLAGS, which_address);
        self.expression("fib", lookup).equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// It must come before a set or map with addresses in it.
    pub fn family(self, family: Family) -> Self {
        self.meta(libc::NFT_META_NFPROTO, REGISTER).equals(&[family.number()])
    }

    /// In a bridge's table, this takes the place of `family`. A frame with a VLAN tag has the tag's type.
    pub fn ether_type(self, number: c_int) -> Self {
        self.payload(libc::NFT_PAYLOAD_LL_HEADER, 12, 2, REGISTER).equals(&(number as u16).to_be_bytes())
    }

    pub fn source(self, range: IpNet) -> Self {
        self.in_range(Field::Source, range)
    }

    pub fn destination(self, range: IpNet) -> Self {
        self.in_range(Field::Destination, range)
    }

    pub fn protocol(self, number: u8) -> Self {
        self.load(Field::Protocol, REGISTER).equals(&[number])
    }

    /// It must come after `protocol`.
    pub fn ports(self, first: u16, last: u16) -> Self {
        self.load(Field::DestinationPort, REGISTER).between(&first.to_be_bytes(), &last.to_be_bytes())
    }

    /// It must come after `ports`.
    pub fn vxlan_id(self, id: u32) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 12, 3, REGISTER).equals(&id.to_be_bytes()[1..])
    }

    /// IPv6's counterpart of ARP.
    pub fn neighbour_discovery(self) -> Self {
        const SOLICITATION: u8 = 135;
        const ADVERTISEMENT: u8 = 136;
        let kind =
            self.protocol(libc::IPPROTO_ICMPV6 as u8).payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 1, REGISTER);
        kind.between(&[SOLICITATION], &[ADVERTISEMENT])
    }

    pub fn in_set(self, set: &Set) -> Self {
        self.look_up(set, attributes())
    }

    pub fn not_in_set(self, set: &Set) -> Self {
        self.look_up(set, attributes().number(NFTA_LOOKUP_FLAGS, libc::NFT_LOOKUP_F_INV as u32))
    }

    /// Holds for one packet in `count`.
    pub fn one_in(self, count: u32) -> Self {
        self.load(Field::Random { first: 0, count }, REGISTER).equals(&[0; 4])
    }

    pub fn arrives_on(self, interface: &str) -> Self {
        self.load(Field::InputInterface, REGISTER).equals(&Value::Interface(interface).encode())
    }

    pub fn leaves_on(self, interface: &str) -> Self {
        self.load(Field::OutputInterface, REGISTER).equals(&Value::Interface(interface).encode())
    }

    pub fn for_this_host(self) -> Self {
        self.has_local(NFTA_FIB_F_DADDR)
    }

    pub fn sent_by_this_host(self) -> Self {
        self.has_local(NFTA_FIB_F_SADDR)
    }

    pub fn marked(self, bit: u32) -> Self {
        self.meta(libc::NFT_META_MARK, REGISTER).has_any_bit(bit)
    }

    pub fn was_dnatted(self) -> Self {
        self.conntrack(libc::NFT_CT_STATUS).has_any_bit(IPS_DST_NAT)
    }

    pub fn begins_a_connection(self) -> Self {
        self.conntrack(libc::NFT_CT_STATE).has_any_bit(CT_STATE_NEW)
    }

    /// Connection tracking cannot place the packet, as when it is outside its TCP window.
    pub fn invalid(self) -> Self {
        self.conntrack(libc::NFT_CT_STATE).has_any_bit(CT_STATE_INVALID)
    }

    /// The connection has been answered, or the packet is an ICMP error about one.
    pub fn established(self) -> Self {
        self.conntrack(libc::NFT_CT_STATE).has_any_bit(CT_STATE_ESTABLISHED | CT_STATE_RELATED)
    }
}

/// The register that follows `field`, if that begins at `register`.
pub(super) fn after(register: u32, field: Field) -> u32 {
    register + field.bytes().div_ceil(REGISTER_BYTES) as u32
}
