//! The counted series, under upstream's names. Callers give the labels' values in the order listed.

use coracle_base::series;

series! { write_probes:
    PROBES: Counter = "prober_probe_total" ["container", "namespace", "pod", "pod_uid", "probe_type", "result"]
        "Probes by type (Liveness, Readiness, Startup) and result (successful, failed, unknown).";
    PROBE_DURATION: Histogram = "prober_probe_duration_seconds" ["container", "namespace", "pod", "probe_type"]
        "How long probes took.";
}

series! { write_kubelet:
    POD_START: Histogram = "kubelet_pod_start_duration_seconds" []
        "From the first sight of a pod until it runs.";
    POD_WORKER: Histogram = "kubelet_pod_worker_duration_seconds" ["operation_type"]
        "One round of work on a pod: create, update or sync.";
    RELIST: Histogram = "kubelet_pleg_relist_duration_seconds" []
        "Reading a pod's containers from the runtime.";
    CGROUP_OPERATION: Histogram = "kubelet_cgroup_manager_duration_seconds" ["operation_type"]
        "Work on a pod's cgroup: create, update or destroy.";
    RUNTIME_OPERATIONS: Counter = "kubelet_runtime_operations_total" ["operation_type"]
        "Calls to the container runtime.";
    RUNTIME_ERRORS: Counter = "kubelet_runtime_operations_errors_total" ["operation_type"]
        "Calls to the container runtime that failed.";
    RUNTIME_DURATION: Histogram = "kubelet_runtime_operations_duration_seconds" ["operation_type"]
        "How long calls to the container runtime took.";
    STORAGE_OPERATION: Histogram = "storage_operation_duration_seconds" ["operation_name", "status", "volume_plugin"]
        "Work on volumes: volume_mount or volume_unmount, with success or fail-unknown.";
    EVICTIONS: Counter = "kubelet_evictions" ["eviction_signal"]
        "Pods evicted.";
    CPU_PINNING_REQUESTS: Counter = "kubelet_cpu_manager_pinning_requests_total" []
        "Containers that asked for CPUs of their own.";
    CPU_PINNING_ERRORS: Counter = "kubelet_cpu_manager_pinning_errors_total" []
        "Containers that could not have CPUs of their own.";
    EXCLUSIVE_CPUS: Gauge = "kubelet_cpu_manager_exclusive_cpu_allocation_count" []
        "CPUs that containers have to themselves.";
    CPUS_PER_NODE: Gauge = "kubelet_cpu_manager_allocation_per_numa" ["numa_node"]
        "CPUs that containers have to themselves, by NUMA node.";
    SHARED_POOL: Gauge = "kubelet_cpu_manager_shared_pool_size_millicores" []
        "CPUs that are neither reserved nor a container's own, in thousandths.";
    MEMORY_PINNING_REQUESTS: Counter = "kubelet_memory_manager_pinning_requests_total" []
        "Containers whose memory was to be bound to NUMA nodes.";
    MEMORY_PINNING_ERRORS: Counter = "kubelet_memory_manager_pinning_errors_total" []
        "Containers whose memory could not be bound to NUMA nodes.";
    TOPOLOGY_REQUESTS: Counter = "kubelet_topology_manager_admission_requests_total" []
        "New pods that the topology policy has judged.";
    TOPOLOGY_ERRORS: Counter = "kubelet_topology_manager_admission_errors_total" []
        "New pods that could not have their CPUs, memory and devices as the topology policy demands.";
    TOPOLOGY_DURATION: Histogram = "kubelet_topology_manager_admission_duration_ms" []
        "Choosing a pod's CPUs, memory and devices, in milliseconds.";
    ALIGNED: Counter = "kubelet_container_aligned_compute_resources_count" ["boundary", "scope"]
        "Containers or pods that were aligned to a numa_node, physical_cpu or uncore_cache.";
    NOT_ALIGNED: Counter = "kubelet_container_aligned_compute_resources_failure_count" ["boundary", "scope"]
        "Containers or pods that could not be aligned to a numa_node or physical_cpu.";
    MANIFESTS_REFUSED: Gauge = "coracle_manifests_refused" []
        "Manifests whose present content is refused.";
    ROLLOUTS_FAILED: Gauge = "coracle_rollouts_failed" []
        "Workloads of a box with no cluster whose latest rollout has failed.";
}

/// Drops the series of a pod that is gone.
pub fn forget_pod(name: &str, uid: &str) {
    PROBES.forget("pod_uid", uid);
    PROBE_DURATION.forget("pod", name);
}
