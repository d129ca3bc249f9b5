//! `/metrics` and `/metrics/slis`: the kubelet's own figures.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use coracle_base::metrics::Text;
use coracle_cluster::series::{CLIENT_EXPIRY, SERVER_EXPIRY};
use coracle_proto::cri::{ContainerState, PodSandboxState};

use super::{Metrics, snapshot};
use crate::config::KUBELET_VERSION;
use crate::node::{Facts, machine};
use crate::series;
use crate::spec::PodExt;
use crate::volumes::{Figures, USAGE_WAIT};

type VolumeFigure = (&'static str, fn(&Figures) -> u64);

const VOLUME_FIGURES: [VolumeFigure; 6] = [
    ("capacity_bytes", |figures| figures.capacity),
    ("available_bytes", |figures| figures.available),
    ("used_bytes", |figures| figures.used),
    ("inodes", |figures| figures.inodes),
    ("inodes_free", |figures| figures.inodes_free),
    ("inodes_used", |figures| figures.inodes_used),
];

impl Metrics {
    pub(super) async fn kubelet_series(&self) -> Result<Text> {
        let mut text = Text::default();
        let name = self.config.borrow().node_name.clone();
        text.single("kubelet_node_name", "The node's name.", &[("node", &name)], 1);
        let version = [("git_version", KUBELET_VERSION), ("major", "1"), ("minor", "34")];
        text.single("kubernetes_build_info", "The Kubernetes version.", &version, 1);

        let sandboxes = self.cri.runtime.list_pod_sandbox(<_>::default()).await?.items;
        let ready = sandboxes.iter().filter(|sandbox| sandbox.state() == PodSandboxState::Ready).count();
        text.single("kubelet_running_pods", "Pods that have a running sandbox.", &[], ready);
        let containers = self.cri.runtime.list_containers(<_>::default()).await?.containers;
        text.family("kubelet_running_containers", "gauge", "Containers by state.");
        for (label, state) in [
            ("created", ContainerState::Created),
            ("running", ContainerState::Running),
            ("exited", ContainerState::Exited),
        ] {
            let count = containers.iter().filter(|container| container.state() == state).count();
            text.sample("kubelet_running_containers", &[("container_state", label)], count, None);
        }
        for (side, expiry) in [("client", &CLIENT_EXPIRY), ("server", &SERVER_EXPIRY)] {
            if let Some(left) = expiry.get().map(|at| at - jiff::Timestamp::now().as_second() as f64) {
                text.single(
                    &format!("kubelet_certificate_manager_{side}_ttl_seconds"),
                    "Time until it expires.",
                    &[],
                    left,
                );
            }
        }
        self.write_claims(&mut text).await;
        text.family("volume_manager_total_volumes", "gauge", "Volumes that pods have (actual) and need (desired).");
        for ((plugin, state), count) in self.volumes.count_by_plugin(&self.pods.list()) {
            text.sample("volume_manager_total_volumes", &[("plugin_name", plugin), ("state", state)], count, None);
        }
        series::write_kubelet(&mut text);
        coracle_cluster::series::write(&mut text);
        coracle_cluster::series::write_network(&mut text);
        write_process(&mut text);
        Ok(text)
    }

    async fn write_claims(&self, text: &mut Text) {
        let deadline = Instant::now() + USAGE_WAIT;
        let pods = self.pods.list();
        let mut claims = BTreeMap::new();
        for pod in pods.iter().map(|entry| &entry.pod) {
            if pod
                .spec()
                .volumes
                .iter()
                .flatten()
                .any(|volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some())
            {
                let volumes = self.volumes.usage(&pod.pod_uid(), deadline).await.into_iter();
                claims.extend(volumes.filter_map(|volume| Some(((pod.namespace(), volume.claim?), volume.figures))));
            }
        }
        for (name, figure) in VOLUME_FIGURES.iter().filter(|_| !claims.is_empty()) {
            let name = format!("kubelet_volume_stats_{name}");
            text.family(&name, "gauge", "Of a mounted PersistentVolumeClaim.");
            for ((namespace, claim), figures) in &claims {
                text.sample(
                    &name,
                    &[("namespace", namespace), ("persistentvolumeclaim", claim)],
                    figure(figures),
                    None,
                );
            }
        }
    }
}

fn write_process(text: &mut Text) {
    let stat = machine::text("/proc/self/stat");
    let fields: Vec<_> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
    // Numbered as in proc(5); the first two end at the parenthesis.
    let field = |number: usize| fields.get(number - 3).and_then(|text| text.parse().ok()).unwrap_or(0.0);
    let ticks = rustix::param::clock_ticks_per_second() as f64;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    for (name, help, value) in [
        ("cpu_seconds_total", "CPU time used.", (field(14) + field(15)) / ticks),
        (
            "start_time_seconds",
            "When it started, in Unix time.",
            snapshot::boot_time().as_second() as f64 + field(22) / ticks,
        ),
        ("virtual_memory_bytes", "Address space in use.", field(23)),
        ("resident_memory_bytes", "Memory in use.", field(24) * rustix::param::page_size() as f64),
        ("open_fds", "Open descriptors.", std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as f64),
        ("max_fds", "The limit on open descriptors.", limit.unwrap_or(u64::MAX) as f64),
    ] {
        text.single(&format!("process_{name}"), help, &[], value);
    }
}

pub fn health(facts: &Facts) -> Text {
    let mut text = Text::default();
    text.family("kubernetes_healthcheck", "gauge", "1 if the check passes.");
    for (name, passes) in
        [("ping", true), ("runtime", facts.runtime_error.is_none()), ("network", facts.network_error.is_none())]
    {
        text.sample("kubernetes_healthcheck", &[("name", name), ("type", "healthz")], u8::from(passes), None);
    }
    text
}
