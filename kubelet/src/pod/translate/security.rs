//! Namespaces, users and confinement.

use anyhow::{Context, bail, ensure};
use coracle_proto::cri::{self, NamespaceMode, ProfileType};
use k8s_openapi::api::core::v1::{Container, Pod, SELinuxOptions, SecurityContext};

use crate::config::Config;
use crate::pod::id_ranges::IdRange;
use crate::spec::{PodExt, app_armor};

const MASKED: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

pub fn id_mapping(ids: Option<IdRange>) -> Vec<cri::IdMapping> {
    ids.map(|ids| cri::IdMapping { host_id: ids.first, container_id: 0, length: ids.length }).into_iter().collect()
}

fn namespaces(pod: &Pod, ids: Option<IdRange>, target: Option<&str>) -> cri::NamespaceOption {
    let spec = pod.spec();
    let node_if = |on: bool| if on { NamespaceMode::Node } else { NamespaceMode::Pod }.into();
    let pid = match (target, spec.host_pid, spec.share_process_namespace) {
        (_, Some(true), _) => NamespaceMode::Node,
        (_, _, Some(true)) => NamespaceMode::Pod,
        (Some(_), ..) => NamespaceMode::Target,
        _ => NamespaceMode::Container,
    };
    cri::NamespaceOption {
        network: node_if(pod.on_host_network()),
        ipc: node_if(spec.host_ipc == Some(true)),
        pid: pid.into(),
        target_id: target.filter(|_| pid == NamespaceMode::Target).unwrap_or_default().to_owned(),
        userns_options: Some(cri::UserNamespace {
            mode: node_if(ids.is_none()),
            uids: id_mapping(ids),
            gids: id_mapping(ids),
        }),
    }
}

fn number(value: Option<i64>) -> Option<cri::Int64Value> {
    value.map(|value| cri::Int64Value { value })
}

fn selinux(options: &SELinuxOptions) -> cri::SeLinuxOption {
    let SELinuxOptions { user, role, type_, level } = options.clone();
    let [user, role, r#type, level] = [user, role, type_, level].map(Option::unwrap_or_default);
    cri::SeLinuxOption { user, role, r#type, level }
}

fn groups(pod: &Pod) -> Vec<i64> {
    pod.security().fs_group.iter().chain(pod.security().supplemental_groups.iter().flatten()).copied().collect()
}

fn groups_policy(pod: &Pod) -> i32 {
    let strict = pod.security().supplemental_groups_policy.as_deref() == Some("Strict");
    if strict { cri::SupplementalGroupsPolicy::Strict } else { cri::SupplementalGroupsPolicy::Merge }.into()
}

fn profile(kind: &str, localhost: Option<String>) -> anyhow::Result<cri::SecurityProfile> {
    let (kind, localhost_ref) = match kind {
        "RuntimeDefault" => (ProfileType::RuntimeDefault, String::new()),
        "Unconfined" => (ProfileType::Unconfined, String::new()),
        "Localhost" => {
            (ProfileType::Localhost, localhost.context("localhostProfile must be set if the type is Localhost")?)
        }
        other => bail!("unknown profile type {other:?}"),
    };
    Ok(cri::SecurityProfile { profile_type: kind.into(), localhost_ref })
}

pub fn sandbox_security(pod: &Pod, ids: Option<IdRange>) -> cri::LinuxSandboxSecurityContext {
    let shared = pod.security();
    let privileged = |own: &SecurityContext| own.privileged == Some(true);
    cri::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(pod, ids, None)),
        selinux_options: shared.se_linux_options.as_ref().map(selinux),
        run_as_user: number(shared.run_as_user),
        run_as_group: number(shared.run_as_user.and(shared.run_as_group)),
        supplemental_groups: groups(pod),
        supplemental_groups_policy: groups_policy(pod),
        privileged: pod
            .members()
            .iter()
            .any(|member| member.container.security_context.as_ref().is_some_and(privileged)),
        seccomp: Some(cri::SecurityProfile::default()),
        ..Default::default()
    }
}

/// `target` is the id of the container whose processes this one is to see.
pub fn container_security(
    pod: &Pod,
    container: &Container,
    image: &cri::Image,
    ids: Option<IdRange>,
    target: Option<&str>,
    config: &Config,
) -> anyhow::Result<cri::LinuxContainerSecurityContext> {
    let shared = pod.security();
    let own = container.security_context.clone().unwrap_or_default();
    let chosen_user = own.run_as_user.or(shared.run_as_user);
    let user = chosen_user.or(image.uid.as_ref().map(|uid| uid.value)).or(image.username.is_empty().then_some(0));
    if own.run_as_non_root.or(shared.run_as_non_root) == Some(true) {
        let whose = format!("(pod: {:?}, container: {})", pod.long_name(), container.name);
        ensure!(chosen_user != Some(0), "container's runAsUser breaks non-root policy {whose}");
        ensure!(user != Some(0), "container has runAsNonRoot and image will run as root {whose}");
        ensure!(
            user.is_some(),
            "container has runAsNonRoot and image has non-numeric user ({}), cannot verify user is non-root {whose}",
            image.username
        );
    }
    let seccomp = match own.seccomp_profile.as_ref().or(shared.seccomp_profile.as_ref()) {
        Some(chosen) => {
            let file = |name: &String| config.root_dir.join("seccomp").join(name).to_string_lossy().into_owned();
            profile(&chosen.type_, chosen.localhost_profile.as_ref().map(file)).context("seccompProfile")?
        }
        None => profile(if config.seccomp_default { "RuntimeDefault" } else { "Unconfined" }, None)?,
    };
    let apparmor = app_armor(pod, container).map(|chosen| profile(&chosen.type_, chosen.localhost_profile));
    let group = own.run_as_group.or(shared.run_as_group);
    // A runtime takes the group of the image's USER only if it is given no user.
    let names_user = chosen_user.is_some() || group.is_some();
    let unmasked = own.proc_mount.as_deref() == Some("Unmasked");
    Ok(cri::LinuxContainerSecurityContext {
        capabilities: own.capabilities.map(|capabilities| cri::Capability {
            add_capabilities: capabilities.add.unwrap_or_default(),
            drop_capabilities: capabilities.drop.unwrap_or_default(),
            ..Default::default()
        }),
        privileged: own.privileged == Some(true),
        namespace_options: Some(namespaces(pod, ids, target)),
        selinux_options: own.se_linux_options.as_ref().or(shared.se_linux_options.as_ref()).map(selinux),
        run_as_user: number(user.filter(|_| names_user)),
        run_as_username: if names_user && user.is_none() { image.username.clone() } else { String::new() },
        run_as_group: number(group),
        readonly_rootfs: own.read_only_root_filesystem == Some(true),
        supplemental_groups: groups(pod),
        supplemental_groups_policy: groups_policy(pod),
        no_new_privs: own.allow_privilege_escalation == Some(false),
        masked_paths: if unmasked { Vec::new() } else { masked_paths() },
        readonly_paths: if unmasked { Vec::new() } else { READ_ONLY.map(str::to_owned).into() },
        seccomp: Some(seccomp),
        apparmor: apparmor.transpose().context("appArmorProfile")?,
        ..Default::default()
    })
}

fn masked_paths() -> Vec<String> {
    let throttles = (0..).map(|cpu| format!("/sys/devices/system/cpu/cpu{cpu}/thermal_throttle"));
    MASKED
        .map(str::to_owned)
        .into_iter()
        .chain(throttles.take_while(|path| std::path::Path::new(path).exists()))
        .collect()
}
