//! The GET of a probe or a hook.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use coracle_base::tls;
use http::header::{
    ACCEPT, CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, LOCATION, USER_AGENT,
};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::HTTPGetAction;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::Target;
use super::request_target::request_target;

/// How much of an answer is read.
const BODY_LIMIT: usize = 10 << 10;
/// Far below the number at which a `HeaderMap` panics.
const HEADER_LIMIT: usize = 1000;
const REQUEST_LIMIT: usize = 10;

/// A pod's certificate cannot be checked.
static TLS: LazyLock<Result<TlsConnector>> =
    LazyLock::new(|| Ok(Arc::new(tls::client_config(tls::Trust::Anyone, None)?).into()));

pub struct Get {
    url: Uri,
    headers: HeaderMap,
}

impl Get {
    pub fn new(target: &Target, action: &HTTPGetAction, agent: &'static str) -> Result<Self> {
        let scheme = if action.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
        let host = target.host(&action.host)?;
        let port = target.port(&action.port)?;
        let authority = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let path = request_target(action.path.as_deref().unwrap_or_default());
        let url = Uri::builder().scheme(scheme).authority(&*authority).path_and_query(&path).build();
        let url = url.with_context(|| format!("{authority:?} and {path:?} do not make a URL"))?;

        let count = action.http_headers.as_ref().map_or(0, Vec::len);
        ensure!(count <= HEADER_LIMIT, "httpHeaders has {count} entries, and the limit is {HEADER_LIMIT}");
        let mut headers = HeaderMap::new();
        for header in action.http_headers.iter().flatten() {
            let faulty = || format!("httpHeaders: {:?}", header.name);
            let name = header.name.parse::<HeaderName>().with_context(faulty)?;
            headers.append(name, header.value.parse().with_context(faulty)?);
        }
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(agent));
        headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        for name in [USER_AGENT, ACCEPT, HOST] {
            if headers.get(&name).is_some_and(HeaderValue::is_empty) {
                headers.remove(name);
            }
        }
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        Ok(Self { url, headers })
    }

    pub fn url(&self) -> &Uri {
        &self.url
    }

    /// The status, and the start of the body. It follows the redirects that stay on the host.
    pub async fn send(&self) -> Result<(u16, String)> {
        self.follow().await.map_err(|error| anyhow!("Get {:?}: {}", self.url.to_string(), error.root_cause()))
    }

    async fn follow(&self) -> Result<(u16, String)> {
        let mut url = self.url.clone();
        let mut headers = self.headers.clone();
        for _ in 0..REQUEST_LIMIT {
            let answer = request(&url, &headers).await?;
            let status = answer.status().as_u16();
            let location = answer.headers().get(LOCATION).filter(|_| matches!(status, 301..=303 | 307 | 308));
            let Some(location) = location.map(|location| String::from_utf8_lossy(location.as_bytes())) else {
                return Ok((status, answer.into_body()));
            };
            let current = url::Url::parse(&url.to_string())?;
            let next = current.join(&location)?;
            if next.host() != current.host() {
                return Ok((status, answer.into_body()));
            }
            // As in Go, a Host header of the probe's own holds only through relative redirects.
            if url::Url::parse(&location).is_ok() {
                headers.remove(HOST);
            }
            url = next.as_str().parse()?;
        }
        bail!("stopped after {REQUEST_LIMIT} redirects")
    }
}

/// One request on a connection of its own. A pod's address is never behind the node's proxy.
async fn request(url: &Uri, headers: &HeaderMap) -> Result<Response<String>> {
    let authority = url.authority().context("the URL has no host")?;
    let host = authority.host().trim_matches(['[', ']']);
    let mut request = Request::get(url.path_and_query().map_or("/", |target| target.as_str())).body(Empty::new())?;
    *request.headers_mut() = headers.clone();
    request.headers_mut().entry(HOST).or_insert(authority.as_str().parse()?);
    let connect = |default_port| TcpStream::connect((host, authority.port_u16().unwrap_or(default_port)));
    match url.scheme_str() {
        Some("http") => exchange(connect(80).await?, request).await,
        Some("https") => {
            let tls = TLS.as_ref().map_err(|error| anyhow!("{error}"))?;
            let socket = connect(443).await?;
            socket.set_nodelay(true)?;
            exchange(Box::pin(tls.connect(host.to_owned().try_into()?, socket)).await?, request).await
        }
        other => bail!("unsupported protocol scheme {:?}", other.unwrap_or_default()),
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    request: Request<Empty<Bytes>>,
) -> Result<Response<String>> {
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        // The servers of small devices are lax, and upstream lets them be.
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .handshake(TokioIo::new(stream))
        .await?;
    // A failure of the connection shows in the answer too.
    let driving = async {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        answer = async { read_start(sender.send_request(request).await?).await } => answer,
        never = driving => never,
    }
}

async fn read_start(answer: Response<Incoming>) -> Result<Response<String>> {
    let (head, mut incoming) = answer.into_parts();
    let mut body = Vec::new();
    while body.len() < BODY_LIMIT {
        match incoming.frame().await {
            Some(Ok(frame)) => body.extend(frame.into_data().unwrap_or_default()),
            Some(Err(error)) if head.headers.contains_key(CONTENT_LENGTH) => return Err(error.into()),
            // Many servers end a body of no stated length by closing the connection with no word to TLS.
            Some(Err(_)) | None => break,
        }
    }
    body.truncate(BODY_LIMIT);
    Ok(Response::from_parts(head, String::from_utf8_lossy(&body).into_owned()))
}
