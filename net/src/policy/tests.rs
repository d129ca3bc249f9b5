use std::collections::BTreeMap;
use std::net::IpAddr;

use fastrand::Rng;

use super::*;
use crate::model::{NamedPort, Peer, PolicyPort, PolicyRule, Requirement, Selector};
use crate::netfilter::tests::{assert_same_as_afresh, in_own_network, ruleset};
use crate::netfilter::{Changes, Model};
use crate::pod::Protocol;

fn some<T>(random: &mut Rng, most: usize, one: impl Fn(&mut Rng) -> T) -> Vec<T> {
    (0..random.usize(..=most)).map(|_| one(random)).collect()
}

fn word(random: &mut Rng) -> String {
    random.choice(["a", "b"]).unwrap().into()
}

fn labels(random: &mut Rng) -> Labels {
    BTreeMap::from_iter(some(random, 2, |random| (word(random), word(random)))).into()
}

fn selector(random: &mut Rng) -> Selector {
    Selector(some(random, 1, |random| match random.u8(..4) {
        0 => Requirement::In(word(random), vec![word(random)]),
        1 => Requirement::NotIn(word(random), vec![word(random)]),
        2 => Requirement::Exists(word(random)),
        _ => Requirement::DoesNotExist(word(random)),
    }))
}

/// So few that pods often have the same.
fn address(random: &mut Rng) -> IpAddr {
    let host = random.u8(1..6);
    if random.u8(..4) == 0 { [0xfd00, 0, 0, 0, 0, 0, 0, host.into()].into() } else { [10, 0, 0, host].into() }
}

fn policy(random: &mut Rng) -> Policy {
    let peer = |random: &mut Rng| match random.u8(..3) {
        0 => Peer::Block { range: "10.0.0.0/8".parse().unwrap(), except: some(random, 2, |it| address(it).into()) },
        _ => Peer::Pods { namespaces: random.bool().then(|| selector(random)), pods: selector(random) },
    };
    let port = |random: &mut Rng| match random.bool() {
        true => PolicyPort::Named { protocol: Protocol::Tcp, name: word(random) },
        false => PolicyPort::Range { protocol: Protocol::Udp, first: 53, last: random.u16(53..55) },
    };
    let rules = |random: &mut Rng| {
        let rule = |random: &mut Rng| PolicyRule { peers: some(random, 2, peer), ports: some(random, 2, port) };
        random.bool().then(|| some(random, 2, rule))
    };
    Policy { pods: selector(random), ingress: rules(random), egress: rules(random) }
}

#[test]
fn any_series_of_changes_leaves_the_same_rules_as_building_the_last_state_afresh() {
    in_own_network(async || {
        let random = &mut Rng::with_seed(16);
        let mut state = PolicyState::default();
        let mut policies = BTreeMap::new();
        let mut pods = BTreeMap::new();
        let mut local = BTreeMap::new();
        let mut namespaces = BTreeMap::new();
        state.tables().iter().for_each(|table| table.write().unwrap());
        for step in 0..100 {
            let mut changes = Changes::default();
            for _ in 0..random.usize(1..6) {
                let name = Name::new(&word(random), &format!("\" {}", random.u8(..3)));
                let exists = random.u8(..4) > 0;
                let recorded = Some(&mut changes);
                match random.u8(..4) {
                    0 => {
                        policies.insert(name.clone(), exists.then(|| Arc::new(policy(random))));
                        state.set_policy(name.clone(), policies[&name].clone(), recorded);
                    }
                    1 => {
                        let port = |random: &mut Rng| NamedPort {
                            name: word(random),
                            protocol: Protocol::Tcp,
                            port: random.u16(80..82),
                        };
                        let addresses = some(random, 2, address);
                        let pod = Pod {
                            uid: word(random).into(),
                            labels: labels(random),
                            addresses,
                            ports: some(random, 2, port),
                        };
                        pods.insert(name.clone(), exists.then(|| Arc::new(pod)));
                        state.set_pod(name.clone(), pods[&name].clone(), recorded);
                    }
                    2 => {
                        let id = SandboxId::from(name.as_str());
                        let bridge_port = random.bool().then(|| format!("vc{}{}", name.namespace(), &name.name()[2..]));
                        let addresses = vec![address(random)];
                        let pod =
                            LocalPod { name, uid: word(random).into(), labels: labels(random), addresses, bridge_port };
                        local.insert(id.clone(), exists.then_some(pod));
                        state.set_local_pod(&id, local[&id].clone(), recorded);
                    }
                    _ => {
                        namespaces.insert(name.namespace().to_owned(), exists.then(|| labels(random)));
                        state.set_namespace(name.namespace(), namespaces[name.namespace()].clone(), recorded);
                    }
                }
            }
            let mut afresh = PolicyState::default();
            local.iter().for_each(|(id, pod)| afresh.set_local_pod(id, pod.clone(), None));
            pods.iter().for_each(|(name, pod)| afresh.set_pod(name.clone(), pod.clone(), None));
            namespaces.iter().for_each(|(name, labels)| afresh.set_namespace(name, labels.clone(), None));
            policies.iter().for_each(|(name, policy)| afresh.set_policy(name.clone(), policy.clone(), None));
            assert_same_as_afresh(&changes, &afresh.tables(), step);
        }
    });
}

fn local_pod() -> LocalPod {
    let addresses = vec![[10, 0, 0, 1].into()];
    LocalPod {
        name: Name::new("a", "db"),
        uid: "1".into(),
        labels: Labels::default(),
        addresses,
        bridge_port: Some("vc1".into()),
    }
}

fn allowing(peer: Peer) -> Option<Arc<Policy>> {
    Some(Arc::new(Policy { ingress: Some(vec![PolicyRule { peers: vec![peer], ports: vec![] }]), ..Policy::default() }))
}

/// The elements of the one set whose name ends so.
fn elements(state: &PolicyState, ending: &str) -> String {
    state.tables()[0].write().unwrap();
    let set = ruleset()
        .into_iter()
        .find(|block| block.starts_with("set ") && block.contains(&format!("{ending} {{")))
        .unwrap();
    set.split_once('[').map_or(String::new(), |(_, elements)| elements.replace(['"', ']'], ""))
}

#[test]
fn a_block_has_its_exceptions_cut_out() {
    in_own_network(async || {
        let mut state = PolicyState::default();
        state.set_local_pod(&"1".into(), Some(local_pod()), None);
        let except = ["10.0.0.0/9", "10.200.0.0/16", "fd00::/8"].map(|it| it.parse().unwrap()).into();
        state.set_policy(
            Name::new("a", "p"),
            allowing(Peer::Block { range: "10.0.0.0/8".parse().unwrap(), except }),
            None,
        );
        assert_eq!(elements(&state, "blocks-v4"), "10.128.0.0-10.199.255.255, 10.201.0.0-10.255.255.255");
    });
}

#[test]
fn an_address_is_a_peer_only_if_all_that_is_known_of_it_says_so() {
    in_own_network(async || {
        let mut state = PolicyState::default();
        state.set_local_pod(&"1".into(), Some(local_pod()), None);
        let namespaces = Some(Selector(vec![Requirement::DoesNotExist("untrusted".into())]));
        state.set_policy(Name::new("a", "p"), allowing(Peer::Pods { namespaces, pods: Selector::default() }), None);
        let at = |host| Some(Arc::new(Pod { addresses: vec![[10, 0, 0, host].into()], ..Pod::default() }));
        state.set_pod(Name::new("b", "friend"), at(2), None);
        assert_eq!(elements(&state, "pods-v4"), "", "its namespace is not known yet");
        state.set_namespace("b", Some(Labels::default()), None);
        assert_eq!(elements(&state, "pods-v4"), "10.0.0.2");
        state.set_pod(Name::new("c", "stranger"), at(2), None);
        assert_eq!(elements(&state, "pods-v4"), "", "two pods claim it");
        state.set_pod(Name::new("b", "friend"), at(1), None);
        assert_eq!(elements(&state, "pods-v4"), "", "the network gave it to another pod");
    });
}
