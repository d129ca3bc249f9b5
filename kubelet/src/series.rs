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
}

/// Drops the series of a pod that is gone.
pub fn forget_pod(name: &str, uid: &str) {
    PROBES.forget("pod_uid", uid);
    PROBE_DURATION.forget("pod", name);
}
