//! Which pods come and go next, on the way to a number of pods of one revision.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use coracle_base::id::PodUid;
use coracle_kubelet::spec::StatusExt;

use super::{Now, Owner, Replica, Rollout, SeenPods};
use crate::key::Kind;
use crate::spec::{Strategy, Workload};

pub struct Scaler<'a> {
    pub owner: Owner<'a>,
    pub workload: &'a Workload,
    pub seen: &'a SeenPods,
    pub now: Now,
    pub wanted: u32,
    pub available: &'a BTreeSet<PodUid>,
    pub state: &'a mut Rollout,
}

impl Scaler<'_> {
    pub fn run(mut self) {
        // Until a revision's images are there, the one before it is kept up.
        let Some(target) = self.state.revisions.iter().rfind(|revision| revision.has_images) else { return };
        let hash = &target.template.hash.clone();
        let mut others = self.state.revisions.iter().filter(|it| it.template.hash != *hash && self.state.count(it) > 0);
        let can_surge = others.all(|other| other.template.can_run_beside(&target.template));
        match self.workload.strategy {
            _ if self.workload.ordinals.is_some() => self.keep_ordinals(hash),
            Strategy::OnDelete => self.resize(hash),
            _ if self.workload.paused => self.resize(hash),
            // A DaemonSet's pod has its node to itself, unless it allows a surge.
            Strategy::Rolling { surge, unavailable }
                if can_surge && (self.owner.key.kind != Kind::DaemonSet || surge.of(1, true) > 0) =>
            {
                let surge = surge.of(self.wanted, true);
                let unavailable = unavailable.of(self.wanted, self.owner.key.kind == Kind::DaemonSet);
                let unavailable = if surge == 0 { unavailable.max(1) } else { unavailable };
                while self.roll(hash, surge, unavailable) {}
            }
            Strategy::Rolling { .. } | Strategy::Recreate => {
                self.state.pods.retain(|pod| pod.hash == *hash);
                if !self.has_leaving_pod() || !self.state.pods.is_empty() {
                    self.resize(hash);
                }
            }
        }
    }

    fn is_available(&self, pod: &Replica) -> bool {
        self.available.contains(&pod.uid)
    }

    fn has_leaving_pod(&self) -> bool {
        let is_listed = |uid: &PodUid| self.state.pods.iter().any(|pod| pod.uid == *uid);
        self.seen.iter().any(|(uid, seen)| !seen.status.is_terminal() && !is_listed(uid))
    }

    fn add(&mut self, hash: &str, ordinal: Option<u32>) {
        let replica = self.owner.replica(&mut self.state.serial, hash, ordinal, self.now);
        self.state.pods.push(replica);
    }

    /// Removes up to `count` of the chosen pods, the least useful first.
    fn remove(&mut self, count: usize, is_chosen: &dyn Fn(&Self, &Replica) -> bool) -> usize {
        let worth = |(at, pod): (usize, &Replica)| {
            let is_ready = self.seen.get(&pod.uid).is_some_and(|seen| seen.ready_since.is_some());
            let is_good = self.state.revision(&pod.hash).is_some_and(|revision| revision.is_good);
            ((self.is_available(pod), is_ready, is_good, Reverse(at)), pod.uid.clone())
        };
        let chosen = self.state.pods.iter().enumerate().filter(|(_, pod)| count > 0 && is_chosen(self, pod));
        let doomed: BTreeSet<_> = chosen.map(worth).collect();
        let doomed: BTreeSet<_> = doomed.into_iter().take(count).map(|(_, uid)| uid).collect();
        self.state.pods.retain(|pod| !doomed.contains(&pod.uid));
        doomed.len()
    }

    /// Gets the number right, whatever the pods' revisions.
    fn resize(&mut self, hash: &str) {
        let wanted = self.wanted as usize;
        self.remove(self.state.pods.len().saturating_sub(wanted), &|_, _| true);
        (self.state.pods.len()..wanted).for_each(|_| self.add(hash, None));
    }

    /// One round of upstream's rolling update. Returns whether it has changed anything.
    fn roll(&mut self, hash: &str, surge: usize, unavailable: usize) -> bool {
        let wanted = self.wanted as usize;
        let count = |this: &Self, is: &dyn Fn(&Replica) -> bool| this.state.pods.iter().filter(|pod| is(pod)).count();
        let new = count(self, &|pod| pod.hash == hash);
        let mut changes = self.remove(new.saturating_sub(wanted), &|_, pod| pod.hash == hash);
        let added = wanted.saturating_sub(new).min((wanted + surge).saturating_sub(self.state.pods.len()));
        (0..added).for_each(|_| self.add(hash, None));

        let least = wanted.saturating_sub(unavailable);
        // An old pod that is down may come back, as after a reboot, so only those that are not needed go.
        let starting = count(self, &|pod| pod.hash == hash && !self.is_available(pod));
        let spare = self.state.pods.len().saturating_sub(least + starting);
        changes += self.remove(spare, &|this, pod| pod.hash != hash && !this.is_available(pod));
        let spare = count(self, &|pod| self.is_available(pod)).saturating_sub(least);
        changes += self.remove(spare, &|this, pod| pod.hash != hash && this.is_available(pod));
        changes + added > 0
    }

    /// A StatefulSet's pods come lowest first, go highest first, and are replaced one at a time.
    fn keep_ordinals(&mut self, hash: &str) {
        let Some(ordinals) = self.workload.ordinals else { return };
        let range = ordinals.start..ordinals.start + self.wanted;
        let first_updated = ordinals.start.saturating_add(ordinals.partition);
        let settled = self.state.revisions.iter().rfind(|revision| revision.is_good);
        let settled = settled.map_or(hash, |revision| &revision.template.hash).to_owned();
        for ordinal in range.clone() {
            let found = self.state.pods.iter().find(|pod| pod.ordinal == Some(ordinal));
            let is_up = found.is_some_and(|pod| self.is_available(pod));
            if found.is_none() {
                self.add(if ordinal < first_updated { &settled } else { hash }, Some(ordinal));
            }
            if ordinals.one_by_one && !is_up {
                break;
            }
        }
        let is_surplus = |pod: &Replica| pod.ordinal.is_none_or(|ordinal| !range.contains(&ordinal));
        if let Some(highest) = self.state.pods.iter().filter(|pod| is_surplus(pod)).map(|pod| pod.ordinal).max() {
            let is_calm = !self.has_leaving_pod();
            self.state
                .pods
                .retain(|pod| !is_surplus(pod) || (ordinals.one_by_one && !(is_calm && pod.ordinal == highest)));
            return;
        }
        if self.workload.strategy == Strategy::OnDelete {
            return;
        }
        let is_good = |pod: &Replica| self.state.revision(&pod.hash).is_some_and(|revision| revision.is_good);
        let is_outdated = |pod: &&Replica| pod.hash != hash && pod.ordinal >= Some(first_updated);
        let is_blocked = self.state.pods.iter().any(|pod| !is_outdated(&pod) && !self.is_available(pod));
        // A pod that is down goes first. One of a version that never worked need not wait for the others.
        let may_go = |pod: &&Replica| !is_blocked || (!self.is_available(pod) && !is_good(pod));
        let next = self.state.pods.iter().filter(is_outdated).filter(may_go);
        if let Some(ordinal) = next.max_by_key(|pod| (!self.is_available(pod), pod.ordinal)).map(|pod| pod.ordinal) {
            // The kubelet starts a pod only when its namesake has stopped.
            self.state.pods.retain(|pod| pod.ordinal != ordinal);
            self.add(hash, ordinal);
        }
    }
}
