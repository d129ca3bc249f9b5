//! Keeps the end of a failed version's logs, which the kubelet removes with the pod.

use std::path::PathBuf;

use coracle_base::{state_file, tree};
use coracle_kubelet::pod::folders;
use coracle_kubelet::spec::{PodExt, StatusExt};
use tokio::task::block_in_place;

use super::Engine;
use super::sightings::Sighting;
use crate::control::Replica;
use crate::store::{Record, State};

/// Of each run of a container.
const KEPT_LINES: usize = 2000;
const KEPT_BYTES: usize = 128 << 10;

impl Engine {
    fn logs_folder(&self, uid: &str) -> PathBuf {
        self.settings.state_folder.join("logs").join(uid)
    }

    fn logs_file(&self, record: &Record, hash: &str) -> PathBuf {
        self.logs_folder(&record.uid).join(format!("{hash}.log"))
    }

    /// The latest two runs of each container, under headings.
    pub(super) fn read_logs(&self, sighting: &Sighting) -> String {
        let folder = folders::logs(&self.handles.config, &sighting.pod);
        let mut all = String::new();
        for container in sighting.seen.status.containers() {
            for run in (container.restart_count - 1).max(0)..=container.restart_count {
                let file = folder.join(&container.name).join(format!("{run}.log"));
                let text =
                    block_in_place(|| coracle_kubelet::logs::tail(&file, KEPT_LINES, KEPT_BYTES)).unwrap_or_default();
                if !text.is_empty() {
                    all += &format!(
                        "==> {}/{}, run {} <==\n{}\n",
                        sighting.pod.name(),
                        container.name,
                        run + 1,
                        text.trim_end()
                    );
                }
            }
        }
        all
    }

    /// For a pod that is about to be removed.
    pub(super) fn keep_logs(&self, record: &Record, pod: &Replica) {
        let has_failed = match &record.state {
            State::Rollout(rollout) => rollout.revision(&pod.hash).is_some_and(|revision| !revision.is_good),
            State::Job(run) => !run.is_expired && run.end.as_ref().is_some_and(|end| end.failure.is_some()),
            _ => false,
        };
        let logs = self.sightings.get(&pod.uid).filter(|_| has_failed).map(|sighting| self.read_logs(sighting));
        if let Some(logs) = logs.filter(|logs| !logs.is_empty())
            && let Err(error) =
                block_in_place(|| state_file::replace(&self.logs_file(record, &pod.hash), logs.as_bytes(), 0o600))
        {
            tracing::warn!("cannot keep the logs of pod {}: {error}", pod.name);
        }
    }

    pub(super) fn kept_logs(&self, record: &Record, hash: &str) -> String {
        block_in_place(|| std::fs::read_to_string(self.logs_file(record, hash))).unwrap_or_default()
    }

    /// A revision's logs go with it.
    pub(super) fn drop_stale_logs(&self, before: &Record, after: &Record) {
        let State::Rollout(rollout) = &before.state else { return };
        for gone in rollout.revisions.iter().filter(|revision| after.template(&revision.template.hash).is_none()) {
            let _ = block_in_place(|| state_file::remove(&self.logs_file(before, &gone.template.hash)));
        }
    }

    pub(super) fn drop_logs(&self, uid: &str) {
        if let Err(error) = block_in_place(|| tree::remove_tree(&self.logs_folder(uid))) {
            tracing::warn!("cannot remove the kept logs of a deleted workload: {error:#}");
        }
    }
}
