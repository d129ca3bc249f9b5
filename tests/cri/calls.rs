//! What the calls answer.

use std::time::{Duration, Instant};

use coracle_proto::Code;
use coracle_proto::cri::*;
use futures::StreamExt;

use crate::machine::{self, eventually, sh};
use crate::node::*;

#[test]
fn an_exit_is_announced_after_its_output_is_in_the_log() {
    machine::run(async {
        let node = Node::start().await;
        assert_eq!(sh("stat -c %a /run/coracle/cri.sock"), "600");
        let mut events = node.cri.get_container_events(GetEventsRequest {}).await.unwrap();
        let sandbox = node.sandbox("pod").await;
        let id = node.run(&sandbox, script("main", "seq 20000; printf unfinished; exit 3")).await;
        let mut seen = Vec::new();
        while seen.last() != Some(&ContainerEventType::Stopped) {
            let event = events.next().await.unwrap().unwrap();
            assert_eq!(event.pod_sandbox_status.as_ref().unwrap().metadata.as_ref().unwrap().uid, "pod");
            seen.extend((event.container_id == id).then(|| event.container_event_type()));
        }
        let lines = log("main");
        assert_eq!((lines.len(), lines.last().unwrap().as_str()), (20001, "unfinished"));
        assert_eq!(seen, [ContainerEventType::Created, ContainerEventType::Started, ContainerEventType::Stopped]);
        let status = node.status(&id[..12]).await;
        assert_eq!((status.exit_code, status.reason.as_str()), (3, "Error"));
        assert!(status.created_at <= status.started_at && status.started_at <= status.finished_at);
        node.clear().await;
    });
}

#[test]
fn a_refused_request_names_its_cause_and_leaves_nothing() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let refusal = async |config, handler| node.try_sandbox(config, handler).await.unwrap_err().message().to_owned();
        assert!(refusal(pod("pod", namespaces()), "").await.contains("reserved"));
        assert!(refusal(pod("other", namespaces()), "kata").await.contains("\"kata\""));
        let mut tuned = pod("other", NamespaceOption::default());
        tuned.linux.as_mut().unwrap().sysctls.insert("net.ipv4.tcp_keepalive_time".into(), "soon".into());
        assert!(refusal(tuned, "").await.contains("tcp_keepalive_time"));
        assert_eq!(node.sandboxes().await.len(), 1);

        let mut stranger = script("stranger", "true");
        security(&mut stranger).run_as_username = "ghost".into();
        assert!(node.create(&sandbox, stranger).await.unwrap_err().message().contains("\"ghost\""));
        let id = node
            .create(&sandbox, ContainerConfig { command: vec!["absent".into()], ..script("absent", "") })
            .await
            .unwrap();
        node.cri.start_container(StartContainerRequest { container_id: id.clone() }).await.unwrap_err();
        let status = node.status(&id).await;
        assert_eq!((status.state(), status.exit_code, &*status.reason), (ContainerState::Exited, 128, "StartError"));
        assert!(status.message.contains("\"absent\""), "{}", status.message);
        node.clear().await;
    });
}

#[test]
fn an_exec_that_times_out_leaves_no_process() {
    machine::run(async {
        let node = Node::start().await;
        let id = node.run(&node.sandbox("pod").await, script("main", "exec tail -f /dev/null")).await;
        let escapes = "sleep 600 & (setsid sleep 600 &); sleep 600; touch /went-on";
        assert_eq!(node.try_exec(&id, escapes, 2).await.unwrap_err().code(), Code::DeadlineExceeded);
        eventually("the sleepers to end", async || processes("sleep").is_empty().then_some(())).await;
        assert_eq!(node.exec(&id, "ls /went-on 2>/dev/null | wc -l").await, "0");

        // What a command leaves behind on purpose stays, and does not hold up the answer.
        let result = node.try_exec(&id, "sleep 600 & echo out; echo err >/dev/stderr; exit 4", 0).await.unwrap();
        assert_eq!((&result.stdout[..], &result.stderr[..], result.exit_code), (&b"out\n"[..], &b"err\n"[..], 4));
        assert_eq!(processes("sleep").len(), 1);
        assert_eq!(node.try_exec(&id, "head -c 20000000 /dev/zero", 0).await.unwrap().stdout.len(), 7 << 20);
        node.clear().await;
    });
}

#[test]
fn limits_can_be_changed_and_are_measured_and_enforced() {
    machine::run(async {
        let node = Node::start().await;
        let grows = "until [ -e /go ]; do sleep 0.05; done; exec dd if=/dev/zero of=/dev/null count=1 bs=100M";
        let id = node.run(&node.sandbox("pod").await, script("main", grows)).await;
        for limit in [80 << 20, 32 << 20] {
            let linux = Some(LinuxContainerResources { memory_limit_in_bytes: limit, ..Default::default() });
            let request = UpdateContainerResourcesRequest { container_id: id.clone(), linux, ..Default::default() };
            node.cri.update_container_resources(request).await.unwrap();
            let read = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null";
            assert_eq!(node.exec(&id, read).await, limit.to_string());
            assert_eq!(node.status(&id).await.resources.unwrap().linux.unwrap().memory_limit_in_bytes, limit);
        }
        node.exec(&id, "head -c 1000000 /dev/zero >/file").await;
        let pod = node.cri.list_pod_sandbox_stats(Default::default()).await.unwrap().stats.remove(0).linux.unwrap();
        assert_eq!(pod.network.unwrap().default_interface.unwrap().name, "eth0");
        assert!(pod.cpu.unwrap().usage_core_nano_seconds.unwrap().value > 0);
        assert!(pod.containers[0].writable_layer.clone().unwrap().used_bytes.unwrap().value >= 1_000_000);
        let described = node.cri.list_metric_descriptors(Default::default()).await.unwrap().descriptors;
        let measured = node.cri.list_pod_sandbox_metrics(Default::default()).await.unwrap().pod_metrics.remove(0);
        assert_eq!(measured.metrics.len() + measured.container_metrics[0].metrics.len(), described.len());

        let _ = node.try_exec(&id, "touch /go", 0).await;
        let status = node.exited(&id).await;
        assert_eq!((status.exit_code, &*status.reason), (137, "OOMKilled"));
        node.clear().await;
    });
}

#[test]
fn the_stop_signal_comes_once_and_sigkill_after_the_grace() {
    machine::run(async {
        let node = Node::start().await;
        let stubborn = script("main", "trap 'echo USR1' USR1; echo ready; while :; do sleep 0.05; done");
        let id = node
            .run(&node.sandbox("pod").await, ContainerConfig { stop_signal: Signal::Sigusr1.into(), ..stubborn })
            .await;
        eventually("the trap", async || log("main").pop()).await;
        let stop = |timeout| node.cri.stop_container(StopContainerRequest { container_id: id.clone(), timeout });
        let begun = Instant::now();
        let patient = stop(600);
        let hurried = async {
            eventually("the signal", async || (log("main").len() == 2).then_some(())).await;
            stop(1).await
        };
        tokio::try_join!(patient, hurried).unwrap();
        assert!(begun.elapsed() >= Duration::from_secs(1));
        assert_eq!((node.status(&id).await.exit_code, log("main")), (137, vec!["ready".into(), "USR1".into()]));
    });
}

#[test]
fn a_flood_starves_nobody_and_a_full_disk_stops_nothing() {
    machine::run(async {
        sh("mkdir -p /var/log/pods/small; mount -t tmpfs -o size=8m small /var/log/pods/small");
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let flood =
            node.run(&sandbox, script("small/flood", "exec yes 0123456789012345678901234567890123456789")).await;
        let full = async || (sh("stat -f -c %a /var/log/pods/small").parse::<u32>().unwrap() <= 1).then_some(());
        eventually("the disk to fill", full).await;
        let quiet = node.run(&sandbox, script("quiet", "seq 1000")).await;
        node.exited(&quiet).await;
        assert_eq!(log("quiet").len(), 1000);

        sh("cd /var/log/pods/small; mv flood.log old.log; mount -o remount,size=16m .");
        node.cri.reopen_container_log(ReopenContainerLogRequest { container_id: flood.clone() }).await.unwrap();
        eventually("the disk to fill again", full).await;
        node.cri.stop_container(StopContainerRequest { container_id: flood, timeout: 0 }).await.unwrap();
        let torn = "grep -cvE '^[-0-9T:.]{29}Z stdout (F (0123456789){4}|P [0-9]*)$' /var/log/pods/small/{old,flood}.log -h || true";
        assert_eq!(sh(torn), "0\n0");
        node.clear().await;
    });
}

#[test]
fn a_client_may_name_the_sockets_path_as_its_authority() {
    machine::run(async {
        let _node = Node::start().await;
        let answer = sh(r#"python3 - <<'PY'
import socket
def frame(kind, flags, stream, body): return len(body).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + body
def field(name, value): return b"\0" + bytes([len(name)]) + name + bytes([len(value)]) + value
headers = [(b":method", b"POST"), (b":scheme", b"http"), (b":path", b"/runtime.v1.RuntimeService/Version"),
           (b":authority", b"/run/coracle/cri.sock"), (b"content-type", b"application/grpc"), (b"te", b"trailers")]
client = socket.socket(socket.AF_UNIX)
client.connect("/run/coracle/cri.sock")
client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"")
               + frame(1, 4, 1, b"".join(field(*header) for header in headers)) + frame(0, 1, 1, bytes(5)))
frames = client.makefile("rb")
while True:
    head = frames.read(9)
    body = frames.read(int.from_bytes(head[:3], "big"))
    if head[3] in (0, 3):
        print("answered" if b"coracle" in body else "reset")
        break
PY"#);
        assert_eq!(answer, "answered");
    });
}

#[test]
fn a_checkpoint_without_criu_names_it() {
    machine::run(async {
        sh("for program in $(type -aP criu); do mount --bind /dev/null $program; done");
        let node = Node::start().await;
        let container_id = node.run(&node.sandbox("pod").await, script("main", IDLE)).await;
        let request = CheckpointContainerRequest { container_id, location: "/run/main.tar".into(), timeout: 0 };
        let error = node.cri.checkpoint_container(request).await.unwrap_err();
        assert_eq!(error.message(), "a checkpoint needs CRIU, and the program criu is not installed on this node");
        node.clear().await;
    });
}
