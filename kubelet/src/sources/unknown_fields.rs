//! The fields of a pod's spec that a newer API server knows, and this node does not.

use coracle_base::yaml::{Dialect, Node};
use k8s_openapi::api::core::v1::Pod;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::newer_fields;
use crate::spec::{NEWER_FIELDS, UNKNOWN_FIELDS, confines};

/// How many fields are named. Those under a `securityContext` come first.
const MOST_NAMED: usize = 20;

/// A pod from the API server, with its unknown fields in an annotation that only the node writes.
#[derive(Clone)]
pub struct ReadPod(pub Pod);

impl<'de> Deserialize<'de> for ReadPod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        read(Value::deserialize(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

fn read(mut object: Value) -> anyhow::Result<Pod> {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
    let newer = newer_fields::take(&mut object);
    newer_fields::remove_claimed_resources(&mut object);
    let mut unknown = Vec::new();
    let mut note = |field: &str| unknown.extend(field.starts_with("spec.").then(|| field.to_owned()));
    let mut pod: Pod = Node::from(object).decode_noting(Dialect::Kubernetes, &mut note)?.value;
    if let Some(annotations) = &mut pod.metadata.annotations {
        annotations.remove(UNKNOWN_FIELDS);
        annotations.remove(NEWER_FIELDS);
    }
    if !newer.is_empty() {
        pod.metadata.annotations.get_or_insert_default().insert(NEWER_FIELDS.into(), Value::from(newer).to_string());
    }
    if !unknown.is_empty() {
        unknown.sort_by_key(|field| !confines(field));
        unknown.truncate(MOST_NAMED);
        pod.metadata.annotations.get_or_insert_default().insert(UNKNOWN_FIELDS.into(), unknown.join(", "));
    }
    Ok(pod)
}

impl coracle_cluster::api::Versioned for ReadPod {
    fn version(&self) -> Option<&str> {
        self.0.metadata.resource_version.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spec::PodExt;

    #[test]
    fn only_the_specs_unknown_fields_are_named_and_no_user_can_name_one() {
        let metadata = json!({"annotations": {UNKNOWN_FIELDS: "spec.securityContext.forged"}, "later": 1});
        let known = read(json!({"metadata": metadata, "spec": {"containers": []}, "status": {"later": 1}})).unwrap();
        assert_eq!(known.unknown_fields().count(), 0);

        let mut spec = json!({"containers": [{"name": "a", "securityContext": {"cage": true}}]});
        (0..100).for_each(|number| spec[format!("a{number}")] = 1.into());
        let newer = read(json!({"metadata": metadata, "spec": spec})).unwrap();
        let named: Vec<_> = newer.unknown_fields().collect();
        assert_eq!(named[..2], ["spec.containers[0].securityContext.cage", "spec.a0"]);
        assert_eq!(named.len(), MOST_NAMED);
    }

    #[test]
    fn an_extended_resource_that_a_claim_provides_is_not_asked_of_the_node() {
        let container = |name| json!({"name": name, "resources": {"requests": {"cpu": "1", "a.test/gpu": "1"}}});
        let mapping = json!({"containerName": "a", "resourceName": "a.test/gpu", "requestName": "r"});
        let status = json!({"extendedResourceClaimStatus": {"resourceClaimName": "c", "requestMappings": [mapping]}});
        let pod = read(json!({"spec": {"containers": [container("a"), container("b")]}, "status": status})).unwrap();
        let requests = crate::resources::requests(&pod);
        assert_eq!([requests["cpu"].whole(), requests["a.test/gpu"].whole()], [2, 1]);
    }

    #[test]
    fn a_newer_field_that_the_node_reads_is_kept_and_not_named() {
        let metadata = json!({"annotations": {NEWER_FIELDS: r#"{"resources": {}}"#}});
        let certificate = json!({"keyType": "ED25519", "signerName": "a.test/b", "userAnnotations": {"a.test/c": "d"}});
        let volume = json!({"name": "id", "projected": {"sources": [{}, {"podCertificate": certificate}]}});
        let pod = read(json!({"metadata": metadata, "spec": {"containers": [], "volumes": [volume]}})).unwrap();
        assert_eq!(pod.unknown_fields().count(), 0);
        assert_eq!(pod.newer_field("id/1"), json!({"a.test/c": "d"}));
        assert_eq!(pod.newer_field("resources"), Value::Null);
    }
}
