//! The kinds that keep pods running: Deployment, ReplicaSet, StatefulSet, DaemonSet and an applied Pod.

use std::time::Duration;

use coracle_kubelet::sources::manifest::Rules;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Claim, Template, decode, labels_of, selector_of, warn, within};
use crate::json::{Json, items, text};
use crate::key::{Key, Kind};

pub const MOST_REPLICAS: u32 = 1000;
const DEFAULT_DEADLINE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct Workload {
    /// None if the manifest leaves the number to `scale`.
    pub replicas: Option<u32>,
    pub template: Template,
    pub strategy: Strategy,
    pub min_ready: Duration,
    pub deadline: Duration,
    pub history_limit: usize,
    pub paused: bool,
    /// Of a StatefulSet.
    pub ordinals: Option<Ordinals>,
    pub claim_templates: Vec<Json>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Rolling {
        surge: Share,
        unavailable: Share,
    },
    Recreate,
    /// A pod gets the new template only when it is deleted.
    OnDelete,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Pods(u32),
    Percent(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Ordinals {
    pub start: u32,
    /// The pods below this position keep their version.
    pub partition: u32,
    pub one_by_one: bool,
}

impl Share {
    pub fn of(self, replicas: u32, round_up: bool) -> usize {
        match self {
            Self::Pods(pods) => pods as usize,
            Self::Percent(percent) => (percent as usize * replicas as usize + if round_up { 99 } else { 0 }) / 100,
        }
    }
}

/// The fields of all four kinds.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Written {
    replicas: Option<u32>,
    selector: Value,
    template: Value,
    strategy: Option<WrittenStrategy>,
    update_strategy: Option<WrittenStrategy>,
    min_ready_seconds: u32,
    progress_deadline_seconds: Option<u32>,
    revision_history_limit: Option<u32>,
    paused: bool,
    service_name: String,
    pod_management_policy: String,
    ordinals: Value,
    volume_claim_templates: Vec<Value>,
    persistent_volume_claim_retention_policy: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenStrategy {
    r#type: String,
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_surge: Value,
    max_unavailable: Value,
    partition: u32,
}

impl Workload {
    fn single(template: Template, strategy: Strategy) -> Self {
        Self {
            replicas: Some(1),
            template,
            strategy,
            min_ready: Duration::ZERO,
            deadline: DEFAULT_DEADLINE,
            history_limit: 1,
            paused: false,
            ordinals: None,
            claim_templates: Vec::new(),
        }
    }

    /// Its labels and annotations are no part of the template, so an edit of them replaces nothing.
    pub(super) fn of_pod(spec: Value, rules: &mut Rules) -> Option<Self> {
        let template = Template::read(json!({"spec": spec}), &["Always", "OnFailure", "Never"], rules)?;
        Some(Self::single(template, Strategy::Recreate))
    }

    pub(super) fn read(key: &Key, spec: Value, rules: &mut Rules) -> Option<Self> {
        let mut written: Written = decode(spec, "spec", rules)?;
        let selects = match selector_of(&written.selector) {
            Ok(selector) if selector.0.is_empty() => Err("is missing, or selects every pod".to_owned()),
            Ok(selector) if selector.matches(&labels_of(&written.template["metadata"]["labels"])) => Ok(()),
            Ok(_) => Err("does not match the labels in spec.template.metadata".to_owned()),
            Err(fault) => Err(fault.to_string()),
        };
        rules.faults.extend(selects.err().map(|fault| ("spec.selector".to_owned(), fault)));
        let limit = format!("is past the limit of {MOST_REPLICAS}");
        rules.require(written.replicas.is_none_or(|count| count <= MOST_REPLICAS), "spec", "replicas", &limit);
        let deadline = written.progress_deadline_seconds;
        let is_later = deadline.is_none_or(|seconds| seconds > written.min_ready_seconds);
        rules.require(is_later, "spec", "progressDeadlineSeconds", "must be greater than minReadySeconds");
        let min_ready = Duration::from_secs(written.min_ready_seconds.into());
        let (strategy, partition) = strategy(key.kind, &mut written, rules);
        let is_stateful = key.kind == Kind::StatefulSet;
        let own_claims = if is_stateful { give_identity(key, &mut written, rules) } else { Vec::new() };
        let template = &written.template;
        let template =
            within("spec.template", rules, &mut |rules| Template::read(template.clone(), &["Always"], rules))?;
        let start = written.ordinals["start"].as_u64().map_or(0, |start| start.min(i32::MAX as u64) as u32);
        let one_by_one = written.pod_management_policy != "Parallel";
        Some(Self {
            replicas: if key.kind == Kind::DaemonSet { Some(1) } else { written.replicas },
            min_ready,
            deadline: deadline.map_or(DEFAULT_DEADLINE + min_ready, |seconds| Duration::from_secs(seconds.into())),
            history_limit: written.revision_history_limit.unwrap_or(10) as usize,
            paused: written.paused,
            ordinals: is_stateful.then_some(Ordinals { start, partition, one_by_one }),
            claim_templates: written.volume_claim_templates.iter().filter(|_| is_stateful).map(Json::of).collect(),
            ..Self::single(Template { own_claims, ..template }, strategy)
        })
    }
}

/// With the partition.
fn strategy(kind: Kind, written: &mut Written, rules: &mut Rules) -> (Strategy, u32) {
    let (at, own, other, usual) = match kind {
        Kind::ReplicaSet => return (Strategy::OnDelete, 0),
        Kind::Deployment => ("spec.strategy", written.strategy.take(), "Recreate", [Share::Percent(25); 2]),
        _ => ("spec.updateStrategy", written.update_strategy.take(), "OnDelete", [Share::Pods(0), Share::Pods(1)]),
    };
    for (field, stray) in [("spec.strategy", &written.strategy), ("spec.updateStrategy", &written.update_strategy)] {
        stray.iter().for_each(|_| warn(rules, field, &format!("is not a field of a {}, and is ignored", kind.name())));
    }
    let WrittenStrategy { r#type, rolling_update } = own.unwrap_or_default();
    rules.one_of(Some(&r#type), &["RollingUpdate", other], at, "type");
    let mut share = |value: &Value, field: &str, usual| {
        let percent = value.as_str().and_then(|text| text.strip_suffix('%')?.parse::<u16>().ok());
        let pods = value.as_u64().and_then(|pods| pods.try_into().ok());
        let share = percent.map(|percent| Share::Percent(percent.into())).or(pods.map(Share::Pods));
        rules.require(value.is_null() || share.is_some(), at, field, "must be a number or a percentage such as 25%");
        share.unwrap_or(usual)
    };
    let surge = share(&rolling_update.max_surge, "rollingUpdate.maxSurge", usual[0]);
    let unavailable = share(&rolling_update.max_unavailable, "rollingUpdate.maxUnavailable", usual[1]);
    let can_move = surge.of(100, true) + unavailable.of(100, true) > 0;
    rules.require(can_move, at, "rollingUpdate.maxUnavailable", "may not be 0 when maxSurge is 0");
    let strategy = match r#type.as_str() {
        "Recreate" => Strategy::Recreate,
        "OnDelete" => Strategy::OnDelete,
        _ => Strategy::Rolling { surge, unavailable },
    };
    (strategy, rolling_update.partition)
}

/// Puts a StatefulSet's subdomain and claims into its template. Returns the names of those claims' volumes.
fn give_identity(key: &Key, written: &mut Written, rules: &mut Rules) -> Vec<String> {
    rules.label(&key.name, "metadata", "name");
    rules.one_of(Some(&written.pod_management_policy), &["OrderedReady", "Parallel"], "spec", "podManagementPolicy");
    let retention = written.persistent_volume_claim_retention_policy.as_object();
    if retention.is_some_and(|policy| policy.values().any(|choice| choice == "Delete")) {
        warn(rules, "spec.persistentVolumeClaimRetentionPolicy", "is ignored: only a command deletes a claim here");
    }
    let Some(pod) = written.template.get_mut("spec").filter(|spec| spec.is_object()) else { return Vec::new() };
    if !written.service_name.is_empty() {
        pod["subdomain"] = written.service_name.as_str().into();
    }
    let mut volumes = items(&pod["volumes"]).to_vec();
    let mut names = Vec::new();
    for (index, claim) in written.volume_claim_templates.iter().enumerate() {
        let at = &format!("spec.volumeClaimTemplates[{index}]");
        let name = text(&claim["metadata"]["name"]);
        rules.label(name, at, "metadata.name");
        decode::<ObjectMeta>(claim["metadata"].clone(), &format!("{at}.metadata"), rules);
        Claim::read(claim["spec"].clone(), &format!("{at}.spec"), rules);
        volumes.retain(|volume| volume["name"] != name);
        volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": format!("{name}-{}", key.name)}}));
        names.push(name.to_owned());
    }
    if !names.is_empty() {
        pod["volumes"] = volumes.into();
    }
    names
}
