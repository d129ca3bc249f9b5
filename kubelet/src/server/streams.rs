//! Exec, attach and port-forward. The runtime names a URL, and the client's connection is joined to it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coracle_base::task;
use coracle_proto::cri;
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{StatusCode, Uri};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::reply::{self, Outcome, Query, Refusal, Request, Response};
use super::route::Target;
use super::{Server, pods};

const RUNTIME_TIMEOUT: Duration = Duration::from_secs(30);
/// Once one side has closed, the other gets this long to take what is on its way.
const LINGER: Duration = Duration::from_secs(30);

struct Wanted {
    stdin: bool,
    stdout: bool,
    stderr: bool,
    tty: bool,
}

impl Wanted {
    fn of(query: &Query) -> Result<Self, Refusal> {
        let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|name| query.get(name) == Some("1"));
        // A terminal has only one output.
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err(Refusal::bad("you must specify at least 1 of stdin, stdout, stderr"));
        }
        Ok(Self { stdin, stdout, stderr, tty })
    }
}

async fn container_id(server: &Server, target: Target<'_>) -> Result<String, Refusal> {
    pods::container_id(&server.cri, &pods::find(&server.pods, target)?, target.container).await
}

/// Runs a command to its end, and answers with its output.
pub async fn run(server: &Server, target: Target<'_>, query: Query, request: Request) -> Outcome {
    let container_id = container_id(server, target).await?;
    let form = Query::parse(&reply::body_of(request).await?);
    let command = form.get("cmd").or(query.get("cmd")).ok_or_else(|| Refusal::bad("cmd is missing"))?;
    let cmd = command.split(' ').map(str::to_owned).collect();
    let done = server.cri.runtime.exec_sync(cri::ExecSyncRequest { container_id, cmd, timeout: 0 }).await?;
    if done.exit_code != 0 {
        let code = done.exit_code;
        let complaint = String::from_utf8_lossy(&done.stderr);
        return Err(Refusal::internal(format!("command '{command}' exited with {code}: {complaint}")));
    }
    Ok(reply::text([done.stdout, done.stderr].concat()))
}

pub async fn exec(server: &Server, target: Target<'_>, query: &Query, request: Request) -> Outcome {
    let Wanted { stdin, stdout, stderr, tty } = Wanted::of(query)?;
    let container_id = container_id(server, target).await?;
    let cmd = query.all("command").map(str::to_owned).collect();
    join(
        server.cri.runtime.exec(cri::ExecRequest { container_id, cmd, tty, stdin, stdout, stderr }).await?.url,
        request,
    )
    .await
}

pub async fn attach(server: &Server, target: Target<'_>, query: &Query, request: Request) -> Outcome {
    let Wanted { stdin, stdout, stderr, tty } = Wanted::of(query)?;
    let container_id = container_id(server, target).await?;
    join(server.cri.runtime.attach(cri::AttachRequest { container_id, tty, stdin, stdout, stderr }).await?.url, request)
        .await
}

pub async fn port_forward(server: &Server, target: Target<'_>, query: &Query, request: Request) -> Outcome {
    let number = |text: &str| match text.parse::<u16>() {
        Ok(port @ 1..) => Ok(i32::from(port)),
        _ => Err(Refusal::bad(format!("port {text:?} is not a number from 1 to 65535"))),
    };
    let port = query.all("port").flat_map(|list| list.split(',')).map(number).collect::<Result<_, _>>()?;
    let pod_sandbox_id = pods::sandbox_id(&server.cri, &pods::find(&server.pods, target)?).await?;
    join(server.cri.runtime.port_forward(cri::PortForwardRequest { pod_sandbox_id, port }).await?.url, request).await
}

async fn join(url: String, request: Request) -> Outcome {
    let joined = tokio::time::timeout(RUNTIME_TIMEOUT, upgrade(&url, request)).await.context("no answer").flatten();
    joined.map_err(|error| Refusal::internal(error.context("the runtime's streaming server")))
}

async fn upgrade(url: &str, request: Request) -> Result<Response> {
    let url: Uri = url.parse()?;
    ensure!(url.scheme_str() != Some("https"), "it uses TLS, which is not supported");
    let authority = url.authority().context("its URL has no host")?.as_str();
    let socket = TcpStream::connect(authority).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    task::spawn(connection.with_upgrades());

    let path = url.path_and_query().map_or("/", |path| path.as_str());
    let mut inner = http::Request::builder().method(request.method()).uri(path).header(HOST, authority);
    for (name, value) in request.headers() {
        // The caller's credentials stay here.
        if [CONNECTION, UPGRADE].contains(name)
            || name.as_str().starts_with("sec-websocket-")
            || name == "x-stream-protocol-version"
        {
            inner = inner.header(name, value);
        }
    }
    let mut answer = sender.send_request(inner.body(String::new())?).await?;
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        let runtime = hyper::upgrade::on(&mut answer);
        task::spawn(async move {
            if let Ok((client, runtime)) = futures::future::try_join(hyper::upgrade::on(request), runtime).await {
                relay(TokioIo::new(client), TokioIo::new(runtime)).await;
            }
        });
    }
    Ok(answer.map(|body| body.map_err(std::io::Error::other).boxed_unsync()))
}

type Upgraded = TokioIo<hyper::upgrade::Upgraded>;

/// A failure in one direction must not cut off the other: the exit code may still be on its way.
async fn relay(client: Upgraded, runtime: Upgraded) {
    async fn pass(input: tokio::io::ReadHalf<Upgraded>, mut output: tokio::io::WriteHalf<Upgraded>) {
        tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(32 << 10, input), &mut output).await.ok();
        output.shutdown().await.ok();
    }
    let (from_client, to_client) = tokio::io::split(client);
    let (from_runtime, to_runtime) = tokio::io::split(runtime);
    let inward = std::pin::pin!(pass(from_client, to_runtime));
    let outward = std::pin::pin!(pass(from_runtime, to_client));
    let ((), other) = futures::future::select(inward, outward).await.factor_first();
    tokio::time::timeout(LINGER, other).await.ok();
}
