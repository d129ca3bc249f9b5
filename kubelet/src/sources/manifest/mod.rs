//! Reads manifests as the API server would: decode, default, validate.

mod defaults;
mod template;
#[cfg(test)]
mod tests;
mod validate;
mod validate_container;

use std::collections::HashSet;
use std::fmt;

use coracle_base::yaml;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::template::{decode_object, read_pod};
pub use self::validate::{Remarks, Rules, identity};
use super::Source;
use super::applications::{Checker, Taker};
use super::refusals::MOST_FAULTS;
use crate::spec::{HASH, MANIFEST_HASH, MIRROR, PodExt, SOURCE};

#[derive(Clone)]
pub struct Reader {
    pub node: String,
    /// There is no API server, so manifests may hold the ConfigMaps and Secrets of their pods.
    pub standalone: bool,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub pods: Vec<Pod>,
    pub config_maps: Vec<ConfigMap>,
    pub secrets: Vec<Secret>,
}

/// The good objects of one manifest, and what is wrong with the rest.
#[derive(Default)]
pub struct Reading {
    pub contents: Contents,
    /// Those that a [`Checker`] has taken.
    pub objects: Vec<Value>,
    /// It holds nothing that can be used, and its warnings are its faults.
    pub is_useless: bool,
    pub faults: Vec<Remark>,
    pub warnings: Vec<Remark>,
}

#[derive(Debug)]
pub struct Remark {
    document: usize,
    line: Option<u64>,
    field: String,
    text: String,
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field.escape_debug())?;
        }
        f.write_str(&self.text)
    }
}

/// Where an object is in its file.
#[derive(Clone)]
struct Place {
    document: usize,
    prefix: String,
}

impl Place {
    fn remark(&self, field: &str, text: impl Into<String>) -> Remark {
        Remark { document: self.document, line: None, field: format!("{}{field}", self.prefix), text: text.into() }
    }
}

impl Reader {
    pub fn read(&self, bytes: &[u8], source: Source) -> Reading {
        self.read_with(bytes, source, None)
    }

    pub fn read_with(&self, bytes: &[u8], source: Source, checker: Option<Checker>) -> Reading {
        let documents = match yaml::parse(bytes) {
            Ok(documents) if documents.is_empty() && is_commented_out(bytes) => return Reading::default(),
            Ok(documents) if documents.is_empty() => return Reading::failed(&anyhow::anyhow!("it is empty")),
            Ok(documents) => documents,
            Err(error) => return Reading::failed(&error),
        };
        let mut reading = Reading::default();
        for (document, object) in documents.iter().enumerate() {
            let place = Place { document, prefix: String::new() };
            self.take(object.clone().into_value(), None, &place, (source, checker), &mut reading);
        }
        let Contents { pods, config_maps, secrets } = &reading.contents;
        // A manifest with nothing to use is at fault for what would otherwise be passed over.
        let is_empty = pods.is_empty() && config_maps.is_empty() && secrets.is_empty() && reading.objects.is_empty();
        if is_empty && reading.faults.is_empty() {
            reading.is_useless = true;
            reading.faults.append(&mut reading.warnings);
        }
        for (document, object) in documents.iter().enumerate() {
            let place = Place { document, prefix: String::new() };
            let repeated = object.repeated_keys().into_iter();
            reading
                .warnings
                .extend(repeated.map(|field| place.remark(&field, "is written more than once, and the last counts")));
        }
        for remark in reading.faults.iter_mut().chain(&mut reading.warnings) {
            remark.line = documents.get(remark.document).map(|object| object.line_of(&remark.field));
        }
        reading
    }

    /// `listed_as` is the kind that a list gives its items.
    fn take(
        &self,
        mut object: Value,
        listed_as: Option<&str>,
        place: &Place,
        how: (Source, Option<Checker>),
        reading: &mut Reading,
    ) {
        let (source, checker) = how;
        let Some(kind) = object["kind"].as_str().or(listed_as).map(str::to_owned) else {
            return reading.faults.push(place.remark("kind", "is missing"));
        };
        let known = ["Pod", "ConfigMap", "Secret", ""].contains(&kind.strip_suffix("List").unwrap_or(&kind));
        if let Some(checker) = checker.filter(|_| !(known && kind.ends_with("List"))) {
            if let Some(fields) = object.as_object_mut().filter(|_| listed_as.is_some()) {
                fields.entry("kind").or_insert(kind.as_str().into());
                fields.entry("apiVersion").or_insert("v1".into());
            }
            let verdict = checker(&object);
            reading.warnings.extend(verdict.warnings.iter().map(|(field, text)| place.remark(field, text)));
            reading.faults.extend(verdict.faults.iter().map(|(field, text)| place.remark(field, text)));
            match verdict.taker {
                Taker::Kubelet => {}
                Taker::Applications => return reading.objects.push(object),
                Taker::Nobody => return,
            }
        }
        if !known || kind.is_empty() {
            let text = match source {
                Source::Run => format!("`coracle run` runs only Pods; give a {kind:?} to `coracle apply`"),
                _ => format!("a node runs only Pods from here, and ignores {kind:?}"),
            };
            return reading.warnings.push(place.remark("kind", text));
        }
        if object["apiVersion"].as_str().or(listed_as.map(|_| "v1")) != Some("v1") {
            return reading.faults.push(place.remark("apiVersion", "must be v1"));
        }
        if let Some(item_kind) = kind.strip_suffix("List") {
            let items = match object["items"].take() {
                Value::Array(items) => items,
                Value::Null => Vec::new(),
                _ => return reading.faults.push(place.remark("items", "must be a list")),
            };
            for (at, item) in items.into_iter().enumerate() {
                let place = Place { prefix: format!("{}items[{at}].", place.prefix), ..*place };
                self.take(item, Some(item_kind).filter(|kind| !kind.is_empty()), &place, how, reading);
            }
        } else if kind == "Pod" {
            let pod = decode(object, place, reading).and_then(|pod| self.adopt(pod, place, source, reading));
            reading.contents.pods.extend(pod);
        } else if !self.standalone {
            reading.warnings.push(
                place.remark("kind", format!("a {kind} in a manifest is ignored on a node that has an API server")),
            );
        } else if kind == "Secret" {
            let secret =
                decode::<Secret>(object, place, reading).filter(|secret| is_named(&secret.metadata, place, reading));
            reading.contents.secrets.extend(secret);
        } else {
            let map = decode::<ConfigMap>(object, place, reading).filter(|map| is_named(&map.metadata, place, reading));
            reading.contents.config_maps.extend(map);
        }
    }

    /// Makes a manifest's pod this node's own.
    fn adopt(&self, mut pod: Pod, place: &Place, source: Source, reading: &mut Reading) -> Option<Pod> {
        pod.status = None;
        let written = serde_json::to_vec(&(&pod, &self.node, source.name())).unwrap_or_default();
        defaults::apply(&mut pod);
        if self.standalone {
            defaults::without_ephemeral_claims(&mut pod);
        }
        let named = is_named(&pod.metadata, place, reading);
        let (faults, warnings) = validate::check(&pod, self.standalone);
        reading.warnings.extend(warnings.iter().map(|(field, text)| place.remark(field, text)));
        reading.faults.extend(faults.iter().map(|(field, text)| place.remark(field, text)));
        if !named || !faults.is_empty() {
            return None;
        }
        let ObjectMeta { name, namespace, uid, labels, annotations, .. } = std::mem::take(&mut pod.metadata);
        let digest = hex::encode(&ring::digest::digest(&ring::digest::SHA256, &written).as_ref()[..16]);
        let mut annotations = annotations.unwrap_or_default();
        let uid = match uid.filter(|uid| !uid.is_empty()) {
            _ if source == Source::Run => format!("{:032x}", fastrand::u128(..)),
            Some(uid) => {
                annotations.insert(MANIFEST_HASH.to_owned(), digest);
                uid
            }
            None => digest,
        };
        let name = name.map(|name| if source == Source::Run { name } else { format!("{name}-{}", self.node) });
        annotations.remove(MIRROR);
        annotations.extend([(SOURCE.to_owned(), source.name().to_owned()), (HASH.to_owned(), uid.clone())]);
        let namespace = namespace.filter(|namespace| !namespace.is_empty()).or(Some("default".to_owned()));
        pod.metadata = ObjectMeta {
            name,
            namespace,
            uid: Some(uid),
            labels,
            annotations: Some(annotations),
            ..Default::default()
        };
        let spec = pod.spec.get_or_insert_default();
        spec.node_name = Some(self.node.clone());
        let stays =
            Toleration { operator: Some("Exists".into()), effect: Some("NoExecute".into()), ..Toleration::default() };
        if source == Source::File && !spec.tolerations.iter().flatten().any(|toleration| *toleration == stays) {
            spec.tolerations.get_or_insert_default().push(stays);
        }
        Some(pod)
    }
}

/// A file that is still being written may hold only its heading, so the comments must hold an object.
fn is_commented_out(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let has = |key: &str| text.contains(&format!("{key}:")) || text.contains(&format!("\"{key}\""));
    has("apiVersion") && has("kind")
}

fn decode<T: DeserializeOwned>(object: Value, place: &Place, reading: &mut Reading) -> Option<T> {
    let mut rules = Rules::default();
    let value = decode_object(object, &mut rules);
    reading.warnings.extend(rules.warnings.iter().map(|(field, text)| place.remark(field, text)));
    reading.faults.extend(rules.faults.iter().map(|(field, text)| place.remark(field, text)));
    value
}

fn is_named(metadata: &ObjectMeta, place: &Place, reading: &mut Reading) -> bool {
    let faults = validate::identity(metadata);
    reading.faults.extend(faults.iter().map(|(field, text)| place.remark(field, text)));
    faults.is_empty()
}

fn key(metadata: &ObjectMeta) -> (String, Option<String>) {
    (metadata.namespace.clone().unwrap_or_else(|| "default".to_owned()), metadata.name.clone())
}

/// Of the objects that share a kind and a name, or pods a UID, keeps the first.
pub fn first_of_each(mut contents: Contents, duplicate: impl Fn(&Pod)) -> Contents {
    let mut pods = HashSet::new();
    let mut uids = HashSet::new();
    let mut maps = HashSet::new();
    let mut secrets = HashSet::new();
    let repeated =
        contents.pods.extract_if(.., |pod| !(pods.insert(key(&pod.metadata)) && uids.insert(pod.uid().to_owned())));
    repeated.for_each(|pod| duplicate(&pod));
    contents.config_maps.retain(|map| maps.insert(key(&map.metadata)));
    contents.secrets.retain(|secret| secrets.insert(key(&secret.metadata)));
    contents
}

impl Contents {
    pub fn extend(&mut self, more: Self) {
        self.pods.extend(more.pods);
        self.config_maps.extend(more.config_maps);
        self.secrets.extend(more.secrets);
    }
}

impl Reading {
    pub fn failed(error: &anyhow::Error) -> Self {
        let fault = Remark { document: 0, line: None, field: String::new(), text: format!("{error:#}") };
        Self { faults: vec![fault], ..Self::default() }
    }

    pub fn log(&self, origin: &str) {
        for fault in self.faults.iter().take(MOST_FAULTS) {
            tracing::error!(file = origin, fault = fault.to_string(), "a manifest is refused; what it started goes on");
        }
        for warning in self.warnings.iter().take(MOST_FAULTS) {
            tracing::warn!(file = origin, remark = warning.to_string(), "a part of a manifest has no effect");
        }
    }

    /// What the manifest holds now. While it has faults, the objects that it held before stay.
    pub fn replacing(mut self, before: Contents) -> Contents {
        if self.faults.is_empty() {
            return self.contents;
        }
        self.contents.extend(before);
        first_of_each(self.contents, |_| {})
    }
}
