//! Brings a workload to its wanted revision, notices when that fails, and undoes it where that is safe.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use coracle_base::id::PodUid;
use coracle_kubelet::spec::StatusExt;

use super::scaling::Scaler;
use super::{Now, Owner, Plan, Retries, Rollout, SeenPods};
use crate::spec::{Strategy, Workload};

/// A pod with no probe is ready as soon as it runs, even if it is about to crash. So it must first stay up this long,
/// and longer if another version would be stopped on its word.
const PROOF_OF_FIRST: Duration = Duration::from_secs(1);
const PROOF_OF_UPDATE: Duration = Duration::from_secs(3);

pub struct Inputs<'a> {
    pub owner: Owner<'a>,
    pub workload: &'a Workload,
    /// False for a DaemonSet whose selector does not match this node.
    pub is_for_this_node: bool,
    pub seen: &'a SeenPods,
    /// The hash of the template whose images have just been pulled.
    pub pulled: Option<&'a str>,
    /// Why the wanted revision is not ready, for the report of a failure.
    pub trouble: &'a str,
    pub now: Now,
}

/// What is known of a rollout until the daemon ends. A restart gives it its whole deadline again.
#[derive(Default)]
pub struct Memory {
    pub summary: Summary,
    /// The command that waited for it has run out of time.
    pub is_given_up: bool,
    /// The furthest that it has come, and when.
    progress: Option<((u32, bool, usize), Instant)>,
    retries: Retries,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub wanted: usize,
    pub updated: usize,
    pub ready: usize,
    pub available: usize,
    pub updated_available: usize,
    pub is_complete: bool,
    /// It has made no progress within its deadline.
    pub is_stalled: bool,
}

pub fn plan(inputs: &Inputs, state: &mut Rollout, memory: &mut Memory) -> Plan {
    let mut plan = Plan::default();
    let is_idle = state.pods.is_empty();
    let Some(newest) = state.revisions.last_mut() else { return plan };
    // With no pod to lose, the new ones may as well pull for themselves.
    newest.has_images |= is_idle || inputs.pulled == Some(&newest.template.hash);
    for revision in &mut state.revisions {
        let mut own = state.pods.iter().filter(|pod| pod.hash == revision.template.hash);
        revision.has_run |= own.any(|pod| inputs.seen.get(&pod.uid).is_some_and(|seen| seen.has_run()));
    }
    let available = available(inputs, state, &mut plan);
    let wanted = if inputs.is_for_this_node { state.replicas } else { 0 };
    let scale = |state: &mut Rollout| {
        let Inputs { owner, workload, seen, now, .. } = *inputs;
        Scaler { owner, workload, seen, now, wanted, available: &available, state }.run();
    };
    scale(state);
    memory.summary = summarize(inputs, state, &available, wanted as usize);
    if memory.summary.is_complete {
        succeed(state, memory, &mut plan);
    } else if is_stalled(inputs, state, memory, &mut plan) {
        memory.summary.is_stalled = true;
        if fail(inputs, state, &mut plan) {
            *memory = Memory::default();
            scale(state);
            memory.summary = summarize(inputs, state, &available, wanted as usize);
            plan.wake_at(inputs.now.at);
        }
    }
    memory.retries.plan(&state.pods, inputs.seen, inputs.now, &mut plan);
    state.trim(inputs.workload.history_limit);
    plan
}

fn available(inputs: &Inputs, state: &Rollout, plan: &mut Plan) -> BTreeSet<PodUid> {
    let mut available = BTreeSet::new();
    let mut unproven = Vec::new();
    let is_update = state.pods.iter().any(|pod| pod.hash != state.pods[0].hash) || state.last_good().is_some();
    for pod in &state.pods {
        let Some((seen, revision)) = inputs.seen.get(&pod.uid).zip(state.revision(&pod.hash)) else { continue };
        let proof = match () {
            _ if revision.is_good || revision.template.is_probed => Duration::ZERO,
            _ if is_update => PROOF_OF_UPDATE,
            _ => PROOF_OF_FIRST,
        };
        match seen.ready_since {
            _ if seen.has_succeeded() => drop(available.insert(pod.uid.clone())),
            Some(since) => {
                let due = since + proof.max(inputs.workload.min_ready);
                if inputs.now.at >= due {
                    available.insert(pod.uid.clone());
                } else if inputs.now.at < since + proof {
                    plan.wake_at(since + proof);
                    unproven.push(pod.uid.clone());
                } else {
                    plan.wake_at(due);
                }
            }
            None => {}
        }
    }
    // A StatefulSet's pod may need its own name in order to start.
    if is_update && !available.is_empty() && inputs.workload.ordinals.is_none() {
        plan.withheld = unproven;
    }
    available
}

fn summarize(inputs: &Inputs, state: &Rollout, available: &BTreeSet<PodUid>, wanted: usize) -> Summary {
    let Some(newest) = state.revisions.last() else { return Summary::default() };
    let updated = || state.pods.iter().filter(|pod| pod.hash == newest.template.hash);
    let is_ready = |uid| inputs.seen.get(uid).is_some_and(|seen| seen.ready_since.is_some());
    let mut summary = Summary {
        wanted,
        updated: updated().count(),
        ready: state.pods.iter().filter(|pod| is_ready(&pod.uid)).count(),
        available: state.pods.iter().filter(|pod| available.contains(&pod.uid)).count(),
        updated_available: updated().filter(|pod| available.contains(&pod.uid)).count(),
        ..Summary::default()
    };
    let spared = match inputs.workload.strategy {
        Strategy::OnDelete => wanted,
        _ if inputs.workload.paused => wanted,
        _ => inputs.workload.ordinals.map_or(0, |ordinals| ordinals.partition as usize),
    };
    summary.is_complete = newest.has_images
        && state.pods.len() == wanted
        && summary.available == wanted
        && summary.updated + spared >= wanted;
    summary
}

fn succeed(state: &mut Rollout, memory: &mut Memory, plan: &mut Plan) {
    memory.progress = None;
    memory.is_given_up = false;
    state.report.take_if(|_| !state.is_undone);
    let Some(newest) = state.revisions.last_mut() else { return };
    newest.has_failed = false;
    let Summary { wanted, updated, .. } = memory.summary;
    if wanted > 0 && updated == wanted && !std::mem::replace(&mut newest.is_good, true) {
        plan.tell("RolledOut", format!("Revision {} is available", newest.number));
    }
}

fn is_stalled(inputs: &Inputs, state: &mut Rollout, memory: &mut Memory, plan: &mut Plan) -> bool {
    let Some(newest) = state.revisions.last_mut() else { return false };
    let reached = (newest.number, newest.has_images, memory.summary.updated_available);
    let since = match memory.progress {
        Some((furthest, since)) if reached <= furthest => since,
        before => {
            // It moves again, as when a link has come back, and may yet fail in a way that calls for an undo.
            if before.is_some() && std::mem::take(&mut newest.has_failed) {
                memory.is_given_up = false;
                state.report = None;
            }
            memory.progress.insert((reached, inputs.now.at)).1
        }
    };
    let has_ended = |uid| inputs.seen.get(uid).is_some_and(|it| it.status.is_terminal() && !it.was_ended_by_node());
    let is_hopeless = state.pods.iter().any(|pod| pod.hash == newest.template.hash && has_ended(&pod.uid));
    let deadline = since + inputs.workload.deadline;
    let is_stalled = memory.is_given_up || is_hopeless || inputs.now.at >= deadline;
    if !is_stalled {
        plan.wake_at(deadline);
    }
    is_stalled
}

/// Reports the failure of a revision that has never been good. Returns whether the last good one is wanted again.
fn fail(inputs: &Inputs, state: &mut Rollout, plan: &mut Plan) -> bool {
    let Some(newest) = state.revisions.last().filter(|newest| !newest.is_good && !newest.has_failed) else {
        return false;
    };
    let failed = format!("revision {} failed: {}", newest.number, inputs.trouble);
    let is_replacing = inputs.workload.ordinals.is_some() && state.count(newest) > 0;
    let fallback = state.last_good().filter(|at| !state.revisions[*at].template.runs_once);
    let mut undo = None;
    let report = match fallback.map(|at| (at, &state.revisions[at])) {
        None => failed,
        Some((_, good)) if state.count(good) > 0 && !is_replacing => {
            format!("{failed}; revision {} serves on", good.number)
        }
        Some((at, good)) if state.revisions[at + 1..].iter().any(|it| it.has_run && it.template.writes_data) => {
            format!(
                "{failed}; it is not undone, since it could write to its data and may have migrated it: \
                 `coracle rollout undo {}` brings revision {} back",
                inputs.owner.key.argument(),
                good.number
            )
        }
        Some((at, good)) => {
            undo = Some(at);
            format!("{failed}; rolled back to revision {}", good.number)
        }
    };
    state.revisions.last_mut().into_iter().for_each(|newest| newest.has_failed = true);
    if let Some(at) = undo {
        state.promote(at);
        state.is_undone = true;
        state.revisions.last_mut().into_iter().for_each(|good| good.has_images = true);
    }
    plan.warn(if undo.is_some() { "RolledBack" } else { "ProgressDeadlineExceeded" }, report.clone());
    state.report = Some(report);
    undo.is_some()
}
