//! The rules that follow from the cluster's other nodes. No I/O.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::links::BRIDGE;
use crate::netfilter::{ChainType, Family, Field, Hook, Rule, Set, Table};

#[derive(Default)]
pub struct OtherNodes {
    /// This node's pod ranges, which are known before it has a pod.
    pub own_subnets: Vec<IpNet>,
    pub subnets: Vec<IpNet>,
    pub vxlan: Option<Vxlan>,
    /// The devices of an encrypted tunnel, which no packet of another node's pods may bypass.
    pub encrypting_devices: Vec<&'static str>,
}

pub struct Vxlan {
    pub port: u16,
    pub id: u32,
    /// The other nodes' addresses.
    pub senders: BTreeSet<IpAddr>,
}

impl OtherNodes {
    /// Adds its sets to `table`, and returns the rules for packets on their way to another node's pods.
    pub(super) fn masquerade_rules(&self, table: &mut Table) -> Vec<Rule> {
        let mut rules = Vec::new();
        let all = [&self.own_subnets[..], &self.subnets].concat();
        for family in self.families() {
            let pods = Set::ranges(format!("pods-{}", family.suffix()), Field::Source(family), &all);
            let remote = self.remote_pods(family);
            let to_remote = || Rule::default().family(family).in_set(&remote);
            rules.push(to_remote().in_set(&pods).accept());
            // The other node would not send its answer to a stranger back through this one.
            rules.push(to_remote().masquerade());
            table.add_set(pods);
            table.add_set(remote);
        }
        rules
    }

    pub(super) fn guard_tunnel(&self, table: &mut Table) {
        if let Some(vxlan) = &self.vxlan {
            self.guard_vxlan(vxlan, table);
        }
        if !self.encrypting_devices.is_empty() {
            self.require_encryption(table);
        }
    }

    /// While a device or a route is missing, packets would follow the default route in the clear.
    fn require_encryption(&self, table: &mut Table) {
        let rule = Rule::default;
        let devices = self.encrypting_devices.iter();
        let mut incoming: Vec<_> = devices.clone().map(|device| rule().arrives_on(device).accept()).collect();
        let mut outgoing: Vec<_> = devices.map(|device| rule().leaves_on(device).accept()).collect();
        for family in self.families() {
            let name = format!("from-remote-pods-{}", family.suffix());
            let senders = Set::ranges(name, Field::Source(family), &self.subnets);
            incoming.push(rule().family(family).in_set(&senders).drop());
            outgoing.push(rule().family(family).in_set(&self.remote_pods(family)).drop());
            table.add_set(senders);
        }
        table.add_chain("tunnel-prerouting", filter(libc::NF_INET_PRE_ROUTING), incoming);
        table.add_chain("tunnel-postrouting", filter(libc::NF_INET_POST_ROUTING), outgoing);
    }

    /// VXLAN believes the source inside a packet. Whoever could send one could pass for any pod, in spite of policies.
    fn guard_vxlan(&self, Vxlan { port, id, senders }: &Vxlan, table: &mut Table) {
        let senders: Vec<_> = senders.iter().copied().map(IpNet::from).collect();
        let mut input = Vec::new();
        let mut forward = Vec::new();
        for family in self.families() {
            let suffix = family.suffix();
            let from_node = Set::ranges(format!("from-nodes-{suffix}"), Field::Source(family), &senders);
            let to_node = Set::ranges(format!("to-nodes-{suffix}"), Field::Destination(family), &senders);
            let tunnel =
                || Rule::default().protocol(libc::IPPROTO_UDP as u8).ports(*port, *port).vxlan_id(*id).family(family);
            input.push(tunnel().arrives_on(BRIDGE).drop());
            input.push(tunnel().not_in_set(&from_node).drop());
            // Masquerade would give these packets this node's address.
            forward.push(tunnel().in_set(&to_node).arrives_on(BRIDGE).drop());
            forward.push(tunnel().in_set(&to_node).not_in_set(&from_node).drop());
            table.add_set(from_node);
            table.add_set(to_node);
        }
        table.add_chain("tunnel-input", filter(libc::NF_INET_LOCAL_IN), input);
        table.add_chain("tunnel-forward", filter(libc::NF_INET_FORWARD), forward);
    }

    fn remote_pods(&self, family: Family) -> Set {
        Set::ranges(format!("remote-pods-{}", family.suffix()), Field::Destination(family), &self.subnets)
    }

    fn families(&self) -> impl Iterator<Item = Family> {
        self.own_subnets.iter().map(|subnet| Family::of(subnet.addr()))
    }
}

fn filter(number: libc::c_int) -> Option<Hook> {
    Some(Hook { chain_type: ChainType::Filter, number, priority: libc::NF_IP_PRI_FILTER })
}
