//! Runs one workload's controller, stores what it has decided, and carries that out.

use coracle_base::id::PodUid;
use coracle_base::task;
use coracle_kubelet::admission::is_for_node;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::Engine;
use super::handle::Message;
use super::pulls::Pull;
use crate::control::cron::{self, Child, CronRun};
use crate::control::{Event, Now, Plan, Replica, Rollout, job, rollout};
use crate::host;
use crate::json::{place, text};
use crate::key::{Key, Kind};
use crate::spec::{CronJob, Object, Spec, Strategy, Workload};
use crate::store::{Edit, Origin, Record, State};

const SCHEDULED_TIME: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";

/// What is known of a workload until the daemon ends.
#[derive(Default)]
pub struct Running {
    pub uid: String,
    /// The pods that the kubelet has been given.
    pub handed: Vec<Replica>,
    pub withheld: Vec<PodUid>,
    pub rollout: rollout::Memory,
    pub job: job::Memory,
    pub pull: Option<Pull>,
    /// Its manifest has changed since its last round.
    pub is_edited: bool,
}

impl Engine {
    pub(super) fn reconcile(&mut self, key: &Key) {
        // The pods that a shutdown ends have not failed.
        if self.facts().shutting_down {
            return;
        }
        let mut running = self.running.remove(key).unwrap_or_default();
        self.timers.remove(key);
        self.failed.remove(key);
        let Some(before) = self.store.get(key).cloned() else { return self.hand_over(None, &mut running, &[]) };
        // A new object of the same name, such as a Job with another template, inherits only the pods to clear away.
        if running.uid != before.uid {
            running = Running { uid: before.uid.clone(), handed: running.handed, ..Running::default() };
        }
        let mut record = before.clone();
        let mut edit = Edit::default();
        let now = Now::read();
        let mut plan = match (&*before.spec, &mut record.state) {
            (Spec::Workload(workload), State::Rollout(state)) => {
                let plan = self.plan_rollout(&before, workload, state, &mut running, now);
                self.add_own_claims(&before, workload, state, &mut edit, now);
                plan
            }
            (Spec::Job(job), State::Job(state)) => {
                job::plan(before.owner(), job, state, &mut running.job, &self.seen(key), now)
            }
            (Spec::CronJob(cron), State::Cron(state)) => self.plan_cron(&before, cron, state, &mut edit, now),
            _ => Plan::default(),
        };
        let others: Vec<_> = edit.records.keys().cloned().collect();
        let replaced = others.iter().filter_map(|key| Some(self.store.get(key)?.uid.clone())).collect::<Vec<_>>();
        let is_over = matches!(&record.state, State::Job(run) if run.is_expired) && record.origin.file().is_none();
        if is_over {
            edit.records.insert(key.clone(), None);
        } else if record.state != before.state {
            edit.set(record.clone());
        }
        if let Origin::Owned { by } = record.origin.clone()
            && edit.records.contains_key(key)
        {
            self.dirty.insert(by);
        }
        if !edit.records.is_empty() {
            self.save(edit);
        }
        others.iter().for_each(|key| self.changed(key));
        replaced.iter().for_each(|uid| self.forget_workload(uid));
        plan.events.drain(..).for_each(|event| self.tell(&record, event));
        self.hand_over(Some(&record), &mut running, &plan.retry);
        self.drop_stale_logs(&before, &record);
        if is_over {
            return self.forget_workload(&record.uid);
        }
        if running.withheld != plan.withheld {
            running.withheld.iter().chain(&plan.withheld).for_each(|uid| self.mark_services_of_uid(uid));
            running.withheld = plan.withheld;
        }
        if matches!(&record.state, State::Rollout(rollout) if rollout.report.is_some()) {
            self.failed.insert(key.clone());
        }
        self.tend_images(&record, &mut running);
        self.timers.extend(plan.wake.map(|wake| (key.clone(), wake)));
        self.running.insert(key.clone(), running);
    }

    /// Gives a workload its whole deadline again, and its pulls a new try.
    pub(super) fn begin_afresh(&mut self, key: &Key) {
        if let Some(running) = self.running.get_mut(key) {
            running.rollout = rollout::Memory::default();
            running.pull.take_if(|pull| pull.has_failed());
            self.dirty.insert(key.clone());
        }
    }

    pub(super) fn forget_workload(&mut self, uid: &str) {
        self.handles.pods.keep_images(uid, Vec::new());
        self.handles.events.forget(uid);
        self.drop_logs(uid);
    }

    fn plan_rollout(
        &self,
        record: &Record,
        workload: &Workload,
        state: &mut Rollout,
        running: &mut Running,
        now: Now,
    ) -> Plan {
        let is_for_this_node = record.key.kind != Kind::DaemonSet
            || self.sample_pod(record, &workload.template.hash).is_none_or(|pod| is_for_node(&pod, &self.facts()));
        let is_exclusive = |claim: &Record| {
            matches!(&*claim.spec, Spec::Claim(it) if it.is_for_one_pod())
                && claim.key.namespace == record.key.namespace
                && workload.template.pod.text().contains(&format!(r#""claimName":"{}""#, claim.key.name))
        };
        let is_rolling = matches!(workload.strategy, Strategy::Rolling { .. });
        let one_at_a_time = (is_rolling && self.store.of_kind(Kind::PersistentVolumeClaim).any(is_exclusive))
            .then(|| Workload { strategy: Strategy::Recreate, ..workload.clone() });
        let inputs = rollout::Inputs {
            owner: record.owner(),
            workload: one_at_a_time.as_ref().unwrap_or(workload),
            is_for_this_node,
            seen: &self.seen(&record.key),
            pulled: running.pull.as_ref().and_then(Pull::finished_hash),
            trouble: &self.trouble(record, running).unwrap_or_else(|| "its pods are not ready in time".to_owned()),
            now,
        };
        rollout::plan(&inputs, state, &mut running.rollout)
    }

    fn add_own_claims(&self, record: &Record, workload: &Workload, state: &Rollout, edit: &mut Edit, now: Now) {
        for template in &workload.claim_templates {
            let mut claim = template.value();
            let volume = text(&claim["metadata"]["name"]).to_owned();
            for pod in &state.pods {
                let key =
                    Key::new(Kind::PersistentVolumeClaim, &record.key.namespace, &format!("{volume}-{}", pod.name));
                if self.store.get(&key).is_some() {
                    continue;
                }
                let manifest = record.manifest.value();
                for (label, value) in manifest["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten() {
                    *place(&mut claim, &["metadata", "labels", label]) = value.clone();
                }
                self.add_child(record, &key, claim.clone(), edit, now);
            }
        }
    }

    fn add_child(&self, owner: &Record, key: &Key, mut manifest: serde_json::Value, edit: &mut Edit, now: Now) {
        *place(&mut manifest, &["metadata", "name"]) = key.name.as_str().into();
        manifest["apiVersion"] = key.kind.api_version().into();
        manifest["kind"] = key.kind.name().into();
        manifest["metadata"]["namespace"] = key.namespace.as_str().into();
        let origin = Origin::Owned { by: owner.key.clone() };
        let event = match Object::parse(manifest).and_then(|object| edit.put(&self.store, &object, origin, now.wall)) {
            Ok(()) => Event { is_warning: false, reason: "SuccessfulCreate", message: format!("Created {key}") },
            Err(error) => Event { is_warning: true, reason: "FailedCreate", message: format!("{error:#}") },
        };
        self.tell(owner, event);
    }

    fn plan_cron(&mut self, record: &Record, cron: &CronJob, state: &mut CronRun, edit: &mut Edit, now: Now) -> Plan {
        self.clock_watch.get_or_insert_with(|| {
            let messages = self.messages.clone();
            AbortOnDropHandle::new(task::spawn(async move {
                if let Err(error) = host::watch_clock(|| drop(messages.send(Message::ClockSet))).await {
                    tracing::warn!("CronJobs will notice a change of the clock only at their next run: {error}");
                }
            }))
        });
        let mut jobs: Vec<_> = self.store.of_kind(Kind::Job).filter(|job| job.is_owned_by(&record.key)).collect();
        jobs.sort_by_key(|job| job.created);
        let children = jobs.iter().map(|job| {
            let end = if let State::Job(run) = &job.state { run.end.as_ref() } else { None };
            Child { name: &job.key.name, end }
        });
        let plan = cron::plan(cron, state, &children.collect::<Vec<_>>(), now);
        let job_key = |name: &str| Key::new(Kind::Job, &record.key.namespace, name);
        edit.records.extend(plan.remove.iter().map(|name| (job_key(name), None)));
        if let Some(due) = plan.start {
            let key = job_key(&format!("{}-{}", record.key.name, due.as_second() / 60));
            let mut job = record.manifest.value()["spec"]["jobTemplate"].take();
            *place(&mut job, &["metadata", "annotations", SCHEDULED_TIME]) = json!(due);
            // After the clock was set back, this time may have had its run.
            if self.store.get(&key).is_none() {
                self.add_child(record, &key, job, edit, now);
            }
        }
        plan.rest
    }
}
