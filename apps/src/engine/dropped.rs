//! ConfigMaps and Secrets that have left their manifest. Each stays for as long as an old version may need it.

use super::Engine;
use crate::api::Verb;
use crate::key::{Key, Kind};
use crate::spec::Spec;
use crate::store::{Edit, Origin, Record, State};

impl Engine {
    /// Deletes an object that a file or a chart no longer holds.
    pub(super) fn drop_object(&self, edit: &mut Edit, record: &Record, verb: Verb) {
        edit.delete(&self.store, record, verb);
        // Which versions are old is known only once all of the change is in force.
        if matches!(record.key.kind, Kind::ConfigMap | Kind::Secret) && self.is_named(&record.key, true) {
            edit.set(Record { origin: Origin::Kept, ..record.clone() });
        }
    }

    pub(super) fn clear_dropped(&mut self) {
        let all = self.store.of_kind(Kind::ConfigMap).chain(self.store.of_kind(Kind::Secret));
        let unused = all.filter(|record| record.origin == Origin::Kept && !self.is_named(&record.key, false));
        let keys: Vec<_> = unused.map(|record| record.key.clone()).collect();
        if !keys.is_empty() {
            self.save(Edit { records: keys.iter().map(|key| (key.clone(), None)).collect(), ..Edit::default() });
            keys.iter().for_each(|key| self.changed(key));
        }
    }

    /// Whether the name is anywhere in a revision that runs or may come back. A match by chance only keeps it longer.
    fn is_named(&self, key: &Key, with_current: bool) -> bool {
        let quoted = format!("\"{}\"", key.name);
        self.store.all().filter(|record| record.key.namespace == key.namespace).any(|record| {
            let (State::Rollout(rollout), Spec::Workload(workload)) = (&record.state, &*record.spec) else {
                return false;
            };
            let mut needed = rollout.in_use().filter(|it| with_current || it.source != workload.template.hash);
            needed.any(|revision| revision.template.pod.text().contains(&quoted))
        })
    }
}
