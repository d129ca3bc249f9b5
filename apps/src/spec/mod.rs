//! Reads one object of a manifest as the API server would: decode, default, validate.

mod batch;
mod checker;
mod schedule;
mod selector;
mod service;
mod storage;
mod template;
#[cfg(test)]
pub(crate) mod tests;
mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;

use coracle_kubelet::sources::manifest::{Remarks, Rules, decode_object, identity};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::batch::{Concurrency, CronJob, FailureAction, Job};
pub use self::checker::{check_applied, check_in_folder};
pub use self::selector::{labels_of, parse_selector, selector_of};
pub(crate) use self::service::{Service, ServiceType, protocol};
pub(crate) use self::storage::{Claim, Volume};
pub(crate) use self::template::Template;
pub(crate) use self::workload::{MOST_REPLICAS, Strategy, Workload};
use crate::json::{Json, text};
use crate::key::{Key, Kind};

/// What the node acts on. The rest of an object stays in its manifest.
#[derive(Debug, Default)]
pub(crate) enum Spec {
    Workload(Box<Workload>),
    Job(Box<Job>),
    CronJob(Box<CronJob>),
    Service(Box<Service>),
    Claim(Box<Claim>),
    Volume(Box<Volume>),
    #[default]
    Plain,
}

#[derive(Clone)]
pub(crate) struct Object {
    pub key: Key,
    /// Without what does not count, so that equal objects have equal text.
    pub manifest: Json,
    pub spec: Arc<Spec>,
}

/// The key of an object whose kind a box keeps.
pub fn key_of(object: &Value) -> Option<Key> {
    let namespace = Some(text(&object["metadata"]["namespace"])).filter(|name| !name.is_empty());
    let name = object["metadata"]["name"].as_str()?;
    Some(Key::new(Kind::named(text(&object["kind"]))?, namespace.unwrap_or("default"), name))
}

impl Object {
    /// The error lists the faults.
    pub fn parse(object: Value) -> anyhow::Result<Self> {
        let mut rules = Rules::default();
        let title = key_of(&object).map_or_else(|| "an object".to_owned(), |key| key.to_string());
        let read = Self::read(object, &mut rules).filter(|_| rules.faults.is_empty());
        let faults: Vec<_> = rules.faults.iter().map(|(field, text)| format!("{field}: {text}")).collect();
        read.ok_or_else(|| anyhow::anyhow!("{title}: {}", faults.join("; ")))
    }

    /// Gives as much as can be read. It is to be used only if `rules` has no fault, or if it was accepted once.
    pub fn read(mut object: Value, rules: &mut Rules) -> Option<Self> {
        drop_nulls(&mut object);
        let written = object.as_object_mut()?.remove("metadata").unwrap_or_default();
        let metadata: ObjectMeta = decode(written, "metadata", rules)?;
        rules.faults.extend(identity(&ObjectMeta { uid: None, ..metadata.clone() }));
        let ObjectMeta { name, namespace, labels, mut annotations, .. } = metadata;
        annotations.iter_mut().for_each(|all| drop(all.remove("kubectl.kubernetes.io/last-applied-configuration")));
        let filled = |map: Option<BTreeMap<String, String>>| map.filter(|map| !map.is_empty());
        let labels = filled(labels);
        let annotations = filled(annotations);
        object["metadata"] = serde_json::json!(ObjectMeta { name, namespace, labels, annotations, ..<_>::default() });
        let key = key_of(&object)?;
        object["metadata"]["namespace"] =
            if key.namespace.is_empty() { Value::Null } else { key.namespace.as_str().into() };
        object["status"] = Value::Null;
        drop_nulls(&mut object);
        if key.kind.is_only_accepted() {
            // A role's name may hold a colon, and becomes a part of no path.
            rules.faults.retain(|(field, _)| field != "metadata.name" || key.kind == Kind::Namespace);
        }
        let spec = read_spec(&key, &object, rules)?;
        Some(Self { key, manifest: Json::of(&object), spec: Arc::new(spec) })
    }
}

fn read_spec(key: &Key, object: &Value, rules: &mut Rules) -> Option<Spec> {
    let spec = object["spec"].clone();
    if !spec.is_object() && !spec.is_null() {
        rules.require(false, "", "spec", "must be a map");
        return None;
    }
    if key.kind >= Kind::Service || matches!(key.kind, Kind::PersistentVolumeClaim | Kind::NetworkPolicy) {
        let fields = object.as_object()?.keys();
        let unknown = fields.filter(|field| !["apiVersion", "kind", "metadata", "spec"].contains(&field.as_str()));
        unknown.for_each(|field| warn(rules, field, "is not a known field, and is ignored"));
    }
    Some(match key.kind {
        Kind::Pod => Spec::Workload(Workload::of_pod(spec, rules)?.into()),
        Kind::ReplicaSet | Kind::Deployment | Kind::StatefulSet | Kind::DaemonSet => {
            Spec::Workload(Workload::read(key, spec, rules)?.into())
        }
        Kind::Job => {
            rules.require(key.name.len() <= 63, "metadata", "name", "must be at most 63 characters");
            Spec::Job(within("spec", rules, &mut |rules| Job::read(spec.clone(), rules))?.into())
        }
        Kind::CronJob => Spec::CronJob(CronJob::read(key, spec, rules)?.into()),
        Kind::Service => Spec::Service(Service::read(key, spec, rules)?.into()),
        Kind::PersistentVolumeClaim => Spec::Claim(Claim::read(spec, "spec", rules)?.into()),
        Kind::PersistentVolume => Spec::Volume(Volume::read(object, rules)?.into()),
        Kind::ConfigMap => decode_object::<ConfigMap>(object.clone(), rules).map(|_| Spec::Plain)?,
        Kind::Secret => decode_object::<Secret>(object.clone(), rules).map(|_| Spec::Plain)?,
        Kind::NetworkPolicy => {
            selector::check_policy(object, rules);
            Spec::Plain
        }
        Kind::Namespace => {
            rules.label(&key.name, "metadata", "name");
            Spec::Plain
        }
        _ => Spec::Plain,
    })
}

/// A null field is an absent one, except in a map of texts, where it is an empty text.
fn drop_nulls(value: &mut Value) {
    const TEXT_MAPS: [&str; 6] = ["data", "stringData", "binaryData", "labels", "annotations", "matchLabels"];
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (name, field) in fields {
                match field.as_object_mut().filter(|_| TEXT_MAPS.contains(&name.as_str())) {
                    Some(texts) => texts.values_mut().filter(|text| text.is_null()).for_each(|text| *text = "".into()),
                    None => drop_nulls(field),
                }
            }
        }
        _ => {}
    }
}

/// Runs `read`, whose remarks name fields from `at` downwards.
fn within<T>(at: &str, rules: &mut Rules, read: &mut dyn FnMut(&mut Rules) -> T) -> T {
    let mut inner = Rules::default();
    let value = read(&mut inner);
    add_remarks(at, inner, rules);
    value
}

fn add_remarks(at: &str, inner: Rules, rules: &mut Rules) {
    let placed = |remarks: Remarks| {
        remarks.into_iter().map(|(field, text)| (format!("{at}.{field}").trim_matches('.').to_owned(), text))
    };
    rules.faults.extend(placed(inner.faults));
    rules.warnings.extend(placed(inner.warnings));
}

fn decode<T: DeserializeOwned>(value: Value, at: &str, rules: &mut Rules) -> Option<T> {
    let mut inner = Rules::default();
    let value = decode_object(if value.is_null() { Value::Object(<_>::default()) } else { value }, &mut inner);
    add_remarks(at, inner, rules);
    value
}

fn warn(rules: &mut Rules, field: &str, text: &str) {
    rules.warnings.push((field.to_owned(), text.to_owned()));
}
