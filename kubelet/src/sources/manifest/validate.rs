//! The API server's rules for a pod, as far as the node relies on them.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::{Component, Path};

use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::{Pod, PodSpec, ResourceRequirements, SeccompProfile, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::validate_container;
use crate::resources;
use crate::spec::PodExt;

/// Fields, with what there is to say of each.
pub type Remarks = Vec<(String, String)>;

const LABEL: &str = "must be at most 63 lower-case letters, digits or '-', with a letter or digit at each end";
const SUBDOMAIN: &str =
    "must be at most 253 lower-case letters, digits, '-' or '.', with a letter or digit at each end";
pub const NEEDS_SERVER: &str = "a static pod may not refer to objects of the API server";

#[derive(Default)]
pub struct Rules {
    pub standalone: bool,
    pub faults: Remarks,
    pub warnings: Remarks,
}

fn is_word(text: &str) -> bool {
    let allowed = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '-');
    !text.is_empty() && text.chars().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
}

fn is_label(text: &str) -> bool {
    text.len() <= 63 && is_word(text)
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_word)
}

impl Rules {
    pub fn require(&mut self, holds: bool, at: &str, field: &str, text: &str) {
        if !holds {
            self.faults.push((format!("{at}.{field}").trim_matches('.').to_owned(), text.to_owned()));
        }
    }

    pub fn label(&mut self, value: &str, at: &str, field: &str) {
        self.require(is_label(value), at, field, &format!("{value:?} {LABEL}"));
    }

    pub fn subdomain(&mut self, value: &str, at: &str, field: &str) {
        self.require(is_subdomain(value), at, field, &format!("{value:?} {SUBDOMAIN}"));
    }

    pub fn one_of(&mut self, value: Option<&str>, allowed: &[&str], at: &str, field: &str) {
        if let Some(value) = value.filter(|value| !value.is_empty() && !allowed.contains(value)) {
            self.require(false, at, field, &format!("{value:?} is not one of {}", allowed.join(", ")));
        }
    }

    pub fn address(&mut self, value: &str, at: &str, field: &str) {
        self.require(value.parse::<IpAddr>().is_ok(), at, field, &format!("{value:?} is not an IP address"));
    }

    pub fn beneath(&mut self, path: Option<&str>, at: &str, field: &str) {
        let inside = Path::new(path.unwrap_or_default())
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        self.require(inside, at, field, "must be a relative path without '..'");
    }

    pub fn id(&mut self, id: Option<i64>, at: &str, field: &str) {
        self.require(
            id.is_none_or(|id| (0..=i32::MAX.into()).contains(&id)),
            at,
            field,
            "must be between 0 and 2147483647",
        );
    }

    pub fn seccomp(&mut self, profile: &Option<SeccompProfile>, at: &str) {
        let Some(SeccompProfile { type_, localhost_profile }) = profile else { return };
        let at = &format!("{at}.seccompProfile");
        self.require(!type_.is_empty(), at, "type", "is missing");
        self.one_of(Some(type_), &["RuntimeDefault", "Unconfined", "Localhost"], at, "type");
        self.require(
            localhost_profile.is_some() == (type_ == "Localhost"),
            at,
            "localhostProfile",
            "goes with the type Localhost, and only with it",
        );
        self.beneath(localhost_profile.as_deref(), at, "localhostProfile");
    }

    pub fn resources(&mut self, of: &Option<ResourceRequirements>, at: &str) {
        let Some(ResourceRequirements { requests, limits, .. }) = of else { return };
        for (list, entries) in [("limits", limits), ("requests", requests)] {
            for (name, quantity) in entries.iter().flatten() {
                let field = &format!("resources.{list}.{name}");
                let known = ["cpu", "memory", "ephemeral-storage"].contains(&name.as_str())
                    || name.starts_with("hugepages-")
                    || name.contains('/');
                self.require(
                    known,
                    at,
                    field,
                    "is not cpu, memory, ephemeral-storage, hugepages-* or a name with a domain",
                );
                match Amount::parse(&quantity.0) {
                    Ok(amount) => self.require(amount >= Amount::ZERO, at, field, "must not be negative"),
                    Err(error) => self.require(false, at, field, &error.to_string()),
                }
                let capped = list == "requests" && limits.as_ref().is_some_and(|limits| limits.contains_key(name));
                self.require(
                    !capped || resources::request(of, name) <= resources::limit(of, name),
                    at,
                    field,
                    "must not be above its limit",
                );
            }
        }
    }
}

/// The name, namespace and UID of any object, which become parts of paths.
pub fn identity(metadata: &ObjectMeta) -> Remarks {
    let mut rules = Rules::default();
    match metadata.name.as_deref() {
        Some(name) => rules.subdomain(name, "metadata", "name"),
        None => rules.require(false, "metadata", "name", "is missing"),
    }
    for (value, field) in [(&metadata.namespace, "namespace"), (&metadata.uid, "uid")] {
        value.iter().filter(|value| !value.is_empty()).for_each(|value| rules.label(value, "metadata", field));
    }
    rules.faults
}

/// The faults of a defaulted pod, and warnings.
pub fn check(pod: &Pod, standalone: bool) -> (Remarks, Remarks) {
    let mut rules = Rules { standalone, ..Rules::default() };
    let spec = pod.spec();
    rules.require(!spec.containers.is_empty(), "spec", "containers", "must list at least one container");
    rules.require(
        spec.ephemeral_containers.iter().flatten().count() == 0,
        "spec",
        "ephemeralContainers",
        "cannot be set on a new pod",
    );
    rules.one_of(spec.restart_policy.as_deref(), &["Always", "OnFailure", "Never"], "spec", "restartPolicy");
    rules.require(
        spec.active_deadline_seconds.is_none_or(|seconds| seconds > 0),
        "spec",
        "activeDeadlineSeconds",
        "must be above 0",
    );
    rules.resources(&spec.resources, "spec");
    spec.runtime_class_name.iter().for_each(|name| rules.subdomain(name, "spec", "runtimeClassName"));
    rules.require(spec.resource_claims.iter().flatten().count() == 0, "spec", "resourceClaims", NEEDS_SERVER);
    rules.require(
        standalone || spec.service_account_name.as_deref().is_none_or(str::is_empty),
        "spec",
        "serviceAccountName",
        NEEDS_SERVER,
    );
    rules.require(
        standalone || spec.image_pull_secrets.iter().flatten().count() == 0,
        "spec",
        "imagePullSecrets",
        NEEDS_SERVER,
    );
    naming(&mut rules, spec);
    isolation(&mut rules, pod);

    let mut names = HashSet::new();
    for (at, volume) in spec.volumes.iter().flatten().enumerate() {
        let at = &format!("spec.volumes[{at}]");
        rules.require(names.insert(&volume.name), at, "name", &format!("{:?} is used twice", volume.name));
        check_volume(&mut rules, volume, at);
    }
    let volumes = names;
    let mut names = HashSet::new();
    for (list, containers) in
        [("initContainers", spec.init_containers.as_deref().unwrap_or_default()), ("containers", &spec.containers)]
    {
        for (at, container) in containers.iter().enumerate() {
            let at = &format!("spec.{list}[{at}]");
            rules.require(names.insert(&container.name), at, "name", &format!("{:?} is used twice", container.name));
            validate_container::check(&mut rules, pod, container, list == "initContainers", &volumes, at);
        }
    }
    (rules.faults, rules.warnings)
}

fn naming(rules: &mut Rules, spec: &PodSpec) {
    for (value, field) in [(&spec.hostname, "hostname"), (&spec.subdomain, "subdomain")] {
        value.iter().filter(|value| !value.is_empty()).for_each(|value| rules.label(value, "spec", field));
    }
    spec.hostname_override.iter().for_each(|name| rules.subdomain(name, "spec", "hostnameOverride"));
    for (at, alias) in spec.host_aliases.iter().flatten().enumerate() {
        let at = &format!("spec.hostAliases[{at}]");
        rules.address(&alias.ip, at, "ip");
        alias.hostnames.iter().flatten().for_each(|name| rules.subdomain(name, at, "hostnames"));
    }
    rules.one_of(
        spec.dns_policy.as_deref(),
        &["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"],
        "spec",
        "dnsPolicy",
    );
    let dns = spec.dns_config.clone().unwrap_or_default();
    let at = "spec.dnsConfig";
    let servers = dns.nameservers.unwrap_or_default();
    rules.require(
        spec.dns_policy.as_deref() != Some("None") || !servers.is_empty(),
        at,
        "nameservers",
        "must list one when dnsPolicy is None",
    );
    servers.iter().for_each(|server| rules.address(server, at, "nameservers"));
    let unbroken = |text: &String| !text.contains(|letter: char| letter.is_whitespace() || letter.is_control());
    rules.require(dns.searches.iter().flatten().all(unbroken), at, "searches", "must be domain names");
    let options = dns.options.iter().flatten().flat_map(|option| [&option.name, &option.value]).flatten();
    rules.require(options.into_iter().all(unbroken), at, "options", "must not hold spaces");
}

fn isolation(rules: &mut Rules, pod: &Pod) {
    let security = pod.security();
    let at = "spec.securityContext";
    let spec = pod.spec();
    let of_host = [spec.host_network, spec.host_pid, spec.host_ipc].contains(&Some(true));
    rules.require(
        spec.host_users != Some(false) || !of_host,
        "spec",
        "hostUsers",
        "cannot be false with a namespace of the host",
    );
    let both = spec.share_process_namespace == Some(true) && spec.host_pid == Some(true);
    rules.require(!both, "spec", "shareProcessNamespace", "cannot be set with hostPID");
    for (id, field) in
        [(security.run_as_user, "runAsUser"), (security.run_as_group, "runAsGroup"), (security.fs_group, "fsGroup")]
    {
        rules.id(id, at, field);
    }
    security.supplemental_groups.iter().flatten().for_each(|id| rules.id(Some(*id), at, "supplementalGroups"));
    rules.one_of(security.supplemental_groups_policy.as_deref(), &["Merge", "Strict"], at, "supplementalGroupsPolicy");
    rules.one_of(security.fs_group_change_policy.as_deref(), &["Always", "OnRootMismatch"], at, "fsGroupChangePolicy");
    rules.seccomp(&security.seccomp_profile, at);
    for (index, sysctl) in security.sysctls.iter().flatten().enumerate() {
        let is_part = |part: &str| is_label(&part.replace('_', "-"));
        let field = &format!("sysctls[{index}].name");
        rules.require(
            sysctl.name.split(['.', '/']).all(is_part),
            at,
            field,
            &format!("{:?} is not the name of a sysctl", sysctl.name),
        );
    }
}

fn check_volume(rules: &mut Rules, volume: &Volume, at: &str) {
    rules.label(&volume.name, at, "name");
    let Ok(Value::Object(mut sources)) = serde_json::to_value(volume) else { return };
    sources.remove("name");
    rules.require(sources.len() == 1, at, "", "must have exactly one source");
    let projections = volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
    let projected = projections.filter_map(|source| serde_json::from_value(serde_json::to_value(source).ok()?).ok());
    let projected: Vec<serde_json::Map<String, Value>> = projected.collect();
    for (kind, source) in sources.iter().chain(projected.iter().flatten()) {
        let local =
            rules.standalone || !["configMap", "secret", "csi", "persistentVolumeClaim"].contains(&kind.as_str());
        let remote = ["ephemeral", "serviceAccountToken", "clusterTrustBundle", "podCertificate"];
        let why = if rules.standalone { "it needs an API server, and this box has none" } else { NEEDS_SERVER };
        rules.require(local && !remote.contains(&kind.as_str()), at, kind, why);
        let items = source["items"].as_array().map_or(&[][..], Vec::as_slice);
        items.iter().for_each(|item| rules.beneath(item["path"].as_str(), at, &format!("{kind}.items.path")));
        let modes = items.iter().map(|item| &item["mode"]).chain([&source["defaultMode"]]).filter_map(Value::as_i64);
        rules.require(
            modes.into_iter().all(|mode| (0..=0o777).contains(&mode)),
            at,
            kind,
            "a mode must be between 0 and 0777 (octal)",
        );
    }
    if let Some(claim) = &volume.persistent_volume_claim {
        rules.subdomain(&claim.claim_name, at, "persistentVolumeClaim.claimName");
    }
    if let Some(host) = &volume.host_path {
        let plain =
            host.path.starts_with('/') && !Path::new(&host.path).components().any(|part| part == Component::ParentDir);
        rules.require(plain, at, "hostPath.path", "must be an absolute path without '..'");
        let kinds = ["DirectoryOrCreate", "Directory", "FileOrCreate", "File", "Socket", "CharDevice", "BlockDevice"];
        rules.one_of(host.type_.as_deref(), &kinds, at, "hostPath.type");
    }
    if let Some(Err(error)) =
        volume.empty_dir.as_ref().and_then(|of| of.size_limit.as_ref()).map(|size| Amount::parse(&size.0))
    {
        rules.require(false, at, "emptyDir.sizeLimit", &error.to_string());
    }
}
