//! Makes one connection to the API server. The kubeconfig is read each time, so replaced credentials are picked up.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_base::{proxy, task, tls};
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::client::legacy::connect::{HttpConnector, proxy::Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use rustls::pki_types::ServerName;
use secrecy::ExposeSecret;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::{Address, Servers};

/// A dead peer or path is noticed within the sum of these.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

pub type Sender = BoxCloneSyncService<Request<Body>, Response<Incoming>, BoxError>;

/// Where the server is, and how to sign in.
#[derive(Clone, Debug)]
pub struct Login {
    pub kubeconfig: PathBuf,
    /// A file with a certificate and its key, in place of the kubeconfig's credentials.
    pub certificate: Option<PathBuf>,
}

pub struct Link {
    pub sender: Sender,
    /// None for HTTP/1, whose connection carries one request.
    pub shared: Option<http2::SendRequest<Body>>,
    /// Which of several servers it leads to.
    pub server: Option<(Servers, Address)>,
}

impl Login {
    pub async fn read(&self) -> Result<kube::Config> {
        let read = async {
            let mut file = Kubeconfig::read_from(&self.kubeconfig)?;
            if let Some(pem) = self.certificate.as_ref().map(|path| path.to_string_lossy().into_owned()) {
                let client_certificate = Some(pem.clone());
                let client_key = Some(pem);
                let user = kube::config::AuthInfo { client_certificate, client_key, ..Default::default() };
                file.auth_infos.iter_mut().for_each(|named| named.auth_info = Some(user.clone()));
            }
            anyhow::Ok(kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
        };
        read.await.with_context(|| format!("kubeconfig {}", self.kubeconfig.display()))
    }
}

impl Link {
    /// For a server that has failed although it could be reached.
    pub fn try_other_servers_first(&self) {
        if let Some((servers, own)) = &self.server {
            servers.try_last(own);
        }
    }
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub async fn connect(config: kube::Config) -> Result<Link> {
    let url = config.cluster_url.to_string();
    let connect = async {
        let (stream, h2) = open(config.clone(), &["h2", "http/1.1"]).await?;
        let base_uri = config.base_uri_layer();
        // It may run a credential plugin.
        let auth = task::spawn_blocking(move || config.auth_layer()).await??;
        let link = if h2 { multiplexed(stream).await? } else { single(stream).await? };
        let layers = ServiceBuilder::new().layer(base_uri).option_layer(auth);
        anyhow::Ok(Link { sender: Sender::new(layers.service(link.sender)), ..link })
    };
    Box::pin(connect).await.context(url)
}

/// Also says whether the server has chosen HTTP/2 among `protocols`.
pub async fn open(config: kube::Config, protocols: &[&str]) -> Result<(Box<dyn Stream>, bool)> {
    let tcp = reach(&config).await?;
    if config.cluster_url.scheme_str() != Some("https") {
        return Ok((Box::new(tcp), false));
    }
    let name = ServerName::try_from(config.tls_server_name.as_deref().unwrap_or(host(&config.cluster_url)).to_owned())?;
    // It may run a credential plugin.
    let mut tls = task::spawn_blocking(move || tls_config(&config)).await??;
    tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
    let stream = tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(name, tcp).await.map_err(explain_clock)?;
    let h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Box::new(stream), h2))
}

fn tls_config(config: &kube::Config) -> Result<rustls::ClientConfig> {
    let user = &config.auth_info;
    let key = user.client_key_data.as_ref().map(|key| key.expose_secret());
    let certificate = inline_or_file(user.client_certificate_data.as_deref(), user.client_certificate.as_deref());
    let key = inline_or_file(key, user.client_key.as_deref());
    let identity = match (certificate.context("client-certificate")?, key.context("client-key")?) {
        (Some(pem), Some(same)) if pem == same => Some(tls::certified_key(&pem).context("client-certificate")?),
        (Some(certificate), Some(key)) => {
            Some(tls::certified_key(&[certificate, key].join(&b'\n')).context("client-certificate")?)
        }
        (None, None) => None,
        _ => bail!("client-certificate and client-key must be given together"),
    };
    let trust = match &config.root_cert {
        _ if config.accept_invalid_certs => tls::Trust::Anyone,
        Some(roots) => tls::Trust::Roots(roots.iter().cloned().map(Into::into).collect()),
        None => tls::Trust::Roots(tls::host_roots()),
    };
    let asks_plugin = identity.is_none() && user.exec.is_some();
    let mut own = tls::client_config(trust, identity)?;
    if asks_plugin {
        // Only kube can get a certificate from a credential plugin.
        own.client_auth_cert_resolver = config.rustls_client_config()?.client_auth_cert_resolver;
    }
    Ok(own)
}

fn inline_or_file(base64: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>> {
    match (base64.filter(|text| !text.is_empty()), file.filter(|file| !file.is_empty())) {
        (Some(text), _) => Ok(Some(BASE64_STANDARD.decode(text.split_whitespace().collect::<String>())?)),
        (None, Some(file)) => std::fs::read(file).map(Some).with_context(|| file.to_owned()),
        (None, None) => Ok(None),
    }
}

fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// Connects, through the kubeconfig's proxy or the environment's if there is one.
async fn reach(config: &kube::Config) -> Result<TcpStream> {
    let url = &config.cluster_url;
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    direct.set_nodelay(true);
    direct.set_keepalive(Some(PING_AFTER));
    direct.set_keepalive_interval(Some(PING_TIMEOUT / 3));
    direct.set_keepalive_retries(Some(3));

    // kube copies HTTPS_PROXY into its configuration, without regard to NO_PROXY.
    let inherited = ["HTTPS_PROXY", "https_proxy"].iter().flat_map(std::env::var).flat_map(|text| text.parse::<Uri>());
    let inherited: Vec<_> = inherited.collect();
    let proxy = match &config.proxy_url {
        Some(own) if !inherited.contains(own) => Some(own.to_string()),
        _ => proxy::for_url(&url.to_string().parse()?).map(String::from),
    };
    // The matcher takes the login out of the proxy's URL.
    let proxy = proxy.and_then(|proxy| Matcher::builder().all(proxy).build().intercept(url));
    let Some(proxy) = proxy else { return Ok(direct.oneshot(url.clone()).await?.into_inner()) };
    anyhow::ensure!(
        proxy.uri().scheme_str() == Some("http"),
        "proxy {}: only http:// proxies are supported",
        proxy.uri()
    );
    let mut tunnel = Tunnel::new(proxy.uri().clone(), direct);
    if let Some(login) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    Ok(tunnel.oneshot(url.clone()).await.with_context(|| format!("proxy {}", proxy.uri()))?.into_inner())
}

fn explain_clock(error: std::io::Error) -> anyhow::Error {
    use rustls::CertificateError::{NotValidYet, NotValidYetContext};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. })) => anyhow!(
            "the server's certificate is not yet valid: this machine's clock says {:.0}, and is probably not set",
            jiff::Timestamp::now()
        ),
        _ => error.into(),
    }
}

async fn multiplexed(stream: Box<dyn Stream>) -> Result<Link> {
    let (shared, connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .handshake(TokioIo::new(stream))
        .await?;
    task::spawn(connection);
    let sender = shared.clone();
    let send = move |request| {
        let mut sender = sender.clone();
        async move { Ok(sender.send_request(request).await?) }
    };
    Ok(Link { sender: Sender::new(tower::service_fn(send)), shared: Some(shared), server: None })
}

async fn single(stream: Box<dyn Stream>) -> Result<Link> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    task::spawn(connection);
    let sender = Arc::new(tokio::sync::Mutex::new(sender));
    let send = move |mut request: Request<Body>| {
        let sender = sender.clone();
        async move {
            let url = std::mem::take(request.uri_mut());
            request.headers_mut().insert(http::header::HOST, url.authority().map_or("", |host| host.as_str()).parse()?);
            *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
            Ok(sender.lock().await.send_request(request).await?)
        }
    };
    Ok(Link { sender: Sender::new(tower::service_fn(send)), shared: None, server: None })
}
