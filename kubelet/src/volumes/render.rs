//! The files of a ConfigMap, Secret, downwardAPI or projected volume. The first three are projections of one source.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use coracle_base::quantity::Amount;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{
    ClusterTrustBundleProjection, ConfigMapProjection, DownwardAPIProjection, DownwardAPIVolumeFile, KeyToPath, Pod,
    PodCertificateProjection, SecretProjection, ServiceAccountTokenProjection, Volume, VolumeProjection,
};
use tokio::time::Instant;

use super::atomic::{Content, Files};
use super::layout;
use super::quota::Quota;
use crate::downward;
use crate::objects::PodObjects;
use crate::spec::PodExt;

pub(super) struct Projection {
    /// The folder that upstream keeps this kind of volume in.
    pub plugin: &'static str,
    default_mode: u32,
    sources: Vec<Source>,
}

enum Source {
    ConfigMap(ConfigMapProjection),
    Secret(SecretProjection),
    Downward(DownwardAPIProjection),
    Token(ServiceAccountTokenProjection),
    TrustBundle(ClusterTrustBundleProjection),
    /// With `VOLUME/INDEX`.
    Certificate(PodCertificateProjection, String),
}

pub(super) struct Rendered {
    pub files: Files,
    /// When the first token, certificate or trust bundle in it is due.
    pub renew_at: Option<Instant>,
}

/// What a volume's files are made from.
pub(super) struct Inputs<'a> {
    pub pod: &'a Pod,
    pub objects: &'a PodObjects,
    pub allocatable: &'a BTreeMap<String, Amount>,
    pub quota: &'a Quota,
}

type Part = (Vec<(String, Content)>, Option<Instant>);

impl Source {
    fn all_in(source: VolumeProjection, id: String) -> impl Iterator<Item = Self> {
        let all = [
            source.config_map.map(Self::ConfigMap),
            source.secret.map(Self::Secret),
            source.downward_api.map(Self::Downward),
            source.service_account_token.map(Self::Token),
            source.cluster_trust_bundle.map(Self::TrustBundle),
            source.pod_certificate.map(|source| Self::Certificate(source, id)),
        ];
        all.into_iter().flatten()
    }
}

impl Projection {
    /// `None` for the other kinds of volume.
    pub fn of(volume: &Volume) -> Option<Self> {
        let (plugin, mode, sources) = if let Some(map) = volume.config_map.clone() {
            let source = ConfigMapProjection { name: map.name, items: map.items, optional: map.optional };
            (layout::CONFIG_MAP, map.default_mode, vec![Source::ConfigMap(source)])
        } else if let Some(secret) = volume.secret.clone() {
            let name = secret.secret_name.unwrap_or_default();
            let source = SecretProjection { name, items: secret.items, optional: secret.optional };
            ("kubernetes.io~secret", secret.default_mode, vec![Source::Secret(source)])
        } else if let Some(downward) = volume.downward_api.clone() {
            let source = DownwardAPIProjection { items: downward.items };
            ("kubernetes.io~downward-api", downward.default_mode, vec![Source::Downward(source)])
        } else {
            let projected = volume.projected.clone()?;
            let sources = projected.sources.into_iter().flatten().enumerate();
            let sources = sources
                .flat_map(|(index, source)| Source::all_in(source, format!("{}/{index}", volume.name)))
                .collect();
            ("kubernetes.io~projected", projected.default_mode, sources)
        };
        Some(Self { plugin, default_mode: mode.map_or(0o644, i32::cast_unsigned), sources })
    }

    /// Fetches all sources at once.
    pub async fn render(&self, inputs: Inputs<'_>) -> Result<Rendered> {
        let mut rendered = Rendered { files: Files::default(), renew_at: None };
        for part in join_all(self.sources.iter().map(|source| self.part(source, &inputs))).await {
            let (files, renew_at) = part?;
            files.into_iter().try_for_each(|(path, content)| rendered.files.add(&path, content))?;
            rendered.renew_at = rendered.renew_at.into_iter().chain(renew_at).min();
        }
        Ok(rendered)
    }

    async fn part(&self, source: &Source, inputs: &Inputs<'_>) -> Result<Part> {
        let file = |(path, bytes, mode): Picked| {
            inputs.quota.reserve(path, bytes.len())?;
            let mode = mode.map_or(self.default_mode, i32::cast_unsigned);
            Ok((path.to_owned(), Content { bytes: bytes.to_vec(), mode, user: None }))
        };
        let credential = |path: &str, text: &str| -> Result<_> {
            let user = only_user(inputs.pod);
            let is_private = user.is_some() || inputs.pod.security().fs_group.is_some();
            inputs.quota.reserve(path, text.len())?;
            let mode = if is_private { 0o600 } else { self.default_mode };
            Ok((path.to_owned(), Content { bytes: text.into(), mode, user }))
        };
        let files = match source {
            Source::ConfigMap(ConfigMapProjection { name, items, optional }) => {
                let map = inputs.objects.config_map(name).await?;
                ensure!(map.is_some() || *optional == Some(true), "configmap {name:?} not found");
                let text = map.iter().flat_map(|map| map.data.iter().flatten());
                let binary = map.iter().flat_map(|map| map.binary_data.iter().flatten());
                let keys =
                    text.map(|(key, text)| (key, text.as_bytes())).chain(binary.map(|(key, bytes)| (key, &*bytes.0)));
                let picked = pick(&keys.collect(), items, *optional);
                picked
                    .context("configmap references non-existent config key")?
                    .into_iter()
                    .map(file)
                    .collect::<Result<_>>()?
            }
            Source::Secret(SecretProjection { name, items, optional }) => {
                let secret = inputs.objects.secret(name).await?;
                ensure!(secret.is_some() || *optional == Some(true), "secret {name:?} not found");
                let keys = secret.iter().flat_map(|secret| secret.data.iter().flatten());
                let keys = keys.map(|(key, bytes)| (key, &*bytes.0));
                let picked = pick(&keys.collect(), items, *optional);
                picked.context("references non-existent secret key")?.into_iter().map(file).collect::<Result<_>>()?
            }
            Source::Downward(source) => {
                let of_item = |item: &DownwardAPIVolumeFile| {
                    file((&item.path, downward_value(item, inputs)?.as_bytes(), item.mode))
                };
                source.items.iter().flatten().map(of_item).collect::<Result<_>>()?
            }
            Source::Token(source) => {
                let audience = source.audience.as_deref().unwrap_or_default();
                let token = inputs.objects.token(audience, source.expiration_seconds).await?;
                return Ok((vec![credential(&source.path, &token.text)?], Some(token.renew_at)));
            }
            Source::TrustBundle(source) => {
                let (pem, due) = Box::pin(inputs.objects.trust_bundle(inputs.pod, source)).await?;
                return Ok((vec![credential(&source.path, &pem)?], Some(due)));
            }
            Source::Certificate(source, id) => {
                let issued = Box::pin(inputs.objects.certificate(inputs.pod, id, source)).await?;
                let all = [
                    (&source.credential_bundle_path, &format!("{}{}", issued.key, issued.chain)),
                    (&source.key_path, &issued.key),
                    (&source.certificate_chain_path, &issued.chain),
                ];
                let files = all.into_iter().filter_map(|(path, text)| Some(credential(path.as_deref()?, text)));
                return Ok((files.collect::<Result<_>>()?, Some(issued.renew_at)));
            }
        };
        Ok((files, None))
    }
}

/// A file's path, bytes and own mode.
type Picked<'a> = (&'a str, &'a [u8], Option<i32>);

/// The files that `items` ask for, or one for each key. The error is the name of a missing key.
fn pick<'a>(
    keys: &BTreeMap<&'a String, &'a [u8]>,
    items: &'a Option<Vec<KeyToPath>>,
    optional: Option<bool>,
) -> Result<Vec<Picked<'a>>> {
    let Some(items) = items.as_ref().filter(|items| !items.is_empty()) else {
        return Ok(keys.iter().map(|(key, bytes)| (key.as_str(), *bytes, None)).collect());
    };
    let mut files = Vec::new();
    for item in items {
        match keys.get(&item.key) {
            Some(bytes) => files.push((item.path.as_str(), *bytes, item.mode)),
            None => ensure!(optional == Some(true), "{}", item.key),
        }
    }
    Ok(files)
}

fn downward_value(item: &DownwardAPIVolumeFile, inputs: &Inputs) -> Result<String> {
    match (&item.field_ref, &item.resource_field_ref) {
        (Some(field), _) => downward::field(inputs.pod, &field.field_path),
        (None, Some(selector)) => downward::resource(inputs.pod, None, selector, inputs.allocatable),
        (None, None) => bail!("{} has neither a fieldRef nor a resourceFieldRef", item.path),
    }
}

/// The user that all of the pod's containers run as, if the spec names one.
fn only_user(pod: &Pod) -> Option<u32> {
    let users = pod.containers().map(|container| container.security_context.as_ref()?.run_as_user);
    let mut users: BTreeSet<_> = users.map(|user| user.or(pod.security().run_as_user)).collect();
    users.pop_first().filter(|_| users.is_empty())??.try_into().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::objects::Objects;

    async fn fault(volume: Value) -> Option<String> {
        let store = Objects::new(None);
        store.set_local(vec![from_value(json!({"metadata": {"name": "map"}, "data": {"a": "1"}})).unwrap()], vec![]);
        let pod = Pod::default();
        let inputs = Inputs {
            pod: &pod,
            objects: &store.for_pod(&pod),
            allocatable: &BTreeMap::new(),
            quota: &Quota::new(&<_>::default()),
        };
        let rendered = Projection::of(&from_value(volume).unwrap()).unwrap().render(inputs).await;
        rendered.err().map(|error| format!("{error:#}"))
    }

    #[tokio::test]
    async fn what_is_missing_is_named_unless_it_is_optional() {
        let items = json!([{"key": "b", "path": "b"}]);
        for (volume, expected) in [
            (json!({"secret": {"secretName": "x"}}), Some("secret \"x\" not found")),
            (json!({"secret": {"secretName": "x", "optional": true, "items": items}}), None),
            (
                json!({"configMap": {"name": "map", "items": items}}),
                Some("configmap references non-existent config key: b"),
            ),
            (json!({"configMap": {"name": "map", "items": items, "optional": true}}), None),
            (
                json!({"projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}),
                Some("failed to fetch token: this node has no API server"),
            ),
        ] {
            assert_eq!(fault(volume).await.as_deref(), expected);
        }
    }

    #[tokio::test]
    async fn a_key_that_is_named_too_often_is_refused() {
        let items: Vec<_> = (0..20_000).map(|count| json!({"key": "a", "path": count.to_string()})).collect();
        let fault = fault(json!({"configMap": {"name": "map", "items": items}})).await.unwrap();
        assert!(fault.ends_with("hold more than 64 MiB together"), "{fault}");
    }

    #[test]
    fn a_token_has_an_owner_only_if_all_containers_agree() {
        let owner = |pod_user: Option<u32>, other: Option<u32>| {
            let containers = json!([{"name": "a"}, {"name": "b", "securityContext": {"runAsUser": other}}]);
            let spec = json!({"securityContext": {"runAsUser": pod_user}, "containers": containers});
            only_user(&from_value(json!({"spec": spec})).unwrap())
        };
        assert_eq!([owner(Some(1), None), owner(Some(1), Some(2)), owner(None, Some(2))], [Some(1), None, None]);
    }
}
