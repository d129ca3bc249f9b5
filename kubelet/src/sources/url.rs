//! The pods that a URL lists.

use std::time::Duration;

use anyhow::{Context, ensure};
use coracle_base::{proxy, task, tls, yaml};
use coracle_images::is_same_server;

use super::manifest::{self, Contents, Reader, Reading};
use super::{ManifestSink, Source};
use crate::config::Config;

const MOST_REDIRECTS: usize = 10;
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
                manifest_sink.refusals.set(&shown, &read.faults);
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

/// The headers may hold a secret, so they follow a redirect only on the same server.
async fn get(client: &reqwest::Client, first: url::Url, config: &Config) -> anyhow::Result<reqwest::Response> {
    let mut url = first.clone();
    for _ in 0..=MOST_REDIRECTS {
        let mut request = client.get(url.clone());
        for (name, values) in config.static_pod_url_header.iter().filter(|_| is_same_server(&first, &url)) {
            request = values.iter().fold(request, |request, value| request.header(name, value));
        }
        let answer = request.send().await.map_err(reqwest::Error::without_url)?;
        match answer.headers().get(http::header::LOCATION).filter(|_| answer.status().is_redirection()) {
            Some(location) => url = url.join(location.to_str()?)?,
            None => return Ok(answer),
        }
    }
    anyhow::bail!("more than {MOST_REDIRECTS} redirects")
}

async fn fetch(client: &mut Option<reqwest::Client>, url: &str, config: &Config) -> anyhow::Result<Vec<u8>> {
    let client = match client {
        Some(client) => client,
        None => {
            let trust = tls::Trust::Roots(task::spawn_blocking(tls::host_roots).await?);
            let builder = reqwest::Client::builder()
                .tls_backend_preconfigured(tls::client_config(trust, None)?)
                .proxy(reqwest::Proxy::custom(proxy::for_url))
                .connect_timeout(NETWORK_TIMEOUT)
                .read_timeout(NETWORK_TIMEOUT)
                .redirect(reqwest::redirect::Policy::none())
                .pool_max_idle_per_host(0);
            client.insert(builder.build().context("cannot set up TLS")?)
        }
    };
    let mut answer = get(client, url.parse()?, config).await?;
    ensure!(answer.status() == 200, "the server answers {}", answer.status());
    let mut body = Vec::new();
    while body.len() <= yaml::SIZE_LIMIT
        && let Some(chunk) = answer.chunk().await.map_err(reqwest::Error::without_url)?
    {
        body.extend(chunk);
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Gives one answer, and returns whether the request had the secret.
    async fn serve(listener: &TcpListener, head: &str) -> bool {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") {
            request.push(socket.read_u8().await.unwrap());
        }
        socket.write_all(format!("HTTP/1.1 {head}\r\ncontent-length: 0\r\n\r\n").as_bytes()).await.unwrap();
        String::from_utf8_lossy(&request).contains("secret")
    }

    #[tokio::test]
    async fn headers_stay_with_their_own_server() {
        let own = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let other = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut config = Config::default();
        config.static_pod_url_header = [("X-Token".into(), vec!["secret".into()])].into();
        let away = format!("302 On\r\nlocation: http://{}/", other.local_addr().unwrap());
        let here = "302 On\r\nlocation: /next";
        let servers = async {
            [
                serve(&own, here).await,
                serve(&own, &away).await,
                serve(&other, here).await,
                serve(&other, "200 OK").await,
            ]
        };
        let url = format!("http://{}/", own.local_addr().unwrap());
        let mut client = None;
        let (shown, fetched) = tokio::join!(servers, fetch(&mut client, &url, &config));
        assert_eq!((shown, fetched.unwrap()), ([true, true, false, false], vec![]));
    }
}
