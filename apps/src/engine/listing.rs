//! `get` and `rollout history`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use coracle_kubelet::spec::PodExt;
use serde_json::{Value, json};

use super::Engine;
use crate::api::Revision;
use crate::key::{Key, Kind};
use crate::spec::Spec;
use crate::store::{Record, State};
use crate::view::{self, Live};

impl Engine {
    /// The stored objects of a kind, and those that a cluster's controllers would have made.
    pub(super) fn list(&self, kind: Kind, namespace: Option<&str>, name: Option<&str>) -> Vec<Value> {
        let is_nearby =
            |record: &&Record| !kind.is_namespaced() || namespace.is_none_or(|it| it == record.key.namespace);
        let is_expired = |record: &&Record| matches!(&record.state, State::Job(run) if run.is_expired);
        let stored = self.store.of_kind(kind).filter(is_nearby).filter(|record| !is_expired(record));
        let stored = stored.filter(|record| name.is_none_or(|name| name == record.key.name));
        let mut all: Vec<_> =
            stored.flat_map(|record| self.show(record, &|live| vec![view::object(record, live)])).collect();
        match kind {
            Kind::ReplicaSet => {
                let deployments = self.store.of_kind(Kind::Deployment).filter(is_nearby);
                all.extend(deployments.flat_map(|record| self.show(record, &|live| view::replica_sets(record, live))));
            }
            Kind::Endpoints => {
                all.extend(self.store.of_kind(Kind::Service).filter(is_nearby).filter_map(|it| self.endpoints(it)))
            }
            Kind::Namespace => all.extend(self.implied_namespaces()),
            _ => {}
        }
        all.retain(|object| name.is_none_or(|name| object["metadata"]["name"] == name));
        all
    }

    fn show(&self, record: &Record, view: &dyn Fn(&Live) -> Vec<Value>) -> Vec<Value> {
        let is_ready = |uid| self.sightings.get(uid).is_some_and(|sighting| sighting.seen.ready_since.is_some());
        view(&Live {
            store: &self.store,
            summary: self.running.get(&record.key).map(|running| running.rollout.summary).unwrap_or_default(),
            ready: &|hash| record.pods().iter().filter(|pod| pod.hash == hash && is_ready(&pod.uid)).count(),
            node_ips: &self.facts().ips,
        })
    }

    fn endpoints(&self, record: &Record) -> Option<Value> {
        let Spec::Service(service) = &*record.spec else { return None };
        let subsets = self.backends(record, service).into_iter().map(|backend| {
            let list = if backend.state.ready { "addresses" } else { "notReadyAddresses" };
            let addresses: Vec<_> = backend.addresses.iter().map(|address| json!({"ip": address})).collect();
            let ports: Vec<_> =
                backend.ports.iter().map(|port| json!({"name": port.name, "port": port.port})).collect();
            json!({list: addresses, "ports": ports})
        });
        let mut metadata = record.manifest.value()["metadata"].take();
        metadata["creationTimestamp"] = json!(record.created);
        let object = json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets.collect::<Value>()});
        (!service.selector.is_empty()).then_some(object)
    }

    /// A namespace needs no manifest here.
    fn implied_namespaces(&self) -> Vec<Value> {
        let mut names: BTreeSet<_> = self.store.all().map(|record| record.key.namespace.clone()).collect();
        names.extend(self.handles.pods.list().iter().map(|entry| entry.pod.namespace().to_owned()));
        names.insert("default".to_owned());
        names.retain(|name| !name.is_empty() && self.store.get(&Key::new(Kind::Namespace, "", name)).is_none());
        let object = |name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}, "status": {"phase": "Active"}});
        names.into_iter().map(object).collect()
    }

    pub(super) fn history(&self, key: &Key) -> Result<Vec<Revision>> {
        let record = self.store.get(key).with_context(|| format!("{key} is not found"))?;
        let entry = |number, status: &str, cause: &str, template: &crate::spec::Template| Revision {
            number,
            status: status.to_owned(),
            images: template.images.clone(),
            cause: cause.to_owned(),
            template: template.pod.value(),
            logs: self.kept_logs(record, &template.hash),
        };
        let rollout = match (&record.state, &*record.spec) {
            (State::Rollout(rollout), _) => rollout,
            (State::Job(run), Spec::Job(job)) => {
                let status =
                    run.end.as_ref().map_or("running", |end| if end.failure.is_some() { "failed" } else { "complete" });
                return Ok(vec![entry(1, status, "", &job.template)]);
            }
            _ => bail!("{key} has no revisions"),
        };
        let entries = rollout.revisions.iter().enumerate().map(|(at, revision)| {
            let is_wanted = at + 1 == rollout.revisions.len();
            let status = match () {
                _ if revision.has_failed => "failed",
                _ if is_wanted && revision.is_good => "current",
                _ if is_wanted => "rolling out",
                _ if rollout.count(revision) > 0 => "serving",
                _ => "superseded",
            };
            entry(revision.number, status, &revision.cause, &revision.template)
        });
        Ok(entries.collect())
    }
}
