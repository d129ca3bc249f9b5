//! The way to the control plane, as the configuration describes it.

use std::sync::Arc;

use anyhow::Result;
use coracle_cluster::api::Client;
use coracle_cluster::identity::{self, ClientSettings, ServingSettings};
use coracle_kubelet::config::Config;
use coracle_kubelet::node::Node;
use rustls::server::ResolvesServerCert;

/// None on a standalone node.
pub fn connect(config: &Config) -> Result<Option<Client>> {
    let Some(kubeconfig) = config.kubeconfig.clone() else { return Ok(None) };
    let settings = ClientSettings {
        node_name: config.node_name.clone(),
        kubeconfig,
        bootstrap_kubeconfig: config.bootstrap_kubeconfig.clone(),
        cert_dir: config.cert_dir.clone(),
        rotate_certificates: config.rotate_certificates,
        requests_per_second: config.kube_api_qps.unwrap_or(0),
        request_burst: config.kube_api_burst,
    };
    identity::connect(settings).map(Some)
}

pub fn serving_certificate(
    config: &Config,
    client: Option<Client>,
    node: &Node,
) -> Result<Arc<dyn ResolvesServerCert>> {
    let settings = ServingSettings {
        cert_dir: config.cert_dir.clone(),
        files: config.tls_cert_file.clone().zip(config.tls_private_key_file.clone()).map(Into::into),
        signer: client.filter(|_| config.server_tls_bootstrap && config.gate("RotateKubeletServerCertificate")),
    };
    identity::serving_certificate(settings, node.names())
}
