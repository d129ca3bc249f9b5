//! Interface counters, from `/proc/<pid>/net/dev`.

use crate::node::machine;

/// The host's ends of pods' links, which the pods' own figures cover.
const IGNORED: [&str; 6] = ["lo", "veth", "vc", "cali", "lxc", "docker"];

#[derive(Debug, PartialEq)]
pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

#[derive(Debug, PartialEq)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

/// The interfaces of the network namespace that `process` is in.
pub fn read(process: &str) -> Vec<Interface> {
    machine::text(format!("/proc/{process}/net/dev")).lines().filter_map(parse).collect()
}

pub fn is_hosts(process: &str) -> bool {
    let namespace = |process| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
    namespace(process) == namespace("self")
}

fn parse(line: &str) -> Option<Interface> {
    let (name, numbers) =
        line.trim().split_once(':').filter(|(name, _)| !IGNORED.iter().any(|prefix| name.starts_with(prefix)))?;
    let numbers: Vec<u64> = numbers.split_whitespace().flat_map(str::parse).collect();
    let traffic = |from: usize| {
        let [bytes, packets, errors, dropped] = *numbers.get(from..)?.first_chunk()?;
        Some(Traffic { bytes, packets, errors, dropped })
    };
    Some(Interface { name: name.to_owned(), received: traffic(0)?, sent: traffic(8)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_directions_and_skips_the_rest() {
        let eth0 = parse("  eth0:100 2 3 4 0 0 0 0 500 6 7 8 0 0 0 0").unwrap();
        assert_eq!((eth0.received.bytes, eth0.sent), (100, Traffic { bytes: 500, packets: 6, errors: 7, dropped: 8 }));
        for line in ["Inter-|   Receive", "    lo: 1 2 3 4 0 0 0 0 1 2 3 4 0 0 0 0", "eth0: 1 2"] {
            assert_eq!(parse(line), None);
        }
    }
}
