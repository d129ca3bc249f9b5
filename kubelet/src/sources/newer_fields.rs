//! What the node takes from a pod of an API server newer than 1.34, before it is read into 1.34's type.

use serde_json::{Map, Value};

/// The items of the list at `pointer`.
fn items<'a>(object: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Takes out the fields for [`crate::spec::NEWER_FIELDS`]:
///
/// - `resources`: those that the pod as a whole has, while they differ from the spec's;
/// - `VOLUME/INDEX`: the `userAnnotations` of that projected source.
pub fn take(pod: &mut Value) -> Map<String, Value> {
    let mut fields = Map::new();
    let wanted = &pod["spec"]["resources"];
    let applied = &pod["status"]["resources"];
    if wanted.is_object() && applied.is_object() && wanted != applied {
        fields.insert("resources".into(), applied.clone());
    }
    for volume in items(pod, "/spec/volumes") {
        let name = volume["name"].as_str().unwrap_or_default().to_owned();
        for (index, source) in items(volume, "/projected/sources").enumerate() {
            let certificate = source.get_mut("podCertificate").and_then(Value::as_object_mut);
            let annotations = certificate.and_then(|certificate| certificate.remove("userAnnotations"));
            fields.extend(annotations.map(|annotations| (format!("{name}/{index}"), annotations)));
        }
    }
    fields
}

/// Removes the extended resources that the scheduler has turned into a ResourceClaim. They are not the node's to count,
/// nor a device plugin's to give, even if one has offered them before.
pub fn remove_claimed_resources(pod: &mut Value) {
    let mappings = pod["status"]["extendedResourceClaimStatus"]["requestMappings"].clone();
    for mapping in mappings.as_array().into_iter().flatten() {
        for list in ["/spec/initContainers", "/spec/containers"] {
            for container in items(pod, list).filter(|container| container["name"] == mapping["containerName"]) {
                for amounts in ["/resources/requests", "/resources/limits"] {
                    if let Some(amounts) = container.pointer_mut(amounts).and_then(Value::as_object_mut) {
                        amounts.remove(mapping["resourceName"].as_str().unwrap_or_default());
                    }
                }
            }
        }
    }
}
