//! What the stream server needs of the runtime: a process's standard streams, and a way into a pod's network.

use coracle_proto::Status;
use coracle_proto::cri::{AttachRequest, ExecRequest};
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

pub type Input = Box<dyn AsyncWrite + Send + Unpin>;
pub type Output = Box<dyn AsyncRead + Send + Unpin>;
/// Sets a terminal's width and height, in that order.
pub type Resize = Box<dyn Fn(u16, u16) + Send + Sync>;

/// The streams of an exec or an attach. Only those that the request asked for are present.
pub struct Session {
    /// Dropping it is the half-close.
    pub stdin: Option<Input>,
    /// Reaches its end once the process has exited and its output is read.
    pub stdout: Option<Output>,
    /// Absent with a terminal.
    pub stderr: Option<Output>,
    pub resize: Option<Resize>,
    /// The exit code of an exec, or 0 when an attach ends. Read the outputs to their end before reporting it.
    pub exit: BoxFuture<'static, Result<i32, Status>>,
}

#[async_trait::async_trait]
pub trait StreamTarget: Send + Sync {
    async fn exec(&self, request: ExecRequest) -> Result<Session, Status>;
    async fn attach(&self, request: AttachRequest) -> Result<Session, Status>;
    /// Connects to `port` on the sandbox's own loopback, by IPv4 and then IPv6.
    async fn dial(&self, sandbox_id: &str, port: u16) -> Result<TcpStream, Status>;
}
