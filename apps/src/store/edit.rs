//! What applying and deleting objects does to their records. Nothing changes until the edit is committed.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::{Binding, Grant, Origin, Record, State, Store};
use crate::api::{Change, Verb};
use crate::control::cron::CronRun;
use crate::json::{self, text};
use crate::key::{Key, Kind};
use crate::spec::{Object, Spec};

#[derive(Default)]
pub struct Edit {
    /// Those that change. None for one that goes.
    pub records: BTreeMap<Key, Option<Record>>,
    /// What to tell of each object that was named.
    pub changes: Vec<Change>,
}

fn new_uid() -> String {
    json::uid(fastrand::u128(..))
}

impl Edit {
    pub fn of(record: Record) -> Self {
        let mut edit = Self::default();
        edit.set(record);
        edit
    }

    pub fn set(&mut self, record: Record) {
        self.records.insert(record.key.clone(), Some(record));
    }

    pub fn put(&mut self, store: &Store, object: &Object, origin: Origin, now: Timestamp) -> Result<()> {
        let key = &object.key;
        let old = store.get(key);
        ensure!(!old.and_then(Record::binding).is_some_and(|it| it.is_deleted), "{key} is still being deleted");
        if let Some(field) = old.and_then(|old| moved_data(store, old, object)) {
            bail!("{key}: {field} cannot change, since its pods would lose their data; delete the object first");
        }
        if let Some(field) = old.and_then(|old| immutable_field(old, object)) {
            bail!("{key}: {field} cannot change; delete the object first");
        }
        let is_edited = old.is_none_or(|old| old.manifest != object.manifest);
        let is_new_job = match (old.map(|old| &*old.spec), &*object.spec) {
            (Some(Spec::Job(before)), Spec::Job(after)) => before.template.hash != after.template.hash,
            _ => false,
        };
        let continued = old.filter(|_| !is_new_job);
        let mut state = continued.map(|old| old.state.clone()).unwrap_or_default();
        // As with kubectl, a number that a manifest drops goes back to its default, and one from `scale` stays.
        if let (State::Rollout(rollout), Some(Spec::Workload(before))) = (&mut state, old.map(|old| &*old.spec))
            && before.replicas.is_some()
        {
            rollout.replicas = 1;
        }
        let record = Record {
            key: key.clone(),
            manifest: object.manifest.clone(),
            origin,
            uid: continued.map_or_else(new_uid, |old| old.uid.clone()),
            created: continued.map_or(now, |old| old.created),
            generation: old.map_or(0, |old| old.generation) + u64::from(is_edited),
            state: next_state(state, object, now),
            spec: object.spec.clone(),
        };
        let verb = match old {
            None => Verb::Created,
            Some(old) if is_edited || old.state != record.state => Verb::Configured,
            Some(_) => Verb::Unchanged,
        };
        self.changes.push(Change::new(key.clone(), verb));
        if verb != Verb::Unchanged || old.is_some_and(|old| old.origin != record.origin) {
            self.set(record);
        }
        Ok(())
    }

    /// A claim stays. A CronJob takes its Jobs along.
    pub fn delete(&mut self, store: &Store, record: &Record, verb: Verb) {
        let key = &record.key;
        if key.kind == Kind::PersistentVolumeClaim {
            if !matches!(record.origin, Origin::Owned { .. } | Origin::Kept) {
                self.set(Record { origin: Origin::Kept, ..record.clone() });
            }
            return self.changes.push(Change::new(key.clone(), Verb::Kept));
        }
        let jobs = store.of_kind(Kind::Job).filter(|job| key.kind == Kind::CronJob && job.is_owned_by(key));
        self.records.extend(jobs.chain([record]).map(|gone| (gone.key.clone(), None)));
        self.changes.push(Change::new(key.clone(), verb));
    }

    pub fn delete_claim(&mut self, record: &Record) {
        let binding = Binding { is_deleted: true, ..record.binding().cloned().unwrap_or_default() };
        self.set(record.with_state(State::Claim(binding)));
        self.changes.push(Change::new(record.key.clone(), Verb::Deleted));
    }
}

/// The field whose edit would give pods other storage than they have.
fn moved_data(store: &Store, old: &Record, object: &Object) -> Option<&'static str> {
    match (&*old.spec, &*object.spec) {
        (Spec::Workload(before), Spec::Workload(after)) => {
            let is_dropped = |name| !after.template.own_claims.contains(name);
            before.template.own_claims.iter().any(is_dropped).then_some("a name in spec.volumeClaimTemplates")
        }
        (Spec::Volume(before), Spec::Volume(after)) if before.path != after.path => store
            .of_kind(Kind::PersistentVolumeClaim)
            .any(|it| it.volume() == Some(&old.key.name))
            .then_some("its path"),
        _ => None,
    }
}

/// The field whose edit a cluster refuses. With another selector, a Service would lose the old pods before the new work.
fn immutable_field(old: &Record, object: &Object) -> Option<&'static str> {
    if old.manifest == object.manifest {
        return None;
    }
    let before = old.manifest.value();
    let after = object.manifest.value();
    if matches!(*object.spec, Spec::Workload(_)) {
        return (before["spec"]["selector"] != after["spec"]["selector"]).then_some("spec.selector");
    }
    let is_edited = ["immutable", "data", "binaryData", "stringData"].iter().any(|field| before[field] != after[field]);
    (before["immutable"] == true && is_edited).then_some("what is marked immutable")
}

fn next_state(state: State, object: &Object, now: Timestamp) -> State {
    match (&*object.spec, state) {
        (Spec::Workload(workload), state) => {
            let mut rollout = if let State::Rollout(rollout) = state { rollout } else { <_>::default() };
            let manifest = object.manifest.value();
            rollout.apply(workload, text(&manifest["metadata"]["annotations"]["kubernetes.io/change-cause"]), now);
            State::Rollout(rollout)
        }
        (Spec::Service(_), State::Service(mut allocation)) => {
            allocation.balancer_ports.retain(|_, grant| *grant != Grant::Denied);
            State::Service(allocation)
        }
        (Spec::Service(_), State::None) => State::Service(<_>::default()),
        (Spec::Job(_), State::None) => State::Job(<_>::default()),
        (Spec::CronJob(_), State::None) => State::Cron(CronRun { handled: now, ..CronRun::default() }),
        (Spec::Claim(_), State::None) => State::Claim(<_>::default()),
        (_, state) => state,
    }
}
