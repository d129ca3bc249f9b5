//! A container's configuration, but for its mounts, devices and Linux settings.

use std::collections::{BTreeMap, BTreeSet};

use coracle_proto::cri::{self, label};
use k8s_openapi::api::core::v1::{Container, Pod};

use super::{GRACE, HASH, MESSAGE_PATH, MESSAGE_POLICY, PORTS, PRE_STOP, pod_labels};
use crate::downward;
use crate::pod::progress;
use crate::spec::PodExt;

pub fn container(
    pod: &Pod,
    container: &Container,
    attempt: u32,
    image_id: &str,
    env: &BTreeMap<String, Vec<u8>>,
) -> anyhow::Result<cri::ContainerConfig> {
    let mut expander = downward::Expander::new("the command and its arguments");
    let mut expanded = |words: &Option<Vec<String>>| -> anyhow::Result<Vec<String>> {
        words
            .iter()
            .flatten()
            .map(|word| {
                let expanded = expander.expand_bytes(word, |name| env.get(name).map(Vec::as_slice))?;
                String::from_utf8(expanded).map_err(|_| {
                    anyhow::anyhow!("{word:?} names a variable that is not UTF-8, which only the environment can carry")
                })
            })
            .collect()
    };
    let mut labels = pod_labels(pod);
    labels.insert(label::CONTAINER_NAME.to_owned(), container.name.clone());
    let hooks = container.lifecycle.as_ref();
    let annotations = [
        (HASH, Some(progress::hash(container))),
        ("io.kubernetes.container.restartCount", Some(attempt.to_string())),
        (cri::GENERATED_VOLUMES, generated_volumes(pod, container)),
        (MESSAGE_PATH, container.termination_message_path.clone()),
        (MESSAGE_POLICY, container.termination_message_policy.clone()),
        (GRACE, Some(pod.grace().as_secs().to_string())),
        (PRE_STOP, hooks.and_then(|hooks| serde_json::to_string(hooks.pre_stop.as_ref()?).ok())),
        (PORTS, container.ports.as_ref().and_then(|ports| serde_json::to_string(ports).ok())),
    ];
    Ok(cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: container.name.clone(), attempt }),
        image: Some(cri::ImageSpec {
            image: image_id.to_owned(),
            user_specified_image: container.image.clone().unwrap_or_default(),
            ..Default::default()
        }),
        command: expanded(&container.command)?,
        args: expanded(&container.args)?,
        working_dir: container.working_dir.clone().unwrap_or_default(),
        envs: env.iter().map(|(key, value)| cri::KeyValue { key: key.clone(), value: value.clone() }).collect(),
        labels,
        annotations: annotations.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect(),
        log_path: format!("{}/{attempt}.log", container.name),
        stdin: container.stdin == Some(true),
        stdin_once: container.stdin_once == Some(true),
        tty: container.tty == Some(true),
        stop_signal: hooks.and_then(|hooks| signal(hooks.stop_signal.as_deref()?)).unwrap_or_default(),
        ..Default::default()
    })
}

/// Where the container mounts the whole of a volume that the node writes from API objects, as a JSON list.
fn generated_volumes(pod: &Pod, container: &Container) -> Option<String> {
    let volumes = pod.spec().volumes.iter().flatten();
    let generated = volumes.filter(|it| {
        it.secret.is_some() || it.config_map.is_some() || it.projected.is_some() || it.downward_api.is_some()
    });
    let generated: BTreeSet<_> = generated.map(|volume| &volume.name).collect();
    let mounts = container.volume_mounts.iter().flatten().filter(|mount| {
        let is_whole = [&mount.sub_path, &mount.sub_path_expr].into_iter().flatten().all(String::is_empty);
        is_whole && generated.contains(&mount.name)
    });
    let paths: Vec<_> = mounts.map(|mount| &mount.mount_path).collect();
    (!paths.is_empty()).then(|| serde_json::json!(paths).to_string())
}

/// CRI's number for a name such as `SIGUSR1` or `SIGRTMIN+2`.
fn signal(name: &str) -> Option<i32> {
    let name = name.replace('+', "plus").replace('-', "minus");
    let signals = (1..).map_while(|number| cri::Signal::try_from(number).ok());
    signals.into_iter().find(|signal| format!("{signal:?}").eq_ignore_ascii_case(&name)).map(i32::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stop_signals_are_found_by_name() {
        assert_eq!(signal("SIGUSR1"), Some(cri::Signal::Sigusr1.into()));
        assert_eq!(signal("SIGRTMIN+2"), Some(cri::Signal::Sigrtminplus2.into()));
        assert_eq!(signal("SIGNOTHING"), None);
    }

    #[test]
    fn only_whole_generated_volumes_may_get_mount_points() {
        let pod = crate::spec::pod(
            "volumes: [{name: s, secret: {}}, {name: h, hostPath: {path: /etc}}], containers: [{name: a, volumeMounts: \
             [{name: s, mountPath: /whole}, {name: s, mountPath: /part, subPath: x}, {name: h, mountPath: /host}]}]",
        );
        assert_eq!(generated_volumes(&pod, &pod.spec().containers[0]).unwrap(), r#"["/whole"]"#);
    }
}
