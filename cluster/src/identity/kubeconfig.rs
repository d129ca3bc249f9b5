//! Reads the certificate out of a kubeconfig, and writes the one that follows a bootstrap.

use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_base::yaml;
use serde_json::{Value, json};

use super::pair::Pair;
use super::store;

/// The `cluster` or the `user` of the current context.
pub fn current(path: &Path, part: &str) -> Result<Value> {
    let read = || {
        let file = yaml::documents(&yaml::read(path)?)?.into_iter().next().context("it is empty")?;
        let named = |kind: &str, name: &Value| {
            let entry = file[format!("{kind}s")].as_array().into_iter().flatten().find(|entry| entry["name"] == *name);
            entry.map(|entry| entry[kind].clone()).with_context(|| format!("it has no {kind} named {name}"))
        };
        named(part, &named("context", &file["current-context"])?[part])
    };
    read().with_context(|| format!("kubeconfig {}", path.display()))
}

/// The content of `name`, whether it is in the kubeconfig or in a file of its own.
fn content(path: &Path, part: &Value, name: &str) -> Option<Vec<u8>> {
    match part[format!("{name}-data")].as_str() {
        Some(data) => STANDARD.decode(data.trim()).ok(),
        None => std::fs::read(path.with_file_name("").join(part[name].as_str()?)).ok(),
    }
}

pub fn certificate(path: &Path) -> Option<Pair> {
    let user = current(path, "user").ok()?;
    Pair::parse([content(path, &user, "client-certificate")?, content(path, &user, "client-key")?].join(&b'\n')).ok()
}

/// Whether the user signs in by something other than a certificate.
pub fn has_token(path: &Path) -> bool {
    current(path, "user")
        .is_ok_and(|user| ["token", "tokenFile", "exec", "username"].iter().any(|way| !user[way].is_null()))
}

/// Writes a kubeconfig for the cluster of `bootstrap` that signs in with the file `certificate`.
pub fn write(path: &Path, bootstrap: &Path, certificate: &Path) -> Result<()> {
    let mut cluster = current(bootstrap, "cluster")?;
    if let Some(file) = cluster["certificate-authority"].as_str() {
        cluster["certificate-authority"] =
            json!(std::path::absolute(bootstrap)?.with_file_name("").join(file).to_string_lossy());
    }
    write_for(path, &cluster, certificate)
}

/// Like [`write`], given the fields of the kubeconfig's `cluster`.
pub fn write_for(path: &Path, cluster: &Value, certificate: &Path) -> Result<()> {
    let fields = cluster.as_object().into_iter().flatten();
    let cluster: Vec<_> = fields
        .map(|(key, value)| format!("    {}: {value}", key.replace(|c: char| !c.is_alphanumeric(), "-")))
        .collect();
    let cluster = cluster.join("\n");
    let certificate = json!(certificate.to_string_lossy());
    let text = format!(
        "apiVersion: v1
kind: Config
clusters:
- name: default-cluster
  cluster:
{cluster}
users:
- name: default-auth
  user:
    client-certificate: {certificate}
    client-key: {certificate}
contexts:
- name: default-context
  context:
    cluster: default-cluster
    user: default-auth
    namespace: default
current-context: default-context
"
    );
    store::write(path, text.as_bytes(), 0o600)
}
