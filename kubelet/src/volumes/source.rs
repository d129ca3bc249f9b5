//! Finds out what stands behind a claim, or behind a volume that a driver or another machine provides.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{NodeSelector, Pod, Volume};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::layout;
use super::pod::PodContext;
use crate::admission::term_matches;
use crate::node::Facts;
use crate::objects::{Server, path};
use crate::spec::PodExt;

const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";

/// All that it takes to mount a volume. None of it changes while a pod uses the volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Source {
    /// Of the PersistentVolume, or else of the volume in the pod.
    pub name: String,
    pub claim: Option<String>,
    pub read_only: bool,
    pub is_block: bool,
    pub access_modes: Vec<String>,
    pub mount_options: Vec<String>,
    pub extra_group: Option<i64>,
    pub backing: Backing,
}

/// Spelt as in a PersistentVolume's spec.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum Backing {
    HostPath { path: PathBuf, r#type: Option<String> },
    Local { path: PathBuf, fs_type: Option<String> },
    Nfs { server: String, path: String },
    FlexVolume(Flex),
    Csi(Box<Csi>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Flex {
    pub driver: String,
    pub fs_type: String,
    pub options: BTreeMap<String, String>,
    pub secret_ref: Option<SecretRef>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Csi {
    pub driver: String,
    /// Empty for an inline volume.
    pub volume_handle: String,
    pub fs_type: String,
    pub volume_attributes: BTreeMap<String, String>,
    pub node_stage_secret_ref: Option<SecretRef>,
    pub node_publish_secret_ref: Option<SecretRef>,
    pub node_expand_secret_ref: Option<SecretRef>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SecretRef {
    name: String,
    /// Empty for the pod's own.
    namespace: String,
}

impl SecretRef {
    /// The Secret's type and data.
    pub async fn read(&self, context: &PodContext) -> Result<(String, BTreeMap<String, Vec<u8>>)> {
        let Self { name, namespace } = self;
        let secret = if namespace.is_empty() {
            context.objects.secret(name).await?.as_deref().cloned()
        } else {
            let found = context.volumes.server.get(&path("api/v1", &["namespaces", namespace, "secrets", name])).await;
            let found = found.with_context(|| format!("get secret {namespace}/{name}"))?;
            found.map(|secret| serde_json::from_str(&secret.to_string())).transpose()?
        };
        let secret = secret.with_context(|| format!("secret {name:?} not found"))?;
        let data = secret.data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0));
        Ok((secret.type_.unwrap_or_default(), data.collect()))
    }
}

pub(super) fn claim_path(namespace: &str, claim: &str) -> String {
    path("api/v1", &["namespaces", namespace, "persistentvolumeclaims", claim])
}

pub(super) fn volume_path(name: &str) -> String {
    path("api/v1", &["persistentvolumes", name])
}

fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
}

impl Source {
    pub async fn of(volume: &Volume, pod: &Pod, server: &Server, node: &Facts) -> Result<Self> {
        let (name, read_only) = match (&volume.persistent_volume_claim, &volume.ephemeral) {
            (Some(source), _) => (source.claim_name.clone(), source.read_only == Some(true)),
            (None, Some(_)) => (format!("{}-{}", pod.name(), volume.name), false),
            (None, None) => return Self::in_spec(&volume.name, &json!(volume)),
        };
        let bound_volume = async {
            if let Some(claims) = server.local_claims() {
                return claims(pod.namespace().to_owned(), name.clone()).await;
            }
            let claim = server.get(&claim_path(pod.namespace(), &name)).await?.context("it does not exist")?;
            let owns = |owner: &Value| owner["uid"] == pod.uid() && owner["controller"] == true;
            let is_owned = claim["metadata"]["ownerReferences"].as_array().is_some_and(|all| all.iter().any(owns));
            ensure!(volume.ephemeral.is_none() || is_owned, "it was not created for this pod");
            let bound = claim["spec"]["volumeName"].as_str().filter(|_| claim["status"]["phase"] == "Bound");
            let bound = bound.context("it is not bound")?;
            let found = server.get(&volume_path(bound)).await?;
            let found = found.with_context(|| format!("its PersistentVolume {bound} does not exist"))?;
            let is_mutual = found["spec"]["claimRef"]["uid"] == claim["metadata"]["uid"];
            ensure!(is_mutual, "its PersistentVolume {bound} is bound to another claim");
            let required = found["spec"]["nodeAffinity"]["required"].clone();
            let required: Option<NodeSelector> = serde_json::from_value(required)?;
            let is_here = required.is_none_or(|it| it.node_selector_terms.iter().any(|term| term_matches(term, node)));
            ensure!(is_here, "the nodeAffinity of its PersistentVolume {bound} does not match this node");
            Ok(found)
        };
        let resolve = async {
            let found = bound_volume.await?;
            let source = Self::in_spec(found["metadata"]["name"].as_str().unwrap_or_default(), &found["spec"])?;
            anyhow::Ok(Self {
                claim: Some(name.clone()),
                read_only: read_only || source.read_only,
                extra_group: found["metadata"]["annotations"][GROUP_ANNOTATION].as_str().and_then(|id| id.parse().ok()),
                ..source
            })
        };
        resolve.await.with_context(|| format!("error processing PVC {}/{name}", pod.namespace()))
    }

    /// Reads the spec of a PersistentVolume, or a pod's volume, which spells its source in the same way.
    fn in_spec(name: &str, spec: &Value) -> Result<Self> {
        layout::check_name("volume", name)?;
        let is_source = |(key, value): &(&String, &Value)| {
            value.is_object() && !["capacity", "claimRef", "nodeAffinity"].contains(&key.as_str())
        };
        let (kind, fields) = spec.as_object().into_iter().flatten().find(is_source).context("it has no source")?;
        if !["hostPath", "local", "nfs", "flexVolume", "csi"].contains(&kind.as_str()) {
            bail!("this node does not support {kind} volumes; a CSI driver can provide that storage");
        }
        Ok(Self {
            name: name.to_owned(),
            claim: None,
            read_only: fields["readOnly"] == true,
            is_block: spec["volumeMode"] == "Block",
            access_modes: strings(&spec["accessModes"]),
            mount_options: strings(&spec["mountOptions"]),
            extra_group: None,
            backing: serde_json::from_value(json!({kind: fields})).with_context(|| format!("read its {kind}"))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_found_among_the_other_fields_or_refused_by_name() {
        let spec = json!({"capacity": {}, "claimRef": {}, "mountOptions": ["hard"], "nodeAffinity": {},
            "nfs": {"server": "nas", "path": "/share", "readOnly": true}});
        let source = Source::in_spec("pv", &spec).unwrap();
        assert!(source.read_only && source.mount_options == ["hard"]);
        assert!(matches!(source.backing, Backing::Nfs { server, .. } if server == "nas"));
        let refused = Source::in_spec("v", &json!({"name": "v", "gitRepo": {}})).unwrap_err();
        assert!(refused.to_string().contains("does not support gitRepo"));
    }
}
