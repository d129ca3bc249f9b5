//! A workload's pod template, with the few facts about it that a rollout needs.

use coracle_kubelet::sources::manifest::{Rules, read_pod};
use coracle_kubelet::spec::PodExt;
use k8s_openapi::api::core::v1::{Pod, Volume};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::{self, Json};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    /// `metadata` and `spec`, as written.
    pub pod: Json,
    pub hash: String,
    pub images: Vec<String>,
    /// Each with its protocol, as in `80/TCP`.
    pub host_ports: Vec<String>,
    pub on_host_network: bool,
    /// It can write to a claim or a host path.
    pub writes_data: bool,
    /// Some container has a readiness or startup probe.
    pub is_probed: bool,
    /// Its pod may end for good, so to start it again would be to repeat its work.
    pub runs_once: bool,
    /// The volumes whose claim's name lacks the pod's ordinal.
    pub own_claims: Vec<String>,
}

impl Template {
    /// `restart_policies` are those that its kind allows.
    pub(super) fn read(written: Value, restart_policies: &[&str], rules: &mut Rules) -> Option<Self> {
        rules.require(written["spec"].is_object(), "", "spec", "is missing");
        let pod = read_pod(Some(written.clone()).filter(|it| it["spec"].is_object())?, rules)?;
        let policy = pod.spec().restart_policy.as_deref();
        let allowed = format!("must be {}", restart_policies.join(" or "));
        rules.require(restart_policies.contains(&policy.unwrap_or_default()), "spec", "restartPolicy", &allowed);
        let ports = pod.containers().flat_map(|container| container.ports.iter().flatten());
        let host_ports = ports.filter_map(|port| {
            Some(format!("{}/{}", port.host_port.filter(|number| *number > 0)?, port.protocol.as_deref()?))
        });
        let facts = Self {
            images: pod.images(),
            host_ports: host_ports.collect(),
            on_host_network: pod.on_host_network(),
            writes_data: pod.spec().volumes.iter().flatten().any(|volume| is_written_data(&pod, volume)),
            is_probed: pod.containers().any(|it| it.readiness_probe.is_some() || it.startup_probe.is_some()),
            runs_once: policy != Some("Always"),
            ..Self::default()
        };
        Some(facts.with_pod(&written))
    }

    fn with_pod(self, written: &Value) -> Self {
        let pod = Json::of(written);
        Self { hash: json::letters(json::hash(pod.text()), 10), pod, ..self }
    }

    /// The same pod as a new version, marked as `kubectl rollout restart` marks it.
    pub fn restarted(&self, at: jiff::Timestamp) -> Self {
        let mut written = self.pod.value();
        *json::place(&mut written, &["metadata", "annotations", "kubectl.kubernetes.io/restartedAt"]) = json!(at);
        self.clone().with_pod(&written)
    }

    /// A pod on the host's network need not declare the ports that it takes.
    pub fn can_run_beside(&self, other: &Self) -> bool {
        let shares_a_port = self.host_ports.iter().any(|port| other.host_ports.contains(port));
        !(shares_a_port || (self.on_host_network && other.on_host_network))
    }
}

fn is_written_data(pod: &Pod, volume: &Volume) -> bool {
    let holds_no_data = |kind: &Option<String>| matches!(kind.as_deref(), Some("CharDevice" | "Socket"));
    let is_lasting = volume.persistent_volume_claim.as_ref().is_some_and(|claim| claim.read_only != Some(true))
        || volume.host_path.as_ref().is_some_and(|path| !holds_no_data(&path.type_))
        || volume.nfs.as_ref().is_some_and(|share| share.read_only != Some(true))
        || volume.csi.as_ref().is_some_and(|driven| driven.read_only != Some(true));
    let mut mounts = pod.containers().flat_map(|container| container.volume_mounts.iter().flatten());
    let mut devices = pod.containers().flat_map(|container| container.volume_devices.iter().flatten());
    is_lasting
        && (mounts.any(|mount| mount.name == volume.name && mount.read_only != Some(true))
            || devices.any(|device| device.name == volume.name))
}
