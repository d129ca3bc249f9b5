//! What a rule does with a packet that meets its conditions.

use std::net::SocketAddr;

use libc::c_int;

use super::element::{data, verdict};
use super::field::{Family, Field, Value};
use super::message::{Attributes, attributes};
use super::rule::{REGISTER, Rule, after};
use super::set::Set;
use super::uapi::*;

impl Rule {
    fn immediate(self, register: u32, value: Attributes) -> Self {
        let immediate = attributes().number(NFTA_IMMEDIATE_DREG, register).nested(NFTA_IMMEDIATE_DATA, value);
        self.expression("immediate", immediate)
    }

    fn verdict(self, code: c_int, chain: Option<&str>) -> Self {
        self.immediate(libc::NFT_REG_VERDICT as u32, verdict(code, chain))
    }

    /// To the address and the port in the first registers.
    fn translate(self, family: Family) -> Self {
        let nat = attributes()
            .number(NFTA_NAT_TYPE, libc::NFT_NAT_DNAT as u32)
            .number(NFTA_NAT_FAMILY, family.number().into())
            .number(NFTA_NAT_REG_ADDR_MIN, REGISTER)
            .number(NFTA_NAT_REG_PROTO_MIN, after(REGISTER, Field::Destination(family)));
        self.expression("nat", nat)
    }

    /// Sends a packet that is in `map` to the address and port that the map has for it.
    pub fn dnat(self, family: Family, map: &Set) -> Self {
        self.look_up(map, attributes().number(NFTA_LOOKUP_DREG, REGISTER)).translate(family)
    }

    /// It must come after `protocol`.
    pub fn dnat_to(self, target: SocketAddr) -> Self {
        let family = Family::of(target.ip());
        self.immediate(REGISTER, data(&Value::Address(target.ip()).encode()))
            .immediate(after(REGISTER, Field::Destination(family)), data(&Value::Port(target.port()).encode()))
            .translate(family)
    }

    pub fn masquerade(self) -> Self {
        self.expression("masq", attributes())
    }

    /// Two connections that begin at once do not then race for one port.
    pub fn masquerade_to_random_port(self) -> Self {
        self.expression("masq", attributes().number(NFTA_MASQ_FLAGS, NF_NAT_RANGE_PROTO_RANDOM_FULLY))
    }

    /// Sets or clears one bit of the packet's mark.
    pub fn mark(self, bit: u32, is_set: bool) -> Self {
        let value = if is_set { bit } else { 0 };
        let changed = self.meta(libc::NFT_META_MARK, REGISTER).bitwise(&(!bit).to_ne_bytes(), &value.to_ne_bytes());
        let store = attributes().number(NFTA_META_KEY, libc::NFT_META_MARK as u32).number(NFTA_META_SREG, REGISTER);
        changed.expression("meta", store)
    }

    /// Adds the packet's key to a learned set, or renews it. The rule ends here if the set is full.
    pub fn remember(self, set: &Set, seconds: u32) -> Self {
        let update = attributes()
            .text(NFTA_DYNSET_SET_NAME, &set.name)
            .number(NFTA_DYNSET_OP, libc::NFT_DYNSET_OP_UPDATE as u32)
            .number(NFTA_DYNSET_SREG_KEY, REGISTER)
            .bytes(NFTA_DYNSET_TIMEOUT, &(u64::from(seconds) * 1000).to_be_bytes());
        self.load_all(&set.key).expression("dynset", update)
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(libc::NFT_JUMP, Some(chain))
    }

    /// Jumps to the chain that `jumps` has for the packet, if any.
    pub fn jump_by(self, jumps: &Set) -> Self {
        self.look_up(jumps, attributes().number(NFTA_LOOKUP_DREG, libc::NFT_REG_VERDICT as u32))
    }

    /// Goes back to the chain that jumped here.
    pub fn leave(self) -> Self {
        self.verdict(libc::NFT_RETURN, None)
    }

    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT, None)
    }

    pub fn drop(self) -> Self {
        self.verdict(libc::NF_DROP, None)
    }

    /// The rules that answer any packet as a closed port would. TCP gets a reset, which no rate limit holds back.
    pub fn refusal() -> Vec<Self> {
        let kind = |kind: c_int| attributes().number(NFTA_REJECT_TYPE, kind as u32);
        let unreachable = kind(libc::NFT_REJECT_ICMPX_UNREACH)
            .bytes(NFTA_REJECT_ICMP_CODE, &[libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
        vec![
            // It may belong to a connection that is allowed, which a reset would end.
            Self::default().invalid().drop(),
            // The kernel sends a reset straight back over a bridge, untranslated, and a Service's caller would ignore it.
            Self::default().was_dnatted().expression("reject", unreachable.clone()),
            Self::default().protocol(libc::IPPROTO_TCP as u8).expression("reject", kind(libc::NFT_REJECT_TCP_RST)),
            Self::default().expression("reject", unreachable),
        ]
    }
}
