//! What the transport and the certificates count, under upstream's names.

use coracle_base::metrics::Gauge;
use coracle_base::series;

series! { write:
    API_REQUESTS: Counter = "rest_client_requests_total" ["code", "method"]
        "Requests to the API server.";
    API_DURATION: Histogram = "rest_client_request_duration_seconds" ["verb"]
        "How long the API server took to answer.";
    CLIENT_RENEW_ERRORS: Counter = "kubelet_certificate_manager_client_expiration_renew_errors" []
        "Failed renewals of the client certificate.";
    SERVER_RENEW_ERRORS: Counter = "kubelet_server_expiration_renew_errors" []
        "Failed renewals of the serving certificate.";
}

series! { write_network_sources:
    SERVICE_CHANGES: Counter = "kubeproxy_sync_proxy_rules_service_changes_total" []
        "Changes of Services.";
    ENDPOINT_CHANGES: Counter = "kubeproxy_sync_proxy_rules_endpoint_changes_total" []
        "Changes of EndpointSlices.";
    PROGRAMMING_DURATION: Histogram = "kubeproxy_network_programming_duration_seconds" []
        "From a change of a pod or Service in the cluster until this node's rules followed it.";
    HEALTHZ_ANSWERS: Counter = "kubeproxy_proxy_healthz_total" ["code"]
        "Answers to /healthz on port 10256.";
    LIVEZ_ANSWERS: Counter = "kubeproxy_proxy_livez_total" ["code"]
        "Answers to /livez on port 10256.";
    UNREADABLE_OBJECTS: Counter = "coracle_network_unreadable_objects_total" ["kind"]
        "Versions of Services, EndpointSlices, NetworkPolicies and pods that could not be read.";
}

/// All that Services and policies count.
pub fn write_network(text: &mut coracle_base::metrics::Text) {
    write_network_sources(text);
    coracle_net::series::write(text);
}

/// When each certificate expires, in Unix seconds. `/metrics` gives the time that is left.
pub static CLIENT_EXPIRY: Gauge = Gauge::new("", &[], "");
pub static SERVER_EXPIRY: Gauge = Gauge::new("", &[], "");
