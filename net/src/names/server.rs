//! The server's process. It has one thread and no timer, and gets its two sockets as standard input and output.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use rustix::thread::{CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::timeout;

use super::clients::{Clients, Quota};
use super::forward::{self, DATAGRAM_LIMIT, Forwarder, Transport};
use super::records::Records;
use super::resolver::{self, Outcome, Resolver};
use super::wire::Query;
use super::zone::Zone;

/// The process's name, and its first argument.
pub const PROCESS: &str = "coracle-names";
const MOST_FORWARDED: usize = 256;
const MOST_CONNECTIONS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The process's second argument, as JSON. A daemon replaces a server whose settings are not its own.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub folder: PathBuf,
    pub domain: String,
    /// Names the resolvers that other names go to.
    pub resolv_conf: Option<PathBuf>,
    /// Tells this binary from any other that has stood in its place.
    pub build: String,
}

struct Server {
    resolver: Resolver,
    clients: Clients,
    udp: UdpSocket,
}

/// Runs this process as the name server, if it was started as that.
pub fn server_process() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    arguments.next().filter(|name| name == PROCESS)?;
    let settings = serde_json::from_str(arguments.next()?.to_str()?).ok()?;
    run(settings).ok();
    Some(ExitCode::FAILURE)
}

fn run(settings: Settings) -> io::Result<()> {
    rustix::thread::set_name(c"coracle-names")?;
    // Refused without CAP_SYS_RESOURCE.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-999");
    let none = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true)?;
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;

    let domain = settings.domain.trim_matches('.').to_ascii_lowercase();
    let records = Records { zone: Zone::new(&settings.folder), domain };
    let resolver = Resolver { records, forwarder: Forwarder::new(settings.resolv_conf) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    LocalSet::new().block_on(&runtime, async {
        let udp = UdpSocket::from_std(io::stdin().as_fd().try_clone_to_owned()?.into())?;
        let tcp = TcpListener::from_std(io::stdout().as_fd().try_clone_to_owned()?.into())?;
        let server = Rc::new(Server { resolver, clients: Clients::default(), udp });
        spawn_local(server.clone().serve_tcp(tcp));
        server.serve_udp().await
    })
}

impl Server {
    async fn serve_udp(self: Rc<Self>) -> io::Result<()> {
        let forwarded = Quota::new(MOST_FORWARDED);
        let mut buffer = vec![0; DATAGRAM_LIMIT];
        loop {
            let (length, client) = self.udp.recv_from(&mut buffer).await?;
            let message = &buffer[..length];
            let Some(query) = Query::parse(message).filter(|_| self.clients.includes(client.ip())) else { continue };
            let reply = match self.resolver.look_up(&query, Transport::Udp, &self.clients.pod_ranges()) {
                Outcome::Reply(reply) => reply,
                Outcome::Forward(aliases) => match forwarded.take(client.ip()) {
                    None => resolver::failure(&query),
                    Some(permit) => {
                        let server = self.clone();
                        let message = message.to_vec();
                        spawn_local(async move {
                            let reply = server.resolver.forward(&query, &message, aliases, Transport::Udp).await;
                            server.udp.send_to(&reply, client).await.ok();
                            drop(permit);
                        });
                        continue;
                    }
                },
            };
            self.udp.send_to(&reply, client).await.ok();
        }
    }

    async fn serve_tcp(self: Rc<Self>, listener: TcpListener) {
        let connections = Quota::new(MOST_CONNECTIONS);
        loop {
            let Ok((stream, client)) = listener.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                continue;
            };
            let client: IpAddr = client.ip();
            if let Some(permit) = connections.take(client).filter(|_| self.clients.includes(client)) {
                let server = self.clone();
                spawn_local(async move {
                    server.converse(stream).await.ok();
                    drop(permit);
                });
            }
        }
    }

    async fn converse(&self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        loop {
            let message = timeout(IDLE_TIMEOUT, forward::read_message(&mut stream, DATAGRAM_LIMIT)).await??;
            let query = Query::parse(&message).ok_or(io::ErrorKind::InvalidData)?;
            let reply = match self.resolver.look_up(&query, Transport::Tcp, &self.clients.pod_ranges()) {
                Outcome::Reply(reply) => reply,
                Outcome::Forward(aliases) => self.resolver.forward(&query, &message, aliases, Transport::Tcp).await,
            };
            timeout(IDLE_TIMEOUT, forward::write_message(&mut stream, &reply)).await??;
        }
    }
}
