//! Whether this is a node that the pod asks for: system, labels and taints.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Pod, Taint};

use super::{Refusal, RefusalReason};
use crate::node::Facts;
use crate::spec::{PodExt, lookup};

pub fn check(pod: &Pod, node: &Facts) -> Result<(), Refusal> {
    let spec = pod.spec();
    if spec.os.as_ref().is_some_and(|os| os.name != "linux") {
        return Err(Refusal::new(
            RefusalReason::PodOSNotSupported,
            "Failed to admit pod as the OS field doesn't match node OS",
        ));
    }
    if lookup(&pod.metadata.labels, "kubernetes.io/os").is_some_and(|os| os != "linux") {
        let message = "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label";
        return Err(Refusal::new(RefusalReason::PodOSSelectorNodeLabelDoesNotMatch, message));
    }
    let selected = spec.node_selector.iter().flatten().all(|(key, value)| node.labels.get(key) == Some(value));
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    if !selected
        || required.is_some_and(|required| !required.node_selector_terms.iter().any(|term| matches(term, node)))
    {
        let message = "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector";
        return Err(Refusal::new(RefusalReason::NodeAffinity, message));
    }
    if !pod.is_static() && node.taints.iter().any(|taint| taint.effect == "NoExecute" && !tolerates(pod, taint)) {
        let message = "Predicate TaintToleration failed: node(s) had taints that the pod didn't tolerate";
        return Err(Refusal::new(RefusalReason::TaintToleration, message));
    }
    Ok(())
}

pub fn matches(term: &NodeSelectorTerm, node: &Facts) -> bool {
    let labels = term.match_expressions.iter().flatten().map(|rule| holds(rule, node.labels.get(&rule.key)));
    let fields =
        term.match_fields.iter().flatten().map(|rule| holds(rule, (rule.key == "metadata.name").then_some(&node.name)));
    // An empty term selects nothing.
    labels.chain(fields).min() == Some(true)
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

fn tolerates(pod: &Pod, taint: &Taint) -> bool {
    let open_or =
        |field: &Option<String>, value: &str| field.as_deref().is_none_or(|set| set.is_empty() || set == value);
    pod.spec().tolerations.iter().flatten().any(|toleration| {
        open_or(&toleration.key, &taint.key)
            && open_or(&toleration.effect, &taint.effect)
            && (toleration.operator.as_deref() == Some("Exists")
                || toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default())
    })
}

pub fn tolerates_memory_pressure(pod: &Pod) -> bool {
    tolerates(
        pod,
        &Taint { key: "node.kubernetes.io/memory-pressure".into(), effect: "NoSchedule".into(), ..Taint::default() },
    )
}
