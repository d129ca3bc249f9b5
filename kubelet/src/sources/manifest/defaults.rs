//! The defaults that the API server would give a pod.

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, Pod, Volume};

use crate::resources;
use crate::spec::PodExt;

fn fill(field: &mut Option<String>, default: &str) {
    if field.as_deref().is_none_or(str::is_empty) {
        *field = Some(default.to_owned());
    }
}

pub fn apply(pod: &mut Pod) {
    let spec = pod.spec.get_or_insert_default();
    fill(&mut spec.restart_policy, "Always");
    fill(&mut spec.dns_policy, "ClusterFirst");
    fill(&mut spec.scheduler_name, "default-scheduler");
    spec.termination_grace_period_seconds.get_or_insert(30);
    spec.enable_service_links.get_or_insert(true);
    spec.security_context.get_or_insert_default();
    spec.service_account_name = spec.service_account_name.take().or(spec.service_account.take());
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        complete(container, spec.host_network == Some(true));
    }
    spec.volumes.iter_mut().flatten().for_each(complete_volume);

    // A pod with limits of its own requests what its containers do, or else its limits.
    let summed = resources::requests(pod);
    let limits = pod.spec().resources.as_ref().and_then(|own| own.limits.clone());
    if let (Some(limits), Some(own)) = (limits, pod.spec.as_mut().and_then(|spec| spec.resources.as_mut())) {
        let requests = own.requests.get_or_insert_default();
        let of_containers =
            ["cpu", "memory"].into_iter().filter_map(|name| Some((name.to_owned(), summed.get(name)?.decimal())));
        for (name, quantity) in of_containers.chain(limits) {
            requests.entry(name).or_insert(quantity);
        }
    }
}

/// With no cluster, a claim that lives as long as its pod is a folder that does.
pub fn without_ephemeral_claims(pod: &mut Pod) {
    for volume in pod.spec.iter_mut().flat_map(|spec| spec.volumes.iter_mut().flatten()) {
        if volume.empty_dir.is_none() && volume.ephemeral.take().is_some() {
            volume.empty_dir = Some(Default::default());
        }
    }
}

fn pull_policy(image: Option<&str>) -> &'static str {
    let (name, digest) = image.unwrap_or_default().split_once('@').unwrap_or((image.unwrap_or_default(), ""));
    match name.rsplit('/').next().and_then(|last| last.split_once(':')) {
        Some((_, "latest")) => "Always",
        None if digest.is_empty() => "Always",
        _ => "IfNotPresent",
    }
}

fn complete(container: &mut Container, host_network: bool) {
    fill(&mut container.image_pull_policy, pull_policy(container.image.as_deref()));
    fill(&mut container.termination_message_path, "/dev/termination-log");
    fill(&mut container.termination_message_policy, "File");
    for port in container.ports.iter_mut().flatten() {
        fill(&mut port.protocol, "TCP");
        if host_network && port.host_port.unwrap_or(0) == 0 {
            port.host_port = Some(port.container_port);
        }
    }
    let resources = container.resources.get_or_insert_default();
    for (name, limit) in resources.limits.iter().flatten() {
        resources.requests.get_or_insert_default().entry(name.clone()).or_insert_with(|| limit.clone());
    }
    for probe in [&mut container.liveness_probe, &mut container.readiness_probe, &mut container.startup_probe]
        .into_iter()
        .flatten()
    {
        for (field, default) in [
            (&mut probe.timeout_seconds, 1),
            (&mut probe.period_seconds, 10),
            (&mut probe.success_threshold, 1),
            (&mut probe.failure_threshold, 3),
        ] {
            *field = field.filter(|set| *set != 0).or(Some(default));
        }
        probe.http_get.iter_mut().for_each(complete_get);
    }
    let hooks = container.lifecycle.iter_mut().flat_map(|hooks| [&mut hooks.post_start, &mut hooks.pre_stop]).flatten();
    hooks.filter_map(|hook| hook.http_get.as_mut()).for_each(complete_get);
}

fn complete_get(action: &mut HTTPGetAction) {
    fill(&mut action.path, "/");
    fill(&mut action.scheme, "HTTP");
}

fn complete_volume(volume: &mut Volume) {
    if *volume == (Volume { name: volume.name.clone(), ..Volume::default() }) {
        volume.empty_dir = Some(Default::default());
    }
    let modes = [
        volume.config_map.as_mut().map(|of| &mut of.default_mode),
        volume.secret.as_mut().map(|of| &mut of.default_mode),
        volume.downward_api.as_mut().map(|of| &mut of.default_mode),
        volume.projected.as_mut().map(|of| &mut of.default_mode),
    ];
    modes.into_iter().flatten().for_each(|mode| *mode = mode.or(Some(0o644)));
    if let Some(image) = &mut volume.image {
        fill(&mut image.pull_policy, pull_policy(image.reference.as_deref()));
    }
}
