//! What Services and policies count. Those of Services have kube-proxy's names.

use coracle_base::series;

series! { write:
    SYNC_DURATION: Histogram = "kubeproxy_sync_proxy_rules_duration_seconds" []
        "How long a change of the Services' rules took.";
    LAST_SYNC: Gauge = "kubeproxy_sync_proxy_rules_last_timestamp_seconds" []
        "When the Services' rules were last changed.";
    SYNC_FAILURES: Counter = "kubeproxy_sync_proxy_rules_nftables_sync_failures_total" []
        "Changes of the Services' rules that the kernel refused.";
    DELETED_FLOWS: Counter = "kubeproxy_conntrack_reconciler_deleted_entries_total" []
        "Stale UDP flows that were deleted.";
    POLICY_SYNC_DURATION: Histogram = "coracle_network_policy_sync_duration_seconds" []
        "How long a change of the NetworkPolicies' rules took.";
    POLICY_SYNC_FAILURES: Counter = "coracle_network_policy_sync_failures_total" []
        "Changes of the NetworkPolicies' rules that the kernel refused.";
}
