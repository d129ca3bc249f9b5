//! `apply` and `delete`. Each checks everything, and then makes one change.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use coracle_kubelet::sources::MANIFEST;
use coracle_kubelet::spec::PodExt;
use jiff::Timestamp;
use serde_json::Value;

use super::Engine;
use crate::api::{Change, Claims, Prune, Verb};
use crate::control::Now;
use crate::key::{Key, Kind};
use crate::spec::{Object, ServiceType, Spec, Strategy, labels_of, parse_selector};
use crate::store::{Edit, Origin, Record, State};
use crate::{host, json};

fn group_of(record: &Record) -> Option<&String> {
    if let Origin::Applied { group } = &record.origin { Some(group) } else { None }
}

fn is_telling(key: &Key) -> bool {
    key.kind >= Kind::Service
}

/// Whether it is in no successor's way, and so can serve on until the new version is ready.
fn can_stay_a_while(record: &Record) -> bool {
    match &*record.spec {
        Spec::Workload(it) => !it.template.writes_data && it.template.can_run_beside(&it.template),
        Spec::Service(it) => {
            it.kind != ServiceType::LoadBalancer
                && it.cluster_ips.is_empty()
                && it.ports.iter().all(|port| port.node_port == 0)
        }
        _ => matches!(record.key.kind, Kind::ConfigMap | Kind::Secret),
    }
}

impl Engine {
    pub(super) fn apply(
        &mut self,
        objects: Vec<Value>,
        prune: Option<Prune>,
        waits: bool,
        dry_run: bool,
    ) -> Result<Vec<Change>> {
        let mut by_key = BTreeMap::new();
        for object in objects {
            let object = Object::parse(object)?;
            by_key.insert(object.key.clone(), object);
        }
        let groups = self.groups_of(&by_key);
        let group = groups.first().cloned().unwrap_or_else(|| json::letters(fastrand::u128(..), 10));
        let is_application = by_key.keys().any(is_telling);
        let mut edit = Edit::default();
        for (key, object) in &by_key {
            let old = self.store.get(key);
            if let Some((old, file)) = old.and_then(|old| Some((old, old.origin.file()?))) {
                ensure!(old.manifest == object.manifest, "{key} comes from {file}: edit that file, or remove it first");
            }
            let is_foreign = old.and_then(group_of).is_some_and(|own| !groups.contains(own) && is_application);
            let kept = old.map(|old| if is_foreign { Origin::Shared } else { old.origin.clone() });
            let kept = kept.filter(|origin| *origin != Origin::Kept);
            edit.put(&self.store, object, kept.unwrap_or(Origin::Applied { group: group.clone() }), Timestamp::now())?;
        }
        if let Some(prune) = prune {
            let selector = if let Prune::Selected(typed) = &prune { Some(parse_selector(typed)?) } else { None };
            let namespaces: BTreeSet<_> = by_key.keys().map(|key| key.namespace.as_str()).chain([""]).collect();
            let is_dropped = |record: &&Record| match (group_of(record), &selector) {
                // Other applications may live in a namespace, and a kept claim needs its volume.
                _ if matches!(record.key.kind, Kind::Namespace | Kind::PersistentVolume) => false,
                (Some(_), Some(selector)) => {
                    namespaces.contains(&*record.key.namespace)
                        && selector.matches(&labels_of(&record.manifest.value()["metadata"]["labels"]))
                }
                (Some(group), None) => groups.contains(group),
                (None, _) => false,
            };
            for record in self.store.all().filter(|record| !by_key.contains_key(&record.key)).filter(is_dropped) {
                if waits && can_stay_a_while(record) {
                    edit.changes.push(Change::new(record.key.clone(), Verb::Outdated));
                } else {
                    self.drop_object(&mut edit, record, Verb::Pruned);
                }
            }
        }
        edit.allocate(&self.store, &self.settings.service_ranges, &host::listens_on)?;
        if dry_run {
            for change in &mut edit.changes {
                change.before = self.store.get(&change.key).map(|record| record.manifest.value()).unwrap_or_default();
                change.after = by_key.get(&change.key).map(|object| object.manifest.value()).unwrap_or_default();
            }
        } else {
            self.commit(&edit)?;
            by_key.keys().for_each(|key| self.begin_afresh(key));
            self.retry_files();
        }
        Ok(edit.changes)
    }

    /// The earlier applications that these objects continue. Two of them may share a ConfigMap or an account, so only
    /// workloads and Services tell, where there are any.
    fn groups_of(&self, objects: &BTreeMap<Key, Object>) -> BTreeSet<String> {
        let has_telling = objects.keys().any(is_telling);
        let known = objects.keys().filter(|key| is_telling(key) || !has_telling).filter_map(|key| self.store.get(key));
        let mut groups: BTreeSet<_> = known.filter_map(group_of).cloned().collect();
        if !has_telling && !groups.is_empty() {
            for group in self.store.all().filter(|record| is_telling(&record.key)).filter_map(group_of) {
                groups.remove(group);
            }
        }
        groups
    }

    pub(super) fn delete(&mut self, keys: Vec<Key>, claims: Claims, dry_run: bool) -> Result<Vec<Change>> {
        let named = BTreeSet::from_iter(keys);
        let namespaces: Vec<_> = named.iter().filter(|key| key.kind == Kind::Namespace).map(|key| &key.name).collect();
        let is_doomed = |record: &&Record| {
            let is_own_claim =
                matches!(&record.origin, Origin::Owned { by } if by.kind == Kind::StatefulSet && named.contains(by));
            named.contains(&record.key) || namespaces.contains(&&record.key.namespace) || is_own_claim
        };
        let mut edit = Edit::default();
        // Workloads come first, so that it is known which claims lose their pods.
        for record in self.store.all().rev().filter(is_doomed) {
            let key = &record.key;
            if let Some(file) = record.origin.file() {
                bail!("{key} comes from {file}: remove it there");
            }
            let takes_data = claims == Claims::All || (claims == Claims::Named && named.contains(key));
            if key.kind == Kind::PersistentVolumeClaim && takes_data {
                self.check_unused(record, &edit)?;
                edit.delete_claim(record);
            } else {
                edit.delete(&self.store, record, Verb::Deleted);
            }
        }
        for key in named.iter().filter(|key| self.store.get(key).is_none()) {
            let is_found = match key.kind {
                Kind::Pod => self.replace_pod(key, &mut edit)?,
                Kind::Namespace => edit.changes.iter().any(|change| change.key.namespace == key.name),
                _ => false,
            };
            edit.changes.push(Change::new(key.clone(), if is_found { Verb::Deleted } else { Verb::NotFound }));
        }
        if !dry_run {
            self.commit(&edit)?;
            self.retry_files();
        }
        Ok(edit.changes)
    }

    fn check_unused(&self, claim: &Record, edit: &Edit) -> Result<()> {
        let key = &claim.key;
        let is_deleted = |workload: &Key| edit.records.get(workload).is_some_and(Option::is_none);
        let mut staying =
            self.users_of(key).filter(|it| !it.is_leaving && !self.draining.contains_key(&it.pod.pod_uid()));
        if let Some(user) = staying.find(|user| !user.workload.as_ref().is_some_and(is_deleted)) {
            bail!("{key} is in use by pod {}: delete its workload, or scale that to 0, first", user.pod.name());
        }
        Ok(())
    }

    /// Deletes one pod of a workload, which gets a successor. Returns whether there was such a pod.
    fn replace_pod(&self, key: &Key, edit: &mut Edit) -> Result<bool> {
        let static_name = format!("{}-{}", key.name, self.handles.config.node_name);
        let mut found =
            [&key.name, &static_name].into_iter().filter_map(|name| self.handles.pods.find(&key.namespace, name));
        let Some(entry) = found.next() else { return Ok(false) };
        let Some(owner) = crate::pods::workload_of(&entry.pod) else {
            bail!("{key} comes from {}: remove it there", entry.pod.annotation(MANIFEST).unwrap_or("a manifest"));
        };
        let edited = edit.records.get(&owner).cloned();
        let Some(mut record) = edited.unwrap_or_else(|| self.store.get(&owner).cloned()) else { return Ok(true) };
        let before = record.clone();
        match (&mut record.state, &*before.spec) {
            (State::Rollout(rollout), Spec::Workload(workload)) => {
                let gone = rollout.pods.extract_if(.., |pod| pod.name == key.name).next();
                // Its successor is of its own revision, so that this cannot hand a working version over to a failed one.
                if let Some(gone) =
                    gone.filter(|_| !matches!(workload.strategy, Strategy::OnDelete | Strategy::Recreate))
                {
                    rollout.pods.push(before.owner().replica(
                        &mut rollout.serial,
                        &gone.hash,
                        gone.ordinal,
                        Now::read(),
                    ));
                }
            }
            (State::Job(run), _) => run.pods.retain(|pod| pod.name != key.name),
            _ => {}
        }
        edit.set(record);
        Ok(true)
    }
}
