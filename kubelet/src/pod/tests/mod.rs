//! The supervisor, the workers and their steps together, on a fake of the CRI traits.

mod fake_runtime;
mod test_node;

use k8s_openapi::api::core::v1::Pod;

use self::fake_runtime::MISSING_IMAGE;
use self::test_node::{DEVICE, TestNode, until};
use crate::pod_table::{Restart, Termination};
use crate::spec::{MANIFEST_HASH, PodExt, SOURCE};

const MAIN: &str = "containers: [{name: main, image: 'app:1'}]";

/// A static pod whose UID is its name.
fn pod(name: &str, spec: &str) -> Pod {
    let mut pod = crate::spec::pod(spec);
    pod.metadata.name = Some(name.into());
    pod.metadata.uid = Some(name.into());
    pod.metadata.annotations = Some([(SOURCE.into(), "file".into())].into());
    pod
}

fn asking(name: &str, resource: &str, amount: &str) -> Pod {
    let amounts = format!("{{{resource}: '{amount}'}}");
    let resources = format!("resources: {{requests: {amounts}, limits: {amounts}}}");
    pod(name, &format!("containers: [{{name: main, image: 'app:1', {resources}}}]"))
}

#[tokio::test]
async fn a_pod_starts_in_order_and_leaves_nothing_behind() {
    let node = TestNode::start().await;
    let init = "initContainers: [{name: init, image: 'app:1', volumeMounts: [{name: v, mountPath: /v}]}]";
    node.list(&[&pod("web", &format!("{init}, {MAIN}, volumes: [{{name: v, emptyDir: {{}}}}]"))]).await;
    until("init runs", || {
        let status = node.status("web");
        status.init_container_statuses.iter().flatten().any(|it| it.state.as_ref().unwrap().running.is_some())
    })
    .await;
    assert_eq!(node.runtime.state().calls, ["run web", "pull app:1", "create web/init", "start web/init"]);
    assert!(node.folder.path().join("pods/web/volumes/kubernetes.io~empty-dir/v").is_dir());
    node.runtime.exit("web/init", 0);
    node.reaches("web", "Running").await;
    assert_eq!(node.status("web").pod_ip.as_deref(), Some("192.0.2.7"));
    node.runtime.state().calls.clear();
    node.list(&[]).await;
    node.becomes_empty().await;
    assert_eq!(node.runtime.state().calls[..2], ["stop web/main", "stop web"]);
    assert!(node.runtime.state().containers.is_empty());
    assert!(!node.folder.path().join("pods/web").exists() && !node.folder.path().join("logs/shop_web_web").exists());
}

#[tokio::test]
async fn an_exit_restarts_the_container_or_ends_the_pod_by_its_policy() {
    let node = TestNode::start().await;
    node.list(&[&pod("web", MAIN), &pod("job", &format!("restartPolicy: Never, {MAIN}"))]).await;
    for name in ["web", "job"] {
        node.reaches(name, "Running").await;
        node.runtime.exit(&format!("{name}/main"), 3);
    }
    node.called("start web/main", 2).await;
    node.reaches("job", "Failed").await;
    node.pods.released(&"job".into()).await;
    assert_eq!(["run web", "start job/main", "stop job"].map(|call| node.runtime.count(call)), [1, 1, 1]);
}

#[tokio::test]
async fn a_failed_step_is_reported_and_tried_again() {
    let node = TestNode::start().await;
    node.runtime.state().failing = ["run web", "create web/main", "remove web"].map(String::from).into();
    node.list(&[&pod("web", MAIN)]).await;
    node.reaches("web", "Running").await;
    let failures = node.events.recent("web").into_iter().filter(|event| event.message.contains("told to fail"));
    assert_eq!(failures.map(|event| event.reason).collect::<Vec<_>>(), ["FailedCreatePodSandBox", "Failed"]);
    node.list(&[]).await;
    node.becomes_empty().await;
    assert_eq!(node.runtime.count("remove web"), 2);
}

#[tokio::test]
async fn a_pod_that_is_stuck_holds_up_no_other_and_can_be_deleted() {
    let node = TestNode::start().await;
    node.runtime.hold("run slow", true);
    let missing = pod("missing", &format!("containers: [{{name: main, image: '{MISSING_IMAGE}'}}]"));
    node.list(&[&pod("slow", MAIN), &missing, &pod("web", MAIN)]).await;
    node.reaches("web", "Running").await;
    node.called("run slow", 1).await;
    until("the pull has failed", || node.events.recent("missing").iter().any(|it| it.message.contains("ErrImagePull")))
        .await;
    node.list(&[]).await;
    until("only the slow pod is left", || node.pods.list().len() == 1).await;
    node.runtime.hold("run slow", false);
    node.becomes_empty().await;
    assert_eq!(["remove slow", "create slow/main"].map(|call| node.runtime.count(call)), [1, 0]);
}

#[tokio::test]
async fn a_new_daemon_keeps_the_pods_that_are_listed_and_clears_the_others() {
    let node = TestNode::start().await;
    let kept = pod("kept", MAIN);
    node.list(&[&kept, &pod("gone", MAIN)]).await;
    node.reaches("kept", "Running").await;
    node.reaches("gone", "Running").await;
    let node = node.restart().await;
    node.runtime.state().calls.clear();
    node.list(&[&kept]).await;
    node.reaches("kept", "Running").await;
    node.called("remove gone", 1).await;
    assert_eq!(node.runtime.state().calls, ["stop gone/main", "stop gone", "remove gone/main", "remove gone"]);
}

#[tokio::test]
async fn a_pod_that_does_not_fit_never_reaches_the_runtime() {
    let node = TestNode::start().await;
    node.list(&[&asking("huge", "cpu", "1000000"), &asking("greedy", DEVICE, "2")]).await;
    for (name, reason) in [("huge", "OutOfcpu"), ("greedy", "UnexpectedAdmissionError")] {
        node.reaches(name, "Failed").await;
        assert_eq!(node.status(name).reason.as_deref(), Some(reason));
    }
    assert_eq!(node.runtime.state().calls, [""; 0]);
}

#[tokio::test]
async fn a_pod_that_was_refused_in_the_allocators_words_starts_once_it_fits() {
    let node = TestNode::start().await;
    let holder = asking("holder", DEVICE, "1");
    let waiting = asking("waiting", DEVICE, "1");
    node.list(&[&holder]).await;
    node.reaches("holder", "Running").await;
    node.list(&[&holder, &waiting]).await;
    node.reaches("waiting", "Failed").await;
    assert_eq!(node.status("waiting").reason.as_deref(), Some("UnexpectedAdmissionError"));
    node.list(&[&waiting]).await;
    node.reaches("waiting", "Running").await;
}

#[tokio::test]
async fn a_device_passes_on_once_its_holder_has_stopped() {
    let node = TestNode::start().await;
    node.list(&[&asking("first", DEVICE, "1")]).await;
    node.reaches("first", "Running").await;
    node.runtime.hold("stop first/main", true);
    // The pod that comes between is deleted while it waits, and must leave the device to the last.
    for name in ["between", "last"] {
        node.list(&[&asking(name, DEVICE, "1"), &pod(&format!("beside-{name}"), MAIN)]).await;
        node.reaches(&format!("beside-{name}"), "Running").await;
        assert_eq!(node.runtime.count(&format!("run {name}")), 0);
    }
    node.runtime.hold("stop first/main", false);
    node.reaches("last", "Running").await;
    let state = node.runtime.state();
    let container = state.containers.values().find(|it| it.name == "last/main").unwrap();
    assert_eq!(container.config.devices[0].host_path, "/dev/null");
}

#[tokio::test]
async fn a_pod_that_the_node_ends_fails_with_the_reason_given() {
    let node = TestNode::start().await;
    let web = pod("web", MAIN);
    node.list(&[&web]).await;
    node.reaches("web", "Running").await;
    let message = "the machine shuts down".to_owned();
    let termination =
        Termination { reason: "Terminated".into(), message, grace: None, disruption: true, restart: Restart::No };
    node.pods.end(&web.pod_uid(), termination).await;
    node.pods.released(&web.pod_uid()).await;
    let status = node.status("web");
    assert_eq!((status.phase.as_deref(), status.reason.as_deref()), (Some("Failed"), Some("Terminated")));
    assert_eq!(node.runtime.count("stop web/main"), 1);
}

#[tokio::test]
async fn an_edit_replaces_a_pod_that_has_a_uid_of_its_own() {
    let version = |hash: Option<&str>| {
        let mut pod = pod("web", MAIN);
        pod.metadata.annotations.get_or_insert_default().extend(hash.map(|hash| (MANIFEST_HASH.into(), hash.into())));
        pod
    };
    let mut node = TestNode::start().await;
    // The manifest's digest, whether a new daemon reads it, and the starts so far. Older daemons recorded no digest.
    for (hash, is_restarted, starts) in
        [(None, false, 1), (Some("a"), true, 1), (Some("b"), false, 2), (Some("b"), true, 2), (Some("c"), true, 3)]
    {
        if is_restarted {
            node = node.restart().await;
        }
        node.list(&[&version(hash)]).await;
        node.called("start web/main", starts).await;
        node.reaches("web", "Running").await;
        assert_eq!(["run web", "remove web"].map(|call| node.runtime.count(call)), [starts, starts - 1], "{hash:?}");
    }
}
