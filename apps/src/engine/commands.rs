//! Answers the commands. `scale` and `rollout` change a workload's state and leave its manifest alone.

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::Engine;
use super::handle::Reply;
use crate::api::{Change, Request, Verb};
use crate::control::Rollout;
use crate::key::{Key, Kind};
use crate::spec::{MOST_REPLICAS, Spec};
use crate::store::{Edit, State};

impl Engine {
    pub(super) fn command(&mut self, request: Request, reply: Reply<String>) {
        // The answer is to reflect all that has happened so far.
        self.round();
        let changes = match request {
            Request::Apply { objects, prune, waits, dry_run } => self.apply(objects, prune, waits, dry_run),
            Request::Delete { keys, claims, dry_run } => self.delete(keys, claims, dry_run),
            Request::Scale { key, replicas } => self.edit_rollout(&key, Verb::Scaled, &|rollout| {
                ensure!(!matches!(key.kind, Kind::DaemonSet | Kind::Pod), "it always has one pod");
                ensure!(replicas <= MOST_REPLICAS, "{replicas} is past the limit of {MOST_REPLICAS} replicas");
                rollout.replicas = replicas;
                Ok(())
            }),
            Request::Undo { key, revision } => self.edit_rollout(&key, Verb::RolledBack, &|it| it.undo(revision)),
            Request::Restart { key } => self.edit_rollout(&key, Verb::Restarted, &|it| it.restart(Timestamp::now())),
            Request::Progress { keys, give_up } => return self.answer_progress(&keys, give_up, reply),
            Request::Get { kind, namespace, name } => {
                let objects = self.list(kind, namespace.as_deref(), name.as_deref());
                return drop(reply.send(Ok(serde_json::Value::from(objects).to_string())));
            }
            Request::History { key } => {
                return drop(reply.send(self.history(&key).and_then(|all| Ok(serde_json::to_string(&all)?))));
            }
            Request::Changes { .. } => return drop(reply.send(Ok(self.version.borrow().to_string()))),
        };
        let _ = reply.send(changes.and_then(|changes| Ok(serde_json::to_string(&changes)?)));
    }

    fn edit_rollout(
        &mut self,
        key: &Key,
        verb: Verb,
        change: &dyn Fn(&mut Rollout) -> Result<()>,
    ) -> Result<Vec<Change>> {
        let mut record = self.store.get(key).with_context(|| format!("{key} is not found"))?.clone();
        let (State::Rollout(rollout), Spec::Workload(workload)) = (&mut record.state, &*record.spec) else {
            bail!("{key} is not a Deployment, a StatefulSet or a DaemonSet");
        };
        if verb != Verb::Scaled {
            ensure!(key.kind != Kind::ReplicaSet, "{key} has no rollouts; delete its pods, or write a Deployment");
            ensure!(!workload.paused, "{key} is paused; apply it without `paused` first");
        }
        change(rollout).with_context(|| key.to_string())?;
        self.commit(&Edit::of(record))?;
        self.begin_afresh(key);
        Ok(vec![Change::new(key.clone(), verb)])
    }
}
