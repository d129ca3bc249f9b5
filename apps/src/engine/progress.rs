//! How far an object has come since it was applied, and what holds it up.

use std::time::Duration;

use coracle_base::task;
use coracle_cluster::events;
use coracle_kubelet::spec::{PodExt, StatusExt};
use tokio::time::error::Elapsed;

use super::Engine;
use super::handle::Reply;
use super::sightings::Sighting;
use super::workloads::Running;
use crate::api::{Progress, Stage};
use crate::control::Rollout;
use crate::control::job::JobRun;
use crate::key::{Key, Kind};
use crate::spec::{Job, Spec};
use crate::store::{Record, State};
use crate::view;

const KERNEL_TIMEOUT: Duration = Duration::from_secs(2);

impl Engine {
    /// What is ready is called so only once the kernel has its rules.
    pub(super) fn answer_progress(&mut self, keys: &[Key], give_up: bool, reply: Reply<String>) {
        for key in keys.iter().filter(|_| give_up) {
            if self.progress(key).stage == Stage::Waiting
                && let Some(running) = self.running.get_mut(key)
            {
                running.rollout.is_given_up = true;
                self.dirty.insert(key.clone());
            }
        }
        self.round();
        let mut all: Vec<_> = keys.iter().map(|key| self.progress(key)).collect();
        let is_done = |it: &Progress| !matches!(it.stage, Stage::Waiting | Stage::Undoing | Stage::Leaving);
        let has = |kind| self.settling_until.is_none() && all.iter().any(|it| is_done(it) && it.key.kind >= kind);
        let services = self.handles.services.clone().filter(|_| has(Kind::Endpoints));
        let policies = self.handles.policies.clone().filter(|_| has(Kind::NetworkPolicy));
        task::spawn(async move {
            let mut note = |kind, outcome: Result<Result<(), coracle_net::Error>, _>| {
                let (stage, message, last_kind) = match outcome {
                    Ok(Ok(())) => return,
                    Ok(Err(error)) => (Stage::Failed, format!("{:#}", anyhow::Error::from(error)), kind),
                    // A slow box may be loading the modules, and the workloads are not reached until then either.
                    Err(Elapsed { .. }) => (Stage::Waiting, "the kernel is taking its rules".into(), Kind::DaemonSet),
                };
                for progress in all.iter_mut().filter(|it| (kind..=last_kind).contains(&it.key.kind)) {
                    if progress.stage == Stage::Ready {
                        progress.stage = stage;
                        progress.message = message.clone();
                    }
                }
            };
            if let Some(services) = services {
                note(Kind::Service, tokio::time::timeout(KERNEL_TIMEOUT, services.applied()).await);
            }
            if let Some(policies) = policies {
                note(Kind::NetworkPolicy, tokio::time::timeout(KERNEL_TIMEOUT, policies.applied()).await);
            }
            let _ = reply.send(serde_json::to_string(&all).map_err(Into::into));
        });
    }

    fn progress(&self, key: &Key) -> Progress {
        let said = |stage, message: &str| (stage, message.to_owned());
        let record = self.store.get(key);
        let (stage, message) = match record.map(|record| (record, &record.state, &*record.spec, self.running.get(key)))
        {
            None if self.is_leaving(key) => said(Stage::Leaving, "its pods are stopping"),
            None => said(Stage::Absent, ""),
            Some(_) if self.dirty.contains(key) => said(Stage::Waiting, "the node is starting"),
            Some((record, State::Rollout(state), _, Some(running))) => self.rollout_progress(record, state, running),
            Some((record, State::Job(run), Spec::Job(job), Some(running))) => {
                self.job_progress(record, job, run, running)
            }
            Some((_, State::Claim(binding), ..)) if binding.is_deleted => {
                said(Stage::Leaving, "its data is being deleted")
            }
            Some((_, State::Service(allocation), Spec::Service(service), _)) => {
                match view::closed_ports(service, allocation) {
                    _ if service.has_address() && self.handles.services.is_none() => {
                        said(Stage::Warning, "its address leads nowhere, since Services are off on this node")
                    }
                    Some(why) => (Stage::Warning, why),
                    None => (Stage::Ready, view::open_ports(service, allocation)),
                }
            }
            Some(_) if key.kind == Kind::NetworkPolicy && self.handles.policies.is_none() => {
                said(Stage::Failed, "it is not enforced, since policies are off on this node")
            }
            Some(_) => said(Stage::Ready, ""),
        };
        let logs = record.filter(|_| stage == Stage::Failed).map(|record| self.logs_of_failure(record));
        Progress { key: key.clone(), stage, message, logs: logs.unwrap_or_default() }
    }

    /// For an object with no record: one that was deleted, or a workload's pod.
    fn is_leaving(&self, key: &Key) -> bool {
        let is_own = |it: &Sighting| match &it.workload {
            Some(job) if key.kind == Kind::CronJob => {
                let of_cron = job.name.rsplit_once('-').is_some_and(|(cron, _)| cron == key.name);
                job.kind == Kind::Job && job.namespace == key.namespace && of_cron && it.is_leaving
            }
            Some(workload) if workload == key => true,
            _ => {
                let is_going = it.is_leaving || self.draining.contains_key(&it.pod.pod_uid());
                key.kind == Kind::Pod && is_going && it.pod.name() == key.name && it.pod.namespace() == key.namespace
            }
        };
        self.sightings.values().any(is_own)
    }

    fn rollout_progress(&self, record: &Record, state: &Rollout, running: &Running) -> (Stage, String) {
        let summary = running.rollout.summary;
        let Some(newest) = state.revisions.last() else { return (Stage::Warning, "it is paused".to_owned()) };
        let counts = format!(
            "{} of {} pods of revision {} are available",
            summary.updated_available, summary.wanted, newest.number
        );
        match &state.report {
            Some(report) if state.is_undone && !summary.is_complete && !summary.is_stalled => {
                (Stage::Undoing, report.clone())
            }
            Some(report) if state.is_undone && !summary.is_complete => {
                let why = self.trouble(record, running).unwrap_or(counts);
                (Stage::Failed, format!("{report}, which is not ready either: {why}"))
            }
            Some(report) => (Stage::Failed, report.clone()),
            None if summary.is_complete && summary.updated < summary.wanted => {
                (Stage::Warning, format!("{counts}; its strategy leaves the others as they are"))
            }
            None if summary.is_complete => (Stage::Ready, counts),
            None => {
                let stage = if summary.is_stalled { Stage::Failed } else { Stage::Waiting };
                let detail = self.trouble(record, running).or_else(|| self.pulling(record));
                (stage, detail.map_or(counts.clone(), |detail| format!("{counts}; {detail}")))
            }
        }
    }

    fn job_progress(&self, record: &Record, job: &Job, run: &JobRun, running: &Running) -> (Stage, String) {
        let has_begun =
            run.succeeded + run.failed > 0 || self.pods_of(&record.key).any(|it| !it.is_leaving && it.seen.has_run());
        match run.end.as_ref().map(|end| &end.failure) {
            Some(Some((_, message))) => (Stage::Ended, format!("it has failed: {message}")),
            Some(None) => (Stage::Ready, "it is complete".to_owned()),
            None if job.suspend || job.parallelism == 0 => (Stage::Ready, "it is suspended".to_owned()),
            None if has_begun => (Stage::Started, "it has started".to_owned()),
            None => {
                let detail = self.trouble(record, running).or_else(|| self.pulling(record));
                (Stage::Waiting, detail.unwrap_or_else(|| "its pod is starting".to_owned()))
            }
        }
    }

    /// The pods that are not ready, newest first. Amid an update, those of older revisions are not to blame.
    fn unready<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = &'a Sighting> {
        let wanted = if let State::Rollout(rollout) = &record.state { rollout.revisions.last() } else { None };
        let wanted = wanted.filter(|it| !it.has_images || record.pods().iter().any(|pod| pod.hash == it.template.hash));
        let own = record.pods().iter().rev().filter(move |pod| wanted.is_none_or(|it| it.template.hash == pod.hash));
        let listed = own.filter_map(|pod| self.sightings.get(&pod.uid));
        listed.filter(|it| it.seen.ready_since.is_none() && !it.seen.has_succeeded())
    }

    fn pulling(&self, record: &Record) -> Option<String> {
        let uids = [record.uid.as_str()].into_iter().chain(self.unready(record).map(|it| it.pod.uid()));
        let mut latest = uids.filter_map(|uid| self.handles.events.recent(uid).pop());
        latest.find(|event| event.reason == "Pulling").map(|event| event.message.replacen("Pulling", "pulling", 1))
    }

    /// What keeps a workload from being ready, if that is more than the time that a start takes.
    pub(super) fn trouble(&self, record: &Record, running: &Running) -> Option<String> {
        if let Some(Err(fault)) = running.pull.as_ref().and_then(|pull| pull.outcome.as_ref()) {
            return Some(fault.clone());
        }
        self.unready(record).find_map(|it| Some(format!("pod {}: {}", it.pod.name(), self.trouble_of(it)?)))
    }

    fn trouble_of(&self, Sighting { pod, seen, .. }: &Sighting) -> Option<String> {
        if seen.was_ended_by_node() {
            return seen.status.message.clone();
        }
        for container in seen.status.containers().filter(|container| !container.ready) {
            let name = &container.name;
            let states = || [&container.state, &container.last_state].into_iter().flatten();
            let is_running = container.state.as_ref().is_some_and(|state| state.running.is_some());
            let exit = states().find_map(|state| state.terminated.as_ref()).filter(|_| !is_running);
            if let Some(exit) = exit.filter(|exit| exit.exit_code != 0 || container.restart_count > 0) {
                let why = [&exit.reason, &exit.message].into_iter().flatten().map(|text| text.trim());
                return Some(format!(
                    "container {name} exited with {} ({})",
                    exit.exit_code,
                    why.collect::<Vec<_>>().join(": ")
                ));
            }
            if let Some(message) = states().find_map(|state| state.waiting.as_ref()?.message.as_ref()) {
                return Some(format!("container {name} cannot start: {message}"));
            }
        }
        let latest = self.handles.events.recent(pod.uid()).pop().filter(|event| event.kind == events::Kind::Warning);
        latest.map(|event| event.message.trim().to_owned())
    }

    fn logs_of_failure(&self, record: &Record) -> String {
        let State::Rollout(rollout) = &record.state else { return String::new() };
        match rollout.revisions.iter().rfind(|revision| revision.has_failed).filter(|_| rollout.is_undone) {
            Some(failed) => self.kept_logs(record, &failed.template.hash),
            None => self.unready(record).next().map(|sighting| self.read_logs(sighting)).unwrap_or_default(),
        }
    }
}
