//! The GET of a probe or a hook.

use std::sync::LazyLock;

use anyhow::{Context, anyhow};
use coracle_base::tls;
use http::header::{HeaderMap, HeaderName, USER_AGENT};
use k8s_openapi::api::core::v1::HTTPGetAction;
use reqwest::redirect::{Attempt, Policy};

use super::Target;

/// How much of an answer is read.
const BODY_LIMIT: usize = 10 << 10;
/// Far below the number at which a `HeaderMap` panics.
const HEADER_LIMIT: usize = 1000;

/// A pod's certificate cannot be checked, and its address is never behind the node's proxy.
static CLIENT: LazyLock<anyhow::Result<reqwest::Client>> = LazyLock::new(|| {
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls::client_config(tls::Trust::Anyone, None)?)
        .no_proxy()
        .pool_max_idle_per_host(0)
        .http1_title_case_headers()
        // The servers of small devices are lax, and upstream lets them be.
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_ignore_invalid_headers_in_responses(true)
        .referer(false)
        .redirect(Policy::custom(stay_on_host));
    Ok(builder.build()?)
});

fn stay_on_host(attempt: Attempt) -> reqwest::redirect::Action {
    if attempt.previous().first().is_some_and(|first| first.host() != attempt.url().host()) {
        attempt.stop()
    } else if attempt.previous().len() >= 10 {
        attempt.error("stopped after 10 redirects")
    } else {
        attempt.follow()
    }
}

pub struct Get {
    url: url::Url,
    headers: HeaderMap,
}

impl Get {
    pub fn new(target: &Target, action: &HTTPGetAction, agent: &'static str) -> anyhow::Result<Self> {
        let scheme = if action.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
        let host = target.host(&action.host)?;
        let port = target.port(&action.port)?;
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        let path = action.path.as_deref().unwrap_or_default();
        let url = format!("{scheme}://{host}:{port}/{}", path.strip_prefix('/').unwrap_or(path));
        let count = action.http_headers.as_ref().map_or(0, Vec::len);
        anyhow::ensure!(count <= HEADER_LIMIT, "httpHeaders has {count} entries, and the limit is {HEADER_LIMIT}");
        let mut headers = HeaderMap::new();
        for header in action.http_headers.iter().flatten() {
            let faulty = || format!("httpHeaders: {:?}", header.name);
            let name = header.name.parse::<HeaderName>().with_context(faulty)?;
            headers.append(name, header.value.parse().with_context(faulty)?);
        }
        headers.entry(USER_AGENT).or_insert(http::HeaderValue::from_static(agent));
        if headers[USER_AGENT].is_empty() {
            headers.remove(USER_AGENT);
        }
        headers.insert(http::header::CONNECTION, http::HeaderValue::from_static("close"));
        Ok(Self { url: url.parse().with_context(|| format!("{url:?} is not a URL"))?, headers })
    }

    pub fn url(&self) -> &url::Url {
        &self.url
    }

    /// The status, and the start of the body.
    pub async fn send(&self) -> anyhow::Result<(u16, String)> {
        let client = CLIENT.as_ref().map_err(|error| anyhow!("{error}"))?;
        let exchange = async {
            let mut answer = client.get(self.url.clone()).headers(self.headers.clone()).send().await?;
            let mut body = Vec::new();
            let sized = answer.content_length().is_some();
            // Many servers end a body of no stated length by closing the connection with no word to TLS.
            let end = |error| if sized { Err(error) } else { Ok(None) };
            while body.len() < BODY_LIMIT
                && let Some(chunk) = answer.chunk().await.or_else(end)?
            {
                body.extend(chunk);
            }
            body.truncate(BODY_LIMIT);
            anyhow::Ok((answer.status().as_u16(), String::from_utf8_lossy(&body).into_owned()))
        };
        exchange.await.map_err(|error| anyhow!("Get {:?}: {}", self.url.as_str(), error.root_cause()))
    }
}
