//! The few nftables expressions that the bridge uses, and one table that is replaced whole.
//!
//! Attribute numbers are those of linux/netfilter/nf_tables.h; each use names them in order.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use libc::c_int;

use super::netfilter::{ACK, Attributes, exchange, message};
use crate::Protocol;

const TABLE: &str = "coracle";
const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_APPEND) as u16;
const REGISTER: u32 = libc::NFT_REG_1 as u32;
const SECOND_REGISTER: u32 = libc::NFT_REG_2 as u32;
const FIB_RESULT_ADDRTYPE: u32 = 3;
const FIB_F_DADDR: u32 = 2;
const IPS_DST_NAT: u32 = 1 << 5;

fn attributes() -> Attributes {
    Attributes::default()
}

fn data(value: &[u8]) -> Attributes {
    attributes().bytes(1, value)
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }) as u8
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule(Attributes);

impl Rule {
    fn expression(self, name: &str, settings: Attributes) -> Self {
        Self(self.0.nested(1, attributes().text(1, name).nested(2, settings)))
    }

    fn meta(self, key: c_int) -> Self {
        // Destination, key.
        self.expression("meta", attributes().number(1, REGISTER).number(2, key as u32))
    }

    fn payload(self, base: c_int, offset: u32, length: usize) -> Self {
        // Destination, base, offset, length.
        self.expression(
            "payload",
            attributes().number(1, REGISTER).number(2, base as u32).number(3, offset).number(4, length as u32),
        )
    }

    fn mask(self, mask: &[u8]) -> Self {
        // Source, destination, length, mask, xor.
        let registers = attributes().number(1, REGISTER).number(2, REGISTER).number(3, mask.len() as u32);
        self.expression("bitwise", registers.nested(4, data(mask)).nested(5, data(&vec![0; mask.len()])))
    }

    fn equals(self, value: &[u8]) -> Self {
        // Source, operator, data.
        self.expression(
            "cmp",
            attributes().number(1, REGISTER).number(2, libc::NFT_CMP_EQ as u32).nested(3, data(value)),
        )
    }

    fn immediate(self, register: u32, value: Attributes) -> Self {
        self.expression("immediate", attributes().number(1, register).nested(2, value))
    }

    fn verdict(self, verdict: Attributes) -> Self {
        self.immediate(libc::NFT_REG_VERDICT as u32, attributes().nested(2, verdict))
    }

    pub fn family_of(self, address: IpAddr) -> Self {
        self.meta(libc::NFT_META_NFPROTO).equals(&[family(address)])
    }

    fn address(self, range: IpNet, (v4_offset, v6_offset): (u32, u32)) -> Self {
        let start = octets(range.network());
        let offset = if range.addr().is_ipv4() { v4_offset } else { v6_offset };
        let loaded = self.family_of(range.addr()).payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, start.len());
        loaded.mask(&octets(range.netmask())).equals(&start)
    }

    pub fn source(self, range: IpNet) -> Self {
        self.address(range, (12, 8))
    }

    pub fn destination(self, range: IpNet) -> Self {
        self.address(range, (16, 24))
    }

    pub fn port(self, protocol: Protocol, port: u16) -> Self {
        let rule = self.meta(libc::NFT_META_L4PROTO).equals(&[protocol as u8]);
        rule.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2).equals(&port.to_be_bytes())
    }

    pub fn arrives_on(self, interface: &str) -> Self {
        self.meta(libc::NFT_META_IIFNAME).equals(format!("{interface:\0<16}").as_bytes())
    }

    pub fn for_this_host(self) -> Self {
        // Destination, result, flags.
        let lookup = attributes().number(1, REGISTER).number(2, FIB_RESULT_ADDRTYPE).number(3, FIB_F_DADDR);
        self.expression("fib", lookup).equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    pub fn was_redirected(self) -> Self {
        let status = self.expression("ct", attributes().number(1, REGISTER).number(2, libc::NFT_CT_STATUS as u32));
        status.mask(&IPS_DST_NAT.to_ne_bytes()).equals(&IPS_DST_NAT.to_ne_bytes())
    }

    pub fn redirect(self, address: IpAddr, port: u16) -> Self {
        let loaded =
            self.immediate(REGISTER, data(&octets(address))).immediate(SECOND_REGISTER, data(&port.to_be_bytes()));
        // Type, family, address register, port register.
        let nat = attributes().number(1, libc::NFT_NAT_DNAT as u32).number(2, family(address).into());
        loaded.expression("nat", nat.number(3, REGISTER).number(5, SECOND_REGISTER))
    }

    pub fn masquerade(self) -> Self {
        self.expression("masq", attributes())
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(attributes().number(1, libc::NFT_JUMP as u32).text(2, chain))
    }

    pub fn accept(self) -> Self {
        self.verdict(attributes().number(1, libc::NF_ACCEPT as u32))
    }

    pub fn discard(self) -> Self {
        self.verdict(attributes().number(1, libc::NF_DROP as u32))
    }
}

/// Where a base chain is called: its type, hook and priority.
pub struct Hook(pub &'static str, pub c_int, pub i32);

/// The messages that make the table `inet coracle`.
#[derive(Debug, Default, PartialEq)]
pub struct Table(Vec<(c_int, Attributes)>);

impl Table {
    /// Adds a chain. One that a rule jumps to must come first.
    pub fn chain(&mut self, name: &str, hook: Option<Hook>, rules: Vec<Rule>) {
        let mut chain = attributes().text(1, TABLE).text(3, name);
        if let Some(Hook(kind, hook, priority)) = hook {
            chain = chain.nested(4, attributes().number(1, hook as u32).number(2, priority as u32)).text(7, kind);
        }
        self.0.push((libc::NFT_MSG_NEWCHAIN, chain));
        let rule = |Rule(expressions)| {
            (libc::NFT_MSG_NEWRULE, attributes().text(1, TABLE).text(2, name).nested(4, expressions))
        };
        self.0.extend(rules.into_iter().map(rule));
    }

    /// One transaction, so that no packet meets half of the rules.
    pub fn replace(&self) -> io::Result<()> {
        let steps = [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE, libc::NFT_MSG_NEWTABLE];
        transact(libc::NFPROTO_INET, &[&steps.map(|step| (step, attributes().text(1, TABLE)))[..], &self.0].concat())
    }
}

fn request(step: c_int, flags: u16, family: c_int, attributes: &Attributes) -> Vec<u8> {
    message((libc::NFNL_SUBSYS_NFTABLES << 8 | step) as u16, flags, family as u8, 0, attributes)
}

fn transact(family: c_int, steps: &[(c_int, Attributes)]) -> io::Result<()> {
    let edge = |kind| message(kind as u16, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u16, &attributes());
    let mut batch = edge(libc::NFNL_MSG_BATCH_BEGIN);
    for (at, (step, attributes)) in steps.iter().enumerate() {
        // Errors are answered in order and unasked, so the last step's acknowledgement speaks for all.
        let flags = if matches!(*step, libc::NFT_MSG_DELTABLE | libc::NFT_MSG_DELCHAIN) { 0 } else { CREATE }
            | if at + 1 == steps.len() { ACK } else { 0 };
        batch.extend(request(*step, flags, family, attributes));
    }
    batch.extend(edge(libc::NFNL_MSG_BATCH_END));
    exchange(&batch, |_, _| {})
}

fn found(step: c_int, family: c_int, name: &Attributes) -> io::Result<bool> {
    match exchange(&request(step, ACK, family, name), |_, _| {}) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        answer => answer.map(|()| true),
    }
}

pub fn exists() -> io::Result<bool> {
    found(libc::NFT_MSG_GETTABLE, libc::NFPROTO_INET, &attributes().text(1, TABLE))
}

pub fn delete() -> io::Result<()> {
    // A kernel that cannot be asked has no table of ours.
    if !exists().unwrap_or(false) {
        return Ok(());
    }
    transact(libc::NFPROTO_INET, &[(libc::NFT_MSG_DELTABLE, attributes().text(1, TABLE))])
}

/// Makes an empty chain in the IPv4 and IPv6 tables called `table`, as `iptables-nft -N` does. It blocks.
pub fn ensure_chain(table: &str, chain: &str) -> io::Result<()> {
    let chain = attributes().text(1, table).text(3, chain);
    let table = attributes().text(1, table);
    for family in [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6] {
        if !found(libc::NFT_MSG_GETCHAIN, family, &chain)? {
            transact(family, &[(libc::NFT_MSG_NEWTABLE, table.clone()), (libc::NFT_MSG_NEWCHAIN, chain.clone())])?;
        }
    }
    Ok(())
}

/// Undoes [`ensure_chain`]. The tables stay, since others share them. It blocks.
pub fn remove_chain(table: &str, chain: &str) -> io::Result<()> {
    let chain = attributes().text(1, table).text(3, chain);
    for family in [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6] {
        // A kernel that cannot be asked has no such chain.
        if found(libc::NFT_MSG_GETCHAIN, family, &chain).unwrap_or(false) {
            transact(family, &[(libc::NFT_MSG_DELCHAIN, chain.clone())])?;
        }
    }
    Ok(())
}
