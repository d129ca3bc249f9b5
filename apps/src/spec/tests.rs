use coracle_kubelet::sources::applications::{Taker, Verdict};
use serde_json::{Value, json};

use super::*;

pub fn yaml(text: &str) -> Value {
    coracle_base::yaml::parse(text.as_bytes()).unwrap().remove(0).into_value()
}

/// A workload `web` with these fields in its spec and in its pod's spec.
pub fn workload(kind: &str, spec: &str, pod: &str, container: &str) -> Value {
    yaml(&format!(
        "{{apiVersion: apps/v1, kind: {kind}, metadata: {{name: web}}, spec: {{selector: {{matchLabels: {{app: web}}}},
          template: {{metadata: {{labels: {{app: web}}}}, spec: {{containers: [{{name: main, {container}}}], {pod}}}}}, {spec}}}}}"
    ))
}

pub fn job(spec: &str) -> Value {
    yaml(&format!(
        "{{apiVersion: batch/v1, kind: Job, metadata: {{name: sum}}, spec: {{
          template: {{spec: {{restartPolicy: Never, containers: [{{name: main, image: a}}]}}}}, {spec}}}}}"
    ))
}

pub fn cron_job(schedule: &str, spec: &str) -> Value {
    let head = "apiVersion: batch/v1, kind: CronJob, metadata: {name: sum}";
    let mut object = yaml(&format!("{{{head}, spec: {{schedule: '{schedule}', timeZone: UTC, {spec}}}}}"));
    object["spec"]["jobTemplate"] = json!({"spec": job("")["spec"]});
    object
}

pub fn service(name: &str, spec: &str) -> Value {
    yaml(&format!("{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{{spec}}}}}"))
}

pub fn claim(name: &str) -> Value {
    let spec = "{accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";
    yaml(&format!("{{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: {name}}}, spec: {spec}}}"))
}

fn policy(spec: &str) -> Value {
    yaml(&format!("{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: a}}, spec: {{{spec}}}}}"))
}

#[test]
fn a_fault_names_its_field() {
    let deployment = |spec, pod| workload("Deployment", spec, pod, "image: a");
    let mut mismatched = deployment("", "");
    mismatched["spec"]["selector"]["matchLabels"]["app"] = "other".into();
    let mut misspelt = deployment("", "");
    misspelt["apiVersion"] = "app/v1".into();
    for (object, field) in [
        (mismatched, "spec.selector"),
        (misspelt, "apiVersion"),
        (workload("Deploymnet", "", "", "image: a"), "kind"),
        (workload("Deployment", "", "", ""), "spec.template.spec.containers[0].image"),
        (deployment("replicas: -1", ""), "spec.replicas"),
        (deployment("replicas: 1001", ""), "spec.replicas"),
        (deployment("", "restartPolicy: Never"), "spec.template.spec.restartPolicy"),
        (
            deployment("strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 0%}}", ""),
            "spec.strategy.rollingUpdate.maxUnavailable",
        ),
        (job("completionMode: Indexed, parallelism: 2"), "spec.completions"),
        (cron_job("61 * * * *", ""), "spec.schedule"),
        (cron_job("* * * * *", "timeZone: ../../etc/passwd"), "spec.timeZone"),
        (service("a", "ports: [{port: 80, nodePort: 30080}]"), "spec.ports[0].nodePort"),
        (service("a", "type: NodePort, ports: [{port: 80, nodePort: 22}]"), "spec.ports[0].nodePort"),
        (service("a", "selector: {app: web}"), "spec.ports"),
        (claim("../up"), "metadata.name"),
        (policy("ingress: [{form: []}]"), "spec.ingress[0].form"),
    ] {
        let verdict = check_applied(&object);
        let fields: Vec<_> = verdict.faults.iter().map(|(field, _)| field.as_str()).collect();
        assert!(verdict.taker == Taker::Nobody && fields.contains(&field), "{field}: {:?}", verdict.faults);
    }
}

#[test]
fn what_cannot_work_here_is_passed_over_with_a_reason() {
    let hook = |name: &str| {
        let mut object = job("");
        object["metadata"]["annotations"] = json!({"helm.sh/hook": name});
        object
    };
    let other = |version, kind| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "system:a"}});
    for (object, reason) in [
        (other("networking.k8s.io/v1", "Ingress"), Some("no controller routes requests")),
        (other("serving.knative.dev/v1", "Service"), Some("needs an API server")),
        (hook("test"), Some("hooks are not run")),
        (hook("pre-delete, post-rollback"), Some("hooks are not run")),
        (hook("post-delete,pre-install"), None),
        (other("rbac.authorization.k8s.io/v1", "ClusterRole"), None),
    ] {
        let Verdict { taker, faults, warnings } = check_applied(&object);
        assert!(faults.is_empty() && (taker == Taker::Applications) == reason.is_none(), "{object}: {faults:?}");
        assert_eq!(warnings.iter().any(|(_, text)| text.contains(reason.unwrap_or_default())), reason.is_some());
    }
}

#[test]
fn what_a_tool_adds_to_a_manifest_does_not_change_it() {
    let plain = workload("Deployment", "", "", "image: a");
    let mut exported = plain.clone();
    exported["metadata"] =
        json!({"name": "web", "namespace": "default", "uid": "1", "labels": {}, "creationTimestamp": null});
    exported["spec"]["template"]["metadata"]["creationTimestamp"] = Value::Null;
    exported["status"] = json!({"replicas": 3});
    assert_eq!(Object::parse(exported).unwrap().manifest, Object::parse(plain).unwrap().manifest);
}

/// Every place in a value, as a JSON pointer.
fn places(value: &Value, at: String, found: &mut Vec<String>) {
    value.as_object().into_iter().flatten().for_each(|(key, inner)| places(inner, format!("{at}/{key}"), found));
    crate::json::items(value).iter().enumerate().for_each(|(key, inner)| places(inner, format!("{at}/{key}"), found));
    found.push(at);
}

/// A panic would end the task that runs every application.
#[test]
fn a_value_of_any_type_in_any_place_is_taken_or_refused_with_a_fault() {
    let mut set = workload("StatefulSet", "serviceName: a, ordinals: {start: 1}", "volumes: [{name: b}]", "image: a");
    set["spec"]["volumeClaimTemplates"] = json!([claim("data")]);
    set["spec"]["volumeClaimTemplates"][0]["metadata"]["labels"] = json!({"a": "b"});
    let mut cron = cron_job("* * * * *", "");
    cron["spec"]["jobTemplate"]["metadata"] = json!({"annotations": {"a": "b"}});
    let samples = [
        set,
        cron,
        workload("Deployment", "strategy: {rollingUpdate: {maxSurge: 1}}", "", "image: a"),
        job("podFailurePolicy: {rules: [{action: Count, onExitCodes: {values: [1]}}]}"),
        service("a", "type: LoadBalancer, selector: {a: b}, ports: [{port: 80, targetPort: web}]"),
        policy("podSelector: {}, egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8}}], ports: [{port: 53}]}]"),
        claim("data"),
        yaml("{apiVersion: v1, kind: Secret, metadata: {name: a}, data: {a: YQ==}, stringData: {b: c}}"),
        yaml(
            "{apiVersion: v1, kind: PersistentVolume, metadata: {name: a}, spec: {capacity: {storage: 1Gi},
              accessModes: [ReadWriteOnce], local: {path: /a}, claimRef: {name: a}}}",
        ),
    ];
    for sample in samples {
        assert_eq!(check_applied(&sample).faults, [], "{sample}");
        let mut all = Vec::new();
        places(&sample, String::new(), &mut all);
        for place in all {
            for odd in
                [json!(null), json!(""), json!("é"), json!(-1), json!(1u64 << 40), json!([]), json!([7]), json!({})]
            {
                let mut object = sample.clone();
                *object.pointer_mut(&place).unwrap() = odd;
                let verdict = check_applied(&object);
                if verdict.taker == Taker::Applications {
                    crate::store::tests::store_and_show(object);
                } else {
                    assert!(!verdict.faults.is_empty() || !verdict.warnings.is_empty(), "{object}");
                }
            }
        }
    }
}
