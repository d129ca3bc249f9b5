//! The CredentialProviderConfig that `--image-credential-provider-config` names.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coracle_base::yaml;
use serde::Deserialize;
use tracing::warn;

use crate::config::{Config, duration};

const VERSIONS: [&str; 3] = ["v1", "v1beta1", "v1alpha1"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    api_version: String,
    kind: String,
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Provider {
    pub name: String,
    pub api_version: String,
    pub match_images: Vec<String>,
    pub default_cache_duration: String,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<Variable>>,
    pub token_attributes: Option<TokenAttributes>,
    #[serde(skip)]
    pub program: PathBuf,
}

#[derive(Deserialize)]
pub struct Variable {
    pub name: String,
    #[serde(default)]
    pub value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenAttributes {
    pub service_account_token_audience: String,
    pub cache_type: CacheType,
    pub require_service_account: bool,
    #[serde(default)]
    pub required_service_account_annotation_keys: Vec<String>,
    #[serde(default)]
    pub optional_service_account_annotation_keys: Vec<String>,
}

#[derive(Deserialize, PartialEq)]
pub enum CacheType {
    Token,
    ServiceAccount,
}

/// The flag names one file, or a folder whose JSON and YAML files are read in order.
pub fn load(config: &Config) -> Result<Vec<Provider>> {
    let Some(path) = &config.image_credential_provider_config else { return Ok(Vec::new()) };
    let programs = config.image_credential_provider_bin_dir.as_deref();
    let programs = programs.context("--image-credential-provider-config needs --image-credential-provider-bin-dir")?;
    let mut files = vec![path.clone()];
    if let Ok(entries) = std::fs::read_dir(path) {
        files = entries.flatten().map(|entry| entry.path()).collect();
        files.retain(|file| {
            file.extension().is_some_and(|ending| ["json", "yaml", "yml"].iter().any(|known| ending == *known))
        });
        files.sort();
    }
    let mut providers = Vec::new();
    for file in files {
        read(&file, programs, &mut providers).with_context(|| file.display().to_string())?;
    }
    ensure!(!providers.is_empty(), "{}: it names no credential provider", path.display());
    Ok(providers)
}

fn read(path: &Path, programs: &Path, providers: &mut Vec<Provider>) -> Result<()> {
    for document in yaml::parse(&yaml::read(path)?)? {
        let decoded = document.decode::<File>(yaml::Dialect::Kubernetes)?;
        decoded.warnings().for_each(|warning| warn!("{}: {warning}", path.display()));
        let file = decoded.value;
        let known = file.kind == "CredentialProviderConfig" && is_version(&file.api_version, "kubelet.config.k8s.io/");
        ensure!(known, "it is not a CredentialProviderConfig of kubelet.config.k8s.io/v1");
        for mut provider in file.providers {
            provider.program = programs.join(&provider.name);
            ensure!(
                providers.iter().all(|other| other.name != provider.name),
                "provider {:?} is named twice",
                provider.name
            );
            provider.check().with_context(|| format!("provider {:?}", provider.name))?;
            providers.push(provider);
        }
    }
    Ok(())
}

impl Provider {
    fn check(&self) -> Result<()> {
        ensure!(
            !self.name.contains(['/', ' ']) && !matches!(&*self.name, "" | "." | ".."),
            "name: not a plain file name"
        );
        ensure!(is_version(&self.api_version, "credentialprovider.kubelet.k8s.io/"), "apiVersion: unknown");
        ensure!(!self.match_images.is_empty(), "matchImages: it needs at least one entry");
        ensure!(
            duration::parse(&self.default_cache_duration).is_some(),
            "defaultCacheDuration: not a duration such as 10m"
        );
        match std::fs::metadata(&self.program) {
            Ok(file) if file.is_file() && file.permissions().mode() & 0o111 != 0 => Ok(()),
            Ok(_) => bail!("{} is not a program", self.program.display()),
            Err(error) => bail!("{}: {error}", self.program.display()),
        }
    }
}

fn is_version(text: &str, group: &str) -> bool {
    text.strip_prefix(group).is_some_and(|version| VERSIONS.contains(&version))
}
