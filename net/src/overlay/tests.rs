//! Against the kernel, in a network namespace of the test's own.

use std::process::Command;

use super::*;
use crate::netfilter::tests::{in_own_network, nft};

fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// All that the overlay makes, without what differs from one device to the next.
fn kernel() -> String {
    let lists = "ip route show proto 87; ip -6 route show proto 87; ip neighbour show nud permanent
        bridge fdb | grep flannel; ip -brief address show scope global | grep flannel | tr -s ' '
        ip -details -oneline link show type vxlan | grep -Eo 'flannel[^:]*|mtu [0-9]+|ether [^ ]+|vxlan id.*dstport [0-9]+'";
    shell(&format!("{{ set +e; {lists}; }} | sort")) + &nft("list table inet coracle")
}

fn random_topology(random: &mut fastrand::Rng, backend: Backend) -> Topology {
    let families = [&[true][..], &[false], &[true, false]][random.usize(..3)];
    let subnet = |is_v4: bool, n: u8| if is_v4 { format!("10.244.{n}.0/24") } else { format!("fd44:{n}::/64") };
    let address = |is_v4: bool, n: u8| if is_v4 { format!("192.0.2.{n}") } else { format!("2001:db8::{n}") };
    let own = random.u8(..2);
    let own_address = random.u8(1..3);
    let mut topology = Topology::default();
    for &is_v4 in families {
        topology.subnets.push(subnet(is_v4, own).parse().unwrap());
        topology.addresses.push(address(is_v4, own_address).parse().unwrap());
        for number in 0..random.u8(..6) {
            let mac = [2, 0, 0, 0, 0, random.u8(..6)];
            let tunnel = if backend == Backend::Vxlan { Tunnel::Vxlan { mac } } else { Tunnel::HostGw };
            topology.peers.push(Peer {
                name: number.to_string(),
                subnet: subnet(is_v4, random.u8(..8)).parse().unwrap(),
                endpoint: Endpoint { address: address(is_v4, random.u8(3..8)).parse().unwrap(), tunnel },
                other_addresses: Vec::new(),
            });
        }
    }
    topology
}

#[test]
fn any_series_of_changes_leaves_what_the_last_state_makes_afresh() {
    in_own_network(async || {
        shell(
            "ip link add eth0 up type veth peer name far; ip link set far up
             for n in 1 2; do ip address add 192.0.2.$n/24 dev eth0; ip address add 2001:db8::$n/64 dev eth0 nodad; done",
        );
        let folder = tempfile::tempdir().unwrap();
        let options = Options { state_dir: folder.path().into(), ..Options::default() };
        let bridge = Bridge::new(&options);
        let mut overlay = Overlay::new(&options);
        let mut random = fastrand::Rng::with_seed(16);
        let mut routes_seen = 0;
        for _ in 0..8 {
            let mut last = None;
            for _ in 0..5 {
                let backend = if random.u8(..4) == 0 { Backend::HostGw } else { Backend::Vxlan };
                let topology = random_topology(&mut random, backend);
                let applied = overlay.apply(backend, &topology, &bridge).await;
                assert_eq!(applied.endpoints.len(), topology.subnets.len(), "{:?}", overlay.complaints);
                last = Some((backend, topology));
            }
            let (backend, topology) = last.unwrap();
            let changed = kernel();
            routes_seen += changed.matches(" via ").count();

            // A new process finds nothing to do, and so the kernel reports nothing.
            let mut changes = Changes::subscribe().unwrap();
            overlay = Overlay::new(&options);
            overlay.recover(&bridge).await;
            overlay.apply(backend, &overlay.last_topology().unwrap(), &bridge).await;
            assert!(tokio::time::timeout(std::time::Duration::from_millis(200), changes.next()).await.is_err());

            let identity = overlay.saved.clone();
            overlay.remove().await.unwrap();
            assert!(!kernel().contains("flannel") && !kernel().contains(" via "), "{}", kernel());
            overlay.saved = identity;
            overlay.apply(backend, &topology, &bridge).await;
            assert_eq!(changed, kernel(), "{topology:?}");
        }
        assert!(routes_seen > 8, "{routes_seen}");
    });
}
