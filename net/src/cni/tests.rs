//! Chains of shell scripts, which note how they were called.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Network, Options, PodNetwork, PortMapping, Protocol};

const RESULT: &str = r#"{"interfaces": [{"name": "cni0"}, {"name": "eth0"}], "ips": [{"interface": 0, "address": "10.0.0.1/24"},
    {"interface": 1, "address": "fd00::2/64"}, {"interface": 1, "address": "10.0.0.2/24"}]}"#;

struct Host(TempDir);

impl Host {
    /// The chain is `first`, then `second`, which runs `on_add`.
    fn new(on_add: &str) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        let folder = host.0.path();
        for (name, on_add) in [("first", ""), ("second", on_add)] {
            let script = format!(
                "#!/bin/sh\ncd {folder:?}; cat >{name}.$CNI_COMMAND; echo \"$CNI_COMMAND {name}\" >>calls; echo \"$CNI_ARGS\" >args\n\
                 [ $CNI_COMMAND = ADD ] || exit 0\n{on_add}\necho '{RESULT}'"
            );
            // A program that this process wrote could still be open in another test's forked child.
            fs::write(folder.join("script"), script).unwrap();
            assert!(
                std::process::Command::new("install")
                    .current_dir(folder)
                    .args(["script", name])
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let second = json!({"type": "second", "capabilities": {"portMappings": true, "bandwidth": true}});
        let list = json!({"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "first"}, second]});
        fs::write(folder.join("10-test.conflist"), list.to_string()).unwrap();
        host
    }

    fn network(&self) -> Network {
        let folder = self.0.path().to_owned();
        let state_dir = folder.join("state");
        Network::open(Options { state_dir, cni_bin_dirs: vec![folder.clone()], cni_conf_dir: folder, ..<_>::default() })
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap_or_default().trim().replace('\n', ", ")
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    fn records(&self) -> usize {
        fs::read_dir(self.0.path().join("state/pods")).unwrap().count()
    }
}

fn pod() -> PodNetwork {
    let port = |host_port| PortMapping { protocol: Protocol::Udp, host_port, container_port: 53, host_ip: None };
    let annotations = [("kubernetes.io/egress-bandwidth".into(), "1.5M".into())].into();
    PodNetwork {
        id: "abc".into(),
        name: "web;IP=1".into(),
        ports: vec![port(0), port(5353)],
        annotations,
        ..<_>::default()
    }
}

const ADD_THEN_DEL: &str = "ADD first, ADD second, DEL second, DEL first";

#[tokio::test]
async fn a_later_process_deletes_with_the_configuration_that_added() {
    let host = Host::new("");
    assert_eq!(format!("{:?}", host.network().attach(&pod()).await.unwrap()), "[10.0.0.2, fd00::2]");
    let result = serde_json::from_str::<Value>(RESULT).unwrap();
    let given = host.json("second.ADD");
    assert_eq!(host.json("first.ADD"), json!({"type": "first", "name": "test", "cniVersion": "1.0.0"}));
    assert_eq!(given["prevResult"], result);
    let port = json!({"hostPort": 5353, "containerPort": 53, "protocol": "udp", "hostIP": ""});
    let bandwidth = json!({"egressRate": 1_500_000, "egressBurst": u32::MAX});
    assert_eq!(given["runtimeConfig"], json!({"portMappings": [port], "bandwidth": bandwidth}));
    assert!(host.text("args").contains(";K8S_POD_NAME=web_IP_1;"));

    fs::remove_file(host.0.path().join("10-test.conflist")).unwrap();
    host.network().retain(&HashSet::from(["abc".to_owned()])).await;
    assert_eq!(host.records(), 1);
    host.network().retain(&HashSet::new()).await;
    assert_eq!((host.text("calls"), host.json("second.DEL"), host.records()), (ADD_THEN_DEL.into(), given, 0));
}

#[tokio::test]
async fn a_failed_add_is_undone_and_quotes_the_plugin() {
    for (on_add, words) in [
        (r#"echo '{"code": 11, "msg": "not now", "details": "busy"}'; exit 1"#, "not now; busy"),
        ("echo panic >&2; exit 2", "panic"),
        ("echo garbage; exit 0", "garbage"),
        ("echo {}; exit 0", "no address"),
        ("head -c 2000000 /dev/zero", "more than"),
    ] {
        let host = Host::new(on_add);
        let error = host.network().attach(&pod()).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert_eq!((host.text("calls"), host.records()), (ADD_THEN_DEL.into(), 0));
    }
}

#[tokio::test]
async fn a_hung_plugin_dies_with_its_call() {
    let host = Host::new("sleep 60 & echo $! >pid; wait");
    let network = host.network();
    let pod = pod();
    let until = async |holds: &dyn Fn() -> bool| {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let hangs = || !host.text("pid").is_empty();
    tokio::select! {
        attached = network.attach(&pod) => panic!("{attached:?}"),
        () = until(&hangs) => {}
    }
    let dead = || fs::read(format!("/proc/{}/cmdline", host.text("pid"))).unwrap_or_default().is_empty();
    tokio::time::timeout(Duration::from_secs(20), until(&dead)).await.unwrap();
    network.detach("abc").await.unwrap();
    assert_eq!((host.text("calls"), host.records()), (ADD_THEN_DEL.into(), 0));
}

#[tokio::test]
async fn an_emptied_record_still_frees_its_address() {
    let host = Host::new("");
    host.network().attach(&pod()).await.unwrap();
    fs::write(host.0.path().join("state/pods/abc.json"), "").unwrap();
    host.network().retain(&HashSet::new()).await;
    assert_eq!((host.text("calls"), host.records()), (ADD_THEN_DEL.into(), 0));
}

#[test]
fn a_broken_first_file_is_named_and_not_passed_over() {
    let host = Host::new("");
    let network = host.network();
    network.use_builtin(true);
    for text in ["{", "[]", r#"{"name": "a", "plugins": []}"#, r#"{"name": "a", "type": "../sh"}"#] {
        fs::write(host.0.path().join("05-new.conf"), text).unwrap();
        assert!(network.ready().unwrap_err().contains("05-new.conf"), "{text}");
    }
}
