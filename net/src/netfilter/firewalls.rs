//! Reads the rules of the host's firewalls, far enough to tell what they name and whether they drop it.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;

use libc::c_int;

use super::element::{self, Data};
use super::field::Family;
use super::message::{attributes, each_attribute, find};
use super::transaction::list;
use super::uapi::*;

const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_RANGE_FROM_DATA: u16 = 3;
const NFTA_RANGE_TO_DATA: u16 = 4;
const NFTA_XT_NAME: u16 = 1;
const NFTA_XT_INFO: u16 = 3;

/// One table.
#[derive(Default)]
pub struct Firewall {
    /// As `nft` calls it, such as `ip filter`.
    pub name: String,
    pub base_chains: Vec<BaseChain>,
    pub rules: Vec<ForeignRule>,
}

pub struct BaseChain {
    pub name: String,
    pub hook: c_int,
    /// By its policy, or by a rule with no condition.
    pub drops_the_rest: bool,
}

#[derive(Default)]
pub struct ForeignRule {
    pub chain: String,
    pub drops: bool,
    has_condition: bool,
    /// The values that it looks for, as they are in a packet.
    mentions: Vec<(Subject, RangeInclusive<Vec<u8>>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Interface,
    Address,
    Protocol,
    DestinationPort,
    Other,
}

impl ForeignRule {
    pub fn values(&self, subject: Subject) -> impl Iterator<Item = &RangeInclusive<Vec<u8>>> {
        self.mentions.iter().filter(move |(about, _)| *about == subject).map(|(_, values)| values)
    }
}

/// The tables that see the packets of `family`. It blocks.
pub fn read(family: Family) -> io::Result<Vec<Firewall>> {
    let own = if family == Family::Ipv4 { (libc::NFPROTO_IPV4, "ip") } else { (libc::NFPROTO_IPV6, "ip6") };
    let mut firewalls = Vec::new();
    for (family, family_name) in [own, (libc::NFPROTO_INET, "inet")] {
        let mut tables = BTreeMap::<String, Firewall>::new();
        list(libc::NFT_MSG_GETCHAIN, family, &attributes(), |chain| {
            let table = tables.entry(text(chain, NFTA_TABLE_NAME)).or_default();
            table.base_chains.extend(find(chain, NFTA_CHAIN_HOOK).map(|hook| BaseChain {
                name: text(chain, NFTA_CHAIN_NAME),
                hook: number(hook, NFTA_HOOK_HOOKNUM).unwrap_or(-1),
                drops_the_rest: number(chain, NFTA_CHAIN_POLICY) == Some(libc::NF_DROP),
            }));
        })?;
        // A node's own tables are no firewall, and may be large.
        tables.retain(|name, _| !name.starts_with("coracle") && name != "kube-proxy");
        for (name, mut table) in tables {
            let read_set = |set: &str| element::read(family, &name, set).unwrap_or_default();
            let each = |rule: &[u8]| table.rules.push(parse_rule(rule, &read_set));
            list(libc::NFT_MSG_GETRULE, family, &attributes().text(NFTA_TABLE_NAME, &name), each)?;
            for chain in &mut table.base_chains {
                let drops_all = |rule: &ForeignRule| rule.chain == chain.name && rule.drops && !rule.has_condition;
                chain.drops_the_rest |= table.rules.iter().any(drops_all);
            }
            firewalls.push(Firewall { name: format!("{family_name} {name}"), ..table });
        }
    }
    Ok(firewalls)
}

fn parse_rule(message: &[u8], read_set: &dyn Fn(&str) -> element::Elements) -> ForeignRule {
    let mut rule = ForeignRule { chain: text(message, NFTA_RULE_CHAIN), ..ForeignRule::default() };
    let mut subject = Subject::Other;
    let mut mask = Vec::new();
    for (_, expression) in each_attribute(find(message, NFTA_RULE_EXPRESSIONS).unwrap_or_default()) {
        let data = find(expression, NFTA_EXPR_DATA).unwrap_or_default();
        let value = |kind| find(data, kind).and_then(|it| find(it, NFTA_DATA_VALUE)).unwrap_or_default().to_vec();
        let kind = text(expression, NFTA_EXPR_NAME);
        rule.has_condition |= !matches!(kind.as_str(), "counter" | "log" | "reject" | "target" | "immediate");
        match kind.as_str() {
            "reject" => rule.drops = true,
            "target" => rule.drops = text(data, NFTA_XT_NAME) == "REJECT",
            "immediate" => {
                let verdict = find(data, NFTA_IMMEDIATE_DATA).and_then(|it| find(it, NFTA_DATA_VERDICT));
                rule.drops = verdict.and_then(|it| number(it, NFTA_VERDICT_CODE)) == Some(libc::NF_DROP);
            }
            "cmp" => match (number(data, NFTA_CMP_OP), rule.mentions.last_mut()) {
                (Some(libc::NFT_CMP_EQ | libc::NFT_CMP_GTE), _) => {
                    let mut last = value(NFTA_CMP_DATA);
                    last.iter_mut().zip(std::mem::take(&mut mask)).for_each(|(byte, kept): (_, u8)| *byte |= !kept);
                    rule.mentions.push((subject, value(NFTA_CMP_DATA)..=last));
                }
                (Some(libc::NFT_CMP_LTE), Some((_, last))) => *last = last.start().clone()..=value(NFTA_CMP_DATA),
                _ => {}
            },
            "range" => rule.mentions.push((subject, value(NFTA_RANGE_FROM_DATA)..=value(NFTA_RANGE_TO_DATA))),
            "lookup" => {
                for (key, data) in read_set(&text(data, NFTA_LOOKUP_SET)) {
                    match (data, rule.mentions.last_mut()) {
                        (Data::RangeEnd, Some((about, last))) if *about == subject => {
                            *last = last.start().clone()..=before(key);
                        }
                        (Data::RangeEnd, _) => {}
                        _ => rule.mentions.push((subject, key.clone()..=key)),
                    }
                }
            }
            "match" => rule.mentions.extend(iptables_ports(data).into_iter().map(|it| (Subject::DestinationPort, it))),
            "bitwise" => mask = value(NFTA_BITWISE_MASK),
            _ => {
                subject = loaded(&kind, data);
                mask.clear();
            }
        }
    }
    rule
}

/// What an expression puts into its register.
fn loaded(kind: &str, data: &[u8]) -> Subject {
    match (kind, number(data, NFTA_META_KEY), number(data, NFTA_PAYLOAD_OFFSET)) {
        ("meta", Some(libc::NFT_META_IIFNAME | libc::NFT_META_OIFNAME), _) => Subject::Interface,
        ("meta", Some(libc::NFT_META_L4PROTO), _) => Subject::Protocol,
        ("payload", _, offset) => match (number(data, NFTA_PAYLOAD_BASE), offset) {
            (Some(libc::NFT_PAYLOAD_TRANSPORT_HEADER), Some(2)) => Subject::DestinationPort,
            (Some(libc::NFT_PAYLOAD_NETWORK_HEADER), Some(6 | 9)) => Subject::Protocol,
            (Some(libc::NFT_PAYLOAD_NETWORK_HEADER), Some(8 | 12 | 16 | 24)) => Subject::Address,
            _ => Subject::Other,
        },
        _ => Subject::Other,
    }
}

/// The ports of iptables' `udp` and `multiport` matches, whose settings are C structs of 16-bit words.
fn iptables_ports(data: &[u8]) -> Vec<RangeInclusive<Vec<u8>>> {
    let info = find(data, NFTA_XT_INFO).unwrap_or_default();
    let words: Vec<_> =
        info.as_chunks().0.iter().map(|word| u16::from_ne_bytes(*word).to_be_bytes().to_vec()).collect();
    match (text(data, NFTA_XT_NAME).as_str(), &words[..], info) {
        ("udp", [_, _, first, last, ..], _) if (&first[..], &last[..]) != (&[0, 0], &[255, 255]) => {
            vec![first.clone()..=last.clone()]
        }
        ("multiport", [_, ports @ ..], [_, count, ..]) => {
            ports.iter().take((*count).into()).map(|port| port.clone()..=port.clone()).collect()
        }
        _ => Vec::new(),
    }
}

/// The big-endian number before `key`.
fn before(mut key: Vec<u8>) -> Vec<u8> {
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != u8::MAX {
            break;
        }
    }
    key
}

fn text(attributes: &[u8], kind: u16) -> String {
    String::from_utf8_lossy(find(attributes, kind).unwrap_or_default()).trim_end_matches('\0').to_owned()
}

fn number(attributes: &[u8], kind: u16) -> Option<c_int> {
    find(attributes, kind)?.try_into().ok().map(c_int::from_be_bytes)
}
