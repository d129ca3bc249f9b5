//! Who is calling, and whether they may: client certificates, TokenReview and SubjectAccessReview.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coracle_base::task;
use coracle_cluster::api;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method, StatusCode};
use ring::digest::{SHA256, digest};
use rustls::pki_types::{CertificateDer, UnixTime};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::client_certificate::Authorities;
use super::reply::Refusal;
use crate::config::{AuthorizationMode, Config};

const CACHE_LIMIT: usize = 1024;
const REVIEW_TIMEOUT: Duration = Duration::from_secs(30);
/// Strangers' tokens are reviewed this many at a time, so that they cannot crowd out the node's own requests.
const PARALLEL_TOKEN_REVIEWS: usize = 4;

#[derive(Default)]
pub struct Peer {
    /// Leaf first. The client has its key, and nothing else is known yet.
    pub certificates: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
    uid: String,
    groups: Vec<String>,
    extra: Value,
}

impl User {
    fn new<'a>(name: &str, groups: impl IntoIterator<Item = &'a str>) -> Self {
        Self { username: name.into(), groups: groups.into_iter().map(str::to_owned).collect(), ..Self::default() }
    }
}

pub struct Access {
    config: Arc<Config>,
    client: Option<api::Client>,
    users: Cache<Option<User>>,
    decisions: Cache<bool>,
    token_reviews: Semaphore,
}

impl Access {
    pub fn new(config: Arc<Config>, client: Option<api::Client>) -> Result<Self> {
        if let Some(path) = &config.client_ca_file {
            Authorities::load(path)?;
        }
        if client.is_none() && config.authorization_mode == AuthorizationMode::Webhook {
            warn!("authorization.mode is Webhook and there is no API server, so port {} refuses everyone", config.port);
        }
        let token_reviews = Semaphore::new(PARALLEL_TOKEN_REVIEWS);
        Ok(Self { config, client, users: Cache::new(), decisions: Cache::new(), token_reviews })
    }

    /// Passes if the caller has the method's verb on one of the node's `subresources`.
    pub async fn check(
        &self,
        peer: &Peer,
        method: &Method,
        headers: &HeaderMap,
        subresources: &[&str],
    ) -> Result<(), Refusal> {
        let user = self.authenticate(peer, headers).await.map_err(|error| {
            debug!("refusing a request: {error:#}");
            Refusal::new(StatusCode::UNAUTHORIZED, "Unauthorized")
        })?;
        if self.config.authorization_mode != AuthorizationMode::Webhook {
            return Ok(());
        }
        let verb = match *method {
            Method::GET => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "",
        };
        let question =
            format!("user={}, verb={verb}, resource=nodes, subresource(s)=[{}]", user.username, subresources.join(" "));
        for subresource in subresources {
            match self.authorize(&user, verb, subresource).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => {
                    warn!("cannot authorize a request ({question}): {error:#}");
                    return Err(Refusal::internal(format!("Authorization error ({question})")));
                }
            }
        }
        Err(Refusal::new(StatusCode::FORBIDDEN, format!("Forbidden ({question})")))
    }

    /// Credentials that fail do not make the caller anonymous.
    async fn authenticate(&self, peer: &Peer, headers: &HeaderMap) -> Result<User> {
        let mut fault = None;
        if let Some(((leaf, rest), ca_file)) = peer.certificates.split_first().zip(self.config.client_ca_file.as_ref())
        {
            let ca_file = ca_file.clone();
            let leaf = leaf.clone();
            let rest = rest.to_vec();
            let verify = move || Authorities::load(&ca_file)?.user_of(&leaf, &rest, UnixTime::now());
            match task::spawn_blocking(verify).await? {
                Ok((name, groups)) => {
                    return Ok(User::new(&name, groups.iter().map(String::as_str).chain(["system:authenticated"])));
                }
                Err(error) => fault = Some(error.context("client certificate")),
            }
        }
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        if let Some((_, token)) =
            credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer") && self.config.token_webhook)
        {
            return self.review_token(token.trim()).await?.context("the bearer token is not valid");
        }
        fault.map_or(Ok(()), Err)?;
        ensure!(self.config.anonymous_auth, "it has no credentials");
        Ok(User::new("system:anonymous", ["system:unauthenticated"]))
    }

    async fn review_token(&self, token: &str) -> Result<Option<User>> {
        if let Some(known) = self.users.get(token) {
            return Ok(known);
        }
        let _permit = self.token_reviews.acquire().await?;
        let status = self.review("authentication.k8s.io/v1/tokenreviews", json!({"token": token})).await?;
        let user = if status["authenticated"] == true { Some(User::deserialize(&status["user"])?) } else { None };
        self.users.put(token, user.clone(), self.config.token_webhook_cache_ttl);
        Ok(user)
    }

    async fn authorize(&self, user: &User, verb: &str, subresource: &str) -> Result<bool> {
        if self.client.is_none() {
            return Ok(false);
        }
        let node = &self.config.node_name;
        let spec = json!({
            "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra,
            "resourceAttributes": {"verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": node},
        });
        let key = spec.to_string();
        if let Some(known) = self.decisions.get(&key) {
            return Ok(known);
        }
        let status = self.review("authorization.k8s.io/v1/subjectaccessreviews", spec).await?;
        let allowed = status["allowed"] == true && status["denied"] != true;
        self.decisions.put(
            &key,
            allowed,
            if allowed { self.config.cache_authorized_ttl } else { self.config.cache_unauthorized_ttl },
        );
        Ok(allowed)
    }

    async fn review(&self, resource: &str, spec: Value) -> Result<Value> {
        let client = self.client.as_ref().context("there is no API server")?;
        let path = format!("/apis/{resource}");
        let review = json!({"spec": spec});
        let answer =
            tokio::time::timeout(REVIEW_TIMEOUT, api::post::<Value>(client, api::Purpose::Ordinary, &path, &review))
                .await;
        let answer =
            answer.context("the API server does not answer")?.map_err(|error| anyhow!(api::describe(&error)))?;
        Ok(answer["status"].clone())
    }
}

/// Keys are hashed, so that it holds no token and its size does not depend on what callers send.
struct Cache<T>(Mutex<HashMap<Vec<u8>, (Instant, T)>>);

impl<T: Clone> Cache<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, key: &str) -> Option<T> {
        let entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (until, value) = entries.get(digest(&SHA256, key.as_bytes()).as_ref())?;
        (Instant::now() < *until).then(|| value.clone())
    }

    fn put(&self, key: &str, value: T, lifetime: Duration) {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        entries.retain(|_, (until, _)| now < *until);
        if entries.len() < CACHE_LIMIT {
            entries.insert(digest(&SHA256, key.as_bytes()).as_ref().to_vec(), (now + lifetime, value));
        }
    }
}
