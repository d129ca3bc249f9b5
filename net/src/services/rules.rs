//! The parts of the Services' table. No I/O.
//!
//! A Service is elements of hash sets and maps, and the chains are the same for all. The kernel checks the whole table
//! whenever a jump is added, so a chain for each Service would make each change cost as much as all of them. Only
//! source ranges and affinity need chains of their own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::frontend::{Affinity, Callers, Frontend, Place, Role, Route};
use super::sets::{self, Group, first_slot};
use crate::model::Name;
use crate::netfilter::{ChainType, Data, Family, Field, Hook, Rule, Set, Table, Value, address_name, name_for};

/// kube-proxy's bit, which flannel and others leave alone.
const MASQUERADE_MARK: u32 = 0x4000;
const LOOPBACK_V4: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::LOCALHOST), 8);
const LOOPBACK_V6: IpNet = IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128);

/// What the rules need to know of the node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub service_ranges: Vec<IpNet>,
    pub pod_ranges: Vec<IpNet>,
    pub node_port_ranges: Vec<IpNet>,
    pub has_foreign_pods: bool,
    pub routes_service_ranges: bool,
}

fn rule() -> Rule {
    Rule::default()
}

fn of_family(ranges: &[IpNet], family: Family) -> impl Iterator<Item = IpNet> {
    ranges.iter().copied().filter(move |range| Family::of(range.addr()) == family)
}

/// All that does not depend on any Service.
pub fn add_frame(table: &mut Table, host: &Host) {
    let mut translate = Vec::new();
    let mut refuse = Vec::new();
    for group in Group::all() {
        add_group(table, group, host);
        let is = || rule().family(group.family);
        if group.is_on_host {
            translate.push(is().for_this_host().jump(&group.name("translate")));
            refuse.push(is().in_set(&group.refused()).for_this_host().jump(&group.name("refuse")));
        } else {
            translate.push(is().jump(&group.name("translate")));
            refuse.push(is().in_set(&group.refused()).jump("refuse"));
            // What is still addressed to a cluster address after translation has a port that the Service lacks.
            refuse.push(is().in_set(&sets::cluster_ips(group.family)).jump("refuse"));
        }
    }
    refuse.extend(host.service_ranges.iter().map(|range| rule().destination(*range).drop()));
    let mut masquerade = vec![rule().marked(MASQUERADE_MARK).mark(MASQUERADE_MARK, false).masquerade_to_random_port()];
    for family in Family::BOTH {
        let hairpin = rule().family(family).in_set(&sets::hairpins(family));
        masquerade.push(hairpin.was_dnatted().masquerade_to_random_port());
        [sets::cluster_ips, sets::pods, sets::hairpins].into_iter().for_each(|set| table.add_set(set(family)));
        let mark = [spare_pods(family, host), vec![rule().mark(MASQUERADE_MARK, true)]].concat();
        table.add_chain(&format!("masquerade-unless-pod-{}", family.suffix()), None, mark);
    }
    table.add_set(sets::loopback_ports());
    table.add_chain("translate", None, translate);
    table.add_chain("refuse", None, Rule::refusal());
    table.add_chain("untranslated", None, refuse);

    let nat = |number, priority| Some(Hook { chain_type: ChainType::Nat, number, priority });
    let jump = vec![rule().jump("translate")];
    table.add_chain("nat-prerouting", nat(libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_NAT_DST), jump.clone());
    table.add_chain("nat-output", nat(libc::NF_INET_LOCAL_OUT, libc::NF_IP_PRI_NAT_DST), jump);
    // Before any other masquerade, which would leave the mark on the packet and so on the tunnel's outer one.
    table.add_chain("nat-postrouting", nat(libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC - 1), masquerade);
    let hooks =
        [("input", libc::NF_INET_LOCAL_IN), ("forward", libc::NF_INET_FORWARD), ("output", libc::NF_INET_LOCAL_OUT)];
    for (name, number) in hooks {
        let hook = Hook { chain_type: ChainType::Filter, number, priority: libc::NF_IP_PRI_FILTER };
        table.add_chain(name, Some(hook), vec![rule().begins_a_connection().jump("untranslated")]);
    }
}

fn spare_pods(family: Family, host: &Host) -> Vec<Rule> {
    let in_ranges = of_family(&host.pod_ranges, family).map(|range| rule().source(range));
    in_ranges.chain([rule().family(family).in_set(&sets::pods(family))]).map(Rule::leave).collect()
}

fn add_group(table: &mut Table, group: Group, host: &Host) {
    let is = || rule().family(group.family);
    let mut translate = Vec::new();
    if group.is_on_host {
        // Not every address of the host has node ports.
        let mut spared = vec![match group.family {
            Family::Ipv4 => rule().destination(LOOPBACK_V4).not_in_set(&sets::loopback_ports()).leave(),
            Family::Ipv6 => rule().destination(LOOPBACK_V6).leave(),
        }];
        if !host.node_port_ranges.is_empty() {
            let name = format!("node-port-addresses-{}", group.family.suffix());
            let allowed = Set::ranges(name, Field::Destination(group.family), &host.node_port_ranges);
            spared.push(is().not_in_set(&allowed).leave());
            table.add_set(allowed);
        }
        table.add_chain(&group.name("refuse"), None, [spared.clone(), vec![rule().jump("refuse")]].concat());
        translate = spared;
    }
    translate.extend([
        is().jump_by(&group.source_checks()),
        is().not_in_set(&group.served()).leave(),
        is().in_set(&group.masqueraded()).mark(MASQUERADE_MARK, true),
    ]);
    // Nothing tells which addresses another runtime's pods have, and their own policies go by those.
    if !group.is_on_host && !host.has_foreign_pods {
        let unless_pod = format!("masquerade-unless-pod-{}", group.family.suffix());
        translate.push(is().in_set(&sets::cluster_ips(group.family)).jump(&unless_pod));
    }
    translate.push(is().in_set(&group.local_only()).jump(&group.name("external")));
    translate.push(rule().jump(&draw_chain(group, Callers::Any)));
    table.add_chain(&group.name("translate"), None, translate);

    // Pods and the host itself do not come through the load balancer, so they may get an endpoint on any node.
    let own = rule().sent_by_this_host().mark(MASQUERADE_MARK, true).leave();
    let external = vec![own, rule().jump(&draw_chain(group, Callers::External))];
    table.add_chain(&group.name("external"), None, [spare_pods(group.family, host), external].concat());

    let sets = [Group::served, Group::refused, Group::masqueraded, Group::local_only, Group::source_checks];
    sets.into_iter().for_each(|set| table.add_set(set(group)));
    for callers in [Callers::Any, Callers::External] {
        table.add_set(group.affinity(callers));
        table.add_set(group.endpoints(callers, 1));
    }
}

fn draw_chain(group: Group, callers: Callers) -> String {
    group.name(&format!("{}draw", callers.prefix()))
}

/// Draws an endpoint. It has a rule for each number of endpoints that some frontend has, and one of them matches.
pub fn add_draw(table: &mut Table, group: Group, callers: Callers, counts: &[u32]) {
    let is = || rule().family(group.family);
    let mut rules = vec![is().jump_by(&group.affinity(callers))];
    rules.extend(counts.iter().map(|count| is().dnat(group.family, &group.endpoints(callers, *count))));
    rules.push(rule().drop());
    table.add_chain(&draw_chain(group, callers), None, rules);
}

pub fn add_frontend(table: &mut Table, frontend: Frontend, role: Role, service: &Name, route: &Route) {
    let group = frontend.group();
    let key = frontend.key();
    let listed_in = if route.has_endpoints { group.served() } else { group.refused() };
    table.add_element(&listed_in, &key, Data::comment(service.as_str()));
    if role == Role::BalancerPort && group.family == Family::Ipv4 {
        table.add_element(&sets::loopback_ports(), &key, Data::None);
    }
    if let Some(sources) = &route.sources {
        let chain = format!("sources-{}", frontend_name(frontend));
        let allowed = of_family(sources, group.family).map(|range| rule().source(range).leave());
        table.add_chain(&chain, None, allowed.chain([rule().drop()]).collect());
        table.add_element(&group.source_checks(), &key, Data::Jump(chain));
    }
    if route.masquerades_all {
        table.add_element(&group.masqueraded(), &key, Data::None);
    }
    if route.local_endpoints.is_some() {
        table.add_element(&group.local_only(), &key, Data::None);
    }
    for (callers, endpoints) in route.lists() {
        let count = endpoints.len() as u32;
        let map = group.endpoints(callers, count);
        for (endpoint, slot) in endpoints.iter().zip(first_slot(count)..) {
            let target = Data::values(&[Value::Address(endpoint.ip()), Value::Port(endpoint.port())]);
            table.add_element(&map, &[&key[..], &[Value::Number(slot)]].concat(), target);
        }
        if let Some(affinity) = &route.affinity {
            let chain = format!("{}affinity-{}", callers.prefix(), frontend_name(frontend));
            let rules = affinity_rules(table, service, affinity, endpoints);
            table.add_chain(&chain, None, rules);
            table.add_element(&group.affinity(callers), &key, Data::Jump(chain));
        }
    }
}

/// The frontends of one Service port share each endpoint's set of clients, which ends with the endpoint.
fn affinity_rules(table: &mut Table, service: &Name, affinity: &Affinity, endpoints: &[SocketAddr]) -> Vec<Rule> {
    let Affinity { cluster_ip, seconds } = *affinity;
    let family = cluster_ip.place.family();
    let mut returning = Vec::new();
    let mut new = Vec::new();
    for (endpoint, left) in endpoints.iter().zip((1..=endpoints.len() as u32).rev()) {
        let name = format!("clients-{}", name_for(service.as_str(), &(frontend_name(cluster_ip), endpoint)));
        let clients = Set::learned(name, &[Field::Source(family)]);
        let is = || rule().family(family).protocol(cluster_ip.protocol as u8);
        returning.push(is().in_set(&clients).remember(&clients, seconds).dnat_to(*endpoint));
        // If the set is full, the client goes on to the ordinary draw.
        new.push(is().one_in(left).remember(&clients, seconds).dnat_to(*endpoint));
        table.add_set(clients);
    }
    [returning, new].concat()
}

fn frontend_name(Frontend { place, protocol, port }: Frontend) -> String {
    match place {
        Place::Address(address) => format!("{}-{protocol}-{port}", address_name(address)),
        Place::Host(family) => format!("{}-{protocol}-{port}", family.suffix()),
    }
}
