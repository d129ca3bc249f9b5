//! The counted series, under upstream's names. Callers give the labels' values in the order listed.

use super::registry::{Counter, Gauge, Histogram};
use super::text::Text;

macro_rules! series {
    ($write:ident: $($static:ident: $kind:ident = $name:literal $labels:tt $help:literal;)*) => {
        $(#[doc = $help] pub static $static: $kind = $kind::new($name, &$labels, $help);)*

        pub(super) fn $write(text: &mut Text) {
            $($static.write(text);)*
        }
    };
}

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
    API_REQUESTS: Counter = "rest_client_requests_total" ["code", "method"]
        "Requests to the API server.";
    API_DURATION: Histogram = "rest_client_request_duration_seconds" ["verb"]
        "How long the API server took to answer.";
    CLIENT_RENEW_ERRORS: Counter = "kubelet_certificate_manager_client_expiration_renew_errors" []
        "Failed renewals of the client certificate.";
    SERVER_RENEW_ERRORS: Counter = "kubelet_server_expiration_renew_errors" []
        "Failed renewals of the serving certificate.";
}

/// When each certificate expires, in Unix seconds. `/metrics` gives the time that is left.
pub static CLIENT_EXPIRY: Gauge = Gauge::new("", &[], "");
pub static SERVER_EXPIRY: Gauge = Gauge::new("", &[], "");

/// Drops the series of a pod that is gone.
pub fn forget_pod(name: &str, uid: &str) {
    PROBES.forget("pod_uid", uid);
    PROBE_DURATION.forget("pod", name);
}
