//! Registry logins for a pull: the pod's pull secrets, the node's Docker configuration and credential providers.
//! `verifier` keeps an image that a pod's own login has pulled from the pods that have no such login.

mod docker_config;
mod login;
mod pattern;
mod provider;
mod provider_config;
mod pull_records;
#[cfg(test)]
mod tests;
mod verifier;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coracle_base::task;
use coracle_cluster::api;
use coracle_images::Reference;
use coracle_proto::cri::AuthConfig;
use k8s_openapi::api::core::v1::{Pod, Secret};
use tracing::warn;

use self::docker_config::Logins;
pub use self::login::{Login, Owner};
pub use self::verifier::Verifier;
use crate::config;
use crate::spec::PodExt;

#[derive(Clone)]
pub struct Keyring {
    config: config::Live,
    providers: Arc<provider::Providers>,
}

impl Keyring {
    /// Fails if the credential providers' configuration is invalid. `client` gets them service account tokens.
    pub fn new(config: config::Live, client: Option<api::Client>) -> Result<Self> {
        let providers = provider::Providers::new(provider_config::load(&config.borrow())?, client);
        Ok(Self { config, providers: Arc::new(providers) })
    }

    /// The logins to try for `image`, in order. A source that fails is named in the log, and the others still count.
    pub async fn logins(&self, image: &Reference, pod: &Pod, secrets: &[Arc<Secret>]) -> Vec<Login> {
        let root_dir = self.config.borrow().root_dir.clone();
        let mut others = task::spawn_blocking(move || of_node(&root_dir)).await.unwrap_or_default();
        others.extend(self.providers.ask(image, pod).await);
        let mut logins = of_secrets(pod, secrets).matching(image);
        for other in others.matching(image) {
            match logins.iter_mut().find(|login| login.auth == other.auth) {
                Some(same) if other.owner == Owner::Node => same.owner = Owner::Node,
                Some(_) => {}
                None => logins.push(other),
            }
        }
        logins
    }
}

fn of_secrets(pod: &Pod, secrets: &[Arc<Secret>]) -> Logins {
    let mut all = Logins::default();
    for secret in secrets {
        match Logins::of_secret(secret) {
            Ok(logins) => {
                let uid = secret.metadata.uid.clone().filter(|uid| !uid.is_empty());
                all.extend(logins.owned_by(&Owner::Secret { uid }));
            }
            Err(error) => {
                let name = secret.metadata.name.as_deref().unwrap_or_default();
                warn!("pod {}: ignoring pull secret {name}: {error:#}", pod.title());
            }
        }
    }
    all
}

/// The logins for `image` in the node's Docker configuration. It blocks.
pub fn node_logins(root_dir: &Path, image: &Reference) -> Vec<AuthConfig> {
    of_node(root_dir).matching(image).into_iter().map(|login| login.auth).collect()
}

/// Where the upstream kubelet looks for the node's logins, in its order.
pub fn node_files(root_dir: &Path) -> Vec<PathBuf> {
    let home = std::env::home_dir().unwrap_or_else(|| "/root".into());
    let current =
        [root_dir.into(), PathBuf::new(), home.join(".docker"), "/.docker".into()].map(|at| at.join("config.json"));
    let legacy = [root_dir.into(), PathBuf::new(), home, "/".into()].map(|at| at.join(".dockercfg"));
    [current, legacy].concat()
}

/// Reads the first of the node's files that is there and valid.
fn of_node(root_dir: &Path) -> Logins {
    let read = |path: &PathBuf| {
        let parse = if path.ends_with("config.json") { Logins::parse } else { Logins::parse_legacy };
        let logins =
            coracle_base::yaml::read(path).and_then(|text| parse(&text).with_context(|| path.display().to_string()));
        logins.inspect_err(|error| warn!("ignoring registry logins: {error:#}")).ok()
    };
    node_files(root_dir).iter().filter(|path| path.is_file()).find_map(read).unwrap_or_default()
}
