//! Service account tokens that are bound to one pod.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::offline::{self, OfflineCopy};
use super::requests::{Server, path};

const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);
const RETRY: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Token {
    pub text: Arc<str>,
    /// As the server wrote it, in RFC 3339.
    pub expires: Arc<str>,
    /// When to ask again.
    pub renew_at: Instant,
}

/// Audience, empty for the API server's own, and seconds of life.
type Purpose = (String, Option<i64>);

pub(super) struct Tokens {
    server: Server,
    copy: OfflineCopy,
    path: String,
    pod_name: String,
    pod_uid: String,
    held: Mutex<BTreeMap<Purpose, Token>>,
}

/// What the names of a pod's tokens start with in the offline copy.
pub(super) fn file_prefix(pod_uid: &str) -> String {
    format!("tokens-{}", pod_uid.replace(['.', '/'], "-"))
}

/// Four fifths of the token's life, less a little so that a node's pods do not ask together.
fn renewal_delay(life_seconds: u64) -> Duration {
    let usable = Duration::from_secs(life_seconds / 5 * 4).min(LONGEST_USE);
    usable.saturating_sub(Duration::from_millis(fastrand::u64(..10_000))).max(RETRY)
}

impl Tokens {
    pub fn new(server: Server, copy: OfflineCopy, namespace: &str, pod: &Pod) -> Self {
        let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap_or("default");
        Self {
            server,
            copy,
            path: path("api/v1", &["namespaces", namespace, "serviceaccounts", account, "token"]),
            pod_name: pod.metadata.name.clone().unwrap_or_default(),
            pod_uid: pod.metadata.uid.clone().unwrap_or_default(),
            held: Mutex::default(),
        }
    }

    /// A token that is not due for renewal, or else the last one for as long as renewal fails.
    pub async fn get(&self, audience: &str, seconds: Option<i64>) -> Result<Token> {
        let purpose = (audience.to_owned(), seconds);
        let held = self.held.lock().unwrap_or_else(PoisonError::into_inner).get(&purpose).cloned();
        let token = match held {
            Some(token) if Instant::now() < token.renew_at => return Ok(token),
            Some(token) => Box::pin(self.request(&purpose)).await.unwrap_or_else(|error| {
                tracing::warn!("pod {} keeps its old token: {error:#}", self.pod_name);
                Token { renew_at: Instant::now() + RETRY, ..token }
            }),
            None => Box::pin(self.request(&purpose)).await.context("failed to fetch token")?,
        };
        self.held.lock().unwrap_or_else(PoisonError::into_inner).insert(purpose, token.clone());
        Ok(token)
    }

    fn file_name(&self, (audience, seconds): &Purpose) -> String {
        offline::file_name(&file_prefix(&self.pod_uid), &[audience, &seconds.unwrap_or_default().to_string()])
    }

    async fn request(&self, purpose: &Purpose) -> Result<Token> {
        let (audience, seconds) = purpose;
        let body = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
            "audiences": (!audience.is_empty()).then_some([audience]),
            "expirationSeconds": seconds,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": self.pod_name, "uid": self.pod_uid},
        }});
        let request = async { self.server.create(&self.path, &body).await.map(Some) };
        let (answer, is_new) = self.copy.unless_answered(&self.file_name(purpose), request).await?;
        let answer = answer.unwrap_or(Value::Null);
        let life = answer["spec"]["expirationSeconds"].as_u64().filter(|_| is_new);
        let token = Token {
            text: answer["status"]["token"].as_str().context("the answer holds no token")?.into(),
            expires: answer["status"]["expirationTimestamp"].as_str().unwrap_or_default().into(),
            renew_at: Instant::now() + life.map_or(RETRY, renewal_delay),
        };
        self.save(purpose, &token);
        Ok(token)
    }

    fn save(&self, purpose: &Purpose, token: &Token) {
        let saved = json!({"status": {"token": &*token.text, "expirationTimestamp": &*token.expires}});
        self.copy.save(|| self.file_name(purpose), &saved);
    }

    pub fn save_all(&self) {
        let held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        held.iter().for_each(|(purpose, token)| self.save(purpose, token));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_comes_at_four_fifths_or_after_a_day() {
        assert!((2870..=2880).contains(&renewal_delay(3600).as_secs()));
        assert!((86_390..=86_400).contains(&renewal_delay(u64::MAX).as_secs()));
    }

    #[tokio::test]
    async fn a_token_is_kept_when_its_renewal_fails() {
        let tokens = Tokens::new(Server::new(None), OfflineCopy::new(), "default", &Pod::default());
        assert!(tokens.get("", None).await.is_err());
        let due = Token { text: "old".into(), expires: "".into(), renew_at: Instant::now() };
        tokens.held.lock().unwrap().insert((String::new(), None), due);
        let kept = tokens.get("", None).await.unwrap();
        assert_eq!(&*kept.text, "old");
        assert!(kept.renew_at > Instant::now());
    }
}
