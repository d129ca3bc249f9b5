//! Every flag and KubeletConfiguration field of kubelet 1.34.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::Taint;
use serde_json::Value;

use super::numa::ReservedMemory;
use super::schema::{Field, field, settings};
use super::value::*;

type Map<T> = BTreeMap<String, T>;

settings! {
    honoured {
        // Files and identity.
        /// A KubeletConfiguration file. Flags override it.
        #[allow(dead_code, reason = "it is read from the flags, before there is a Config")]
        config_file: Option<PathBuf> = "", "config", null;
        /// A folder of *.conf drop-ins, which override that file in the order of their names.
        #[allow(dead_code, reason = "it is read from the flags, before there is a Config")]
        config_dir: Option<PathBuf> = "", "config-dir", null;
        /// The folder of the pods' volumes and the plugins' sockets.
        root_dir: PathBuf = "", "root-dir", "/var/lib/kubelet";
        /// The folder of the node's certificates and keys.
        cert_dir: PathBuf = "", "cert-dir", "/var/lib/kubelet/pki";
        pod_logs_dir: PathBuf = "podLogsDir", "", "/var/log/pods";
        /// How to reach the API server. Without it, the node is standalone.
        kubeconfig: Option<PathBuf> = "", "kubeconfig", null;
        /// The credentials with which to ask for a client certificate, while the node has none.
        bootstrap_kubeconfig: Option<PathBuf> = "", "bootstrap-kubeconfig", null;
        rotate_certificates: bool = "rotateCertificates", "rotate-certificates", false;
        server_tls_bootstrap: bool = "serverTLSBootstrap", "rotate-server-certificates", false;
        kube_api_qps: Option<u32> = "kubeAPIQPS", "kube-api-qps", null;
        kube_api_burst: u32 = "kubeAPIBurst", "kube-api-burst", 100;
        event_record_qps: u32 = "eventRecordQPS", "event-qps", 50;
        event_burst: u32 = "eventBurst", "event-burst", 100;
        feature_gates: Map<bool> = "featureGates", "feature-gates", null;

        // The Node object.
        /// The node's name, taken in lower case. Without it, the host's name.
        node_name: String = "", "hostname-override", null;
        /// The node's address, or one of each family.
        node_ips: Vec<IpAddr> = "", "node-ip", null;
        /// Labels for the Node object, as key=value,...
        node_labels: Map<String> = "", "node-labels", null;
        /// "external" leaves the addresses to a cloud controller.
        cloud_provider: Option<String> = "", "cloud-provider", null;
        provider_id: Option<String> = "providerID", "provider-id", null;
        register_node: bool = "registerNode", "register-node", true;
        register_with_taints: Vec<Taint> = "registerWithTaints", "register-with-taints", null;
        node_status_update_frequency: Duration = "nodeStatusUpdateFrequency", "node-status-update-frequency", "10s";
        node_status_report_frequency: Duration = "nodeStatusReportFrequency", "", "5m0s";
        node_status_max_images: i32 = "nodeStatusMaxImages", "node-status-max-images", 50;
        node_lease_duration_seconds: u32 = "nodeLeaseDurationSeconds", "", 40;
        enable_controller_attach_detach: bool = "enableControllerAttachDetach", "enable-controller-attach-detach", true;
        max_pods: u32 = "maxPods", "max-pods", 110;
        pods_per_core: u32 = "podsPerCore", "pods-per-core", 0;
        pod_cidr: Option<String> = "podCIDR", "pod-cidr", null;
        /// Files to try for the id of this boot.
        boot_id_file: Vec<PathBuf> = "", "boot-id-file", ["/proc/sys/kernel/random/boot_id"];
        /// Files to try for the machine's id.
        machine_id_file: Vec<PathBuf> = "", "machine-id-file", ["/etc/machine-id", "/var/lib/dbus/machine-id"];

        // Pods.
        static_pod_path: Option<PathBuf> = "staticPodPath", "pod-manifest-path", null;
        static_pod_url: Option<String> = "staticPodURL", "manifest-url", null;
        static_pod_url_header: Map<Vec<String>> = "staticPodURLHeader", "manifest-url-header", null;
        file_check_frequency: Duration = "fileCheckFrequency", "file-check-frequency", "20s";
        http_check_frequency: Duration = "httpCheckFrequency", "http-check-frequency", "20s";
        sync_frequency: Duration = "syncFrequency", "sync-frequency", "1m0s";
        run_once: bool = "runOnce", "runonce", false;
        cluster_domain: String = "clusterDomain", "cluster-domain", null;
        cluster_dns: Vec<IpAddr> = "clusterDNS", "cluster-dns", null;
        resolv_conf: Option<PathBuf> = "resolvConf", "resolv-conf", "/etc/resolv.conf";
        allowed_unsafe_sysctls: Vec<String> = "allowedUnsafeSysctls", "allowed-unsafe-sysctls", null;
        seccomp_default: bool = "seccompDefault", "seccomp-default", false;
        ids_per_pod: u32 = "userNamespaces.idsPerPod", "", 65536;
        max_container_restart_period: Option<Duration> = "crashLoopBackOff.maxContainerRestartPeriod", "", null;
        volume_plugin_dir: PathBuf = "volumePluginDir", "volume-plugin-dir", "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/";
        volume_stats_agg_period: Duration = "volumeStatsAggPeriod", "volume-stats-agg-period", "1m0s";
        shutdown_grace_period: Duration = "shutdownGracePeriod", "", "0s";
        shutdown_grace_period_critical_pods: Duration = "shutdownGracePeriodCriticalPods", "", "0s";
        shutdown_grace_period_by_pod_priority: Vec<ShutdownPeriod> = "shutdownGracePeriodByPodPriority", "", null;

        // The runtime, images and logs.
        container_runtime_endpoint: String = "containerRuntimeEndpoint", "container-runtime-endpoint", "unix:///run/coracle/cri.sock";
        image_service_endpoint: Option<String> = "imageServiceEndpoint", "image-service-endpoint", null;
        runtime_request_timeout: Duration = "runtimeRequestTimeout", "runtime-request-timeout", "2m0s";
        registry_pull_qps: u32 = "registryPullQPS", "registry-qps", 5;
        registry_burst: u32 = "registryBurst", "registry-burst", 10;
        serialize_image_pulls: bool = "serializeImagePulls", "serialize-image-pulls", true;
        max_parallel_image_pulls: Option<u32> = "maxParallelImagePulls", "", null;
        image_verification_policy: VerificationPolicy = "imagePullCredentialsVerificationPolicy", "", "NeverVerifyPreloadedImages";
        image_verification_allowlist: Vec<String> = "preloadedImagesVerificationAllowlist", "", null;
        /// A CredentialProviderConfig, for programs that give registry logins.
        image_credential_provider_config: Option<PathBuf> = "", "image-credential-provider-config", null;
        /// The folder of those credential providers.
        image_credential_provider_bin_dir: Option<PathBuf> = "", "image-credential-provider-bin-dir", null;
        image_minimum_gc_age: Duration = "imageMinimumGCAge", "minimum-image-ttl-duration", "2m0s";
        image_maximum_gc_age: Duration = "imageMaximumGCAge", "", "0s";
        image_gc_high_threshold_percent: u8 = "imageGCHighThresholdPercent", "image-gc-high-threshold", 85;
        image_gc_low_threshold_percent: u8 = "imageGCLowThresholdPercent", "image-gc-low-threshold", 80;
        container_log_max_size: Amount = "containerLogMaxSize", "container-log-max-size", "10Mi";
        container_log_max_files: u32 = "containerLogMaxFiles", "container-log-max-files", 5;
        container_log_monitor_interval: Duration = "containerLogMonitorInterval", "", "10s";

        // Resources.
        cgroup_driver: CgroupDriver = "cgroupDriver", "cgroup-driver", "cgroupfs";
        cgroup_root: Option<String> = "cgroupRoot", "cgroup-root", null;
        cgroups_per_qos: bool = "cgroupsPerQOS", "cgroups-per-qos", true;
        kube_reserved: Map<Amount> = "kubeReserved", "kube-reserved", null;
        system_reserved: Map<Amount> = "systemReserved", "system-reserved", null;
        kube_reserved_cgroup: Option<String> = "kubeReservedCgroup", "kube-reserved-cgroup", null;
        system_reserved_cgroup: Option<String> = "systemReservedCgroup", "system-reserved-cgroup", null;
        reserved_system_cpus: Option<String> = "reservedSystemCPUs", "reserved-cpus", null;
        enforce_node_allocatable: Vec<String> = "enforceNodeAllocatable", "enforce-node-allocatable", ["pods"];
        /// Do not take the hard eviction thresholds off what is allocatable.
        allocatable_ignores_eviction: bool = "", "experimental-allocatable-ignore-eviction", false;
        cpu_manager_policy: CpuManagerPolicy = "cpuManagerPolicy", "cpu-manager-policy", "none";
        cpu_manager_policy_options: Map<String> = "cpuManagerPolicyOptions", "cpu-manager-policy-options", null;
        memory_manager_policy: MemoryManagerPolicy = "memoryManagerPolicy", "memory-manager-policy", "None";
        reserved_memory: ReservedMemory = "reservedMemory", "reserved-memory", null;
        topology_manager_policy: TopologyPolicy = "topologyManagerPolicy", "topology-manager-policy", "none";
        topology_manager_scope: TopologyScope = "topologyManagerScope", "topology-manager-scope", "container";
        topology_manager_policy_options: Map<String> = "topologyManagerPolicyOptions", "topology-manager-policy-options", null;
        qos_reserved: Map<String> = "qosReserved", "qos-reserved", null;
        memory_throttling_factor: f64 = "memoryThrottlingFactor", "", 0.9;
        cpu_cfs_quota: bool = "cpuCFSQuota", "cpu-cfs-quota", true;
        cpu_cfs_quota_period: Duration = "cpuCFSQuotaPeriod", "cpu-cfs-quota-period", "100ms";
        pod_pids_limit: i64 = "podPidsLimit", "pod-max-pids", (-1);
        single_process_oom_kill: bool = "singleProcessOOMKill", "", false;
        swap_behavior: SwapBehavior = "memorySwap.swapBehavior", "", "NoSwap";
        local_storage_capacity_isolation: bool = "localStorageCapacityIsolation", "local-storage-capacity-isolation", true;
        eviction_hard: Map<Threshold> = "evictionHard", "eviction-hard", {
            "imagefs.available": "15%", "imagefs.inodesFree": "5%", "memory.available": "100Mi",
            "nodefs.available": "10%", "nodefs.inodesFree": "5%"
        };
        eviction_soft: Map<Threshold> = "evictionSoft", "eviction-soft", null;
        eviction_soft_grace_period: Map<Duration> = "evictionSoftGracePeriod", "eviction-soft-grace-period", null;
        eviction_minimum_reclaim: Map<Threshold> = "evictionMinimumReclaim", "eviction-minimum-reclaim", null;
        eviction_max_pod_grace_period: i32 = "evictionMaxPodGracePeriod", "eviction-max-pod-grace-period", 0;
        eviction_pressure_transition_period: Duration = "evictionPressureTransitionPeriod", "eviction-pressure-transition-period", "5m0s";
        merge_default_eviction_settings: bool = "mergeDefaultEvictionSettings", "", false;

        // The HTTP ports.
        enable_server: bool = "enableServer", "enable-server", true;
        address: IpAddr = "address", "address", "0.0.0.0";
        port: u16 = "port", "port", 10250;
        read_only_port: u16 = "readOnlyPort", "read-only-port", 0;
        healthz_port: u16 = "healthzPort", "healthz-port", 10248;
        healthz_bind_address: IpAddr = "healthzBindAddress", "healthz-bind-address", "127.0.0.1";
        tls_cert_file: Option<PathBuf> = "tlsCertFile", "tls-cert-file", null;
        tls_private_key_file: Option<PathBuf> = "tlsPrivateKeyFile", "tls-private-key-file", null;
        tls_cipher_suites: Vec<String> = "tlsCipherSuites", "tls-cipher-suites", null;
        tls_curve_preferences: Vec<u16> = "tlsCurvePreferences", "tls-curve-preferences", null;
        tls_min_version: Option<String> = "tlsMinVersion", "tls-min-version", null;
        client_ca_file: Option<PathBuf> = "authentication.x509.clientCAFile", "client-ca-file", null;
        anonymous_auth: bool = "authentication.anonymous.enabled", "anonymous-auth", false;
        token_webhook: bool = "authentication.webhook.enabled", "authentication-token-webhook", true;
        token_webhook_cache_ttl: Duration = "authentication.webhook.cacheTTL", "authentication-token-webhook-cache-ttl", "2m0s";
        authorization_mode: AuthorizationMode = "authorization.mode", "authorization-mode", "Webhook";
        cache_authorized_ttl: Duration = "authorization.webhook.cacheAuthorizedTTL", "authorization-webhook-cache-authorized-ttl", "5m0s";
        cache_unauthorized_ttl: Duration = "authorization.webhook.cacheUnauthorizedTTL", "authorization-webhook-cache-unauthorized-ttl", "30s";
        enable_debugging_handlers: bool = "enableDebuggingHandlers", "enable-debugging-handlers", true;
        enable_debug_flags_handler: bool = "enableDebugFlagsHandler", "", true;
        enable_system_log_query: bool = "enableSystemLogQuery", "", false;
        enable_system_log_handler: bool = "enableSystemLogHandler", "", true;

        // The process and its host.
        verbosity: u32 = "logging.verbosity", "v", 0;
        log_format: LogFormat = "logging.format", "logging-format", "text";
        /// A file to lock before the node starts.
        lock_file: Option<PathBuf> = "", "lock-file", null;
        /// Exit when another process opens the lock file.
        exit_on_lock_contention: bool = "", "exit-on-lock-contention", false;
        oom_score_adj: i32 = "oomScoreAdj", "oom-score-adj", (-999);
        max_open_files: u64 = "maxOpenFiles", "max-open-files", 1000000;
        protect_kernel_defaults: bool = "protectKernelDefaults", "protect-kernel-defaults", false;
        make_iptables_util_chains: bool = "makeIPTablesUtilChains", "make-iptables-util-chains", true;
        fail_swap_on: bool = "failSwapOn", "fail-swap-on", true;
        fail_cgroup_v1: bool = "failCgroupV1", "fail-cgroupv1", false;
    }
    ignored {
        "sandboxes need no image" {
            String = "", "pod-infra-container-image", null;
        }
        "this work is driven by events" {
            ChangeDetection = "configMapAndSecretChangeDetectionStrategy", "", "Watch";
            Duration = "cpuManagerReconcilePeriod", "cpu-manager-reconcile-period", "10s";
            bool = "kernelMemcgNotification", "kernel-memcg-notification", false;
            u32 = "containerLogMaxWorkers", "", 1;
        }
        "daemons stay in the cgroups that they were started in" {
            Option<String> = "kubeletCgroups", "kubelet-cgroups", null;
            String = "systemCgroups", "system-cgroups", null;
            String = "", "runtime-cgroups", null;
        }
        "one ended run of each container is kept, for as long as its pod" {
            i32 = "", "maximum-dead-containers", (-1);
            i32 = "", "maximum-dead-containers-per-container", 1;
            Duration = "", "minimum-container-ttl-duration", "0s";
        }
        "upstream no longer uses it either" {
            Duration = "streamingConnectionIdleTimeout", "streaming-connection-idle-timeout", "4h0m0s";
        }
        "the pod network sets this" {
            HairpinMode = "hairpinMode", "hairpin-mode", "promiscuous-bridge";
            u8 = "iptablesMasqueradeBit", "", 14;
            u8 = "iptablesDropBit", "", 15;
        }
        "the API is spoken in JSON" {
            String = "contentType", "kube-api-content-type", "application/vnd.kubernetes.protobuf";
        }
        "mounts are made by system calls" {
            String = "", "experimental-mounter-path", null;
        }
        "there is no profiler, tracing or hidden metric" {
            bool = "enableProfilingHandler", "", true;
            bool = "enableContentionProfiling", "contention-profiling", false;
            Value = "tracing", "", null;
            String = "showHiddenMetricsForVersion", "", null;
        }
        "the log is one unbuffered stream with one level" {
            Value = "logging.flushFrequency", "log-flush-frequency", "5s";
            Value = "logging.vmodule", "vmodule", null;
            bool = "logging.options.text.splitStream", "log-text-split-stream", false;
            Amount = "logging.options.text.infoBufferSize", "log-text-info-buffer-size", "0";
            bool = "logging.options.json.splitStream", "log-json-split-stream", false;
            Amount = "logging.options.json.infoBufferSize", "log-json-info-buffer-size", "0";
        }
        "there is no cAdvisor; figures are read when asked for" {
            u32 = "", "application-metrics-count-limit", 100;
            String = "", "container-hints", "/etc/cadvisor/container_hints.json";
            String = "", "containerd", "/run/containerd/containerd.sock";
            String = "", "containerd-namespace", "k8s.io";
            bool = "", "enable-load-reader", false;
            String = "", "event-storage-age-limit", "default=0";
            String = "", "event-storage-event-limit", "default=0";
            Duration = "", "global-housekeeping-interval", "1m0s";
            Duration = "", "housekeeping-interval", "10s";
            bool = "", "log-cadvisor-usage", false;
            Duration = "", "storage-driver-buffer-duration", "1m0s";
            String = "", "storage-driver-db", "cadvisor";
            String = "", "storage-driver-host", "localhost:8086";
            String = "", "storage-driver-password", "root";
            bool = "", "storage-driver-secure", false;
            String = "", "storage-driver-table", "stats";
            String = "", "storage-driver-user", "root";
        }
    }
}

/// Fields in which zero or "" stands for itself. Elsewhere in a file it stands for the default.
pub const KEEPS_ZERO: &[&str] = &[
    "registryPullQPS",
    "eventRecordQPS",
    "kubeAPIQPS",
    "healthzPort",
    "oomScoreAdj",
    "imageGCHighThresholdPercent",
    "imageGCLowThresholdPercent",
    "podPidsLimit",
    "resolvConf",
    "nodeStatusMaxImages",
    "containerLogMaxFiles",
    "maxParallelImagePulls",
    "containerLogMaxWorkers",
    "containerLogMonitorInterval",
    "memoryThrottlingFactor",
    "userNamespaces.idsPerPod",
];

/// Fields whose relative paths start at the folder of the configuration file.
pub const RELATIVE_TO_FILE: &[&str] = &[
    "staticPodPath",
    "podLogsDir",
    "authentication.x509.clientCAFile",
    "tlsCertFile",
    "tlsPrivateKeyFile",
    "resolvConf",
];

/// Lists of addresses in which an entry that is no address is dropped with a warning. By their flags.
const DROPS_BAD_ADDRESSES: &[&str] = &["cluster-dns", "node-ip"];

/// Takes out of a value what upstream passes over, and returns it.
pub fn drop_bad_addresses(field: &Field, value: &mut Value) -> Vec<Value> {
    let is_bad = |entry: &mut Value| entry.as_str().is_some_and(|text| parse_ip(text).is_none());
    match value {
        Value::Array(list) if DROPS_BAD_ADDRESSES.contains(&field.flag) => list.extract_if(.., is_bad).collect(),
        _ => Vec::new(),
    }
}
