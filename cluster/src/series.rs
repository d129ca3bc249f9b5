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

/// When each certificate expires, in Unix seconds. `/metrics` gives the time that is left.
pub static CLIENT_EXPIRY: Gauge = Gauge::new("", &[], "");
pub static SERVER_EXPIRY: Gauge = Gauge::new("", &[], "");
