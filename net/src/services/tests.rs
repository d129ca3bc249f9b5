use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::frontend::{Role, claims};
use super::*;
use crate::model::{Endpoint, NamedPort, Service, ServicePort, Slice, TrafficPolicy};
use crate::netfilter::tests::{assert_same_as_afresh, in_own_network, nft};
use crate::netfilter::{Changes, Model};
use crate::pod::Protocol;

fn port(name: &str, protocol: Protocol, port: u16, node_port: Option<u16>) -> ServicePort {
    ServicePort { name: name.into(), protocol, port, node_port, balancer_port: None }
}

fn with_endpoints(service: Service, endpoints: Vec<Endpoint>) -> Backends {
    let target = |port: &ServicePort| NamedPort { name: port.name.clone(), protocol: port.protocol, port: 8080 };
    let slice = Slice { ports: service.ports.iter().map(target).collect(), endpoints };
    Backends { service: Arc::new(service), slices: vec![Arc::new(slice)] }
}

/// Service `number`, with `count` ready endpoints.
fn plain(number: u16, count: u8) -> Backends {
    let [high, low] = number.to_be_bytes();
    let ports = vec![port("", Protocol::Tcp, 80, Some(30000 + number))];
    let endpoints = (0..count).map(|at| Endpoint::local([10, 1, at, low].into(), true)).collect();
    with_endpoints(Service { cluster_ips: vec![[10, 96, high, low].into()], ports, ..<_>::default() }, endpoints)
}

/// From so few addresses and ports that Services often claim the same.
fn random_service(random: &mut Rng) -> Backends {
    let addresses = |random: &mut Rng, network: u8, most: usize| -> Vec<IpAddr> {
        let one = |_| match (random.u8(..3), random.u8(1..5)) {
            (0, host) => IpAddr::from([0xfd00, network.into(), 0, 0, 0, 0, 0, host.into()]),
            (_, host) => IpAddr::from([10, network, 0, host]),
        };
        let mut all: Vec<_> = (0..most).map(one).collect();
        all.truncate(random.usize(..=most));
        all
    };
    let policy = |random: &mut Rng| if random.bool() { TrafficPolicy::Local } else { TrafficPolicy::Cluster };
    let mut cluster_ips = [addresses(random, 96, 2), vec![[10, 96, 0, random.u8(1..5)].into()]].concat();
    cluster_ips.sort_by_key(IpAddr::is_ipv6);
    cluster_ips.dedup_by_key(|address| address.is_ipv6());
    let random_port = |name: u8| {
        let protocol = random.choice([Protocol::Tcp, Protocol::Udp, Protocol::Sctp]).unwrap();
        let node_port = random.bool().then(|| random.u16(30000..30003));
        let balancer_port = (random.u8(..4) == 0).then_some(80);
        ServicePort { balancer_port, ..port(&name.to_string(), protocol, 80 + u16::from(name), node_port) }
    };
    let service = Service {
        ports: (0..2).map(random_port).collect(),
        cluster_ips,
        external_ips: addresses(random, 96, 1),
        balancer_ips: addresses(random, 200, 2),
        source_ranges: addresses(random, 77, 2).into_iter().map(Into::into).collect(),
        internal_policy: policy(random),
        external_policy: policy(random),
        affinity_seconds: (random.u8(..3) == 0).then(|| random.u32(1..3)),
        health_check_port: None,
    };
    let endpoints = addresses(random, 244, 6).into_iter().map(|address| Endpoint {
        serving: random.bool(),
        terminating: random.bool(),
        local: random.bool(),
        for_this_zone: random.choice([None, Some(true), Some(false)]).unwrap(),
        ..Endpoint::local(address, random.bool())
    });
    with_endpoints(service, endpoints.collect())
}

#[test]
fn any_series_of_changes_leaves_the_same_rules_as_building_the_last_state_afresh() {
    in_own_network(async || {
        let mut random = Rng::with_seed(16);
        let mut state = ServiceState::default();
        let mut services = std::collections::BTreeMap::new();
        let mut pods = std::collections::BTreeMap::new();
        let mut ranges = Vec::new();
        state.tables()[0].write().unwrap();
        for step in 0..60 {
            let mut changes = Changes::default();
            for _ in 0..random.usize(1..6) {
                let name = Name::new("a\"; flush ruleset", &random.u8(..5).to_string());
                match random.u8(..10) {
                    0 => {
                        ranges = Vec::from_iter(
                            random.bool().then(|| format!("10.{}.0.0/16", random.u8(..3)).parse().unwrap()),
                        );
                        state.set_host(|host| host.pod_ranges = ranges.clone(), Some(&mut changes));
                    }
                    1 => {
                        let addresses =
                            Vec::from_iter(random.bool().then(|| IpAddr::from([10, 244, 0, random.u8(1..5)])));
                        state.set_pod(&name.name().into(), &addresses, false, Some(&mut changes));
                        pods.insert(SandboxId::from(name.name()), addresses);
                    }
                    kind => {
                        let backends = (kind > 3).then(|| random_service(&mut random));
                        state.set(name.clone(), backends.clone(), Some(&mut changes));
                        services.insert(name, backends);
                    }
                }
            }
            let mut afresh = ServiceState::default();
            afresh.set_host(|host| host.pod_ranges = ranges.clone(), None);
            services.iter().rev().for_each(|(name, backends)| afresh.set(name.clone(), backends.clone(), None));
            pods.iter().for_each(|(id, addresses)| afresh.set_pod(id, addresses, false, None));
            assert_same_as_afresh(&changes, &afresh.tables(), step);
        }
    });
}

#[test]
fn a_change_is_as_small_among_two_thousand_services_as_among_ten() {
    let bytes_among = |count: u16| {
        let mut state = ServiceState::default();
        (0..count).for_each(|number| {
            state.set(Name::new("a", &number.to_string()), Some(plain(number, 4 + number as u8 % 2)), None)
        });
        let mut changes = Changes::default();
        state.set(Name::new("a", "3"), Some(plain(3, 4)), Some(&mut changes));
        state.set(Name::new("a", "4"), Some(plain(4, 5)), Some(&mut changes));
        changes.bytes()
    };
    assert!(bytes_among(10) > 0 && bytes_among(2000) <= bytes_among(10), "{} {}", bytes_among(10), bytes_among(2000));
}

#[test]
fn endpoints_are_chosen_by_readiness_policy_and_hints() {
    // Each is the last number of its address, and letters: ready, serving while terminating, local, and for or not for this zone or node.
    let chosen = |policy, endpoints: &str| {
        let endpoint = |text: &str| {
            let hint = |yes, no| text.contains(yes).then_some(true).or(text.contains(no).then_some(false));
            Endpoint {
                serving: text.contains(['r', 't']),
                terminating: text.contains('t'),
                local: text.contains('l'),
                for_this_zone: hint('Z', 'z'),
                for_this_node: hint('N', 'n'),
                ..Endpoint::local([10, 0, 0, text[..1].parse().unwrap()].into(), text.contains('r'))
            }
        };
        let service = Service { internal_policy: policy, ..(*plain(1, 0).service).clone() };
        let backends = with_endpoints(service, endpoints.split_whitespace().map(endpoint).collect());
        let route = claims(&backends).iter().find(|claim| claim.role == Role::ClusterIp).unwrap().route();
        let numbers: String = route.endpoints.iter().map(|to| to.ip().to_string().replace("10.0.0.", "")).collect();
        if route.has_endpoints { numbers } else { "refused".into() }
    };
    for (policy, endpoints, expected) in [
        (TrafficPolicy::Cluster, "1r 2 3t 1rl", "1"),
        (TrafficPolicy::Cluster, "2 3t 4tl", "34"),
        (TrafficPolicy::Cluster, "2", "refused"),
        (TrafficPolicy::Cluster, "1rZ 2rz 3", "1"),
        (TrafficPolicy::Cluster, "1rZ 2r", "12"),
        (TrafficPolicy::Cluster, "1rz 2rz", "12"),
        (TrafficPolicy::Cluster, "1rZn 2rZN 3rzn", "2"),
        (TrafficPolicy::Cluster, "1rZn 2rzn", "1"),
        (TrafficPolicy::Local, "1r 2rlz 3rZ 4tl", "2"),
        (TrafficPolicy::Local, "1r 4tl", "4"),
        (TrafficPolicy::Local, "1r 2l", ""),
        (TrafficPolicy::Local, "2l", "refused"),
    ] {
        assert_eq!(chosen(policy, endpoints), expected, "{endpoints}");
    }
}

async fn until(holds: impl Fn() -> bool) {
    for _ in 0..2000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never held");
}

#[test]
fn an_external_address_cannot_take_another_services_cluster_address() {
    in_own_network(async || {
        let services = Services::new(SharedConnection::default());
        let thief = Service { external_ips: vec![[10, 96, 0, 2].into()], ..(*plain(1, 0).service).clone() };
        services.set(Name::new("a", "thief"), Some(Backends { service: Arc::new(thief), ..plain(1, 1) }));
        services.set(Name::new("z", "owner"), Some(plain(2, 2)));
        services.synced();
        services.applied().await.unwrap();
        let holder = || list().unwrap().into_iter().find(|it| it.address.to_string() == "10.96.0.2:80").unwrap();
        assert_eq!((&*holder().service, holder().endpoints.len()), ("z/owner", 2));
        services.set(Name::new("z", "owner"), None);
        services.applied().await.unwrap();
        assert_eq!((&*holder().service, holder().endpoints.len()), ("a/thief", 1));
    });
}

#[test]
fn the_table_returns_after_a_flush_yields_to_kube_proxy_and_goes_with_the_last_service() {
    in_own_network(async || {
        let services = Services::new(SharedConnection::default());
        services.set(Name::new("a", "b"), Some(plain(1, 2)));
        services.synced();
        let is_there = || list().unwrap().len() == 2;
        until(is_there).await;
        for (rival, gone) in [
            ("add table ip kube-proxy", "delete table ip kube-proxy"),
            ("add table ip nat; add chain ip nat KUBE-SERVICES", "flush ruleset"),
        ] {
            nft("flush ruleset");
            until(is_there).await;
            nft(rival);
            until(|| matches!(services.status().borrow().state, State::StoodAside(_))).await;
            assert!(!nft("list tables").contains(TABLE));
            nft(gone);
            until(is_there).await;
        }
        services.set(Name::new("a", "b"), None);
        services.applied().await.unwrap();
        assert_eq!(nft("list tables"), "");
    });
}
