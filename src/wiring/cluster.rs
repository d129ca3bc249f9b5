//! The way to the control plane, as the configuration and `coracle join` describe it.

use std::sync::Arc;

use anyhow::Result;
use coracle_base::task;
use coracle_cluster::api::{Client, Connections, Login};
use coracle_cluster::identity::{self, ClientSettings, ServingSettings};
use coracle_cluster::join::{self, Cluster, Membership};
use coracle_cluster::k3s;
use coracle_cluster::tunnel::{Destinations, konnectivity};
use coracle_kubelet::config::Config;
use coracle_kubelet::node::Node;
use rustls::server::ResolvesServerCert;

use super::joined;
use crate::settings::Settings;

pub struct ControlPlane {
    /// Signs in as the node.
    pub client: Client,
    /// It has two further logins, for the network.
    pub k3s: Option<Arc<k3s::Agent>>,
}

/// None on a standalone node.
pub async fn connect(config: &Config, membership: Option<&Membership>) -> Result<Option<ControlPlane>> {
    let Some(kubeconfig) = config.kubeconfig.clone() else { return Ok(None) };
    let requests_per_second = config.kube_api_qps.unwrap_or(0);
    if let Some(Membership { server, cluster: Cluster::K3s(_), .. }) = membership {
        let connections = Connections::new(requests_per_second, config.kube_api_burst);
        let agent = k3s::Agent::new(join::files(), server.clone(), config.node_name.clone(), connections).await;
        return Ok(Some(ControlPlane { client: agent.node_client(), k3s: Some(agent) }));
    }
    let settings = ClientSettings {
        node_name: config.node_name.clone(),
        kubeconfig,
        bootstrap_kubeconfig: config.bootstrap_kubeconfig.clone(),
        servers: membership.map(Membership::servers),
        cert_dir: config.cert_dir.clone(),
        rotate_certificates: config.rotate_certificates,
        requests_per_second,
        request_burst: config.kube_api_burst,
    };
    Ok(Some(ControlPlane { client: identity::connect(settings)?, k3s: None }))
}

impl ControlPlane {
    /// Starts the tunnels, and what else a joined node does for its cluster. The HTTPS port must be listening.
    pub async fn serve(&self, config: &Config, settings: &Settings, node: &Node) {
        let allowed = &settings.tunnel.allow;
        let destinations = || Destinations {
            own: (config.address, config.port).into(),
            names: node.names(),
            allowed: allowed.clone(),
        };
        if let Some((server, kubeconfig)) = settings.tunnel.konnectivity.clone().zip(config.kubeconfig.clone()) {
            let renewed = config.cert_dir.join("kubelet-client-current.pem");
            let certificate = Some(renewed).filter(|file| config.rotate_certificates && file.exists());
            let route = Login { kubeconfig, certificate }.into();
            let token_file = settings.tunnel.token_file.clone();
            task::spawn(konnectivity::Agent { server, route, token_file, destinations: destinations() }.run());
        }
        let Some(membership) = settings.membership.clone() else { return };
        let addresses =
            joined::describe(self.client.clone(), membership.clone(), config, node, !allowed.is_empty()).await;
        if let Some(agent) = &self.k3s {
            agent.start(&addresses, destinations(), Box::new(move |config| joined::adopt(&membership, config)));
        }
    }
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
