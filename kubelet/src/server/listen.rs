//! Accepts connections, within limits.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_base::task;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

use super::Server;
use super::access::{Access, Peer};
use super::reply::Refusal;
use super::route::Port;

/// For each port. Further clients wait in the kernel's queue.
const CONNECTION_LIMIT: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the interval at which monitoring scrapes, so that it keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// The request line and headers. An exec's whole command is in its URL.
const HEAD_LIMIT: usize = 128 << 10;

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

struct Listener {
    server: Arc<Server>,
    port: Port,
    guard: Option<(TlsAcceptor, Access)>,
}

pub fn spawn(server: Arc<Server>, address: SocketAddr, port: Port, guard: Option<(TlsAcceptor, Access)>) -> Result<()> {
    // As with the upstream kubelet, 0.0.0.0 stands for every address of both families.
    let both =
        address.ip().is_unspecified().then(|| bind((Ipv6Addr::UNSPECIFIED, address.port()).into()).ok()).flatten();
    let socket = both.map_or_else(|| bind(address), Ok).with_context(|| format!("cannot listen on {address}"))?;
    task::spawn(Arc::new(Listener { server, port, guard }).accept(ListeningSocket::Tcp(socket)));
    Ok(())
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    // Connections inherit these. A follower of a silent log that has vanished is found only by keep-alives.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    sockopt::set_tcp_keepidle(&socket, IDLE_TIMEOUT)?;
    socket.bind(address)?;
    socket.listen(CONNECTION_LIMIT as u32)
}

pub fn spawn_local(server: Arc<Server>, path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o711).create(path.parent().unwrap_or(path))?;
    match std::os::unix::net::UnixStream::connect(path) {
        Ok(_) => return Err(io::ErrorKind::AddrInUse.into()),
        Err(_) => drop(std::fs::remove_file(path)),
    }
    // Nobody can connect between `bind` and `listen`, so the mode holds from the start.
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
    let socket = ListeningSocket::Unix(socket.listen(CONNECTION_LIMIT as u32)?);
    task::spawn(Arc::new(Listener { server, port: Port::Local, guard: None }).accept(socket));
    Ok(())
}

enum ListeningSocket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl ListeningSocket {
    async fn accept(&self) -> io::Result<(Box<dyn Socket>, String)> {
        match self {
            Self::Tcp(listener) => {
                listener.accept().await.map(|(socket, from)| (Box::new(socket) as _, from.to_string()))
            }
            Self::Unix(listener) => {
                listener.accept().await.map(|(socket, _)| (Box::new(socket) as _, "this machine".into()))
            }
        }
    }
}

/// hyper's own limit is on its buffer, which may grow to twice as much.
fn check_head<B>(request: &http::Request<B>) -> Result<(), Refusal> {
    let url = request.uri().path_and_query().map_or(0, |url| url.as_str().len());
    if request.headers().iter().fold(url, |sum, (name, value)| sum + name.as_str().len() + value.len()) <= HEAD_LIMIT {
        return Ok(());
    }
    let why = "the request line and headers are larger than the limit of 128 KiB";
    Err(Refusal::new(http::StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, why))
}

impl Listener {
    async fn accept(self: Arc<Self>, socket: ListeningSocket) {
        let permits = Arc::new(Semaphore::new(CONNECTION_LIMIT));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            match socket.accept().await {
                Ok((connection, from)) => {
                    let listener = self.clone();
                    task::spawn(async move {
                        if let Err(error) = listener.serve(connection).await {
                            debug!("connection from {from}: {error:#}");
                        }
                        drop(permit);
                    });
                }
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn serve(&self, connection: Box<dyn Socket>) -> Result<()> {
        let (socket, peer): (Box<dyn Socket>, _) = match &self.guard {
            Some((tls, _)) => {
                let secured = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(connection)).await??;
                let certificates = secured.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
                (Box::new(secured), Peer { certificates })
            }
            None => (connection, Peer::default()),
        };
        let guard = self.guard.as_ref().map(|(_, access)| (access, &peer));
        let service = hyper::service::service_fn(|request| {
            let fits = check_head(&request);
            let answer = fits.map(|()| Box::pin(self.server.answer(self.port, guard, request)));
            async { Ok::<_, Infallible>(async { answer?.await }.await.unwrap_or_else(Refusal::into_response)) }
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(HEAD_LIMIT);
        Ok(http.serve_connection(TokioIo::new(socket), service).with_upgrades().await?)
    }
}
