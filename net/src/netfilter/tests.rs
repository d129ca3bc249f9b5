//! Against the kernel, in a network namespace of the test's own.

use std::net::{IpAddr, Ipv6Addr};
use std::process::Command;

use rustix::thread::UnshareFlags;

use super::*;

/// Runs `test` where no packet or rule reaches the host. The threads and programs that it starts are there too.
pub fn in_own_network(test: impl AsyncFnOnce() + Send + 'static) {
    let thread = std::thread::spawn(|| {
        // SAFETY: only the network namespace is unshared, so descriptors stay valid in every thread.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
        crate::bridge::links::loopback_up().unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test());
    });
    thread.join().unwrap();
}

pub fn nft(commands: &str) -> String {
    let output = Command::new("nft").arg(commands).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The kernel's sets and chains as `nft` prints them, in an order that does not depend on their history.
pub fn ruleset() -> Vec<String> {
    let listed = nft("list ruleset");
    let block = |block: &str| match block.split_once("elements = {") {
        Some((head, elements)) => {
            let mut elements: Vec<_> = elements.trim_end_matches('}').split(',').map(str::trim).collect();
            elements.sort();
            format!("{} {elements:?}", head.trim())
        }
        None => block.trim().to_owned(),
    };
    let bodies = listed.lines().filter(|line| line.starts_with('\t')).collect::<Vec<_>>().join("\n") + "\n";
    let mut blocks: Vec<_> = bodies.split("\n\t}\n").map(block).collect();
    blocks.sort();
    blocks
}

/// Applies `changes`, and asserts that the kernel then has what writing `afresh` gives, and that `nft` can reload that.
pub fn assert_same_as_afresh(changes: &Changes, afresh: &[Table], step: usize) {
    changes.commit(&transaction::Connection::open().unwrap()).unwrap_or_else(|cause| panic!("step {step}: {cause}"));
    let changed = ruleset();
    let afresh = afresh.to_vec();
    in_own_network(async move || {
        afresh.iter().for_each(|table| table.write().unwrap());
        let written = ruleset();
        let only_in =
            |these: &[String], those: &[String]| Vec::from_iter(these.iter().filter(|it| !those.contains(it)).cloned());
        assert_eq!(only_in(&changed, &written), only_in(&written, &changed), "step {step}");
        if step.is_multiple_of(10) {
            let mut saved = tempfile::NamedTempFile::new().unwrap();
            std::io::Write::write_all(&mut saved, nft("list ruleset").as_bytes()).unwrap();
            nft(&format!("flush ruleset; include {:?}", saved.path()));
            assert_eq!(ruleset().len(), written.len());
        }
    });
}

#[test]
fn ranges_that_touch_overlap_or_reach_the_last_address_are_merged() {
    in_own_network(async || {
        let ranges = ["10.0.1.0/24", "10.0.2.0/24", "10.0.2.7/32", "224.0.0.0/3", "0.0.0.0/8", "fd00::/8"];
        let mut table = Table::new("test");
        table.add_set(Set::ranges("some".into(), Field::Source(Family::Ipv4), &ranges.map(|it| it.parse().unwrap())));
        table.write().unwrap();
        assert!(ruleset()[1].ends_with(r#"["0.0.0.0/8", "10.0.1.0-10.0.2.255", "224.0.0.0/3"]"#), "{:?}", ruleset());
    });
}

#[test]
fn a_set_that_packets_fill_takes_no_kernel_memory_in_advance() {
    let kernel_mib = || {
        let figures = std::fs::read_to_string("/proc/meminfo").unwrap();
        let lines = figures.lines().filter(|line| line.starts_with("SUnreclaim:") || line.starts_with("VmallocUsed:"));
        lines.map(|line| line.split_whitespace().nth(1).unwrap().parse::<i64>().unwrap() >> 10).sum::<i64>()
    };
    in_own_network(async move || {
        let mut table = Table::new("test");
        (0..200).for_each(|number| table.add_set(Set::learned(format!("s{number}"), &[Field::Source(Family::Ipv4)])));
        let before = kernel_mib();
        table.write().unwrap();
        // At their full size they would take 400 MiB.
        assert!(kernel_mib() - before < 200);
    });
}

fn table_with(elements: u16) -> Table {
    let address = Field::Destination(Family::Ipv6);
    let target = [address, Field::DestinationPort];
    let mut map = Set::map("large".into(), &[address, Field::Protocol, Field::DestinationPort], &target);
    let host = Value::Address(IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1)));
    for port in 1..=elements {
        map.insert(&[host, Value::Protocol(6), Value::Port(port)], &[host, Value::Port(8080)]);
    }
    let mut table = Table::new("test");
    table.add_chain("lookup", None, vec![Rule::default().family(Family::Ipv6).dnat(Family::Ipv6, &map)]);
    table.add_set(map);
    table
}

#[test]
fn a_map_of_far_more_than_64_kib_arrives_whole() {
    in_own_network(async || {
        let table = table_with(10_000);
        table.write().unwrap();
        assert!(table.is_in_kernel().unwrap());
        assert!(!table_with(9_999).is_in_kernel().unwrap());
        assert_eq!(nft("list map inet test large").matches("fd00::1 . 8080").count(), 10_000);
    });
}

#[test]
fn a_rule_that_is_too_long_is_refused_and_changes_nothing() {
    in_own_network(async || {
        table_with(1).write().unwrap();
        let mut table = Table::new("test");
        table.add_chain("long", None, vec![(0..2000).fold(Rule::default(), |rule, _| rule.arrives_on("eth0"))]);
        assert!(table.write().unwrap_err().to_string().contains("longer than 64 KiB"));
        assert!(table_with(1).is_in_kernel().unwrap());
    });
}
