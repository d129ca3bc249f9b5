//! Chains of shell scripts, which note how they were called.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Error, Network, Options, PodNetwork, PortMapping, Protocol};

const RESULT: &str = r#"{"interfaces": [{"name": "cni0"}, {"name": "eth0"}], "ips": [{"interface": 0, "address": "10.0.0.1/24"},
    {"interface": 1, "address": "fd00::2/64"}, {"interface": 1, "address": "10.0.0.2/24"}]}"#;
const ADD_THEN_DEL: &str = "ADD first, ADD second, DEL second, DEL first";

struct Host(TempDir);

impl Host {
    /// The chain is `first`, then `second`, which runs `script` for `command`.
    fn new(command: &str, script: &str) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        let folder = host.0.path();
        for (name, script) in [("first", ""), ("second", script)] {
            let script = format!(
                "#!/bin/sh\ncd {folder:?}; cat >{name}.$CNI_COMMAND; echo \"$CNI_COMMAND {name}\" >>calls; echo \"$CNI_ARGS\" >args\n\
                 if [ $CNI_COMMAND = {command} ]; then :\n{script}\nfi\n[ $CNI_COMMAND != ADD ] || echo '{RESULT}'"
            );
            // A program that this process wrote could still be open in another test's forked child.
            host.write("script", &script);
            let installed = std::process::Command::new("install").current_dir(folder).args(["script", name]).status();
            assert!(installed.unwrap().success());
        }
        host.configure(json!({}));
        host
    }

    fn configure(&self, changes: Value) {
        let second = json!({"type": "second", "capabilities": {"portMappings": true, "bandwidth": true}});
        let mut list = json!({"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "first"}, second]});
        list.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write("10-test.conflist", &list.to_string());
    }

    fn unrecovered(&self) -> Network {
        let folder = self.0.path().to_owned();
        let state_dir = folder.join("state");
        Network::new(Options { state_dir, cni_bin_dirs: vec![folder.clone()], cni_conf_dir: folder, ..<_>::default() })
    }

    async fn network(&self) -> Network {
        let network = self.unrecovered();
        network.recover().await.unwrap();
        network
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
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

async fn until(holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

#[tokio::test]
async fn a_later_process_deletes_with_the_configuration_that_added() {
    let host = Host::new("ADD", "");
    assert_eq!(format!("{:?}", host.network().await.attach(&pod()).await.unwrap()), "[10.0.0.2, fd00::2]");
    let result = serde_json::from_str::<Value>(RESULT).unwrap();
    let given = host.json("second.ADD");
    assert_eq!(host.json("first.ADD"), json!({"type": "first", "name": "test", "cniVersion": "1.0.0"}));
    assert_eq!(given["prevResult"], result);
    let port = json!({"hostPort": 5353, "containerPort": 53, "protocol": "udp", "hostIP": ""});
    let bandwidth = json!({"egressRate": 1_500_000, "egressBurst": u32::MAX});
    assert_eq!(given["runtimeConfig"], json!({"portMappings": [port], "bandwidth": bandwidth}));
    assert!(host.text("args").contains(";K8S_POD_NAME=web_IP_1;"));

    fs::remove_file(host.0.path().join("10-test.conflist")).unwrap();
    host.network().await.retain(&HashSet::from(["abc".into()])).await;
    assert_eq!(host.records(), 1);
    host.network().await.retain(&HashSet::new()).await;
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
        let host = Host::new("ADD", on_add);
        let error = host.network().await.attach(&pod()).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert_eq!((host.text("calls"), host.records()), (ADD_THEN_DEL.into(), 0));
    }
}

#[tokio::test]
async fn a_hung_plugin_dies_with_its_call() {
    let host = Host::new("ADD", "sleep 60 & echo $! >pid; wait");
    let network = host.network().await;
    let pod = pod();
    tokio::select! {
        attached = network.attach(&pod) => panic!("{attached:?}"),
        () = until(|| !host.text("pid").is_empty()) => {}
    }
    until(|| fs::read(format!("/proc/{}/cmdline", host.text("pid"))).unwrap_or_default().is_empty()).await;
    network.detach(&pod.id).await.unwrap();
    assert_eq!((host.text("calls"), host.records()), (ADD_THEN_DEL.into(), 0));
}

#[tokio::test]
async fn a_plugin_that_was_taken_out_or_set_up_anew_does_not_keep_a_pod() {
    for plugins in [json!([{"type": "first"}]), json!([{"type": "first"}, {"type": "second", "agent": "moved"}])] {
        let host = Host::new("DEL", "grep -q 'moved.*portMappings' second.DEL || exit 1");
        let network = host.network().await;
        network.attach(&pod()).await.unwrap();
        host.configure(json!({"plugins": plugins}));
        network.detach(&pod().id).await.unwrap();
        assert!(host.text("calls").ends_with("DEL second, DEL first"));
        assert_eq!(host.records(), 0);
    }
}

#[tokio::test]
async fn a_pod_goes_although_del_keeps_failing_and_is_undone_once_it_works() {
    let host = Host::new("DEL", "[ -e mended ] || { echo no agent >&2; exit 1; }");
    let network = host.network().await;
    network.attach(&pod()).await.unwrap();
    assert!(network.detach(&pod().id).await.unwrap_err().to_string().contains("no agent"));
    network.expire_detach_deadlines();
    network.detach(&pod().id).await.unwrap();
    assert!(host.0.path().join("state/pods/abc.json").exists());
    host.write("mended", "");
    until(|| host.records() == 0).await;
}

#[tokio::test]
async fn a_damaged_record_still_frees_its_address() {
    let host = Host::new("ADD", "");
    host.network().await.attach(&pod()).await.unwrap();
    let whole = fs::read_to_string(host.0.path().join("state/pods/abc.json")).unwrap();
    let not_an_object = whole.replace(r#"{"type":"first"}"#, "7");
    for (name, text) in [("abc.json", ""), ("abc.json", &not_an_object), ("abc.json/inner", "")] {
        host.write("calls", "");
        host.write(&format!("state/pods/{name}"), text);
        host.network().await.retain(&HashSet::new()).await;
        assert_eq!((host.text("calls"), host.records()), ("DEL second, DEL first".into(), 0), "{text}");
    }
}

#[tokio::test]
async fn a_record_of_a_later_release_refuses_the_start() {
    let host = Host::new("ADD", "");
    host.write("state/pods/abc.json", r#"{"version": 2}"#);
    assert!(matches!(host.unrecovered().recover().await, Err(Error::NewerFormat { version: 2, .. })));
    assert_eq!((host.text("calls"), host.records()), (String::new(), 1));
}

#[tokio::test]
async fn a_broken_first_file_is_named_and_not_passed_over() {
    let host = Host::new("ADD", "");
    let network = host.network().await;
    network.use_builtin(true);
    for text in [
        "{",
        "[]",
        r#"{"name": "a", "plugins": []}"#,
        r#"{"name": "a", "plugins": [7]}"#,
        r#"{"name": "a", "type": "../sh"}"#,
        r#"{"name": "../a", "type": "first"}"#,
        r#"{"name": "a", "type": "first", "cniVersions": ["2.0.0", "3.0.0"]}"#,
    ] {
        host.write("05-new.conf", text);
        assert!(network.ready().await.unwrap_err().to_string().contains("05-new.conf"), "{text}");
    }
}

#[tokio::test]
async fn the_newest_version_that_all_speak_is_chosen() {
    for (spoken, chosen) in [(r#"["0.4.0", "1.0.0"]"#, "1.0.0"), (r#"["1.0.0", "1.1.0", "9.0.0"]"#, "1.1.0")] {
        let host = Host::new("VERSION", &format!(r#"echo '{{"supportedVersions": {spoken}}}'"#));
        host.configure(json!({"cniVersion": "0.4.0", "cniVersions": ["9.0.0", "1.1.0", "1.0.0"]}));
        host.network().await.attach(&pod()).await.unwrap();
        assert_eq!(host.json("first.ADD")["cniVersion"], chosen);
    }
}

#[tokio::test]
async fn plugins_in_the_networks_own_folder_come_last_unless_it_says_otherwise() {
    for (inlined_only, calls) in [(false, "ADD first, ADD second, ADD first"), (true, "ADD first")] {
        let host = Host::new("ADD", "");
        host.configure(json!({"plugins": [{"type": "first"}], "loadOnlyInlinedPlugins": inlined_only}));
        host.write("test/20-b.conf", r#"{"type": "first"}"#);
        host.write("test/10-a.conf", r#"{"type": "second"}"#);
        host.network().await.attach(&pod()).await.unwrap();
        assert_eq!(host.text("calls"), calls);
    }
}

#[tokio::test]
async fn status_is_asked_from_version_1_1_on() {
    let host = Host::new("STATUS", r#"[ -e up ] || { echo '{"code": 50, "msg": "no agent yet"}'; exit 1; }"#);
    let network = host.network().await;
    network.ready().await.unwrap();
    assert_eq!(host.text("calls"), "");
    host.configure(json!({"cniVersion": "1.1.0"}));
    assert!(network.ready().await.unwrap_err().to_string().contains("no agent yet"));
    host.write("up", "");
    network.ready().await.unwrap();
}

#[tokio::test]
async fn garbage_is_collected_after_a_start_and_spares_every_live_pod() {
    let host = Host::new("ADD", "");
    host.configure(json!({"cniVersion": "1.1.0", "disableGC": true}));
    host.network().await.attach(&pod()).await.unwrap();
    let live = HashSet::from(["abc".into(), "recordless".into()]);
    host.network().await.retain(&live).await;
    assert!(!host.text("calls").contains("GC"));

    host.write("10-test.conflist", "not yet");
    let network = host.network().await;
    network.retain(&live).await;
    host.configure(json!({"cniVersion": "1.1.0"}));
    network.ready().await.unwrap();
    until(|| host.text("calls").ends_with("GC first, GC second")).await;
    let valid = ["abc", "recordless"].map(|id| json!({"containerID": id, "ifname": "eth0"}));
    assert_eq!(host.json("second.GC")["cni.dev/valid-attachments"], json!(valid));
}
