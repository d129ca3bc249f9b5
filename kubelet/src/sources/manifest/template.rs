//! Reads one object, such as the pod of a workload's template.

use coracle_base::yaml::{Decoded, Dialect, Node};
use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::defaults;
use super::validate::{self, Rules};
use crate::spec::confines;

/// A field that Kubernetes does not know is named. Under `securityContext` it is a fault: it was meant to confine.
pub fn decode_object<T: DeserializeOwned>(object: Value, rules: &mut Rules) -> Option<T> {
    let mut confining = None;
    let mut note = |field: &str| {
        if confining.is_none() && confines(field) {
            confining = Some(field.to_owned());
        }
    };
    let decoded = Node::from(object).decode_noting(Dialect::Kubernetes, &mut note);
    let Decoded { value, unknown, .. } = decoded.map_err(|error| rules.faults.push((error.field, error.cause))).ok()?;
    let others = unknown.into_iter().filter(|field| Some(field) != confining.as_ref());
    rules.warnings.extend(others.map(|field| (field, "is not a known field, and is ignored".to_owned())));
    rules.faults.extend(confining.iter().map(|field| (field.clone(), "is not a known field".to_owned())));
    confining.is_none().then_some(value)
}

/// A pod for a box with no cluster, with its defaults. It needs no name. `rules` gets what is wrong with it.
pub fn read_pod(object: Value, rules: &mut Rules) -> Option<Pod> {
    let mut pod: Pod = decode_object(object, rules)?;
    pod.status = None;
    defaults::apply(&mut pod);
    defaults::without_ephemeral_claims(&mut pod);
    let (faults, warnings) = validate::check(&pod, true);
    rules.faults.extend(faults);
    rules.warnings.extend(warnings);
    Some(pod)
}
