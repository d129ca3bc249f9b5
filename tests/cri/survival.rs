//! Containers, their output and their exit codes outlive each of the runtime's processes.

use std::process::Command;
use std::time::Duration;

use coracle_proto::cri::*;

use crate::machine::{self, BINARY, eventually, sh};
use crate::node::*;

/// Counts in steps that the test releases, by making the files /run/steps/1, 2 and so on.
fn counter(name: &str, steps: u32) -> ContainerConfig {
    let text = format!(
        "for step in $(seq {steps}); do until [ -e /steps/$step ]; do usleep 20000; done
           seq $((step * 1000 - 999)) $((step * 1000)); touch /steps/$step.{name}; done; exit 42"
    );
    ContainerConfig { mounts: vec![mount("/run/steps", "/steps")], ..script(name, &text) }
}

async fn step(number: u32, name: &str) {
    sh(&format!("touch /run/steps/{number}"));
    eventually("the step", async || std::fs::metadata(format!("/run/steps/{number}.{name}")).ok()).await;
}

async fn counted_to(name: &str, last: u32) {
    eventually("the log", async || (log(name).len() >= last as usize).then_some(())).await;
    assert!(log(name) == (1..=last).map(|number| number.to_string()).collect::<Vec<_>>(), "{name} has a gap");
}

#[test]
fn a_killed_daemon_loses_no_line_and_no_exit_code() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let short = node.run(&sandbox, counter("short", 1)).await;
        let long = node.run(&sandbox, counter("long", 2)).await;
        let waiting = node.create(&sandbox, script("waiting", "exit 5")).await.unwrap();
        let before = node.status(&long).await;
        node.kill();
        step(1, "short").await;
        counted_to("short", 1000).await;

        let node = Node::start().await;
        assert_eq!(node.exited(&short).await.exit_code, 42);
        assert_eq!(node.status(&long).await, before);
        assert_eq!(node.exec(&long, "hostname").await, "pod");
        node.cri.start_container(StartContainerRequest { container_id: waiting.clone() }).await.unwrap();
        step(2, "long").await;
        assert_eq!([node.exited(&waiting).await.exit_code, node.exited(&long).await.exit_code], [5, 42]);
        counted_to("long", 2000).await;
        node.clear().await;
    });
}

/// A kill amid the creation leaves no container, and a kubelet would take a log without one for a lost run.
#[test]
fn a_container_has_no_log_until_it_is_started() {
    machine::run(async {
        let node = Node::start().await;
        let id = node.create(&node.sandbox("pod").await, script("main", "true")).await.unwrap();
        let has_log = || std::fs::exists("/var/log/pods/main.log").unwrap();
        assert!(!has_log());
        node.cri.start_container(StartContainerRequest { container_id: id }).await.unwrap();
        assert!(has_log());
        node.clear().await;
    });
}

#[test]
fn a_killed_log_writer_is_replaced_and_the_log_goes_on() {
    machine::run(async {
        let node = Node::start().await;
        let id = node.run(&node.sandbox("pod").await, counter("main", 4)).await;
        step(1, "main").await;
        counted_to("main", 1000).await;
        sh(&format!("kill -KILL {}", keeper("coracle-logs").await));
        step(2, "main").await;
        counted_to("main", 2000).await;

        // With nobody left to read, the container's own end of the pipe keeps what it writes.
        node.kill();
        sh(&format!("kill -KILL {}", keeper("coracle-logs").await));
        step(3, "main").await;
        let node = Node::start().await;
        counted_to("main", 3000).await;
        step(4, "main").await;
        assert_eq!(node.exited(&id).await.exit_code, 42);
        counted_to("main", 4000).await;
        node.clear().await;
    });
}

#[test]
fn a_log_writer_that_is_killed_in_a_flood_loses_and_repeats_no_line() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let stopped = "until [ -e /steps/stop ]";
        let flood = format!(
            "n=0; {stopped}; do seq $((n + 1)) $((n + 20000)); n=$((n + 20000)); [ $n -lt 3000000 ] || break; done; echo $n >/steps/count"
        );
        let halves = format!("echo first; printf 'begun '; {stopped}; do usleep 20000; done; echo ended");
        let mut ids = Vec::new();
        let steps = |config| ContainerConfig { mounts: vec![mount("/run/steps", "/steps")], ..config };
        ids.push(node.run(&sandbox, steps(script("halves", &halves))).await);
        ids.push(node.run(&sandbox, steps(ContainerConfig { tty: true, ..script("terminal", &halves) })).await);
        eventually("the first lines", async || log("halves").pop().and(log("terminal").pop())).await;
        node.kill();
        let node = Node::start().await;
        let masters = format!("ls -l /proc/{}/fd | grep -c ptmx || true", node.daemon.id());
        eventually("the daemon's copy of the terminal", async || (sh(&masters) == "1").then_some(())).await;
        ids.push(node.run(&sandbox, steps(script("flood", &flood))).await);
        for _ in 0..6 {
            let size = || std::fs::metadata("/var/log/pods/flood.log").unwrap().len();
            let before = size();
            let written = async || (size() > before || std::fs::exists("/run/steps/count").unwrap()).then_some(());
            eventually("more output", written).await;
            let writer = keeper("coracle-logs").await;
            sh(&format!("kill -KILL {writer}"));
            eventually("a new writer", async || (keeper("coracle-logs").await != writer).then_some(())).await;
        }
        sh("touch /run/steps/stop");
        for id in ids {
            assert_eq!(node.exited(&id).await.exit_code, 0);
        }
        counted_to("flood", sh("cat /run/steps/count").parse().unwrap()).await;
        for name in ["halves", "terminal"] {
            eventually("the last line", async || (log(name).len() > 1).then_some(())).await;
            assert_eq!(log(name), ["first", "begun ended"], "{name}");
        }
        node.clear().await;
    });
}

#[test]
fn what_a_newer_version_left_stops_the_start_and_is_not_touched() {
    machine::run(async {
        let node = Node::start().await;
        let id = node.run(&node.sandbox("pod").await, script("main", IDLE)).await;
        let kept = format!("/var/lib/coracle/containers/{id}/record");
        eventually("the disk", async || std::fs::metadata(&kept).ok()).await;
        node.kill();
        let refused = |what: &str| {
            let files = "find /run/coracle/{containers,sandboxes} /var/lib/coracle -printf '%p %s %T@\\n'";
            let before = sh(files);
            let output = Command::new("timeout").args(["60", BINARY, "runtime"]).output().unwrap();
            let complaint = String::from_utf8_lossy(&output.stderr);
            assert!(complaint.contains(&format!("{what} has version 2")), "{complaint}");
            assert_eq!((output.status.code(), sh(files)), (Some(1), before));
        };
        for (file, old, new) in [
            (kept, "record 1", "record 2"),
            (format!("/run/coracle/containers/{id}/launch.json"), r#""version":1"#, r#""version":2"#),
        ] {
            sh(&format!("sed -i '1s/{old}/{new}/' {file}"));
            refused(&file);
            sh(&format!("sed -i '1s/{new}/{old}/' {file}"));
        }

        let socket = "/run/coracle/coracle-logs.sock";
        sh(&format!("mv {socket} /run/real.sock"));
        let newer_keeper = format!(
            r#"import socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); s.bind("/run/new.sock"); s.listen()
import os; os.rename("/run/new.sock", "{socket}"); c = s.accept()[0]
c.send(b'{{"Hello": {{"protocol": 2, "build": "next"}}}}'); assert c.recv(999) == b"""#
        );
        let mut newer_keeper = Command::new("python3").args(["-c", &newer_keeper]).spawn().unwrap();
        eventually("its socket", async || std::fs::metadata(socket).ok()).await;
        refused("coracle-logs");
        assert!(newer_keeper.wait().unwrap().success());
        sh(&format!("mv /run/real.sock {socket}"));
        assert_eq!(Node::start().await.exec(&id, "echo ran").await, "ran");
    });
}

#[test]
fn no_damaged_file_or_leftover_stops_the_start_or_another_container() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let sound = node.run(&sandbox, script("sound", IDLE)).await;
        let done = node.run(&sandbox, script("done", "true")).await;
        node.exited(&done).await;
        node.kill();
        sh(&format!(
            r#"cd /run/coracle; copy=$(printf %064d 1); file=$(printf %064d 2)
            echo '{{"pid": -1, "ticks": 0, "at": 0}}' >containers/{done}/started.json
            mkdir containers/$copy; cp containers/{sound}/record containers/$copy
            touch {{.,/var/lib/coracle}}/{{containers,sandboxes}}/$file
            rm -r seccomp cri.sock boot /var/lib/coracle/trash; touch seccomp /var/lib/coracle/trash; mkdir cri.sock boot"#
        ));
        let node = Node::start().await;
        assert_eq!(node.cri.list_containers(Default::default()).await.unwrap().containers.len(), 2);
        assert_eq!(node.exec(&sound, "echo ran").await, "ran");
        node.clear().await;
    });
}

#[test]
fn a_killed_reaper_is_replaced_and_containers_go_on() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let id = node.run(&sandbox, counter("main", 1)).await;
        let first = keeper("coracle-reaper").await;
        sh(&format!("kill -KILL {first}"));
        eventually("a new reaper", async || (keeper("coracle-reaper").await != first).then_some(())).await;
        assert_eq!(node.exec(&id, "echo still here").await, "still here");
        let next = node.run(&sandbox, script("next", "exit 6")).await;
        assert_eq!(node.exited(&next).await.exit_code, 6);

        step(1, "main").await;
        let status = node.exited(&id).await;
        counted_to("main", 1000).await;
        // Only since 6.15 does Linux tell the exit code of a process that init has reaped.
        let old_kernel = sh("printf '6.15\n%s\n' $(uname -r) | sort -V | head -1") != "6.15";
        assert!(status.exit_code == 42 || old_kernel && status.reason == "Unknown", "{status:?}");
        node.clear().await;
    });
}

#[test]
fn a_new_binary_upgrades_the_keeper_in_place() {
    machine::run(async {
        let install = || sh(&format!("cp {BINARY} /opt/new; mv /opt/new /opt/coracle; stat -c %i /opt/coracle"));
        install();
        let node = Node::start_binary("/opt/coracle").await;
        let sandbox = node.sandbox("pod").await;
        let id = node.run(&sandbox, counter("main", 2)).await;
        let halves = "echo first; printf 'begun '; until [ -e /steps/2 ]; do usleep 20000; done; echo ended";
        let terminal =
            ContainerConfig { tty: true, mounts: vec![mount("/run/steps", "/steps")], ..script("terminal", halves) };
        let terminal = node.run(&sandbox, terminal).await;
        step(1, "main").await;
        eventually("the terminal", async || log("terminal").pop()).await;
        let before = [keeper("coracle-reaper").await, keeper("coracle-logs").await];

        node.kill();
        let inode = install();
        let node = Node::start_binary("/opt/coracle").await;
        for pid in before {
            eventually("the upgrade", async || (sh(&format!("stat -L -c %i /proc/{pid}/exe")) == inode).then_some(()))
                .await;
            assert_eq!(sh(&format!("touch -c /proc/{pid}/exe 2>&1 | grep -o Read-only")), "Read-only");
        }
        assert_eq!(node.exec(&id, "echo ran").await, "ran");
        step(2, "main").await;
        assert_eq!([node.exited(&id).await.exit_code, node.exited(&terminal).await.exit_code], [42, 0]);
        counted_to("main", 2000).await;
        assert_eq!(log("terminal"), ["first", "begun ended"]);
        assert_eq!([keeper("coracle-reaper").await, keeper("coracle-logs").await], before);
        node.clear().await;
    });
}

#[test]
fn kills_at_any_moment_leak_nothing_and_run_nothing_twice() {
    machine::run(async {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..12 {
            let node = Node::start().await;
            let churn = async {
                for number in 0.. {
                    let name = format!("pod-{round}-{number}");
                    let options = if number % 2 == 0 { namespaces() } else { NamespaceOption::default() };
                    let sandbox = node.try_sandbox(pod(&name, options), "").await.unwrap();
                    node.run(&sandbox, script(&name, "echo ran; exec sleep 600")).await;
                    node.cri.remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id: sandbox }).await.unwrap();
                }
            };
            let _ = tokio::time::timeout(Duration::from_millis(random.u64(5..400)), churn).await;
            node.kill();
        }
        let node = Node::start().await;
        for container in node.cri.list_containers(Default::default()).await.unwrap().containers {
            // Refused for one that has run, or whose sandbox has stopped.
            let _ = node.cri.start_container(StartContainerRequest { container_id: container.id }).await;
        }
        node.clear().await;
        assert_eq!(sh("grep -c ran /var/log/pods/*.log /dev/null | grep -v ':[01]$' || true"), "");
    });
}

#[test]
fn a_reboot_leaves_what_had_run_as_exited_and_damaged_records_stop_nothing() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let running = node.run(&sandbox, script("running", IDLE)).await;
        let done = node.run(&sandbox, script("done", "exit 9")).await;
        let damaged = node.run(&sandbox, script("damaged", IDLE)).await;
        node.exited(&done).await;
        let synced = format!(
            "cd /var/lib/coracle/containers; ls {running}/record {damaged}/record && cmp {{,/run/coracle/containers/}}{done}/record"
        );
        eventually("the disk", async || {
            Command::new("bash").args(["-c", &synced]).output().unwrap().status.success().then_some(())
        })
        .await;
        node.kill();
        sh(&format!(
            r#"eventually() {{ shift; until "$@"; do sleep 0.05; done; }}; set +eu
            . "$LAB_HOME/cases/faults/reboot.bash"; power_cut; : >/var/lib/coracle/containers/{damaged}/record"#
        ));

        let node = Node::start().await;
        assert_eq!(node.sandboxes().await[0].state(), PodSandboxState::NotReady);
        let running = node.status(&running).await;
        let done = node.status(&done).await;
        assert_eq!((running.state(), running.exit_code, done.exit_code), (ContainerState::Exited, 255, 9));
        assert!(running.started_at > 0);
        assert_eq!(node.cri.list_containers(Default::default()).await.unwrap().containers.len(), 2);
        let again = node.run(&node.sandbox("again").await, script("again", "exit 0")).await;
        assert_eq!(node.exited(&again).await.reason, "Completed");
    });
}

#[test]
fn one_process_owns_the_runtime_and_gives_way_to_a_node() {
    machine::run(async {
        let mut node = Node::start().await;
        let id = node.run(&node.sandbox("pod").await, script("main", IDLE)).await;
        let second = Command::new(BINARY).arg("runtime").output().unwrap();
        let complaint = String::from_utf8_lossy(&second.stderr);
        assert!(
            !second.status.success() && complaint.contains(&format!("process {} owns", node.daemon.id())),
            "{complaint}"
        );

        let kubelet = Command::new(BINARY).arg("--config=/etc/not-yet.yaml").spawn().unwrap();
        assert!(std::mem::replace(&mut node.daemon, kubelet).wait().unwrap().success());
        eventually("the new owner", async || node.cri.version(Default::default()).await.ok()).await;
        assert_eq!(node.exec(&id, "echo ran").await, "ran");
    });
}
