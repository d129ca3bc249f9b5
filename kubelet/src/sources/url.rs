//! The pods that a URL lists.

use std::time::Duration;

use anyhow::{Context, ensure};
use coracle_base::yaml;
use coracle_base::{proxy, tls};

use super::manifest::{self, Contents, Reader, Reading};
use super::{ManifestSink, Source};
use crate::config::Config;

/// For a connection, and for each silence of the server.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn follow(url: String, config: std::sync::Arc<Config>, reader: Reader, manifest_sink: ManifestSink) {
    // A URL may carry a login or a token.
    let shown = url::Url::parse(&url)
        .map_or_else(|_| "staticPodURL".to_owned(), |url| url.origin().ascii_serialization() + url.path());
    let mut client = None;
    let mut last_body = None;
    let mut last_fault = String::new();
    let mut contents = Contents::default();
    loop {
        match fetch(&mut client, &url, &config).await {
            Ok(body) if last_body.as_ref() == Some(&body) => last_fault.clear(),
            Ok(body) => {
                // Unlike a file, an empty answer is not half written: it lists no pods.
                let read = if body.is_empty() { Reading::default() } else { reader.read(&body, Source::Http) };
                read.log(&shown);
                // A list that is wholly broken says nothing of the pods that already run.
                if read.faults.is_empty() || !read.contents.pods.is_empty() {
                    contents = read.replacing(contents);
                    manifest_sink
                        .list(Source::Http, manifest::first_of_each(contents.clone(), |_| {}), Vec::new())
                        .await;
                }
                last_body = Some(body);
            }
            Err(error) => {
                let fault = format!("{error:#}");
                if fault != last_fault {
                    tracing::warn!(cause = fault, "cannot fetch {shown}; its pods stay as they are");
                }
                last_fault = fault;
            }
        }
        tokio::time::sleep(config.http_check_frequency).await;
    }
}

async fn fetch(client: &mut Option<reqwest::Client>, url: &str, config: &Config) -> anyhow::Result<Vec<u8>> {
    let client = match client {
        Some(client) => client,
        None => {
            let trust = tls::Trust::Roots(tokio::task::spawn_blocking(tls::host_roots).await?);
            let builder = reqwest::Client::builder()
                .tls_backend_preconfigured(tls::client_config(trust, None)?)
                .proxy(reqwest::Proxy::custom(proxy::for_url))
                .connect_timeout(NETWORK_TIMEOUT)
                .read_timeout(NETWORK_TIMEOUT)
                .pool_max_idle_per_host(0);
            client.insert(builder.build().context("cannot set up TLS")?)
        }
    };
    let mut request = client.get(url);
    for (name, values) in &config.static_pod_url_header {
        request = values.iter().fold(request, |request, value| request.header(name, value));
    }
    let mut answer = request.send().await.map_err(reqwest::Error::without_url)?;
    ensure!(answer.status() == 200, "the server answers {}", answer.status());
    let mut body = Vec::new();
    while body.len() <= yaml::SIZE_LIMIT
        && let Some(chunk) = answer.chunk().await.map_err(reqwest::Error::without_url)?
    {
        body.extend(chunk);
    }
    Ok(body)
}
