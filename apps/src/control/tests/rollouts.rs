use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{clock_at, pass, seen};
use crate::control::rollout::{self, Inputs, Memory};
use crate::control::{Now, Owner, Rollout, SeenPods};
use crate::spec::tests::workload;
use crate::spec::{Object, Spec, Strategy, Workload};

const HOST_PORT: &str = "ports: [{containerPort: 80, hostPort: 80}]";
const DATA: &str = "volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]";

/// An image `missing…` cannot be pulled, one `bad…` never gets ready, and one `fail…` or `done…` ends.
struct Node {
    object: Object,
    state: Rollout,
    memory: Memory,
    seen: SeenPods,
    now: Now,
    random: fastrand::Rng,
    fewest_ready: usize,
    most_pods: usize,
}

impl Node {
    fn running(manifest: Value, seed: u64) -> Self {
        let mut node = Self {
            object: Object::parse(manifest.clone()).unwrap(),
            state: Rollout::default(),
            memory: Memory::default(),
            seen: SeenPods::new(),
            now: clock_at("2026-01-01T00:00:00Z"),
            random: fastrand::Rng::with_seed(seed),
            fewest_ready: 0,
            most_pods: 0,
        };
        node.apply(manifest).run(150);
        assert!(node.memory.summary.is_complete);
        node.fewest_ready = usize::MAX;
        node
    }

    fn workload(&self) -> Workload {
        let Spec::Workload(workload) = &*self.object.spec else { panic!() };
        Workload::clone(workload)
    }

    fn apply(&mut self, manifest: Value) -> &mut Self {
        self.object = Object::parse(manifest).unwrap();
        self.state.apply(&self.workload(), "", self.now.wall);
        self.memory = Memory::default();
        self
    }

    fn image(&self, hash: &str) -> &str {
        &self.state.revision(hash).unwrap().template.images[0]
    }

    /// The images of the pods that are ready.
    fn serving(&self) -> Vec<&str> {
        let ready =
            self.state.pods.iter().filter(|pod| self.seen.get(&pod.uid).is_some_and(|it| it.ready_since.is_some()));
        ready.map(|pod| self.image(&pod.hash)).collect()
    }

    fn run(&mut self, seconds: u32) -> &mut Self {
        let workload = &self.workload();
        for _ in 0..seconds {
            let newest = self.state.revisions.last().unwrap().template.hash.clone();
            let inputs = Inputs {
                owner: Owner { key: &self.object.key, uid: "uid" },
                workload,
                is_for_this_node: true,
                seen: &self.seen,
                pulled: (!self.image(&newest).starts_with("missing")).then_some(&newest),
                trouble: "trouble",
                now: self.now,
            };
            rollout::plan(&inputs, &mut self.state, &mut self.memory);
            self.fewest_ready = self.fewest_ready.min(self.serving().len());
            self.most_pods = self.most_pods.max(self.state.pods.len());
            let names: BTreeSet<_> = self.state.pods.iter().map(|pod| &pod.name).collect();
            assert_eq!(names.len(), self.state.pods.len());
            pass(&mut self.now, 1);
            self.move_pods();
        }
        self
    }

    /// Each pod takes its own time to start, to get ready and to stop.
    fn move_pods(&mut self) {
        self.seen.retain(|uid, _| self.state.pods.iter().any(|pod| pod.uid == *uid) || self.random.bool());
        for pod in self.state.pods.clone() {
            let image = self.image(&pod.hash).to_owned();
            let exit_code = ["done", "fail"].iter().position(|word| image.starts_with(word)).map(|code| code as i32);
            let own = self.seen.entry(pod.uid).or_insert_with(|| seen(exit_code));
            if image.starts_with("good") && self.random.bool() {
                own.ready_since.get_or_insert(self.now.at);
            }
        }
    }

    fn report(&self) -> &str {
        self.state.report.as_deref().unwrap_or_default()
    }
}

#[test]
fn no_series_of_updates_and_restarts_takes_more_pods_down_or_up_than_the_strategy_allows() {
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let replicas = random.u32(1..7);
        let (surge, unavailable) =
            random.choice([("25%", "25%"), ("1", "0"), ("100%", "0"), ("0", "1"), ("2", "50%")]).unwrap();
        let spec = &format!(
            "replicas: {replicas}, revisionHistoryLimit: {}, progressDeadlineSeconds: 60,
             strategy: {{rollingUpdate: {{maxSurge: {surge}, maxUnavailable: {unavailable}}}}}",
            random.u8(..3)
        );
        let version = |image: &str| workload("Deployment", spec, "", &format!("image: {image}"));
        let mut node = Node::running(version("good"), seed);
        for _ in 0..6 {
            let image = format!("{}{}", random.choice(["good", "bad", "missing"]).unwrap(), random.u8(..2));
            node.apply(version(&image)).run(random.u32(1..40));
            node.state = serde_json::from_str(&serde_json::to_string(&node.state).unwrap()).unwrap();
            node.memory = Memory::default();
            node.run(random.u32(..80));
        }
        node.apply(version("good-last")).run(200);
        let Strategy::Rolling { surge, unavailable } = node.workload().strategy else { panic!() };
        assert!(
            node.fewest_ready >= (replicas as usize).saturating_sub(unavailable.of(replicas, false)),
            "seed {seed}"
        );
        assert!(node.most_pods <= replicas as usize + surge.of(replicas, true), "seed {seed}");
        assert_eq!(node.serving(), vec!["good-last"; replicas as usize], "seed {seed}");
        assert!(node.state.revisions.len() <= 3 && node.report().is_empty(), "seed {seed}");
    }
}

#[test]
fn a_failed_version_is_undone_unless_it_could_write_data() {
    const RECREATE: &str = "strategy: {type: Recreate}";
    let writes = "volumeMounts: [{name: data, mountPath: /data}]";
    let reads = "volumeMounts: [{name: data, mountPath: /data, readOnly: true}]";
    for (kind, spec, container, image, serving, report) in [
        ("Deployment", "", writes, "bad", &["good"][..], "revision 1 serves on"),
        ("Deployment", RECREATE, writes, "missing", &["good"], "revision 1 serves on"),
        ("Deployment", RECREATE, reads, "bad", &["good"], "rolled back to revision 1"),
        ("Deployment", RECREATE, writes, "bad", &[], "`coracle rollout undo deployment/web`"),
        ("Deployment", "", HOST_PORT, "bad", &["good"], "rolled back to revision 1"),
        ("DaemonSet", "", "", "bad", &["good"], "rolled back to revision 1"),
        ("StatefulSet", "replicas: 2", reads, "bad", &["good", "good"], "rolled back to revision 1"),
        ("StatefulSet", "replicas: 2", writes, "bad", &["good"], "it is not undone"),
    ] {
        let version = |image: &str| workload(kind, spec, DATA, &format!("image: {image}, {container}"));
        let mut node = Node::running(version("good"), 1);
        assert_eq!(node.apply(version(image)).run(590).report(), "", "{kind} {spec} {container}");
        node.run(100);
        assert!(node.report().contains(report), "{kind} {spec} {container}: {}", node.report());
        assert_eq!(node.serving(), serving, "{kind} {spec} {container}");
        if !node.state.is_undone {
            node.state.undo(None).unwrap();
            assert!(node.run(60).memory.summary.is_complete && node.serving().iter().all(|image| *image == "good"));
        }
    }
}

#[test]
fn a_later_version_that_writes_nothing_does_not_undo_past_one_that_did() {
    let version = |image, mounts| {
        let spec = "revisionHistoryLimit: 0, strategy: {type: Recreate}";
        workload("Deployment", spec, DATA, &format!("image: {image}, volumeMounts: [{mounts}]"))
    };
    let mut node = Node::running(version("good", ""), 1);
    node.apply(version("bad1", "{name: data, mountPath: /data}")).run(30).apply(version("bad2", "")).run(700);
    assert!(node.report().contains("it is not undone"), "{}", node.report());
}

#[test]
fn a_pod_that_has_done_its_work_is_not_run_again_as_an_undo() {
    let pod = |image| {
        let spec = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": image}]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "task"}, "spec": spec})
    };
    let mut node = Node::running(pod("done"), 1);
    assert_eq!(node.apply(pod("fail")).run(30).report(), "revision 2 failed: trouble");
    assert_eq!(node.image(&node.state.pods[0].hash), "fail");
}

#[test]
fn a_stateful_set_is_replaced_from_the_top_down_to_its_partition_one_at_a_time() {
    let spec = "replicas: 4, updateStrategy: {rollingUpdate: {partition: 1}}";
    let version = |image| workload("StatefulSet", spec, "", &format!("image: {image}"));
    let mut node = Node::running(version("good1"), 1);
    node.apply(version("good2"));
    let mut order = Vec::new();
    for _ in 0..100 {
        node.run(1);
        let new = node.state.pods.iter().filter(|pod| node.image(&pod.hash) == "good2" && !order.contains(&pod.name));
        order.extend(new.map(|pod| pod.name.clone()).collect::<Vec<_>>());
    }
    assert_eq!((order.join(" ").as_str(), node.fewest_ready), ("web-3 web-2 web-1", 3));
    assert!(node.memory.summary.is_complete);
}

#[test]
fn a_manifest_with_no_replicas_keeps_the_scale_and_one_that_is_applied_again_keeps_a_restart() {
    let manifest = workload("Deployment", "", "", "image: good");
    let mut node = Node::running(manifest.clone(), 1);
    node.state.replicas = 3;
    node.state.restart(node.now.wall).unwrap();
    let before = node.run(100).state.pods.clone();
    assert!(before.len() == 3 && before.iter().all(|pod| pod.hash != node.workload().template.hash));
    assert_eq!(node.apply(manifest).run(20).state.pods, before);
}
