//! Registry logins for a pull: the pod's pull secrets, the node's Docker configuration and credential providers.

mod docker_config;
mod pattern;
mod provider;
mod provider_config;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coracle_cluster::api;
use coracle_images::Reference;
use coracle_proto::cri::AuthConfig;
use k8s_openapi::api::core::v1::{Pod, Secret};
use tracing::warn;

use crate::config;
use crate::spec::PodExt;
use docker_config::Logins;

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
    pub async fn logins(&self, image: &str, pod: &Pod, secrets: &[Arc<Secret>]) -> Vec<AuthConfig> {
        let Ok(image) = Reference::parse(image) else { return Vec::new() };
        let mut own = Logins::default();
        for secret in secrets {
            match Logins::of_secret(secret) {
                Ok(logins) => own.extend(logins),
                Err(error) => {
                    let name = secret.metadata.name.as_deref().unwrap_or_default();
                    warn!("pod {}: ignoring pull secret {name}: {error:#}", pod.title());
                }
            }
        }
        let root_dir = self.config.borrow().root_dir.clone();
        let mut shared = tokio::task::spawn_blocking(move || of_node(&root_dir)).await.unwrap_or_default();
        shared.extend(self.providers.ask(&image, pod).await);
        let mut logins = own.matching(&image);
        for login in shared.matching(&image) {
            if !logins.contains(&login) {
                logins.push(login);
            }
        }
        logins
    }
}

/// The logins for `image` in the node's Docker configuration. It blocks.
pub fn node_logins(root_dir: &Path, image: &Reference) -> Vec<AuthConfig> {
    of_node(root_dir).matching(image)
}

/// Reads the first file that is there and valid, of those that the upstream kubelet looks for.
fn of_node(root_dir: &Path) -> Logins {
    let home = std::env::home_dir().unwrap_or_else(|| "/root".into());
    let current =
        [root_dir.into(), PathBuf::new(), home.join(".docker"), "/.docker".into()].map(|at| at.join("config.json"));
    let legacy = [root_dir.into(), PathBuf::new(), home, "/".into()].map(|at| at.join(".dockercfg"));
    let read = |path: &PathBuf| {
        let parse = if path.ends_with("config.json") { Logins::parse } else { Logins::parse_legacy };
        let logins =
            coracle_base::yaml::read(path).and_then(|text| parse(&text).with_context(|| path.display().to_string()));
        logins.inspect_err(|error| warn!("ignoring registry logins: {error:#}")).ok()
    };
    current.iter().chain(&legacy).filter(|path| path.is_file()).find_map(read).unwrap_or_default()
}
