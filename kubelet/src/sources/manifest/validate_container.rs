//! The API server's rules for one container.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, Pod};

use super::validate::{NEEDS_SERVER, Rules};
use crate::downward;
use crate::spec::{PodExt, is_sidecar};

const PORT: &str = "must be between 1 and 65535";

pub fn check(rules: &mut Rules, pod: &Pod, container: &Container, init: bool, volumes: &HashSet<&String>, at: &str) {
    rules.label(&container.name, at, "name");
    let image = container.image.as_deref().unwrap_or_default();
    rules.require(
        !image.is_empty() && image.trim() == image,
        at,
        "image",
        "must name an image, with no space around it",
    );
    rules.one_of(container.image_pull_policy.as_deref(), &["Always", "IfNotPresent", "Never"], at, "imagePullPolicy");
    rules.one_of(
        container.termination_message_policy.as_deref(),
        &["File", "FallbackToLogsOnError"],
        at,
        "terminationMessagePolicy",
    );
    let sidecar = init && is_sidecar(container);
    restart_rules(rules, container, at);
    rules.resources(&container.resources, at);
    for (index, port) in container.ports.iter().flatten().enumerate() {
        let at = &format!("{at}.ports[{index}]");
        let host_port = port.host_port.unwrap_or(0);
        rules.require((1..=65535).contains(&port.container_port), at, "containerPort", PORT);
        rules.require((0..=65535).contains(&host_port), at, "hostPort", PORT);
        rules.require(
            !pod.on_host_network() || host_port == port.container_port,
            at,
            "hostPort",
            "must equal containerPort with hostNetwork",
        );
        rules.one_of(port.protocol.as_deref(), &["TCP", "UDP", "SCTP"], at, "protocol");
        port.host_ip.iter().filter(|ip| !ip.is_empty()).for_each(|ip| rules.address(ip, at, "hostIP"));
    }
    environment(rules, pod, container, at);
    mounts(rules, container, volumes, at);
    handlers(rules, container, !init || sidecar, at);
    if let Some(security) = &container.security_context {
        let at = &format!("{at}.securityContext");
        rules.id(security.run_as_user, at, "runAsUser");
        rules.id(security.run_as_group, at, "runAsGroup");
        rules.seccomp(&security.seccomp_profile, at);
        rules.one_of(security.proc_mount.as_deref(), &["Default", "Unmasked"], at, "procMount");
        let unmasked = security.proc_mount.as_deref() == Some("Unmasked");
        rules.require(
            !unmasked || pod.spec().host_users == Some(false),
            at,
            "procMount",
            "Unmasked needs hostUsers: false",
        );
        let both = security.privileged == Some(true) && security.allow_privilege_escalation == Some(false);
        rules.require(!both, at, "allowPrivilegeEscalation", "cannot be false on a privileged container");
    }
}

fn restart_rules(rules: &mut Rules, container: &Container, at: &str) {
    rules.one_of(container.restart_policy.as_deref(), &["Always", "OnFailure", "Never"], at, "restartPolicy");
    for (index, rule) in container.restart_policy_rules.iter().flatten().enumerate() {
        rules.require(
            index > 0 || container.restart_policy.is_some(),
            at,
            "restartPolicy",
            "is needed for restartPolicyRules",
        );
        let at = &format!("{at}.restartPolicyRules[{index}]");
        let operator = rule.exit_codes.as_ref().map(|codes| codes.operator.as_str());
        let is_known = crate::spec::RESTART_ACTIONS.contains(&rule.action.as_str());
        rules.require(is_known, at, "action", "must be Restart or RestartAllContainers");
        rules.require(matches!(operator, Some("In" | "NotIn")), at, "exitCodes.operator", "must be In or NotIn");
    }
}

fn environment(rules: &mut Rules, pod: &Pod, container: &Container, at: &str) {
    rules.require(rules.standalone || container.env_from.iter().flatten().count() == 0, at, "envFrom", NEEDS_SERVER);
    for (index, variable) in container.env.iter().flatten().enumerate() {
        let at = &format!("{at}.env[{index}]");
        let printable =
            !variable.name.is_empty() && variable.name.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=');
        rules.require(printable, at, "name", "must be printable ASCII without '='");
        let Some(source) = &variable.value_from else { continue };
        let objects = [source.config_map_key_ref.is_some(), source.secret_key_ref.is_some()];
        let given = [
            source.field_ref.is_some(),
            source.file_key_ref.is_some(),
            source.resource_field_ref.is_some(),
            variable.value.as_deref().is_some_and(|value| !value.is_empty()),
        ];
        let count = objects.iter().chain(&given).filter(|set| **set).count();
        rules.require(
            count == 1,
            at,
            "valueFrom",
            "needs one of fieldRef, resourceFieldRef, fileKeyRef, configMapKeyRef and secretKeyRef, and no value",
        );
        rules.require(rules.standalone || !objects.contains(&true), at, "valueFrom", NEEDS_SERVER);
        if let Some(file) = &source.file_key_ref {
            let at = &format!("{at}.valueFrom.fileKeyRef");
            let mut volumes = pod.spec().volumes.iter().flatten();
            let is_empty_dir = volumes.any(|volume| volume.name == file.volume_name && volume.empty_dir.is_some());
            rules.require(is_empty_dir, at, "volumeName", "must name an emptyDir volume of the pod");
            rules.beneath(Some(&file.path), at, "path");
        }
        if let Some(path) = source.field_ref.as_ref().map(|field| field.field_path.as_str()) {
            let known = ["status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs"].contains(&path)
                || downward::field(&Pod::default(), path).is_ok();
            rules.require(
                known,
                at,
                "valueFrom.fieldRef.fieldPath",
                &format!("{path:?} is not a field that a pod can read"),
            );
        }
    }
}

fn mounts(rules: &mut Rules, container: &Container, volumes: &HashSet<&String>, at: &str) {
    let privileged = container.security_context.as_ref().is_some_and(|security| security.privileged == Some(true));
    let mut paths = HashSet::new();
    for (index, mount) in container.volume_mounts.iter().flatten().enumerate() {
        let at = &format!("{at}.volumeMounts[{index}]");
        let propagation = mount.mount_propagation.as_deref();
        rules.require(volumes.contains(&mount.name), at, "name", &format!("the pod has no volume {:?}", mount.name));
        rules.require(
            !mount.mount_path.is_empty() && paths.insert(&mount.mount_path),
            at,
            "mountPath",
            "must be set, and unique",
        );
        rules.beneath(mount.sub_path.as_deref(), at, "subPath");
        rules.beneath(mount.sub_path_expr.as_deref(), at, "subPathExpr");
        rules.one_of(propagation, &["None", "HostToContainer", "Bidirectional"], at, "mountPropagation");
        rules.require(
            privileged || propagation != Some("Bidirectional"),
            at,
            "mountPropagation",
            "Bidirectional needs a privileged container",
        );
        rules.one_of(
            mount.recursive_read_only.as_deref(),
            &["Disabled", "IfPossible", "Enabled"],
            at,
            "recursiveReadOnly",
        );
        let recursive = matches!(mount.recursive_read_only.as_deref(), Some("IfPossible" | "Enabled"));
        rules.require(!recursive || mount.read_only == Some(true), at, "recursiveReadOnly", "needs readOnly: true");
    }
}

/// `lasting` is false for an init container that is no sidecar.
fn handlers(rules: &mut Rules, container: &Container, lasting: bool, at: &str) {
    let handler = |rules: &mut Rules, kinds: [bool; 4], get: &Option<HTTPGetAction>, field: &str| {
        rules.require(lasting, at, field, "may not be set on an init container without restartPolicy: Always");
        rules.require(kinds.iter().filter(|set| **set).count() == 1, at, field, "must have exactly one handler");
        rules.one_of(
            get.as_ref().and_then(|get| get.scheme.as_deref()),
            &["HTTP", "HTTPS"],
            at,
            &format!("{field}.httpGet.scheme"),
        );
    };
    let probes = [
        ("livenessProbe", &container.liveness_probe),
        ("readinessProbe", &container.readiness_probe),
        ("startupProbe", &container.startup_probe),
    ];
    for (field, probe) in probes {
        let Some(probe) = probe else { continue };
        handler(
            rules,
            [probe.exec.is_some(), probe.http_get.is_some(), probe.tcp_socket.is_some(), probe.grpc.is_some()],
            &probe.http_get,
            field,
        );
        let numbers = [
            probe.initial_delay_seconds,
            probe.timeout_seconds,
            probe.period_seconds,
            probe.success_threshold,
            probe.failure_threshold,
        ];
        rules.require(
            numbers.into_iter().flatten().all(|number| number >= 0),
            at,
            field,
            "its times and thresholds must not be negative",
        );
        rules.require(
            field == "readinessProbe" || probe.success_threshold == Some(1),
            at,
            &format!("{field}.successThreshold"),
            "must be 1",
        );
    }
    if let Some(hooks) = &container.lifecycle {
        for (field, hook) in [("lifecycle.postStart", &hooks.post_start), ("lifecycle.preStop", &hooks.pre_stop)] {
            let Some(hook) = hook else { continue };
            handler(
                rules,
                [hook.exec.is_some(), hook.http_get.is_some(), hook.tcp_socket.is_some(), hook.sleep.is_some()],
                &hook.http_get,
                field,
            );
        }
    }
}
