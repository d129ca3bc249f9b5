//! NRI, with the plugin in tests/lab/drivers.

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use coracle_proto::cri::*;
use serde_json::{Value, json};

use crate::machine::{self, eventually, sh};
use crate::node::*;

const PLUGIN: &str = concat!("/usr/bin/python3 -B ", env!("CARGO_MANIFEST_DIR"), "/tests/lab/drivers/nri.py");

/// The folder through which a plugin is watched and steered.
struct Plugin(PathBuf);

impl Plugin {
    fn new(name: &str) -> Self {
        let folder = PathBuf::from(format!("/run/plugins/{name}"));
        fs::create_dir_all(&folder).unwrap();
        Self(folder)
    }

    async fn connect(&self, index: &str) -> Child {
        self.set("calls", "");
        let name = self.0.file_name().unwrap().display();
        let child =
            Command::new("sh").args(["-c", &format!("exec {PLUGIN} {index} {name}")]).current_dir(&self.0).spawn();
        self.last("Synchronize").await;
        child.unwrap()
    }

    fn set(&self, file: &str, content: impl ToString) {
        fs::write(self.0.join("draft"), content.to_string()).unwrap();
        fs::rename(self.0.join("draft"), self.0.join(file)).unwrap();
    }

    fn unset(&self, file: &str) {
        fs::remove_file(self.0.join(file)).unwrap();
    }

    fn adjusts(&self, adjustment: Value) {
        self.set("answer.CreateContainer", json!({"adjust": adjustment}));
    }

    fn calls(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.0.join("calls")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    fn heard(&self) -> String {
        Vec::from_iter(self.calls().iter().map(|call| call["call"].as_str().unwrap())).join(" ")
    }

    async fn last(&self, method: &str) -> Value {
        eventually(method, async || self.calls().into_iter().rfind(|call| call["call"] == method)).await
    }
}

fn memory_update(id: &str, mebibytes: i64) -> Value {
    json!({"container_id": id, "linux": {"resources": {"memory": {"limit": {"value": mebibytes << 20}}}}})
}

async fn memory_limit(node: &Node, id: &str) -> i64 {
    let files = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null";
    node.exec(id, files).await.parse::<i64>().unwrap() >> 20
}

#[test]
fn a_plugin_hears_of_what_exists_and_of_each_event() {
    machine::run(async {
        let node = Node::start().await;
        assert_eq!(sh("stat -c %a /run/nri /run/nri/nri.sock | xargs"), "700 600");
        // Together they pass the limit of one message.
        for name in ["a", "b", "c"] {
            let annotations = [("ballast".into(), "x".repeat(1500 << 10))].into();
            node.try_sandbox(PodSandboxConfig { annotations, ..pod(name, namespaces()) }, "").await.unwrap();
        }
        let earlier = node.run(&node.sandbox("earlier").await, script("earlier", IDLE)).await;
        let plugins = [Plugin::new("new"), Plugin::new("old")];
        plugins[0].set("answer.Synchronize", json!({"update": [memory_update(&earlier, 40)]}));
        plugins[1].set("old", "");
        let mut processes = [plugins[0].connect("10").await, plugins[1].connect("20").await];

        let sandbox = node.sandbox("pod").await;
        assert_eq!(memory_limit(&node, &earlier).await, 40);
        let id = node.run(&sandbox, script("main", "trap 'exit 3' TERM; echo up; sleep 600 & wait")).await;
        let linux = Some(LinuxContainerResources { memory_limit_in_bytes: 50 << 20, ..Default::default() });
        let update =
            UpdateContainerResourcesRequest { container_id: id.clone(), linux: linux.clone(), ..Default::default() };
        plugins[0].set("answer.UpdateContainer", json!({"update": [memory_update(&id, 55)]}));
        node.cri.update_container_resources(update).await.unwrap();
        assert_eq!(memory_limit(&node, &id).await, 55);
        let resize =
            UpdatePodSandboxResourcesRequest { pod_sandbox_id: sandbox.clone(), overhead: None, resources: linux };
        node.cri.update_pod_sandbox_resources(resize).await.unwrap();
        plugins[0].set("answer.StopContainer", json!({"update": [memory_update(&earlier, 45)]}));
        eventually("the trap", async || log("main").pop()).await;
        node.cri.stop_container(StopContainerRequest { container_id: id.clone(), timeout: 60 }).await.unwrap();
        assert_eq!(memory_limit(&node, &earlier).await, 45);
        node.cri.remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id: sandbox.clone() }).await.unwrap();

        for plugin in &plugins {
            assert_eq!(
                plugin.heard(),
                "Configure Synchronize RunPodSandbox CreateContainer ValidateContainerAdjustment PostCreateContainer \
                StartContainer PostStartContainer UpdateContainer PostUpdateContainer UpdatePodSandbox PostUpdatePodSandbox \
                StopContainer StopPodSandbox RemoveContainer RemovePodSandbox"
            );
            let known = plugin.last("Synchronize").await;
            assert_eq!(known["pods"].as_array().unwrap().len(), 4);
            assert_eq!(
                (&known["containers"][0]["id"], &known["containers"][0]["args"][2]),
                (&json!(earlier), &json!(IDLE))
            );
            let pod = &plugin.last("RunPodSandbox").await["pod"];
            assert!(pod["ips"][0].as_str().unwrap().starts_with("10.88.0.") && pod["id"] == sandbox, "{pod}");
            assert_eq!(
                pod["linux"]["namespaces"][0],
                json!({"type": "network", "path": format!("/var/run/netns/coracle-{sandbox}")})
            );
            let pid = &plugin.last("StartContainer").await["container"]["pid"];
            assert!(pid.is_u64() && *pid == plugin.last("PostStartContainer").await["container"]["pid"]);
            assert_eq!(plugin.last("StopContainer").await["container"]["exit_code"], 3);
        }
        assert_eq!(plugins[1].last("UpdateContainer").await["linux_resources"]["memory"]["limit"]["value"], 55 << 20);

        let impossible = json!({"container_id": earlier, "linux": {"resources": {"cpu": {"cpus": "9999"}}}});
        plugins[0].set("update", json!({"update": [memory_update(&earlier, 30), impossible]}));
        let failed = plugins[0].last("UpdateContainers").await["failed"].clone();
        assert_eq!(
            (failed.as_array().unwrap().len(), &failed[0]["linux"]["resources"]["cpu"]["cpus"]),
            (1, &json!("9999"))
        );
        assert_eq!(memory_limit(&node, &earlier).await, 30);
        node.clear().await;
        node.kill();
        processes.iter_mut().for_each(|process| drop(process.wait()));
    });
}

#[test]
fn adjustments_are_honoured_in_the_order_of_the_indices_or_fail_the_creation() {
    machine::run(async {
        sh(r#"mkdir -p /etc/cdi /run/given /run/own; touch /run/given/file
            echo '{"cdiVersion": "0.6.0", "kind": "example.test/thing",
                "devices": [{"name": "one", "containerEdits": {"env": ["THING=one"]}}]}' >/etc/cdi/thing.json"#);
        let node = Node::start().await;
        let first = Plugin::new("first");
        let second = Plugin::new("second");
        let mut processes = [second.connect("20").await, first.connect("10").await];
        let hook = |file| json!([{"path": "/bin/sh", "args": ["sh", "-c", format!("cat >/run/{file}")]}]);
        first.adjusts(json!({
            "annotations": {"added": "yes"},
            "env": [{"key": "WHO", "value": "first"}, {"key": "-OWN"}],
            "mounts": [
                {"destination": "/given", "type": "bind", "source": "/run/given", "options": ["rbind", "ro"]},
                {"destination": "/scratch", "type": "tmpfs", "source": "tmpfs", "options": ["size=1m"]},
                {"destination": "-/own"},
            ],
            "hooks": {"create_runtime": hook("created"), "poststop": hook("stopped")},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}],
            "CDI_devices": [{"name": "example.test/thing=one"}],
            "args": ["sh", "-c", "echo adjusted $(ulimit -n); exec sleep 600"],
            "linux": {
                "devices": [{"path": "/dev/given", "type": "c", "major": 1, "minor": 200}],
                "resources": {"memory": {"limit": {"value": 48 << 20}}, "pids": {"limit": 33}},
                "cgroups_path": "/chosen",
                "oom_score_adj": {"value": 777},
                "io_priority": {"class": 2, "priority": 6},
                "scheduler": {"policy": 4, "nice": 7},
                "sysctl": {"net.ipv4.ip_default_ttl": "77"},
                "seccomp_policy": {
                    "default_action": "SCMP_ACT_ALLOW",
                    "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}],
                },
            },
        }));
        second.adjusts(json!({"env": [{"key": "-WHO"}, {"key": "WHO", "value": "second"}]}));
        let sandbox = node.sandbox("pod").await;
        let envs = vec![KeyValue { key: "OWN".into(), value: "set".into() }];
        let id = node
            .run(&sandbox, ContainerConfig { envs, mounts: vec![mount("/run/own", "/own")], ..script("main", "true") })
            .await;
        assert_eq!(eventually("the command", async || log("main").pop()).await, "adjusted 100");
        assert!(
            second.last("CreateContainer").await["container"]["env"].as_array().unwrap().contains(&json!("WHO=first"))
        );
        assert_eq!(
            second.last("ValidateContainerAdjustment").await["plugins"][0],
            json!({"name": "first", "index": "10"})
        );
        for (probe, expected) in [
            ("echo $WHO $THING ${OWN-unset}", "second one unset"),
            ("ls /given; touch /given/more", "file\ntouch: /given/more: Read-only file system"),
            ("grep -cE ' /own | /scratch tmpfs' /proc/mounts; grep -c ' /own ' /proc/mounts", "1\n0"),
            ("echo $(ulimit -n) $(ulimit -Hn) $(cat /proc/1/oom_score_adj)", "100 200 777"),
            ("head -c0 /dev/given", "head: /dev/given: No such device or address"),
            ("cd /sys/fs/cgroup; cat pids.max pids/pids.max 2>/dev/null", "33"),
            ("cut -d' ' -f19,41 /proc/1/stat; ionice -p 1", "7 3\nbest-effort: prio 6"),
            ("cat /proc/sys/net/ipv4/ip_default_ttl", "77"),
            ("mkdir /new", "mkdir: can't create directory '/new': Operation not permitted"),
        ] {
            assert_eq!(node.exec(&id, probe).await, expected, "{probe}");
        }
        assert_eq!(memory_limit(&node, &id).await, 48);
        assert_eq!(node.status(&id).await.annotations["added"], "yes");
        sh(&format!("grep -q /chosen/{id} /proc/$(jq .pid /run/created)/cgroup"));

        for (adjustment, fault) in [
            (
                json!({"env": [{"key": "WHO", "value": "x"}]}),
                r#"plugins "20-second" and "10-first" both tried to set Env WHO"#,
            ),
            (json!({"linux": {"resources": {"rdt_class": {"value": "gold"}}}}), "an RDT class is not supported"),
            (
                json!({"linux": {"namespaces": [{"type": "-pid"}]}}),
                r#"this change of the "pid" namespace is not supported"#,
            ),
            (json!({"linux": {"sysctl": {"vm.swappiness": "1"}}}), "not in a namespace that the pod has to itself"),
            (json!({"rlimits": [{"type": "RLIMIT_WHAT"}]}), r#"the rlimit "RLIMIT_WHAT" is not valid"#),
        ] {
            second.adjusts(adjustment);
            let error = node.create(&sandbox, script("refused", "true")).await.unwrap_err();
            assert!(error.message().contains(fault), "{error}");
            assert!(first.heard().ends_with("StopContainer RemoveContainer"));
        }
        second.adjusts(json!({}));
        second.set("answer.ValidateContainerAdjustment", json!({"reject": true, "reason": "no hooks"}));
        assert!(
            node.create(&sandbox, script("refused", "true")).await.unwrap_err().message().ends_with("reason: no hooks")
        );
        second.unset("answer.ValidateContainerAdjustment");

        first.adjusts(json!({"rlimits": [{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}]}));
        let outside = node.try_sandbox(pod("outside", namespaces()), "crun").await.unwrap();
        assert_eq!(node.exec(&node.run(&outside, script("outside", IDLE)).await, "ulimit -n").await, "100");
        second.set("fail.StartContainer", "");
        for sandbox in [&sandbox, &outside] {
            let error = node.try_run(sandbox, script("barred", "echo ran")).await.unwrap_err();
            assert_eq!(error.message(), "NRI plugin 20-second failed StartContainer: told to fail");
        }
        second.set("fail.RunPodSandbox", "");
        assert!(
            node.try_sandbox(pod("barred", namespaces()), "").await.unwrap_err().message().contains("told to fail")
        );
        node.clear().await;
        assert!(log("barred").is_empty() && sh("jq -r .id /run/stopped") == id);
        node.kill();
        processes.iter_mut().for_each(|process| drop(process.wait()));
    });
}

#[test]
fn plugins_that_hang_or_die_are_dropped_and_installed_ones_go_on() {
    machine::run(async {
        let installed = Plugin::new("installed");
        installed.adjusts(json!({"env": [{"key": "INSTALLED", "value": "yes"}]}));
        sh(&format!(
            "mkdir -p /opt/nri/plugins /etc/nri/conf.d; cd /opt/nri/plugins
            printf '#!/bin/sh\ncd /run/plugins/installed; exec {PLUGIN}\n' >05-installed
            printf '#!/bin/sh\nexit 1\n' | tee 06-broken >misnamed; chmod +x *
            echo -n 'level: 3' >/etc/nri/conf.d/installed.conf"
        ));
        let node = Node::start().await;
        let mut silent = UnixStream::connect("/run/nri/nri.sock").unwrap();
        assert_eq!(installed.heard(), "Configure Synchronize");
        assert_eq!(installed.last("Configure").await["config"], "level: 3");

        let hanging = Plugin::new("hanging");
        let dying = Plugin::new("dying");
        hanging.set("hold.CreateContainer", "");
        let mut hung = hanging.connect("10").await;
        let mut dead = dying.connect("20").await;
        let sandbox = node.sandbox("pod").await;
        dead.kill().unwrap();
        dead.wait().unwrap();
        let id = node.run(&sandbox, script("main", IDLE)).await;
        assert_eq!(node.exec(&id, "echo $INSTALLED").await, "yes");
        hanging.unset("hold.CreateContainer");
        hung.wait().unwrap();
        assert_eq!(hanging.heard(), "Configure Synchronize RunPodSandbox CreateContainer");
        assert_eq!(silent.read(&mut [0]).unwrap(), 0, "a connection that does not register is closed");

        // The daemon is killed while a container waits for the plugins.
        let waiting = node.create(&sandbox, script("waiting", "echo ran")).await.unwrap();
        installed.set("calls", "");
        installed.set("hold.StartContainer", "");
        let start = StartContainerRequest { container_id: waiting.clone() };
        let cri = node.cri.clone();
        let interrupted = start.clone();
        tokio::spawn(async move { cri.start_container(interrupted).await });
        installed.last("StartContainer").await;
        node.kill();
        installed.unset("hold.StartContainer");
        let node = Node::start().await;
        assert_eq!(installed.last("Synchronize").await["containers"].as_array().unwrap().len(), 2);
        node.cri.start_container(start).await.unwrap();
        node.exited(&waiting).await;
        assert_eq!(log("waiting"), ["ran"]);
        node.clear().await;
        node.kill();

        sh("rm -r /run/nri; echo 'nri: {disable: true}' >>/etc/coracle/config.yaml");
        installed.set("calls", "");
        let node = Node::start().await;
        assert!(!fs::exists("/run/nri").unwrap() && installed.heard().is_empty());
        node.kill();
    });
}
