//! Plain answers about a pod, whose API type makes nearly every field optional.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::{
    AppArmorProfile, Container, ContainerStatus, EphemeralContainer, Pod, PodSecurityContext, PodSpec, PodStatus,
};
use serde_json::Value;

/// Where a pod came from: `api`, `file` or `http`.
pub const SOURCE: &str = "kubernetes.io/config.source";
/// That source, on a pod of a lone box's workload.
pub const APPS: &str = "apps";
/// A static pod's UID, on itself and on its mirror.
pub const HASH: &str = "kubernetes.io/config.hash";
/// On a static pod whose manifest states a UID, which then does not tell its versions apart: a digest of the manifest.
pub const MANIFEST_HASH: &str = "coracle.io/manifest-hash";
/// Marks a mirror pod.
pub const MIRROR: &str = "kubernetes.io/config.mirror";
/// When the node first saw a pod.
pub const SEEN: &str = "kubernetes.io/config.seen";
/// Lists the fields of the spec that the API server sent and the node does not know. It never leaves the node.
pub const UNKNOWN_FIELDS: &str = "coracle.io/unknown-fields";
/// Holds, as JSON, the fields of a newer API server that the node reads and its type of a pod lacks.
pub const NEWER_FIELDS: &str = "coracle.io/newer-fields";

pub const RESTART_ALL: &str = "RestartAllContainers";
/// What a rule of `restartPolicyRules` can ask for.
pub const RESTART_ACTIONS: [&str; 2] = ["Restart", RESTART_ALL];

pub trait PodExt {
    fn uid(&self) -> &str;
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    fn spec(&self) -> &PodSpec;
    fn annotation(&self, key: &str) -> Option<&str>;

    /// The key under which the node's parts know the pod.
    fn pod_uid(&self) -> PodUid {
        self.uid().into()
    }

    /// `namespace/name`, for people.
    fn title(&self) -> String {
        format!("{}/{}", self.namespace(), self.name())
    }

    /// `name_namespace(uid)`, as upstream's messages name a pod.
    fn long_name(&self) -> String {
        format!("{}_{}({})", self.name(), self.namespace(), self.uid())
    }

    /// Whether the pod comes from a manifest and not from the API server.
    fn is_static(&self) -> bool {
        self.annotation(SOURCE).is_some_and(|source| source != "api") && self.annotation(MIRROR).is_none()
    }

    /// Whether `newer`, which has the same UID, comes from an edited manifest. A pod that has no digest on record stays.
    fn is_replaced_by(&self, newer: &Pod) -> bool {
        self.is_static()
            && self.annotation(MANIFEST_HASH).is_some_and(|hash| Some(hash) != newer.annotation(MANIFEST_HASH))
    }

    fn security(&self) -> &PodSecurityContext {
        static NONE: LazyLock<PodSecurityContext> = LazyLock::new(PodSecurityContext::default);
        self.spec().security_context.as_ref().unwrap_or(&NONE)
    }

    fn on_host_network(&self) -> bool {
        self.spec().host_network == Some(true)
    }

    fn restart_policy(&self) -> RestartPolicy {
        RestartPolicy::named(self.spec().restart_policy.as_deref().unwrap_or_default())
    }

    /// Each as a path, such as `spec.containers[0].colour`.
    fn unknown_fields(&self) -> impl Iterator<Item = &str> {
        self.annotation(UNKNOWN_FIELDS).into_iter().flat_map(|fields| fields.split(", "))
    }

    /// One of [`NEWER_FIELDS`], or null.
    fn newer_field(&self, name: &str) -> Value {
        let all = self.annotation(NEWER_FIELDS).and_then(|text| serde_json::from_str::<Value>(text).ok());
        all.map(|all| all[name].clone()).unwrap_or_default()
    }

    /// The grace period that the spec asks for.
    fn grace(&self) -> Duration {
        seconds(self.spec().termination_grace_period_seconds.unwrap_or(30))
    }

    /// Init containers, then the main ones.
    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.spec().init_containers.iter().flatten().chain(&self.spec().containers)
    }

    /// The images of its containers and of its image volumes.
    fn images(&self) -> Vec<String> {
        let volumes =
            self.spec().volumes.iter().flatten().filter_map(|volume| volume.image.as_ref()?.reference.clone());
        self.members().iter().filter_map(|member| member.container.image.clone()).chain(volumes).collect()
    }

    /// Every container with its role, in the order of starting.
    fn members(&self) -> Vec<Member<'_>> {
        let spec = self.spec();
        let member = |role, container| Member { role, container: Cow::Borrowed(container), target: None };
        let init = spec.init_containers.iter().flatten();
        let init = init.map(|init| member(if is_sidecar(init) { Role::Sidecar } else { Role::Init }, init));
        let main = spec.containers.iter().map(|main| member(Role::Main, main));
        init.chain(main).chain(spec.ephemeral_containers.iter().flatten().map(ephemeral)).collect()
    }
}

impl PodExt for Pod {
    fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or("default")
    }

    fn spec(&self) -> &PodSpec {
        static NONE: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
        self.spec.as_ref().unwrap_or(&NONE)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        lookup(&self.metadata.annotations, key)
    }
}

pub trait StatusExt {
    fn is_terminal(&self) -> bool;
    fn was_evicted(&self) -> bool;
    /// The statuses of init, main and ephemeral containers.
    fn containers(&self) -> impl Iterator<Item = &ContainerStatus>;
}

impl StatusExt for PodStatus {
    fn is_terminal(&self) -> bool {
        matches!(self.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    fn was_evicted(&self) -> bool {
        self.is_terminal() && self.reason.as_deref() == Some("Evicted")
    }

    fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        [&self.init_container_statuses, &self.container_statuses, &self.ephemeral_container_statuses]
            .into_iter()
            .flatten()
            .flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartPolicy {
    Always,
    OnFailure,
    Never,
}

impl RestartPolicy {
    pub fn named(name: &str) -> Self {
        match name {
            "Never" => Self::Never,
            "OnFailure" => Self::OnFailure,
            _ => Self::Always,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    /// An init container that keeps running.
    Sidecar,
    Main,
    Ephemeral,
}

/// One container of a pod.
pub struct Member<'a> {
    pub role: Role,
    pub container: Cow<'a, Container>,
    /// The container whose processes an ephemeral one sees.
    pub target: Option<&'a str>,
}

impl Member<'_> {
    pub fn name(&self) -> &str {
        &self.container.name
    }
}

pub fn is_sidecar(init: &Container) -> bool {
    init.restart_policy.as_deref() == Some("Always")
}

/// Whether the field at this path is meant to confine a pod, which must then not run without it.
pub fn confines(field: &str) -> bool {
    field.to_lowercase().contains("securitycontext")
}

pub fn lookup<'a>(map: &'a Option<BTreeMap<String, String>>, key: &str) -> Option<&'a str> {
    map.as_ref()?.get(key).map(String::as_str)
}

/// A sysctl's name with dots. Where its first separator is a slash, dots and slashes have swapped roles.
pub fn sysctl_name(name: &str) -> String {
    if name.chars().find(|letter| matches!(letter, '.' | '/')) != Some('/') {
        return name.to_owned();
    }
    name.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join(".")
}

/// The AppArmor profile that a container names by its field, by the older annotation, or through its pod.
pub fn app_armor(pod: &Pod, container: &Container) -> Option<AppArmorProfile> {
    let annotated = || {
        let value = pod.annotation(&format!("container.apparmor.security.beta.kubernetes.io/{}", container.name))?;
        let (kind, name) = match value {
            "" => return None,
            "unconfined" => ("Unconfined", None),
            "runtime/default" => ("RuntimeDefault", None),
            name => ("Localhost", Some(name.trim_start_matches("localhost/").to_owned())),
        };
        Some(AppArmorProfile { type_: kind.to_owned(), localhost_profile: name })
    };
    let own = container.security_context.as_ref().and_then(|context| context.app_armor_profile.clone());
    own.or_else(annotated).or_else(|| pod.security().app_armor_profile.clone())
}

/// A count of seconds from a spec, kept small enough to add to any instant.
pub fn seconds(count: impl Into<i64>) -> Duration {
    Duration::from_secs(count.into().clamp(0, i32::MAX.into()) as u64)
}

fn ephemeral(from: &EphemeralContainer) -> Member<'_> {
    let container = Container {
        name: from.name.clone(),
        image: from.image.clone(),
        image_pull_policy: from.image_pull_policy.clone(),
        command: from.command.clone(),
        args: from.args.clone(),
        working_dir: from.working_dir.clone(),
        env: from.env.clone(),
        env_from: from.env_from.clone(),
        security_context: from.security_context.clone(),
        stdin: from.stdin,
        stdin_once: from.stdin_once,
        tty: from.tty,
        termination_message_path: from.termination_message_path.clone(),
        termination_message_policy: from.termination_message_policy.clone(),
        volume_devices: from.volume_devices.clone(),
        volume_mounts: from.volume_mounts.clone(),
        ..Container::default()
    };
    let target = from.target_container_name.as_deref().filter(|name| !name.is_empty());
    Member { role: Role::Ephemeral, container: Cow::Owned(container), target }
}

/// A pod from YAML, for tests.
#[cfg(test)]
pub fn pod(spec: &str) -> Pod {
    let text = format!("{{metadata: {{name: web, namespace: shop, uid: u1}}, spec: {{{spec}}}}}");
    serde_json::from_value(coracle_base::yaml::documents(text.as_bytes()).unwrap().remove(0)).unwrap()
}
