//! What a container, and what is executed in it, can and cannot do.

use coracle_proto::cri::*;

use crate::machine::{self, eventually, sh};
use crate::node::*;

/// Everything that confines the calling process, on one line.
const CONFINEMENT: &str = "echo $(grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp:|SigBlk|Umask)' /proc/self/status
    for kind in cgroup ipc mnt net pid user uts; do readlink /proc/self/ns/$kind; done
    cat /proc/self/cgroup /proc/self/oom_score_adj; ls /proc/self/fd; pwd; ulimit -n; env | grep -v ^_ | sort)";

fn ids() -> UserNamespace {
    let range = vec![IdMapping { host_id: 200_000, container_id: 0, length: 65536 }];
    UserNamespace { mode: NamespaceMode::Pod.into(), uids: range.clone(), gids: range }
}

fn confined(name: &str) -> ContainerConfig {
    let mut config = script(name, &format!("{CONFINEMENT} >/dev/stdout; {IDLE}"));
    config.working_dir = "/made/here".into();
    config.linux.as_mut().unwrap().resources.as_mut().unwrap().oom_score_adj = 900;
    *security(&mut config) = LinuxContainerSecurityContext {
        run_as_user: Some(Int64Value { value: 1000 }),
        supplemental_groups: vec![77],
        capabilities: Some(Capability { drop_capabilities: vec!["CHOWN".into()], ..Default::default() }),
        seccomp: Some(SecurityProfile::default()),
        ..Default::default()
    };
    config
}

#[test]
fn an_exec_is_confined_as_its_container_is() {
    machine::run(async {
        let node = Node::start().await;
        let mapped = NamespaceOption { userns_options: Some(ids()), ..namespaces() };
        let shared = NamespaceOption { pid: NamespaceMode::Pod.into(), ..mapped.clone() };
        for (name, options, handler) in [
            ("plain", namespaces(), ""),
            ("mapped", mapped, ""),
            ("shared", shared, ""),
            ("outside", namespaces(), "crun"),
            ("runc", namespaces(), "real-runc"),
        ] {
            let id = node.run(&node.try_sandbox(pod(name, options), handler).await.unwrap(), confined(name)).await;
            let main = eventually("the report", async || log(name).pop()).await;
            assert_eq!(node.exec(&id, CONFINEMENT).await, main, "{name}");
            for fact in [
                "Groups: 50 77 1000",
                "CapEff: 0000000000000000",
                "CapBnd: 00000000a80425fa",
                "NoNewPrivs: 0",
                "Seccomp: 2",
                " 900 0 1 2 3 /made/here",
            ] {
                assert!(main.contains(fact), "{name} lacks {fact}: {main}");
            }
            assert!(node.exec(&id, "unshare -U true").await.contains("not permitted"), "{name}");
        }
        node.clear().await;
    });
}

#[test]
fn a_user_namespace_sees_its_image_and_volumes_as_its_own() {
    machine::run(async {
        sh("mkdir -m 700 /var/lib/private; mkdir /var/lib/private/{mapped,plain}");
        let node = Node::start().await;
        let mut sandbox = pod("pod", NamespaceOption { userns_options: Some(ids()), ..namespaces() });
        sandbox.linux.as_mut().unwrap().sysctls.insert("kernel.shm_rmid_forced".into(), "1".into());
        let mapped =
            Mount { uid_mappings: ids().uids, gid_mappings: ids().gids, ..mount("/var/lib/private/mapped", "/mapped") };
        let config = ContainerConfig {
            mounts: vec![mapped, mount("/var/lib/private/plain", "/plain")],
            tty: true,
            ..script("main", IDLE)
        };
        let id = node.run(&node.try_sandbox(sandbox, "").await.unwrap(), config).await;
        assert_eq!(
            node.exec(&id, "echo $(stat -c %u / /bin/busybox /home/app /mapped /plain)").await,
            "0 0 1000 0 65534"
        );
        assert_eq!(
            node.exec(&id, "touch /new /etc/passwd /mapped/new /dev/shm/new; cat /proc/sys/kernel/shm_rmid_forced")
                .await,
            "1"
        );
        assert_eq!(sh("stat -c %u /var/lib/private/mapped/new"), "0");
        let sleeper = eventually("the sleeper", async || processes("sleep").pop()).await;
        assert_eq!(sh(&format!("stat -c %u /proc/{sleeper}")), "200000");
        node.clear().await;
    });
}

#[test]
fn only_the_devices_asked_for_can_be_opened() {
    machine::run(async {
        // The same driver as /dev/zero's, with a minor number that has no device behind it.
        sh("mknod /run/given c 1 200; mkdir -p /etc/cdi");
        let spec = r#"{"cdiVersion": "0.6.0", "kind": "example.test/thing", "devices": [{"name": "one", "containerEdits": {
            "env": ["THING=one"], "deviceNodes": [{"path": "/dev/thing", "type": "c", "major": 1, "minor": 202},
                {"path": "/dev/shut", "type": "c", "major": 1, "minor": 203, "permissions": "none"}],
            "mounts": [{"hostPath": "/etc/cdi", "containerPath": "/specs", "options": ["bind", "ro"]},
                {"hostPath": "/etc/cdi", "containerPath": "/volume/driver", "options": ["bind", "ro"]}],
            "hooks": [{"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", "cat >/run/created"]},
                      {"hookName": "poststop", "path": "/bin/sh", "args": ["sh", "-c", "cat >/run/stopped"]}]}}]}"#;
        std::fs::write("/etc/cdi/thing.json", spec).unwrap();
        let node = Node::start().await;
        for handler in ["runc", "crun", "real-runc"] {
            let config = ContainerConfig {
                devices: vec![Device {
                    container_path: "/dev/given".into(),
                    host_path: "/run/given".into(),
                    permissions: "r".into(),
                }],
                mounts: vec![mount("/run/volume", "/volume")],
                cdi_devices: vec![CdiDevice { name: "example.test/thing=one".into() }],
                ..script(handler, IDLE)
            };
            let id = node.run(&node.try_sandbox(pod(handler, namespaces()), handler).await.unwrap(), config).await;
            let denied = async |open: &str| node.exec(&id, open).await.contains("not permitted");
            assert!(
                !denied("true </dev/given").await
                    && denied("true >/dev/given").await
                    && !denied("true >/dev/thing").await
            );
            assert_eq!(node.exec(&id, "mknod /dev/other c 1 201; echo $THING $(ls /specs)").await, "one thing.json");
            assert!(denied("true </dev/other").await && denied("true </dev/shut").await);
            assert_eq!(node.exec(&id, "ls /volume/driver").await, "thing.json", "{handler}");
            assert!(node.exec(&id, "cd /sys/fs/cgroup; mkdir sub pids/sub").await.contains("Read-only"));
            node.clear().await;
            assert_eq!(
                sh(&format!("cat /run/created /run/stopped | grep -o '\"id\": *\"{id}' | wc -l")),
                "2",
                "{handler}"
            );
        }
    });
}

#[test]
fn a_shared_pid_namespace_has_a_harmless_first_process() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.try_sandbox(pod("pod", NamespaceOption::default()), "").await.unwrap();
        let id = node.run(&sandbox, script("main", IDLE)).await;
        assert_eq!(node.exec(&id, "(true &); sleep 0.3; cat /proc/1/comm; grep -l ') Z ' /proc/*/stat").await, "pause");
        assert_eq!(node.exec(&id, "cat /proc/1/cmdline").await, "/pause\0");
        let first = processes("pause")[0];
        assert_eq!(
            sh(&format!("cd /proc/{first}; ls -A root/ fd/ | xargs; grep CapEff status")),
            "fd/: root/:\nCapEff:\t0000000000000000"
        );
        sh(&format!("kill -KILL {first}"));
        assert_eq!(node.exited(&id).await.exit_code, 137);
        eventually("the sandbox to stop", async || {
            (node.sandboxes().await[0].state() == PodSandboxState::NotReady).then_some(())
        })
        .await;
        node.clear().await;
    });
}

#[test]
fn a_container_can_join_a_targets_processes_or_the_hosts() {
    machine::run(async {
        let node = Node::start().await;
        for handler in ["runc", "crun", "real-runc"] {
            let sandbox = node.try_sandbox(pod(handler, namespaces()), handler).await.unwrap();
            let target_id = node.run(&sandbox, script("target", "exec tail -f /dev/null")).await;
            for (mode, first) in [(NamespaceMode::Target, "tail".into()), (NamespaceMode::Node, sh("cat /proc/1/comm"))]
            {
                let name = format!("{handler}-{mode:?}");
                let mut config =
                    ContainerConfig { tty: true, ..script(&name, "(trap '' HUP; sleep 600 &); cat /proc/1/comm") };
                security(&mut config).namespace_options =
                    Some(NamespaceOption { pid: mode.into(), target_id: target_id.clone(), ..namespaces() });
                node.exited(&node.run(&sandbox, config).await).await;
                assert_eq!((log(&name), processes("sleep")), (vec![first], vec![]));
            }
        }
        node.clear().await;
    });
}

#[test]
fn execs_in_a_row_share_a_worker_and_nothing_else() {
    machine::run(async {
        let node = Node::start().await;
        let mut ids = Vec::new();
        for (name, score) in [("one", 900), ("two", 300)] {
            let mut config = script(name, IDLE);
            config.linux.get_or_insert_default().resources.get_or_insert_default().oom_score_adj = score;
            ids.push(node.run(&node.sandbox(name).await, config).await);
        }
        let facts = "for kind in mnt pid net ipc uts; do readlink /proc/PID/ns/$kind; done; cd /proc/PID; cat oom_score_adj cgroup";
        let mut workers = Vec::new();
        for id in ids.iter().chain(&ids) {
            assert_eq!(
                node.exec(id, &facts.replace("PID", "$$")).await,
                node.exec(id, &facts.replace("PID", "1")).await
            );
            assert_eq!(node.exec(id, "ls /proc/$$/fd; :").await, "0\n1\n2");
            workers.extend(processes("coracle-exec"));
        }
        assert_eq!(workers, [workers[0]; 4]);
        sh(&format!("kill -KILL {}", workers[0]));
        eventually("the worker's end", async || processes("coracle-exec").is_empty().then_some(())).await;
        assert_eq!(node.exec(&ids[0], "echo again").await, "again");
        node.clear().await;
    });
}

#[test]
fn cgroups_nested_deeper_than_any_path_are_emptied_and_removed() {
    machine::run(async {
        let node = Node::start().await;
        let id = node.run(&node.sandbox("pod").await, script("main", IDLE)).await;
        let member = eventually("the sleeper", async || processes("sleep").pop()).await;
        sh(&format!(
            r#"cd $(ls -d /sys/fs/cgroup/{{pids/,}}coracle/{id} 2>/dev/null | head -1 || true)
            python3 -c 'import os
for _ in range(40): os.mkdir("d" * 200); os.chdir("d" * 200)
open("cgroup.procs", "w").write("{member}")'"#
        ));
        let pod = node.cri.list_pod_sandbox_stats(Default::default()).await.unwrap().stats.remove(0).linux.unwrap();
        assert_eq!(pod.process.unwrap().process_count.unwrap().value, 2);
        node.clear().await;
    });
}
