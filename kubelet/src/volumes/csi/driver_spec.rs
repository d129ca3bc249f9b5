//! What a driver is told about a volume: from its CSIDriver object, the PersistentVolume and the pod.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coracle_proto::plugins::csi::{Ability, AccessMode, BlockVolume, Mode, MountVolume, VolumeCapability};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use crate::objects::{Server, path};
use crate::spec::PodExt;
use crate::volumes::pod::PodContext;
use crate::volumes::source::{Csi, SecretRef, Source};

pub type Strings = BTreeMap<String, String>;

/// The spec of a CSIDriver. The defaults are those of a driver that has no such object.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DriverSpec {
    attach_required: Option<bool>,
    pod_info_on_mount: bool,
    volume_lifecycle_modes: Vec<String>,
    fs_group_policy: String,
    token_requests: Vec<TokenRequest>,
    service_account_token_in_secrets: bool,
    pub requires_republish: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TokenRequest {
    audience: String,
    expiration_seconds: Option<i64>,
}

impl DriverSpec {
    pub async fn fetch(server: &Server, driver: &str) -> Result<Self> {
        if !server.exists() {
            // A standalone node has no CSIDriver objects and no claims: whatever it mounts is inline.
            return Ok(Self {
                volume_lifecycle_modes: vec!["Ephemeral".into()],
                pod_info_on_mount: true,
                ..Self::default()
            });
        }
        let found = server.get(&path("apis/storage.k8s.io/v1", &["csidrivers", driver])).await;
        let found = found.with_context(|| format!("get CSIDriver {driver}"))?;
        Ok(found.map(|found| serde_json::from_value(found["spec"].clone())).transpose()?.unwrap_or_default())
    }

    pub fn attaches(&self) -> bool {
        self.attach_required != Some(false)
    }

    pub fn allows(&self, mode: &str) -> bool {
        let modes = &self.volume_lifecycle_modes;
        modes.iter().any(|allowed| allowed == mode) || modes.is_empty() && mode == "Persistent"
    }

    /// Whether the node is to hand the volume to the pod's fsGroup.
    pub fn applies_fs_group(&self, source: &Source, csi: &Csi) -> bool {
        let has_one_writer =
            source.claim.is_none() || source.access_modes.iter().any(|mode| mode.starts_with("ReadWriteOnce"));
        match self.fs_group_policy.as_str() {
            _ if source.read_only || source.is_block => false,
            "None" => false,
            "File" => true,
            _ => !csi.fs_type.is_empty() && has_one_writer,
        }
    }

    /// The context and the secrets for NodePublishVolume, and when their first token is due.
    pub async fn context(
        &self,
        context: &PodContext,
        source: &Source,
        csi: &Csi,
    ) -> Result<(Strings, Strings, Option<Instant>)> {
        let mut volume_context = csi.volume_attributes.clone();
        let pod = context.pod();
        let mut add =
            |key: &str, value: &str| volume_context.insert(format!("csi.storage.k8s.io/{key}"), value.to_owned());
        if self.pod_info_on_mount {
            add("pod.name", pod.name());
            add("pod.namespace", pod.namespace());
            add("pod.uid", pod.uid());
            add("serviceAccount.name", pod.spec().service_account_name.as_deref().unwrap_or_default());
            add("ephemeral", &source.claim.is_none().to_string());
        }
        let mut tokens = serde_json::Map::new();
        let mut due = None;
        for TokenRequest { audience, expiration_seconds } in &self.token_requests {
            let token = context.objects.token(audience, *expiration_seconds).await?;
            tokens.insert(audience.clone(), json!({"token": &*token.text, "expirationTimestamp": &*token.expires}));
            due = due.into_iter().chain([token.renew_at]).min();
        }
        let mut secrets = secrets(context, &csi.node_publish_secret_ref).await?;
        if !tokens.is_empty() {
            let carrier = if self.service_account_token_in_secrets { &mut secrets } else { &mut volume_context };
            carrier.insert("csi.storage.k8s.io/serviceAccount.tokens".to_owned(), json!(tokens).to_string());
        }
        Ok((volume_context, secrets, due))
    }
}

pub async fn secrets(context: &PodContext, reference: &Option<SecretRef>) -> Result<Strings> {
    let Some(reference) = reference else { return Ok(Strings::new()) };
    let (_, data) = reference.read(context).await?;
    Ok(data.into_iter().map(|(key, bytes)| (key, String::from_utf8_lossy(&bytes).into_owned())).collect())
}

pub fn capability(source: &Source, csi: &Csi, pod: &Pod, capabilities: &[Ability]) -> VolumeCapability {
    let counts_writers = capabilities.contains(&Ability::SingleNodeMultiWriter);
    let mode = match source.access_modes.first().map(String::as_str) {
        Some("ReadOnlyMany") => Mode::MultiNodeReaderOnly,
        Some("ReadWriteMany") => Mode::MultiNodeMultiWriter,
        Some("ReadWriteOncePod") if counts_writers => Mode::SingleNodeSingleWriter,
        _ if counts_writers => Mode::SingleNodeMultiWriter,
        _ => Mode::SingleNodeWriter,
    };
    let group = pod.security().fs_group.filter(|_| capabilities.contains(&Ability::VolumeMountGroup));
    VolumeCapability {
        block: source.is_block.then_some(BlockVolume {}),
        mount: (!source.is_block).then(|| MountVolume {
            fs_type: csi.fs_type.clone(),
            mount_flags: source.mount_options.clone(),
            volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
        }),
        access_mode: Some(AccessMode { mode: mode.into() }),
    }
}
