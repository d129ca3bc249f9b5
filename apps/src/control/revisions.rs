//! What is stored of a workload that keeps pods running: its revisions, and its pods.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Replica;
use crate::spec::{Template, Workload};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rollout {
    /// Oldest first. The last is the one that is wanted.
    pub revisions: Vec<Revision>,
    pub pods: Vec<Replica>,
    pub serial: u64,
    /// From the manifest or from `scale`, whichever spoke last.
    pub replicas: u32,
    /// Why the latest rollout failed, and what was done about it.
    pub report: Option<String>,
    /// The wanted revision is back in place of the manifest's, which failed.
    pub is_undone: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Revision {
    pub number: u32,
    pub template: Template,
    /// The hash of the manifest's template, which a restart changes a little.
    pub source: String,
    pub cause: String,
    pub created: Timestamp,
    pub has_images: bool,
    pub has_run: bool,
    /// All of its pods have been available.
    pub is_good: bool,
    pub has_failed: bool,
}

impl Rollout {
    /// Takes a manifest. One that has failed before is tried again.
    pub fn apply(&mut self, workload: &Workload, cause: &str, now: Timestamp) {
        self.replicas = workload.replicas.unwrap_or(if self.revisions.is_empty() { 1 } else { self.replicas });
        if workload.paused {
            return;
        }
        let source = &workload.template.hash;
        match self.revisions.iter().rposition(|revision| revision.source == *source) {
            Some(at) => self.promote(at),
            None => self.push(workload.template.clone(), source.clone(), cause.to_owned(), now),
        }
    }

    pub fn restart(&mut self, now: Timestamp) -> Result<()> {
        let newest = self.revisions.last().context("it has no revision yet")?;
        self.push(newest.template.restarted(now), newest.source.clone(), "rollout restart".to_owned(), now);
        Ok(())
    }

    /// Without a number, to the latest earlier revision that has not failed.
    pub fn undo(&mut self, number: Option<u32>) -> Result<()> {
        ensure!(self.revisions.len() > 1 || number.is_some(), "it has no earlier revision");
        let at = match number {
            Some(number) => self.revisions.iter().position(|revision| revision.number == number),
            None => self.last_good().or(self.earlier().iter().rposition(|revision| !revision.has_failed)),
        };
        self.promote(at.with_context(|| match number {
            Some(number) => format!("it has no revision {number}"),
            None => "each earlier revision has failed; choose one with --to-revision".to_owned(),
        })?);
        Ok(())
    }

    fn push(&mut self, template: Template, source: String, cause: String, created: Timestamp) {
        let number = self.revisions.last().map_or(1, |newest| newest.number + 1);
        self.revisions.push(Revision { number, template, source, cause, created, ..Revision::default() });
        self.forget_failure();
    }

    /// Makes a revision the wanted one, under the next number.
    pub(super) fn promote(&mut self, at: usize) {
        if at + 1 < self.revisions.len() {
            let number = self.revisions.last().map_or(1, |newest| newest.number + 1);
            // It must prove itself again, if another has been good since.
            let was_outdone = self.revisions[at + 1..].iter().any(|later| later.is_good);
            let old = self.revisions.remove(at);
            let has_images = self.pods.iter().any(|pod| pod.hash == old.template.hash);
            let is_good = old.is_good && !was_outdone;
            self.revisions.push(Revision { number, has_images, is_good, has_run: old.has_run && !was_outdone, ..old });
        }
        self.forget_failure();
    }

    fn forget_failure(&mut self) {
        self.report = None;
        self.is_undone = false;
        self.revisions.last_mut().into_iter().for_each(|newest| newest.has_failed = false);
    }

    fn earlier(&self) -> &[Revision] {
        &self.revisions[..self.revisions.len().saturating_sub(1)]
    }

    /// The position of the latest good revision before the wanted one.
    pub fn last_good(&self) -> Option<usize> {
        self.earlier().iter().rposition(|revision| revision.is_good)
    }

    pub fn revision(&self, hash: &str) -> Option<&Revision> {
        self.revisions.iter().find(|revision| revision.template.hash == hash)
    }

    pub fn count(&self, revision: &Revision) -> usize {
        self.pods.iter().filter(|pod| pod.hash == revision.template.hash).count()
    }

    /// The wanted revision, those that have pods, and the one to fall back on.
    pub fn in_use(&self) -> impl Iterator<Item = &Revision> {
        let fallback = self.last_good().filter(|_| self.revisions.last().is_some_and(|newest| !newest.is_good));
        let is_used = move |at, it| at + 1 == self.revisions.len() || Some(at) == fallback || self.count(it) > 0;
        self.revisions.iter().enumerate().filter(move |(at, it)| is_used(*at, it)).map(|(_, revision)| revision)
    }

    /// The images of the wanted revision, and of those to which an undo would lead.
    pub fn images(&self) -> Vec<String> {
        let latest = self.revisions.iter().rev().take(2);
        let kept = latest.chain(self.last_good().map(|at| &self.revisions[at]));
        kept.flat_map(|revision| revision.template.images.clone()).collect()
    }

    /// Drops the oldest revisions, but none that has pods or that the wanted one may yet fall back on.
    pub(super) fn trim(&mut self, limit: usize) {
        let is_proven = self.revisions.last().is_some_and(|newest| newest.is_good);
        let fallback = self.last_good().filter(|_| !is_proven);
        // One that has touched data forbids an undo past it.
        let is_needed = |at: usize, it: &Revision| fallback.is_some_and(|from| at == from || (at > from && it.has_run));
        let surplus = self.earlier().len().saturating_sub(if self.is_undone { limit.max(1) } else { limit });
        let unused = self.earlier().iter().enumerate().filter(|(at, it)| !is_needed(*at, it) && self.count(it) == 0);
        let dropped: Vec<u32> = unused.take(surplus).map(|(_, revision)| revision.number).collect();
        self.revisions.retain(|revision| !dropped.contains(&revision.number));
    }
}
