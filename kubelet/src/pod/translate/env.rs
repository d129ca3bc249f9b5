//! A container's environment.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Container, EnvVarSource, FileKeySelector, Pod};

use super::env_file;
use crate::downward;
use crate::node::Facts;
use crate::objects::PodObjects;
use crate::spec::PodExt;
use crate::volumes::PodVolumes;

/// A Secret's value may be any bytes.
type Variables = BTreeMap<String, Vec<u8>>;

pub struct Surroundings<'a> {
    pub objects: &'a PodObjects,
    pub volumes: Option<&'a PodVolumes>,
    pub node: &'a Facts,
    pub pod_ips: &'a [String],
    /// The variables that lead to Services.
    pub links: BTreeMap<String, String>,
}

/// Later definitions win, and `$(NAME)` sees the earlier ones and the service links.
pub async fn environment(pod: &Pod, container: &Container, around: Surroundings<'_>) -> Result<Variables> {
    let mut variables: Variables =
        around.links.iter().map(|(name, value)| (name.clone(), value.clone().into())).collect();
    let mut expander = downward::Expander::new("the environment");
    for source in container.env_from.iter().flatten() {
        let map = source.config_map_ref.as_ref().map(|of| (Kind::ConfigMap, &of.name, of.optional));
        let secret = source.secret_ref.as_ref().map(|of| (Kind::Secret, &of.name, of.optional));
        let Some((kind, name, optional)) = map.or(secret) else { continue };
        let prefix = source.prefix.as_deref().unwrap_or_default();
        for (key, value) in entries(around.objects, kind, name, optional).await? {
            [prefix.as_bytes(), key.as_bytes(), &value]
                .into_iter()
                .try_for_each(|part| expander.count(part))
                .context("envFrom")?;
            variables.insert(format!("{prefix}{key}"), value);
        }
    }
    for variable in container.env.iter().flatten() {
        let value = match (variable.value.as_deref().unwrap_or_default(), &variable.value_from) {
            ("", Some(source)) => {
                let Some(value) = fetch(pod, container, source, &around).await? else { continue };
                expander.count(&value).map(|()| value)
            }
            (text, _) => expander.expand_bytes(text, |name| variables.get(name).map(Vec::as_slice)),
        };
        variables.insert(variable.name.clone(), value.with_context(|| format!("env {}", variable.name))?);
    }
    Ok(variables)
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    ConfigMap,
    Secret,
}

type Entries = BTreeMap<String, Vec<u8>>;

async fn entries(objects: &PodObjects, kind: Kind, name: &str, optional: Option<bool>) -> Result<Entries> {
    let found: Option<Entries> = match kind {
        Kind::ConfigMap => objects
            .config_map(name)
            .await?
            .map(|map| map.data.iter().flatten().map(|(key, value)| (key.clone(), value.clone().into())).collect()),
        Kind::Secret => objects
            .secret(name)
            .await?
            .map(|secret| secret.data.iter().flatten().map(|(key, value)| (key.clone(), value.0.clone())).collect()),
    };
    let missing = || format!("{} {name:?} not found", format!("{kind:?}").to_lowercase());
    found.or((optional == Some(true)).then(Entries::new)).with_context(missing)
}

async fn from_file(volumes: &PodVolumes, selector: &FileKeySelector) -> Result<Option<Vec<u8>>> {
    let text = volumes.read_text(&selector.volume_name, &selector.path).await?;
    match env_file::value_of(text.as_deref().unwrap_or_default(), &selector.key)? {
        None if selector.optional == Some(true) => Ok(None),
        None if text.is_none() => bail!("it does not exist"),
        None => bail!("environment variable key {:?} not found", selector.key),
        Some(value) => Ok(Some(value.into())),
    }
}

async fn fetch(
    pod: &Pod,
    container: &Container,
    source: &EnvVarSource,
    around: &Surroundings<'_>,
) -> Result<Option<Vec<u8>>> {
    let map = source.config_map_key_ref.as_ref().map(|of| (Kind::ConfigMap, &of.name, &of.key, of.optional));
    let secret = source.secret_key_ref.as_ref().map(|of| (Kind::Secret, &of.name, &of.key, of.optional));
    if let Some((kind, name, key, optional)) = map.or(secret) {
        return match entries(around.objects, kind, name, optional).await?.remove(key) {
            None if optional != Some(true) => bail!("couldn't find key {key} in {kind:?} {}/{name}", pod.namespace()),
            value => Ok(value),
        };
    }
    if let Some((selector, volumes)) = source.file_key_ref.as_ref().zip(around.volumes) {
        let place = || format!("file {:?} of volume {:?}", selector.path, selector.volume_name);
        return from_file(volumes, selector).await.with_context(place);
    }
    if let Some(selector) = &source.resource_field_ref {
        return downward::resource(pod, Some(container), selector, &around.node.allocatable)
            .map(|value| Some(value.into()));
    }
    let Some(field) = &source.field_ref else { bail!("valueFrom names no source that this node implements") };
    let host_ips: Vec<_> = around.node.ips.iter().map(IpAddr::to_string).collect();
    let pod_ips = if pod.on_host_network() { &host_ips } else { around.pod_ips };
    Ok(Some(
        match field.field_path.as_str() {
            "status.hostIP" => host_ips.first().cloned().unwrap_or_default(),
            "status.hostIPs" => host_ips.join(","),
            "status.podIP" => pod_ips.first().cloned().unwrap_or_default(),
            "status.podIPs" => pod_ips.join(","),
            path => downward::field(pod, path)?,
        }
        .into(),
    ))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;
    use crate::objects::Objects;
    use crate::spec::pod;

    #[tokio::test]
    async fn a_small_spec_cannot_ask_for_a_huge_environment() {
        let objects = Objects::new(None);
        let mut big = ConfigMap { data: Some([("key".into(), "x".repeat(100_000))].into()), ..<_>::default() };
        big.metadata.name = Some("big".into());
        big.metadata.namespace = Some("shop".into());
        objects.set_local(vec![big], Vec::new());
        let thirty = |item: &dyn Fn(u32) -> String| (1..=30).map(item).collect::<Vec<_>>().join(", ");
        for fields in [
            format!(
                "env: [{{name: V0, value: x}}, {}]",
                thirty(&|n| format!("{{name: V{n}, value: '$(V{0})$(V{0})'}}", n - 1))
            ),
            format!(
                "env: [{}]",
                thirty(&|n| format!("{{name: V{n}, valueFrom: {{configMapKeyRef: {{name: big, key: key}}}}}}"))
            ),
            format!("envFrom: [{}]", thirty(&|n| format!("{{prefix: P{n}, configMapRef: {{name: big}}}}"))),
        ] {
            let pod = pod(&format!("containers: [{{name: a, {fields}}}]"));
            let around = Surroundings {
                objects: &objects.for_pod(&pod),
                volumes: None,
                node: &Facts::default(),
                pod_ips: &[],
                links: BTreeMap::new(),
            };
            let fault = environment(&pod, &pod.spec().containers[0], around).await.unwrap_err();
            assert!(
                format!("{fault:#}").contains("the environment would be larger than the limit of 2 MiB"),
                "{fault:#}"
            );
        }
    }
}
