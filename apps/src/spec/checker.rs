//! Decides whether a box takes an object, passes over it with a reason, or refuses it.

use coracle_kubelet::sources::applications::{Taker, Verdict};
use coracle_kubelet::sources::manifest::Rules;
use serde_json::Value;

use super::Object;
use crate::json::text;
use crate::key::{Kind, group_of};

/// The other hooks are for tests, deletions and rollbacks.
const HOOKS_THAT_RUN: [&str; 4] = ["pre-install", "post-install", "pre-upgrade", "post-upgrade"];

/// A Pod in the manifests folder is the kubelet's static pod.
pub fn check_in_folder(object: &Value) -> Verdict {
    if object["kind"] == "Pod" && skipped_hook(object).is_none() {
        return Verdict { taker: Taker::Kubelet, ..Verdict::default() };
    }
    check_applied(object)
}

pub fn check_applied(object: &Value) -> Verdict {
    let remark = |field: &str, text: String| vec![(field.to_owned(), text)];
    let passed_over = |field, text| Verdict { warnings: remark(field, text), ..Verdict::default() };
    let refused = |field, text| Verdict { faults: remark(field, text), ..Verdict::default() };
    let name = text(&object["kind"]);
    let version = text(&object["apiVersion"]);
    let title = format!("{} {:?}", name.escape_debug(), text(&object["metadata"]["name"]));
    if let Some(hook) = skipped_hook(object) {
        return passed_over("metadata.annotations", format!("{title} is skipped: Helm's {hook:?} hooks are not run"));
    }
    let group = group_of(version);
    // Every custom resource's group has a dot, so an unknown kind or group without one is misspelt.
    let is_built_in = !group.contains('.');
    match Kind::named(name).filter(|kind| is_built_in || group == group_of(kind.api_version())) {
        Some(kind) if version != kind.api_version() && !kind.is_only_accepted() => {
            refused("apiVersion", format!("must be {}", kind.api_version()))
        }
        Some(_) => {
            let mut rules = Rules::default();
            let is_good = Object::read(object.clone(), &mut rules).is_some() && rules.faults.is_empty();
            let taker = if is_good { Taker::Applications } else { Taker::Nobody };
            Verdict { taker, faults: rules.faults, warnings: rules.warnings }
        }
        None => match why_not(name) {
            Some(reason) => passed_over("kind", format!("{title} is ignored: {reason}")),
            None if is_built_in => refused("kind", format!("{name:?} is not a kind of {version:?}")),
            None => passed_over("kind", format!("{title} is ignored: it needs an API server and a controller")),
        },
    }
}

fn skipped_hook(object: &Value) -> Option<&str> {
    let hooks = object["metadata"]["annotations"]["helm.sh/hook"].as_str()?;
    (!hooks.split(',').any(|hook| HOOKS_THAT_RUN.contains(&hook.trim()))).then_some(hooks)
}

fn why_not(kind: &str) -> Option<&'static str> {
    Some(match kind {
        "Ingress" | "IngressClass" | "Gateway" | "GatewayClass" | "HTTPRoute" | "GRPCRoute" => {
            "no controller routes requests here; a Service of type LoadBalancer or NodePort opens a port"
        }
        "HorizontalPodAutoscaler" => "nothing scales by itself here; set replicas, or use `coracle scale`",
        "LimitRange" | "ResourceQuota" => "a namespace has no limits here; set resources on each container",
        "ReplicationController" => "it is not implemented; write a Deployment",
        "CustomResourceDefinition"
        | "APIService"
        | "PodTemplate"
        | "Node"
        | "Event"
        | "Binding"
        | "ControllerRevision"
        | "PodSecurityPolicy" => "there is no API server here",
        _ => return None,
    })
}
