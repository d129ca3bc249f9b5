//! The bridge's table in the kernel, in a network namespace of the test's own.

use std::time::Duration;

use super::*;
use crate::netfilter::Table;
use crate::netfilter::tests::{in_own_network, nft};
use crate::pod::PortMapping;

fn table(host_ports: std::ops::Range<u16>) -> Table {
    let port = |host_port| {
        let host_ip = (host_port % 2 == 0).then(|| "192.0.2.1".parse().unwrap());
        PortMapping { protocol: Protocol::Tcp, host_port, container_port: 80, host_ip }
    };
    let addresses = vec!["10.5.0.2/24".parse().unwrap(), "fd05::2/64".parse().unwrap()];
    rules::table(&[Lease { addresses, ports: host_ports.map(port).collect(), ..<_>::default() }], &[], &<_>::default())
}

#[test]
fn the_table_comes_back_after_a_flush_and_in_place_of_a_saved_copy() {
    in_own_network(async || {
        table(8000..8002).write().unwrap();
        let saved = nft("list ruleset");
        assert!(saved.contains("tcp . 8001 : 10.5.0.2 . 80") && saved.contains("192.0.2.1 . tcp . 8000 :"), "{saved}");
        // So many that the reports of them overflow the socket.
        let wanted = table(1..6000);
        let firewall = Firewall::default();
        firewall.update(|| table(1..6000)).await.unwrap();
        for reload in ["flush ruleset", "flush table inet coracle", &format!("flush ruleset\n{saved}"), "flush ruleset"]
        {
            nft(reload);
            assert!(!wanted.is_in_kernel().unwrap(), "{reload}");
            let restored = async {
                while !wanted.is_in_kernel().unwrap() {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(60), restored).await.expect(reload);
        }
        firewall.remove().await.unwrap();
        tokio::task::yield_now().await;
        assert_eq!(nft("list ruleset"), "");
    });
}
