//! What `kubeadm join` does: verify the cluster, read its settings, and trade the token for a client certificate.

mod discovery;

use anyhow::{Context, Result, bail, ensure};
use coracle_base::yaml;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use self::discovery::{Discovered, NEW_TOKEN};
use super::contact::{self, Found, text};
use super::{Applicant, Cluster, Enrolment, Invitation, Membership, Progress, add_ons, node, reach};
use crate::api::{self, Connections, Route};
use crate::identity::pair::Pair;
use crate::identity::request::{Purpose, request};
use crate::identity::store::Store;
use crate::k3s::{Files, files};

/// The token is not among them: the certificate renews itself.
pub struct Credentials {
    authority: Vec<u8>,
    pair: Pair,
}

impl Credentials {
    pub fn store(&self, folder: &Files) -> Result<()> {
        files::write(&folder.server_authority(), &self.authority)?;
        files::write(&folder.client_authority(), &self.authority)?;
        Store::new(&folder.0, "client").save(&self.pair)
    }
}

pub async fn enrol(
    invitation: &Invitation,
    token: &SecretString,
    applicant: &Applicant,
    progress: &dyn Progress,
) -> Result<Enrolment> {
    let server = &invitation.server;
    let name = &applicant.node.name;
    let Discovered { authority, pins, advertised } = discovery::discover(invitation, token.expose_secret()).await?;
    let with_token = api::Credentials { bearer: Some(token.clone()), ..<_>::default() };
    let bootstrap = Route::verified(server, &authority, with_token)?;
    check_name(&bootstrap, applicant, progress).await?;
    progress.step(&format!("Verified the kubeadm cluster at {server}."));

    let kubelet_config = setting(&bootstrap, "kubelet-config", "kubelet").await?.unwrap_or_else(|| {
        progress.warn("The cluster has no kubelet-config to read, so the node has the defaults and no cluster DNS.");
        json!({})
    });
    let cluster_config = setting(&bootstrap, "kubeadm-config", "ClusterConfiguration").await?.unwrap_or_default();
    let pod_ranges = text(&cluster_config["networking"]["podSubnet"]).split(',').flat_map(|range| range.trim().parse());
    let pod_ranges = pod_ranges.collect();
    progress.step("Read the cluster's settings. Asking for the node's certificate.");

    let connections = Connections::new(0, 0);
    connections.sign_in(bootstrap).await;
    let client = connections.client();
    let signed = tokio::time::timeout(applicant.approval_timeout, request(&client, name, Purpose::Client)).await;
    let late = "the node's certificate request was not approved in time: see `kubectl get csr`, and join again";
    let pair = signed.ok().context(late)?.context("cannot get the node's certificate")?;
    let with_certificate = api::Credentials { certificate: Some(pair.pem.clone()), ..<_>::default() };
    let as_node = Route::verified(server, &authority, with_certificate)?;

    let nodes = contact::list(&as_node, "/api/v1/nodes").await?;
    let network = add_ons::choose(&as_node, nodes.as_deref(), pod_ranges, applicant, progress).await?;
    let backend = network.backend.or_else(|| add_ons::backend_of(nodes.as_deref()?, name).ok()?);
    let has_tunnel = applicant.node.konnectivity.is_some();
    reach::warn(server, applicant, backend, has_tunnel, &nodes.unwrap_or_default(), progress).await;

    let cluster = Cluster::Kubeadm { advertised, network };
    let membership = Membership {
        server: server.clone(),
        pins,
        node: applicant.node.clone(),
        cluster,
        ran_alone: false,
        came_without_cni: applicant.cni_configuration.is_none(),
    };
    Ok(Enrolment {
        membership,
        kubelet_config,
        credentials: super::Credentials::Kubeadm(Credentials { authority, pair }),
    })
}

async fn check_name(bootstrap: &Route, applicant: &Applicant, progress: &dyn Progress) -> Result<()> {
    let name = &applicant.node.name;
    match contact::get(bootstrap, &format!("/api/v1/nodes/{name}")).await? {
        Found::Unauthorized => {
            bail!("the cluster refuses the token, which has expired or may not sign in. {NEW_TOKEN}")
        }
        Found::Forbidden => bail!("the token may not read Nodes, so it is not one for joining. {NEW_TOKEN}"),
        Found::Missing => {}
        Found::Object(namesake) => {
            ensure!(
                !node::is_ready(&namesake),
                "the name {name} is taken by a node that is Ready. Give another with --node-name, or stop that node \
                 and run `kubectl delete node {name}`"
            );
            progress.step(&format!("The cluster knows a node {name} that is not Ready, and this box takes its place."));
        }
    }
    Ok(())
}

/// The YAML under `key` in a ConfigMap of kube-system.
async fn setting(route: &Route, config_map: &str, key: &str) -> Result<Option<Value>> {
    let path = format!("/api/v1/namespaces/kube-system/configmaps/{config_map}");
    let Found::Object(object) = contact::get(route, &path).await? else { return Ok(None) };
    let documents = yaml::documents(text(&object["data"][key]).as_bytes());
    Ok(documents.with_context(|| format!("the cluster's {config_map}"))?.into_iter().find(Value::is_object))
}
