//! Runs credential provider plugins, and keeps their answers for as long as they say.

use std::collections::{BTreeMap, HashMap};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coracle_cluster::api;
use coracle_images::Reference;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::docker_config::{Entry, Logins, parse_redacted};
use super::login::{Owner, ServiceAccount};
use super::pattern::Pattern;
use super::provider_config::{CacheType, Provider, TokenAttributes};
use crate::config::duration;
use crate::spec::PodExt;

const ACCOUNT_TIMEOUT: Duration = Duration::from_secs(5);
const PROVIDER_TIMEOUT: Duration = Duration::from_secs(60);
const OUTPUT_LIMIT: u64 = 1 << 20;

/// By the part of the image's name that the provider chose, and by the identity that it was shown.
type Cache = HashMap<(String, String), (Instant, Duration, Logins)>;

pub struct Providers {
    /// A provider's cache is locked while it runs, so that pods that start together share one call.
    all: Vec<(Provider, Mutex<Cache>)>,
    client: Option<api::Client>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    api_version: String,
    kind: String,
    cache_key_type: KeyType,
    cache_duration: Option<String>,
    auth: Option<BTreeMap<String, Entry>>,
}

#[derive(Clone, Copy, Deserialize)]
enum KeyType {
    Image,
    Registry,
    Global,
}

/// A pod's service account, for providers that trade its token for a login.
struct Account {
    identity: ServiceAccount,
    path: String,
    annotations: BTreeMap<String, String>,
    cache_key: String,
}

impl Providers {
    pub fn new(all: Vec<Provider>, client: Option<api::Client>) -> Self {
        Self { all: all.into_iter().map(|provider| (provider, Mutex::default())).collect(), client }
    }

    pub async fn ask(&self, image: &Reference, pod: &Pod) -> Logins {
        let mut logins = Logins::default();
        for (provider, cache) in &self.all {
            if provider.match_images.iter().any(|pattern| Pattern::new(pattern).matches(image)) {
                let answer = tokio::time::timeout(PROVIDER_TIMEOUT, self.ask_one(provider, cache, image, pod)).await;
                match answer.unwrap_or_else(|_| Err(anyhow!("no answer within {} seconds", PROVIDER_TIMEOUT.as_secs())))
                {
                    Ok(more) => logins.extend(more),
                    Err(error) => warn!("credential provider {} for {}: {error:#}", provider.name, image.name()),
                }
            }
        }
        logins
    }

    /// False if the API server says that the account is gone or made anew. Without an answer, its name must do.
    pub async fn still_exists(&self, account: &ServiceAccount) -> bool {
        let Some(client) = &self.client else { return false };
        let path = account_path(&account.namespace, &account.name);
        match tokio::time::timeout(
            ACCOUNT_TIMEOUT,
            api::get::<serde_json::Value>(client, api::Purpose::Ordinary, &path),
        )
        .await
        {
            Ok(Ok(object)) => object["metadata"]["uid"] == account.uid,
            Ok(Err(error)) => api::status(&error) != Some(404),
            Err(_) => true,
        }
    }

    async fn ask_one(&self, provider: &Provider, cache: &Mutex<Cache>, image: &Reference, pod: &Pod) -> Result<Logins> {
        let mut account = None;
        if let Some(wanted) = &provider.token_attributes {
            account = self.account(wanted, pod).await?.map(|account| (account, wanted));
            if account.is_none() && wanted.require_service_account {
                return Ok(Logins::default());
            }
        }
        let identity = account.as_ref().map(|(account, _)| account.cache_key.clone()).unwrap_or_default();
        let key = |kind| match kind {
            KeyType::Image => (image.name(), identity.clone()),
            KeyType::Registry => (image.registry.clone(), identity.clone()),
            KeyType::Global => (String::new(), identity.clone()),
        };
        let mut cache = cache.lock().await;
        cache.retain(|_, (since, lifetime, _)| since.elapsed() < *lifetime);
        if let Some((.., logins)) =
            [KeyType::Image, KeyType::Registry, KeyType::Global].iter().find_map(|kind| cache.get(&key(*kind)))
        {
            return Ok(logins.clone());
        }

        let mut request =
            json!({"kind": "CredentialProviderRequest", "apiVersion": provider.api_version, "image": image.name()});
        let mut owner = Owner::Node;
        if let Some((account, wanted)) = account {
            request["serviceAccountToken"] = self.token(&account, wanted, pod).await?;
            request["serviceAccountAnnotations"] = json!(account.annotations);
            owner = Owner::ServiceAccount(account.identity);
        }
        let answer: Answer = parse_redacted(&run(provider, &request).await?).context("its answer")?;
        let expected = answer.kind == "CredentialProviderResponse" && answer.api_version == provider.api_version;
        ensure!(expected, "its answer is not a CredentialProviderResponse of {}", provider.api_version);
        let lifetime = answer.cache_duration.as_ref().unwrap_or(&provider.default_cache_duration);
        let lifetime = duration::parse(lifetime).context("cacheDuration of its answer is not a duration")?;
        let logins = Logins::new(answer.auth.unwrap_or_default())?.owned_by(&owner);
        cache.insert(key(answer.cache_key_type), (Instant::now(), lifetime, logins.clone()));
        Ok(logins)
    }

    /// `None` for a pod without one, and for one that lacks an annotation that the provider requires.
    async fn account(&self, wanted: &TokenAttributes, pod: &Pod) -> Result<Option<Account>> {
        let name = pod.spec().service_account_name.as_deref().filter(|name| !name.is_empty() && !pod.is_static());
        let Some((name, client)) = name.zip(self.client.as_ref()) else { return Ok(None) };
        let path = account_path(pod.namespace(), name);
        let object = api::get::<serde_json::Value>(client, api::Purpose::Ordinary, &path)
            .await
            .map_err(|error| anyhow!("service account {name}: {}", api::describe(&error)))?;
        let metadata = &object["metadata"];
        let required = &wanted.required_service_account_annotation_keys;
        let keys = required.iter().chain(&wanted.optional_service_account_annotation_keys);
        let annotations: BTreeMap<_, _> =
            keys.filter_map(|key| Some((key.clone(), metadata["annotations"][key].as_str()?.to_owned()))).collect();
        if !required.iter().all(|key| annotations.contains_key(key)) {
            return Ok(None);
        }
        // A token is bound to its pod.
        let holder = if wanted.cache_type == CacheType::Token { pod.uid() } else { "" };
        let uid = metadata["uid"].as_str().unwrap_or_default().to_owned();
        let identity = ServiceAccount { namespace: pod.namespace().to_owned(), name: name.to_owned(), uid };
        Ok(Some(Account {
            identity,
            path,
            cache_key: json!([metadata["uid"], holder, annotations]).to_string(),
            annotations,
        }))
    }

    async fn token(&self, account: &Account, wanted: &TokenAttributes, pod: &Pod) -> Result<Value> {
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()});
        let request = json!({"spec": {"audiences": [wanted.service_account_token_audience], "boundObjectRef": bound}});
        let client = self.client.as_ref().context("there is no API server")?;
        let granted = api::post::<serde_json::Value>(
            client,
            api::Purpose::Ordinary,
            &format!("{}/token", account.path),
            &request,
        )
        .await;
        Ok(granted.map_err(|error| anyhow!("service account token: {}", api::describe(&error)))?["status"]["token"]
            .clone())
    }
}

fn account_path(namespace: &str, name: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}")
}

async fn run(provider: &Provider, request: &Value) -> Result<Vec<u8>> {
    let mut child = tokio::process::Command::new(&provider.program)
        .args(provider.args.iter().flatten())
        .envs(provider.env.iter().flatten().map(|variable| (&variable.name, &variable.value)))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot run {}", provider.program.display()))?;
    let stdin = child.stdin.take();
    let stdout = child.stdout.take();
    let stderr = child.stderr.take();
    let send = async {
        if let Some(mut stdin) = stdin {
            // A provider need not read its request.
            stdin.write_all(format!("{request}\n").as_bytes()).await.ok();
        }
        Ok(())
    };
    let ((), answer, errors) = tokio::try_join!(send, collect(stdout), collect(stderr))?;
    let status = child.wait().await?;
    ensure!(status.success(), "{status}: {:.500}", String::from_utf8_lossy(&errors).trim().escape_debug().to_string());
    Ok(answer)
}

async fn collect(pipe: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut output = Vec::new();
    pipe.context("no pipe")?.take(OUTPUT_LIMIT + 1).read_to_end(&mut output).await?;
    ensure!(output.len() as u64 <= OUTPUT_LIMIT, "its output is larger than the limit of {} MiB", OUTPUT_LIMIT >> 20);
    Ok(output)
}
