//! Finds the chain of a firewall that drops the pods' packets. An accept in the node's own table cannot overrule it.
//!
//! It does not follow jumps: a rule anywhere in a table counts. All calls block.

use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::process::Command;

use ipnet::IpNet;

use crate::bridge::links::BRIDGE;
use crate::netfilter::Family;
use crate::netfilter::firewalls::{self, Firewall, ForeignRule, Subject};

#[derive(Debug, PartialEq)]
pub struct Obstacle {
    pub table: String,
    pub chain: String,
}

/// A chain that drops forwarded packets, in a table where no rule names the bridge or `pods`.
pub fn forwarding_obstacle(pods: IpNet) -> io::Result<Option<Obstacle>> {
    let bridge = format!("{BRIDGE:\0<width$}", width = libc::IFNAMSIZ);
    let network = match pods.network() {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let allows = |rule: &ForeignRule| {
        // A rule may look at only the first bytes of an address.
        let holds_pods = |range: &RangeInclusive<Vec<u8>>| {
            network.get(..range.start().len()).is_some_and(|first| range.contains(&first.to_vec()))
        };
        let names_bridge = rule.values(Subject::Interface).any(|name| bridge.as_bytes().starts_with(name.start()));
        !rule.drops && (names_bridge || rule.values(Subject::Address).any(holds_pods))
    };
    let firewalls = firewalls::read(Family::of(pods.addr()))?;
    let mut closed = firewalls.iter().filter(|firewall| !firewall.rules.iter().any(allows));
    let found = closed.find_map(|firewall| closed_chain(firewall, libc::NF_INET_FORWARD));
    Ok(found.or_else(|| legacy_obstacle(pods.addr(), "FORWARD", BRIDGE)))
}

/// A chain that drops UDP packets to `port` of this host, in the family of `address`.
pub fn port_obstacle(address: IpAddr, port: u16) -> io::Result<Option<Obstacle>> {
    let names_port = |rule: &&ForeignRule| {
        rule.values(Subject::DestinationPort).any(|ports| ports.contains(&port.to_be_bytes().to_vec()))
            && rule.values(Subject::Protocol).all(|protocol| protocol.start()[..] != [libc::IPPROTO_TCP as u8])
    };
    let obstacle = |firewall: &Firewall| match firewall.rules.iter().find(names_port) {
        Some(rule) => rule.drops.then(|| Obstacle { table: firewall.name.clone(), chain: rule.chain.clone() }),
        None => closed_chain(firewall, libc::NF_INET_LOCAL_IN),
    };
    let found = firewalls::read(Family::of(address))?.iter().find_map(obstacle);
    Ok(found.or_else(|| legacy_obstacle(address, "INPUT", &port.to_string())))
}

fn closed_chain(firewall: &Firewall, hook: libc::c_int) -> Option<Obstacle> {
    let chain = firewall.base_chains.iter().find(|chain| chain.hook == hook && chain.drops_the_rest)?;
    Some(Obstacle { table: firewall.name.clone(), chain: chain.name.clone() })
}

/// Netlink does not show the tables of iptables-legacy. A host that has one has the program too.
fn legacy_obstacle(address: IpAddr, chain: &str, exception: &str) -> Option<Obstacle> {
    let family = if address.is_ipv4() { "ip" } else { "ip6" };
    let tables = std::fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names")).ok()?;
    tables.lines().find(|table| *table == "filter")?;
    let output = Command::new(format!("{family}tables-legacy-save")).args(["-t", "filter"]).output().ok()?;
    let rules = String::from_utf8_lossy(&output.stdout);
    (rules.contains(&format!("\n:{chain} DROP")) && !rules.contains(exception))
        .then(|| Obstacle { table: format!("filter of {family}tables-legacy"), chain: chain.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netfilter::tests::in_own_network;

    /// `rules` are commands of iptables, or else the inside of an nftables table.
    fn load(rules: &str) {
        let script = match rules.starts_with("iptables") {
            true => format!("nft flush ruleset; {rules}"),
            false => format!("nft 'flush ruleset; table inet wall {{ {rules}; }}'"),
        };
        assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{rules}");
    }

    #[test]
    fn a_firewall_is_named_until_it_allows_the_pods() {
        in_own_network(async || {
            let chain = |rest| format!("chain routed {{ type filter hook forward priority 0; {rest}; }}");
            for (rules, is_closed) in [
                (chain("policy accept; ct state invalid drop"), false),
                (chain("policy drop; iifname \"docker0\" accept"), true),
                (chain("counter reject"), true),
                (chain("policy drop; iifname { \"coracle0\", \"wg0\" } accept"), false),
                (chain("policy drop; ip saddr 10.244.0.0/16 accept"), false),
                (chain("policy drop; ip saddr 10.245.0.0/16 accept"), true),
                (chain("policy drop; ip saddr 10.0.0.0/24 tcp dport 22 accept"), true),
                (chain("policy drop; ip saddr 10.0.0.0/9 accept"), true),
                (chain("policy drop; ip saddr 10.128.0.0/9 accept"), false),
                (chain("policy drop; ip saddr { 10.0.0.0/8, 192.168.0.0/16 } accept"), false),
                ("iptables-nft -P FORWARD DROP".into(), true),
                ("iptables-nft -A FORWARD -j REJECT".into(), true),
                ("iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -i coracle+ -j ACCEPT".into(), false),
                ("iptables-legacy -P FORWARD DROP".into(), true),
                ("iptables-legacy -A FORWARD -i coracle0 -j ACCEPT".into(), false),
            ] {
                load(&rules);
                assert_eq!(
                    forwarding_obstacle("10.244.3.0/24".parse().unwrap()).unwrap().is_some(),
                    is_closed,
                    "{rules}"
                );
            }
        });
    }

    #[test]
    fn a_firewall_is_named_until_it_allows_the_port() {
        in_own_network(async || {
            let chain = |rest| format!("chain local {{ type filter hook input priority 0; {rest}; }}");
            let closed = |rule| format!("iptables-nft -P INPUT DROP; iptables-nft -A INPUT -p udp {rule} -j ACCEPT");
            for (rules, is_closed) in [
                (chain("udp dport 53 drop"), false),
                (chain("udp dport 8472 drop"), true),
                (chain("policy drop; tcp dport 8472 accept"), true),
                (chain("policy drop; udp dport { 53, 8472 } accept"), false),
                (chain("policy drop; udp dport 8000-9000 accept"), false),
                (chain("policy drop; udp dport { 53, 8400-8472 } accept"), false),
                (chain("policy drop; udp dport { 53, 8400-8471 } accept"), true),
                (closed("--dport 8472"), false),
                (closed("--dport 53"), true),
                (closed("-m multiport --dports 53,8472"), false),
            ] {
                load(&rules);
                assert_eq!(port_obstacle([192, 0, 2, 1].into(), 8472).unwrap().is_some(), is_closed, "{rules}");
            }
        });
    }
}
