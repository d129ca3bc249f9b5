//! What the stream server drives.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;

use coracle_proto::Status;
use coracle_proto::cri::{AttachRequest, ExecRequest};
use nix::sched::CloneFlags;
use tokio::net::{TcpSocket, TcpStream};

use crate::engine::{Executor, Inventory, Stdio};
use crate::error::{Context, blocking, status};
use crate::session::{Session, StreamTarget};

pub struct Target {
    pub inventory: Arc<Inventory>,
    pub executor: Arc<Executor>,
    pub stdio: Arc<Stdio>,
}

/// Runs `work` in a network namespace, on a thread that ends with it. Blocks.
pub fn in_network<T: Send>(pin: Option<&Path>, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let Some(pin) = pin else { return Ok(work()) };
    let inside = || {
        nix::sched::setns(File::open(pin)?, CloneFlags::CLONE_NEWNET)?;
        io::Result::Ok(work())
    };
    crate::overlay::on_own_thread(inside).context(|| "enter the pod's network namespace")
}

#[async_trait::async_trait]
impl StreamTarget for Target {
    async fn exec(&self, request: ExecRequest) -> Result<Session, Status> {
        self.executor.exec(&*self.inventory.containers.get(&request.container_id)?, request).await
    }

    async fn attach(&self, request: AttachRequest) -> Result<Session, Status> {
        let container = self.inventory.containers.get(&request.container_id)?;
        container.running()?;
        self.stdio.attach(container, request).await.map_err(status)
    }

    async fn dial(&self, sandbox_id: &str, port: u16) -> Result<TcpStream, Status> {
        let sandbox = self.inventory.sandboxes.get(sandbox_id)?;
        sandbox.check_ready()?;
        // gVisor has its own loopback, and has taken the pod's address out of the namespace.
        let in_gvisor = Some(sandbox.record().clone()).filter(|record| record.gvisor);
        if let Some(network) = in_gvisor.and_then(|record| record.status.network) {
            let refused = |error: io::Error| {
                Status::unavailable(format!("cannot connect to port {port} of {}: {error}", network.ip))
            };
            let address: IpAddr = network.ip.parse().map_err(|_| refused(io::ErrorKind::AddrNotAvailable.into()))?;
            return TcpStream::connect(std::net::SocketAddr::new(address, port)).await.map_err(refused);
        }
        // A socket stays in the namespace where it was made.
        let sockets =
            move || in_network(sandbox.network_namespace().as_deref(), || [TcpSocket::new_v4(), TcpSocket::new_v6()]);
        let sockets = blocking(sockets).await.map_err(status)?;
        let mut faults = Vec::new();
        for (socket, address) in
            sockets.into_iter().zip([IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()])
        {
            match async { socket?.connect((address, port).into()).await }.await {
                Ok(stream) => return Ok(stream),
                Err(error) => faults.push(format!("{address}: {error}")),
            }
        }
        Err(Status::unavailable(format!("cannot connect to port {port} in the pod: {}", faults.join("; "))))
    }
}
