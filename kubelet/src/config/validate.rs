//! Rules that hold between settings, and between the configuration and its host.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::table::Config;
use super::value::{CpuManagerPolicy, VerificationPolicy, parse_bool};

const SIGNALS: [&str; 9] = [
    "memory.available",
    "allocatableMemory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "containerfs.available",
    "containerfs.inodesFree",
    "pid.available",
];

fn image_allowlist(config: &Config) -> Result<()> {
    let allowlist = &config.image_verification_allowlist;
    ensure!(
        allowlist.is_empty() || config.image_verification_policy == VerificationPolicy::NeverVerifyAllowlistedImages,
        "preloadedImagesVerificationAllowlist: it needs imagePullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages"
    );
    for entry in allowlist {
        let is_valid = match entry.strip_suffix("/*") {
            Some(start) => !start.is_empty() && !start.contains('*') && start.trim_start() == start,
            None => coracle_images::Reference::parse(entry).is_ok_and(|image| image.name() == *entry),
        };
        ensure!(
            is_valid,
            "preloadedImagesVerificationAllowlist: {entry:?} is neither an image's full name without tag or digest, \
             nor the start of one followed by /*"
        );
    }
    Ok(())
}

pub fn validate(config: &Config) -> Result<()> {
    node(config)?;
    resources(config)?;
    super::numa::validate(config)?;
    image_allowlist(config)?;
    ensure!(
        !config.serialize_image_pulls || config.max_parallel_image_pulls.is_none_or(|pulls| pulls == 1),
        "maxParallelImagePulls: more than 1 needs serializeImagePulls: false"
    );
    ensure!(
        config.tls_cert_file.is_some() == config.tls_private_key_file.is_some(),
        "tlsCertFile and tlsPrivateKeyFile: give both or neither"
    );
    ensure!(
        config.lock_file.is_some() || !config.exit_on_lock_contention,
        "--exit-on-lock-contention: it needs --lock-file"
    );
    ensure!(
        config.kubeconfig.is_some() || config.bootstrap_kubeconfig.is_none(),
        "--bootstrap-kubeconfig: it needs --kubeconfig, the file to write"
    );
    for endpoint in
        [Some(&config.container_runtime_endpoint), config.image_service_endpoint.as_ref()].into_iter().flatten()
    {
        ensure!(
            endpoint.starts_with("unix://") || !endpoint.contains("://"),
            "containerRuntimeEndpoint and imageServiceEndpoint: {endpoint:?} is not a unix:// address"
        );
    }
    ensure!(
        config.shutdown_grace_period_critical_pods <= config.shutdown_grace_period,
        "shutdownGracePeriodCriticalPods: it is longer than shutdownGracePeriod, which includes it"
    );
    ensure!(
        config.shutdown_grace_period.is_zero() || config.shutdown_grace_period_by_pod_priority.is_empty(),
        "shutdownGracePeriodByPodPriority: give it or shutdownGracePeriod, not both"
    );
    for (field, is_set, gate) in [
        ("shutdownGracePeriod", !config.shutdown_grace_period.is_zero(), "GracefulNodeShutdown"),
        ("serverTLSBootstrap", config.server_tls_bootstrap, "RotateKubeletServerCertificate"),
    ] {
        ensure!(!is_set || config.gate(gate), "{field}: it needs the feature gate {gate}, which is turned off");
    }
    ensure!(
        config.enable_system_log_handler || config.given("enableSystemLogQuery") != true,
        "enableSystemLogQuery: it needs enableSystemLogHandler"
    );
    Ok(())
}

/// Refuses a change that would stop a working node from starting on this host.
pub fn can_replace(new: &Config, old: &Config) -> Result<()> {
    let files = |config: &Config| {
        [
            ("authentication.x509.clientCAFile", config.client_ca_file.clone()),
            ("tlsCertFile", config.tls_cert_file.clone()),
            ("tlsPrivateKeyFile", config.tls_private_key_file.clone()),
        ]
    };
    for ((field, path), (_, before)) in files(new).into_iter().zip(files(old)) {
        if let Some(path) = path.filter(|path| Some(path) != before.as_ref()) {
            std::fs::File::open(&path).with_context(|| format!("{field}: {}", path.display()))?;
        }
    }
    let ports = |config: &Config| {
        [
            ("port", config.address, config.port),
            ("readOnlyPort", config.address, config.read_only_port),
            ("healthzPort", config.healthz_bind_address, config.healthz_port),
        ]
    };
    for (field, address, port) in ports(new).into_iter().filter(|(.., port)| *port != 0) {
        // A port that the node holds already cannot be tried, but its new address can.
        let tried = if ports(old).iter().any(|(.., held)| *held == port) { 0 } else { port };
        if !ports(old).contains(&(field, address, port)) {
            std::net::TcpListener::bind((address, tried)).with_context(|| format!("{field}: {port} on {address}"))?;
        }
    }
    check_host(new)
}

/// Fails on a host that the configuration rules out.
pub fn check_host(config: &Config) -> Result<()> {
    let swaps = std::fs::read_to_string("/proc/swaps").unwrap_or_default();
    let swaps: Vec<_> = swaps.lines().skip(1).filter_map(|line| line.split_whitespace().next()).collect();
    // A box that only runs manifests has no scheduler for swap to mislead, and many come with zram.
    ensure!(
        swaps.is_empty() || !config.fail_swap_on || config.kubeconfig.is_none(),
        "swap is on ({}): turn it off, or set failSwapOn: false",
        swaps.join(", ")
    );
    let v2 = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    ensure!(v2 || !config.fail_cgroup_v1, "this host uses cgroup v1, and failCgroupV1 is set");
    super::numa::check_host(config)
}

fn node(config: &Config) -> Result<()> {
    let name = &config.node_name;
    ensure!(
        name.len() <= 253 && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c)),
        "--hostname-override: {name:?} is not a DNS name"
    );
    let ips = &config.node_ips;
    ensure!(
        ips.len() < 2
            || matches!(ips[..], [a, b] if a.is_ipv4() != b.is_ipv4() && !a.is_unspecified() && !b.is_unspecified()),
        "--node-ip: give one address, or one IPv4 and one IPv6 address"
    );
    ensure!(
        config.cloud_provider.as_deref().is_none_or(|provider| provider == "external"),
        "--cloud-provider: the only provider is \"external\""
    );
    for label in config.node_labels.keys() {
        ensure!(may_set_label(label), "--node-labels: a node may not give itself {label:?}; use kubectl label");
    }
    for cidr in config.pod_cidr.iter().flat_map(|list| list.split(',')) {
        ensure!(cidr.trim().parse::<ipnet::IpNet>().is_ok(), "podCIDR: {cidr:?} is not an address range");
    }
    Ok(())
}

/// The API server's NodeRestriction refuses the other labels in Kubernetes' own domains.
fn may_set_label(label: &str) -> bool {
    let Some((domain, name)) = label.split_once('/') else { return true };
    let within = |parent: &str| domain == parent || domain.ends_with(&format!(".{parent}"));
    match domain {
        "kubernetes.io" => ["hostname", "os", "arch"].contains(&name),
        "beta.kubernetes.io" => ["os", "arch", "instance-type"].contains(&name),
        "topology.kubernetes.io" | "failure-domain.beta.kubernetes.io" => ["zone", "region"].contains(&name),
        _ => {
            within("kubelet.kubernetes.io")
                || within("node.kubernetes.io")
                || !(within("kubernetes.io") || within("k8s.io"))
        }
    }
}

fn resources(config: &Config) -> Result<()> {
    for (field, thresholds) in [
        ("evictionHard", &config.eviction_hard),
        ("evictionSoft", &config.eviction_soft),
        ("evictionMinimumReclaim", &config.eviction_minimum_reclaim),
    ] {
        for signal in thresholds.keys() {
            ensure!(SIGNALS.contains(&signal.as_str()), "{field}: {signal:?} is none of {}", SIGNALS.join(", "));
        }
    }
    for signal in config.eviction_soft_grace_period.keys() {
        ensure!(
            SIGNALS.contains(&signal.as_str()),
            "evictionSoftGracePeriod: {signal:?} is none of {}",
            SIGNALS.join(", ")
        );
    }
    for signal in config.eviction_soft.keys() {
        ensure!(config.eviction_soft_grace_period.contains_key(signal), "evictionSoftGracePeriod: {signal} needs one");
    }
    for (field, reserved) in [("kubeReserved", &config.kube_reserved), ("systemReserved", &config.system_reserved)] {
        for resource in reserved.keys() {
            let known = ["cpu", "memory", "ephemeral-storage", "pid"].contains(&resource.as_str());
            ensure!(known, "{field}: {resource:?} is none of cpu, memory, ephemeral-storage, pid");
        }
    }
    let mut enforced = BTreeSet::new();
    for item in &config.enforce_node_allocatable {
        ensure!(
            enforced.insert(item.trim_end_matches("-compressible")),
            "enforceNodeAllocatable: {item} is there twice"
        );
        let complete = match item.as_str() {
            "pods" | "none" => true,
            "kube-reserved" | "kube-reserved-compressible" => config.kube_reserved_cgroup.is_some(),
            "system-reserved" | "system-reserved-compressible" => config.system_reserved_cgroup.is_some(),
            _ => {
                anyhow::bail!("enforceNodeAllocatable: {item:?} is none of pods, kube-reserved, system-reserved, none")
            }
        };
        ensure!(
            complete,
            "enforceNodeAllocatable: {item} needs its cgroup, kubeReservedCgroup or systemReservedCgroup"
        );
    }
    ensure!(!enforced.remove("none") || enforced.is_empty(), "enforceNodeAllocatable: none must stand alone");
    ensure!(
        config.cgroups_per_qos || enforced.is_empty(),
        "cgroupsPerQOS: false needs an empty enforceNodeAllocatable"
    );
    ensure!(
        config.cgroup_root.is_some() || config.given("systemCgroups").as_str().is_none_or(str::is_empty),
        "systemCgroups: it needs cgroupRoot"
    );
    ensure!(
        config.reserved_system_cpus.is_none()
            || (config.kube_reserved_cgroup.is_none() && config.system_reserved_cgroup.is_none()),
        "reservedSystemCPUs: it cannot go with kubeReservedCgroup or systemReservedCgroup"
    );
    ensure!(
        config.cpu_manager_policy == CpuManagerPolicy::Static || config.cpu_manager_policy_options.is_empty(),
        "cpuManagerPolicyOptions: they need cpuManagerPolicy: static"
    );
    let is_on =
        |option| config.cpu_manager_policy_options.get(option).is_some_and(|value| parse_bool(value) == Some(true));
    ensure!(
        !is_on("prefer-align-cpus-by-uncorecache") || !is_on("distribute-cpus-across-numa"),
        "cpuManagerPolicyOptions: prefer-align-cpus-by-uncorecache cannot go with distribute-cpus-across-numa"
    );
    ensure!(
        config.reserved_system_cpus.as_deref().is_none_or(|list| super::cpu_list(list).is_some()),
        "reservedSystemCPUs: expected a list such as \"0-1,4\""
    );
    Ok(())
}
