//! The CA certificates of ClusterTrustBundles, for a projected volume.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::{ClusterTrustBundleProjection, Pod};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{PodObjects, offline, tokens};
use crate::spec::PodExt;

/// Newest first. Before 1.37 a cluster can turn on one of the older two.
pub(super) const API_VERSIONS: [&str; 3] =
    ["certificates.k8s.io/v1", "certificates.k8s.io/v1beta1", "certificates.k8s.io/v1alpha1"];
const READ_EVERY: Duration = Duration::from_secs(60);

/// The query of the list. `None` if the projection selects nothing.
fn query(source: &ClusterTrustBundleProjection) -> Result<Option<String>> {
    let mut query = form_urlencoded::Serializer::new(String::new());
    match (&source.name, &source.signer_name, &source.label_selector) {
        (Some(name), ..) => query.append_pair("fieldSelector", &format!("metadata.name={name}")),
        (None, Some(signer), Some(labels)) => query
            .append_pair("fieldSelector", &format!("spec.signerName={signer}"))
            .append_pair("labelSelector", &kube::core::Selector::try_from(labels.clone())?.to_string()),
        _ => return Ok(None),
    };
    Ok(Some(query.finish()))
}

/// The certificates of a PEM text, with nothing else.
pub(super) fn only_certificates(pem: &str) -> Result<Vec<String>> {
    let block = |der: &[u8]| {
        let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    Ok(coracle_base::tls::certificates(pem.as_bytes())?.iter().map(|der| block(der)).collect())
}

/// Each certificate of a list's bundles once, in an order that does not depend on theirs.
fn merged(list: &Value) -> Result<String> {
    let mut all = BTreeSet::new();
    for bundle in list["items"].as_array().into_iter().flatten() {
        let certificates = only_certificates(bundle["spec"]["trustBundle"].as_str().unwrap_or_default());
        all.extend(certificates.with_context(|| format!("ClusterTrustBundle {}", bundle["metadata"]["name"]))?);
    }
    Ok(all.into_iter().collect())
}

impl PodObjects {
    /// The file's text, and when to ask again.
    pub async fn trust_bundle(&self, pod: &Pod, source: &ClusterTrustBundleProjection) -> Result<(String, Instant)> {
        let store = &self.0.store;
        let mut pem = String::new();
        if let Some(query) = query(source)? {
            let name = offline::file_name(&tokens::file_prefix(pod.uid()), &[&query]);
            let request = async {
                let list = store.server.get_newest(&API_VERSIONS, &format!("/clustertrustbundles?{query}")).await?;
                Ok(Some(json!({"pem": merged(&list.context("the API server has no ClusterTrustBundles")?)?})))
            };
            let (answer, _) = store.copy.unless_answered(&name, request).await?;
            let answer = answer.unwrap_or_default();
            store.copy.save(|| name, &answer);
            pem = answer["pem"].as_str().unwrap_or_default().to_owned();
        }
        ensure!(
            !pem.is_empty() || source.optional == Some(true),
            source.name.as_ref().map_or_else(
                || "combination of signerName and labelSelector matched zero ClusterTrustBundles".to_owned(),
                |name| format!("ClusterTrustBundle {name:?} not found")
            )
        );
        Ok((pem, Instant::now() + READ_EVERY))
    }
}
