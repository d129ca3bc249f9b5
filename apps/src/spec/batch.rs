//! Job and CronJob.

use std::path::Path;

use coracle_kubelet::sources::manifest::Rules;
use jiff::tz::TimeZone;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use super::schedule::Schedule;
use super::{MOST_REPLICAS, Template, decode, warn, within};
use crate::json::{items, text};
use crate::key::Key;

const ZONES: &str = "/usr/share/zoneinfo";
/// Upstream's limit for an indexed Job.
const MOST_INDEXES: u32 = 100_000;

#[derive(Clone, Debug)]
pub struct Job {
    pub template: Template,
    pub parallelism: u32,
    /// None for a work queue, which is done when one pod has succeeded and all have ended.
    pub completions: Option<u32>,
    pub is_indexed: bool,
    pub backoff_limit: u32,
    pub active_deadline_seconds: Option<u32>,
    pub ttl_seconds: Option<u32>,
    pub suspend: bool,
    pub failure_rules: Vec<FailureRule>,
}

#[derive(Clone, Debug)]
pub struct FailureRule {
    pub action: FailureAction,
    pub container: Option<String>,
    pub exit_codes: Vec<i64>,
    /// The rule is for the codes that are not listed.
    pub inverted: bool,
    /// Types of conditions that are true of the pod.
    pub conditions: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureAction {
    Count,
    Ignore,
    FailJob,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenJob {
    template: Value,
    parallelism: Option<u32>,
    completions: Option<u32>,
    completion_mode: String,
    backoff_limit: Option<u32>,
    active_deadline_seconds: Option<u32>,
    ttl_seconds_after_finished: Option<u32>,
    suspend: bool,
    pod_failure_policy: Value,
}

impl Job {
    pub(super) fn read(mut spec: Value, rules: &mut Rules) -> Option<Self> {
        if let Some(fields) = spec.as_object_mut() {
            // A Job's pods are known without a selector, and are replaced only once they have ended.
            fields.retain(|field, _| !["selector", "manualSelector", "podReplacementPolicy"].contains(&field.as_str()));
            for field in ["backoffLimitPerIndex", "maxFailedIndexes", "successPolicy", "managedBy"] {
                fields.remove(field).iter().for_each(|_| warn(rules, field, "is not implemented, and is ignored"));
            }
        }
        let written: WrittenJob = decode(spec, "", rules)?;
        rules.one_of(Some(&written.completion_mode), &["NonIndexed", "Indexed"], "", "completionMode");
        let is_indexed = written.completion_mode == "Indexed";
        let completions = written.completions.or(written.parallelism.is_none().then_some(1));
        let has_indexes = !is_indexed || completions.is_some_and(|count| count <= MOST_INDEXES);
        rules.require(has_indexes, "", "completions", &format!("must be set, to at most {MOST_INDEXES}, if Indexed"));
        let parallelism = written.parallelism.unwrap_or(1);
        rules.require(
            parallelism <= MOST_REPLICAS,
            "",
            "parallelism",
            &format!("is past the limit of {MOST_REPLICAS}"),
        );
        let failure_rules = items(&written.pod_failure_policy["rules"]).iter();
        let failure_rules = failure_rules.map(|rule| FailureRule::read(rule, rules)).collect();
        let mut read = |rules: &mut Rules| Template::read(written.template.clone(), &["OnFailure", "Never"], rules);
        Some(Self {
            template: within("template", rules, &mut read)?,
            parallelism,
            completions,
            is_indexed,
            backoff_limit: written.backoff_limit.unwrap_or(6),
            active_deadline_seconds: written.active_deadline_seconds,
            ttl_seconds: written.ttl_seconds_after_finished,
            suspend: written.suspend,
            failure_rules,
        })
    }
}

impl FailureRule {
    fn read(rule: &Value, rules: &mut Rules) -> Self {
        let action = text(&rule["action"]);
        rules.one_of(Some(action), &["FailJob", "Ignore", "Count", "FailIndex"], "podFailurePolicy", "rules");
        let codes = &rule["onExitCodes"];
        let conditions = items(&rule["onPodConditions"]).iter().filter(|it| matches!(text(&it["status"]), "" | "True"));
        Self {
            action: match action {
                "FailJob" | "FailIndex" => FailureAction::FailJob,
                "Ignore" => FailureAction::Ignore,
                _ => FailureAction::Count,
            },
            container: codes["containerName"].as_str().map(str::to_owned),
            exit_codes: items(&codes["values"]).iter().filter_map(Value::as_i64).collect(),
            inverted: codes["operator"] == "NotIn",
            conditions: conditions.map(|condition| text(&condition["type"]).to_owned()).collect(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct CronJob {
    pub schedule: Schedule,
    pub zone: TimeZone,
    pub concurrency: Concurrency,
    pub starting_deadline_seconds: Option<u32>,
    pub suspend: bool,
    pub successes_kept: usize,
    pub failures_kept: usize,
    pub images: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Concurrency {
    Allow,
    Forbid,
    Replace,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenCronJob {
    schedule: String,
    time_zone: Option<String>,
    concurrency_policy: String,
    starting_deadline_seconds: Option<u32>,
    suspend: bool,
    successful_jobs_history_limit: Option<u32>,
    failed_jobs_history_limit: Option<u32>,
    job_template: Value,
}

impl CronJob {
    pub(super) fn read(key: &Key, spec: Value, rules: &mut Rules) -> Option<Self> {
        rules.require(key.name.len() <= 52, "metadata", "name", "must be at most 52 characters");
        let written: WrittenCronJob = decode(spec, "spec", rules)?;
        rules.one_of(Some(&written.concurrency_policy), &["Allow", "Forbid", "Replace"], "spec", "concurrencyPolicy");
        let mut note = |field: &str, fault: anyhow::Error| rules.require(false, "spec", field, &format!("{fault:#}"));
        let schedule = Schedule::parse(&written.schedule).map_err(|fault| note("schedule", fault));
        let zone = zone(written.time_zone.as_deref()).map_err(|fault| note("timeZone", fault));
        let job =
            within("spec.jobTemplate.spec", rules, &mut |rules| Job::read(written.job_template["spec"].clone(), rules));
        decode::<ObjectMeta>(written.job_template["metadata"].clone(), "spec.jobTemplate.metadata", rules);
        Some(Self {
            schedule: schedule.ok()?,
            zone: zone.ok()?,
            concurrency: match written.concurrency_policy.as_str() {
                "Forbid" => Concurrency::Forbid,
                "Replace" => Concurrency::Replace,
                _ => Concurrency::Allow,
            },
            starting_deadline_seconds: written.starting_deadline_seconds,
            suspend: written.suspend,
            successes_kept: written.successful_jobs_history_limit.unwrap_or(3) as usize,
            failures_kept: written.failed_jobs_history_limit.unwrap_or(1) as usize,
            images: job?.template.images,
        })
    }
}

/// Without a name it is the box's own zone, as in a cluster it is the controller's.
fn zone(name: Option<&str>) -> anyhow::Result<TimeZone> {
    let load = |name: &str, path: &Path| TimeZone::tzif(name, &std::fs::read(path).ok()?).ok();
    let Some(name) = name else { return Ok(load("Local", "/etc/localtime".as_ref()).unwrap_or(TimeZone::UTC)) };
    if ["UTC", "Etc/UTC"].contains(&name) {
        return Ok(TimeZone::UTC);
    }
    let is_name = !name.starts_with('/') && name.chars().all(|it| it.is_ascii_alphanumeric() || "/_-+".contains(it));
    let found = is_name.then(|| load(name, &Path::new(ZONES).join(name))).flatten();
    found.ok_or_else(|| anyhow::anyhow!("{name:?} is not a time zone in {ZONES}, which the package tzdata fills"))
}
