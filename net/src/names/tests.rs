use std::net::IpAddr;

use super::clients::Quota;
use super::forward::{self, Forwarder, Transport};
use super::records::{Found, Records};
use super::resolver::{Outcome, Resolver};
use super::wire::{self, Code, Data, Query};
use super::*;
use crate::pod::Protocol;

fn ips(list: &str) -> Vec<IpAddr> {
    list.split_whitespace().map(|ip| ip.parse().unwrap()).collect()
}

fn service(name: &str, target: Target, pods: &[(&str, Option<&str>)]) -> Service {
    let port = |number| vec![Port { name: "http".into(), protocol: Protocol::Tcp, number }];
    let endpoint = |(addresses, hostname): &(&str, Option<&str>)| Endpoint {
        addresses: ips(addresses),
        hostname: hostname.map(str::to_owned),
        ports: port(8080),
    };
    let endpoints = pods.iter().map(endpoint).collect();
    Service { namespace: "shop".into(), name: name.into(), target, ports: port(80), endpoints }
}

fn shop() -> (tempfile::TempDir, Names, Resolver) {
    let folder = tempfile::tempdir().unwrap();
    let names = Names::in_folder(folder.path());
    let alias = |name, target: &str| service(name, Target::ExternalName(target.into()), &[]);
    for service in [
        service("web", Target::ClusterIps(ips("10.96.0.5 fd00::5")), &[("10.87.0.9", Some("first"))]),
        service("db", Target::Headless, &[("10.87.0.2 fd01::2", Some("db-0")), ("10.87.0.3", None)]),
        service("unready", Target::Headless, &[]),
        alias("outer", "Example.test."),
        alias("inner", "web.shop.svc.box.test"),
        alias("circle", "circle.shop.svc.box.test"),
    ] {
        names.set(&service).unwrap();
    }
    let records = Records { zone: names.zone.clone(), domain: "box.test".into() };
    (folder, names, Resolver { records, forwarder: Forwarder::new(None) })
}

fn shown(resolver: &Resolver, name: &str) -> String {
    let show = |data: &Data| match data {
        Data::Address(address) => address.to_string(),
        Data::Alias(name) | Data::Pointer(name) => name.clone(),
        Data::Service { port, host } => format!("{}:{port}", host.trim_end_matches(".shop.svc.box.test")),
        other => format!("{other:?}"),
    };
    match resolver.records.of(name, &["10.87.0.0/16".parse().unwrap()]) {
        Found::Records(records) => records.iter().map(show).collect::<Vec<_>>().join(" "),
        other => format!("{other:?}"),
    }
}

fn question(name: &str, kind: u16) -> Vec<u8> {
    let labels = name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
    [0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0].into_iter().chain(labels).chain([0, 0, kind as u8, 0, 1]).collect()
}

fn reply(resolver: &Resolver, name: &str, transport: Transport) -> Option<Vec<u8>> {
    match resolver.look_up(&Query::parse(&question(name, wire::A)).unwrap(), transport, &[]) {
        Outcome::Reply(reply) => Some(reply),
        Outcome::Forward(_) => None,
    }
}

#[test]
fn each_name_of_the_specification_has_its_records() {
    let (_folder, _, resolver) = shop();
    let reversed = format!("5.{}0.0.d.f.ip6.arpa", "0.".repeat(27));
    for (name, want) in [
        ("web.shop.svc.box.test", "10.96.0.5 fd00::5 web:80"),
        ("_http._tcp.web.shop.svc.box.test", "web:80"),
        ("_http._udp.web.shop.svc.box.test", "NoSuchName"),
        ("first.web.shop.svc.box.test", "10.87.0.9"),
        ("db.shop.svc.box.test", "10.87.0.2 fd01::2 10.87.0.3 db-0.db:8080 10-87-0-3.db:8080"),
        ("db-0.db.shop.svc.box.test", "10.87.0.2 fd01::2"),
        ("10-87-0-3.db.shop.svc.box.test", "10.87.0.3"),
        ("unready.shop.svc.box.test", "NoSuchName"),
        ("outer.shop.svc.box.test", "example.test"),
        ("10-1-2-3.any.pod.box.test", "10.1.2.3"),
        ("fd01--2.any.pod.box.test", "fd01::2"),
        ("10-1-2.any.pod.box.test", "NoSuchName"),
        ("dns-version.box.test", "Text(\"1.1.0\")"),
        ("shop.svc.box.test", ""),
        ("other.svc.box.test", "NoSuchName"),
        ("5.0.96.10.in-addr.arpa", "web.shop.svc.box.test"),
        (&reversed, "web.shop.svc.box.test"),
        ("2.0.87.10.in-addr.arpa", "db-0.db.shop.svc.box.test"),
        ("77.0.87.10.in-addr.arpa", "NoSuchName"),
        ("1.2.0.192.in-addr.arpa", "Elsewhere"),
        ("sandbox.test", "Elsewhere"),
        ("db-0.db.shop.svc.box.test.lan", "NoSuchName"),
        ("www.shop.svc.box.test.example", "Elsewhere"),
    ] {
        assert_eq!(shown(&resolver, name), want, "{name}");
    }
}

#[test]
fn a_service_that_changes_or_goes_leaves_nothing() {
    let (folder, names, resolver) = shop();
    names.set(&service("db", Target::Headless, &[("10.87.0.3", None)])).unwrap();
    assert_eq!(shown(&resolver, "2.0.87.10.in-addr.arpa"), "NoSuchName");
    names.retain(&|_, name| name == "web").unwrap();
    assert_eq!(shown(&resolver, "db.shop.svc.box.test"), "NoSuchName");
    names.remove("shop", "web").unwrap();
    for kind in ["services", "addresses"] {
        assert_eq!(std::fs::read_dir(folder.path().join("v1").join(kind)).unwrap().count(), 0);
    }
    assert!(names.set(&service("../web", Target::Headless, &[])).is_err());
}

#[test]
fn aliases_are_followed_but_not_for_ever() {
    let (_folder, _, resolver) = shop();
    let ask = |name| reply(&resolver, name, Transport::Udp);
    assert_eq!(wire::addresses(&ask("INNER.shop.svc.box.test").unwrap()), Some(ips("10.96.0.5")));
    assert!(wire::has_code(&ask("circle.shop.svc.box.test").unwrap(), Code::ServerFailure));
    assert_eq!(ask("outer.shop.svc.box.test"), None);
}

#[test]
fn an_answer_too_large_for_a_datagram_says_so_and_comes_whole_over_tcp() {
    let (_folder, names, resolver) = shop();
    let addresses: Vec<_> = (0..200).map(|last| format!("10.87.1.{last}")).collect();
    let pods: Vec<_> = addresses.iter().map(|address| (address.as_str(), None)).collect();
    names.set(&service("many", Target::Headless, &pods)).unwrap();
    let [short, whole] =
        [Transport::Udp, Transport::Tcp].map(|by| reply(&resolver, "many.shop.svc.box.test", by).unwrap());
    assert!(short.len() <= 512 && wire::is_truncated(&short) && !wire::is_truncated(&whole));
    assert_eq!(wire::addresses(&whole).unwrap().len(), 200);
}

#[test]
fn any_damaged_question_is_dropped_or_answered_within_its_limit() {
    let (_folder, _, resolver) = shop();
    let mut random = fastrand::Rng::with_seed(53);
    let mut answered = 0;
    for _ in 0..20_000 {
        let mut message = question("db-0.db.shop.svc.box.test", wire::ANY);
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..message.len());
            message[at] = random.u8(..);
        }
        message.truncate(random.usize(..message.len() * 4));
        wire::addresses(&message);
        let Some(query) = Query::parse(&message) else { continue };
        if let Outcome::Reply(reply) = resolver.look_up(&query, Transport::Udp, &[]) {
            assert!(reply.len() <= query.datagram_limit() && wire::answers(&reply, &message));
            assert!(Query::parse(&reply).is_none(), "two servers would answer each other for ever");
            answered += 1;
        }
    }
    assert!(answered > 1000, "{answered}");
}

#[test]
fn the_hosts_resolvers_are_read_as_the_c_library_reads_them() {
    let read = |text| forward::resolvers(text).iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
    let text =
        "# nameserver 192.0.2.9\r\nnameserver\t127.0.0.53 # stub\r\nnameserver 169.254.87.53\nnameserver fe80::1%lo";
    assert_eq!(read(text), "127.0.0.53:53 [fe80::1%1]:53");
    assert_eq!(read("search shop.test"), "127.0.0.1:53");
}

#[test]
fn the_resolvers_are_the_same_however_their_file_is_laid_out() {
    let mut random = fastrand::Rng::with_seed(53);
    for _ in 0..2000 {
        let listed: Vec<IpAddr> = (0..random.usize(1..6)).map(|_| [192, 0, 2, random.u8(..)].into()).collect();
        let mut text = String::new();
        for address in &listed {
            let mut any = |choices: &[&'static str]| choices[random.usize(..choices.len())];
            text += any(&["", "\n", "; nameserver 192.0.2.1\n", "nameserver none\n", "options ndots:2\r\n"]);
            text += &format!("nameserver{}{address}{}", any(&[" ", "\t", "  "]), any(&["\n", "\r\n", " # note\n"]));
        }
        let read: Vec<_> = forward::resolvers(&text).iter().map(|resolver| resolver.ip()).collect();
        assert_eq!(read, listed[..listed.len().min(3)], "{text:?}");
    }
}

#[test]
fn one_client_cannot_take_all_of_a_quota() {
    let quota = Quota::new(8);
    let take = |last: u8| quota.take([10, 87, 0, last].into());
    let greedy: Vec<_> = (0..8).filter_map(|_| take(1)).collect();
    let others: Vec<_> = (2..20).filter_map(take).collect();
    assert_eq!((greedy.len(), others.len()), (2, 6));
    drop(greedy);
    assert!(take(1).is_some());
}
