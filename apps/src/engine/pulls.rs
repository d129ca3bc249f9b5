//! Gets a new revision's images before any pod is stopped for it, and keeps those that an undo would need.

use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use tokio_util::task::AbortOnDropHandle;

use super::Engine;
use super::handle::Message;
use super::workloads::Running;
use crate::key::Key;
use crate::spec::Spec;
use crate::store::{Record, State};

const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

pub struct Pull {
    hash: String,
    /// Of the latest try.
    pub outcome: Option<Result<(), String>>,
    _task: AbortOnDropHandle<()>,
}

impl Pull {
    pub fn finished_hash(&self) -> Option<&str> {
        (self.outcome == Some(Ok(()))).then_some(&self.hash)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Some(Err(_)))
    }
}

impl Engine {
    pub(super) fn keep_images(&self, record: &Record) {
        let images = match (&record.state, &*record.spec) {
            (State::Rollout(rollout), _) => rollout.images(),
            (State::Job(run), Spec::Job(job)) if run.end.is_none() => job.template.images.clone(),
            (_, Spec::CronJob(cron)) => cron.images.clone(),
            _ => Vec::new(),
        };
        self.handles.pods.keep_images(&record.uid, images);
    }

    pub(super) fn tend_images(&self, record: &Record, running: &mut Running) {
        self.keep_images(record);
        let State::Rollout(rollout) = &record.state else { return };
        let lacking = rollout.revisions.last().filter(|newest| !newest.has_images).map(|newest| &newest.template.hash);
        if running.pull.as_ref().map(|pull| &pull.hash) != lacking {
            running.pull = lacking.and_then(|hash| self.start_pull(record, hash));
        }
    }

    fn start_pull(&self, record: &Record, hash: &str) -> Option<Pull> {
        let pod = Arc::new(self.sample_pod(record, hash)?);
        let prefetcher = self.handles.prefetcher.clone();
        let messages = self.messages.clone();
        let key = record.key.clone();
        let own_hash = hash.to_owned();
        let task = task::spawn(async move {
            let mut backoff = FIRST_BACKOFF;
            loop {
                let outcome = prefetcher.pull(pod.clone()).await;
                let is_done = outcome.is_ok();
                if messages.send(Message::Pulled { key: key.clone(), hash: own_hash.clone(), outcome }).is_err()
                    || is_done
                {
                    return;
                }
                tokio::time::sleep(backoff).await;
                backoff = LONGEST_BACKOFF.min(backoff * 2);
            }
        });
        Some(Pull { hash: hash.to_owned(), outcome: None, _task: AbortOnDropHandle::new(task) })
    }

    pub(super) fn pulled(&mut self, key: Key, hash: &str, outcome: Result<(), String>) {
        let pull = self.running.get_mut(&key).and_then(|running| running.pull.as_mut());
        if let Some(pull) = pull.filter(|pull| pull.hash == hash) {
            pull.outcome = Some(outcome);
            self.dirty.insert(key);
        }
    }
}
