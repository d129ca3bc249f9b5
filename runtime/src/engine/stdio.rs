//! A container's standard streams: named pipes that the log writer reads, and attaching to them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};

use coracle_proto::Status;
use coracle_proto::cri::AttachRequest;
use futures::FutureExt;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use tokio::io::AsyncWrite;
use tokio::net::unix::pipe;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::container::Record;
use super::exec::{output, pipe_pair, resizer};
use super::{Container, Engine};
use crate::fault::{status, unless_missing};
use crate::folders::Kind;
use crate::keeper::protocol::Order;
use crate::locked;
use crate::terminal::{Input, Session};

const INPUT: &str = "stdin";
const OUTPUTS: [&str; 2] = ["stdout", "stderr"];

/// The ends that the daemon holds beside the log writer, so that either may die without loss.
#[derive(Default)]
pub struct Held {
    /// Both pipes, or the terminal. Empty for a terminal that only the writer has.
    outputs: Vec<OwnedFd>,
    /// Keeps an input open that is to end after the first attach.
    input: Mutex<Option<Arc<OwnedFd>>>,
}

fn open(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, flags | OFlags::CLOEXEC | OFlags::NOFOLLOW, Mode::empty())?)
}

/// Opened for both reading and writing, a pipe never blocks the opening and never raises SIGPIPE.
fn make_pipe(path: &Path) -> io::Result<OwnedFd> {
    unless_missing(std::fs::remove_file(path))?;
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(0o600), 0)?;
    open(path, OFlags::RDWR)
}

impl Held {
    pub fn terminal(terminal: OwnedFd) -> Self {
        Self { outputs: vec![terminal], ..Self::default() }
    }

    pub fn open(folder: &Path, record: &Record) -> io::Result<Self> {
        if record.tty {
            return Ok(Self::default());
        }
        let outputs = OUTPUTS.iter().map(|name| open(&folder.join(name), OFlags::RDONLY | OFlags::NONBLOCK));
        let input = record.stdin_once.then(|| open(&folder.join(INPUT), OFlags::RDWR).ok()).flatten();
        Ok(Self { outputs: outputs.collect::<io::Result<_>>()?, input: Mutex::new(input.map(Arc::new)) })
    }
}

/// Makes the streams: what the daemon holds, and the container's three ends. A terminal comes later.
pub fn create(folder: &Path, record: &Record) -> io::Result<(Option<Held>, [OwnedFd; 3])> {
    let null = || open(Path::new("/dev/null"), OFlags::RDWR);
    if record.tty {
        return Ok((None, [null()?, null()?, null()?]));
    }
    let output = make_pipe(&folder.join(OUTPUTS[0]))?;
    let errors = make_pipe(&folder.join(OUTPUTS[1]))?;
    let input = if record.stdin { make_pipe(&folder.join(INPUT))? } else { null()? };
    let held = Held::open(folder, record)?;
    let input = if record.stdin && record.stdin_once { open(&folder.join(INPUT), OFlags::RDONLY)? } else { input };
    Ok((Some(held), [input, output, errors]))
}

/// A client's input, whose end is told to `_ended`.
struct Watched {
    pipe: pipe::Sender,
    _ended: DropGuard,
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut task::Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.pipe).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Engine {
    /// Hands the container's streams to the log writer, which ignores those that it has already.
    pub(super) async fn watch_output(&self, container: &Container) -> io::Result<()> {
        let Some(held) = locked(&container.streams).clone() else { return Ok(()) };
        if held.outputs.is_empty() {
            // An earlier daemon made the terminal. With a copy here, it outlives the writer.
            let terminal = self
                .writer
                .ask(&Order::Attach { id: container.id.clone() }, &[])
                .await
                .ok()
                .and_then(|mut fds| fds.pop());
            if let Some((streams, terminal)) = locked(&container.streams).as_mut().zip(terminal) {
                *streams = Arc::new(Held::terminal(terminal));
            }
        }
        let log = Some(container.record().status.log_path.clone()).filter(|path| !path.is_empty());
        let input = locked(&held.input).clone();
        let fds: Vec<_> = held.outputs.iter().chain(input.as_deref()).map(AsFd::as_fd).collect();
        self.writer.send(&Order::Watch { id: container.id.clone(), log: log.map(Into::into) }, &fds).await
    }

    pub async fn reopen_log(&self, container: &Container) -> Result<(), Status> {
        container.running()?;
        self.writer.ask(&Order::Reopen { id: container.id.clone() }, &[]).await.map(drop).map_err(status)
    }

    async fn close_input(&self, container: &Container) -> io::Result<()> {
        // Without its name, a later daemon does not open it again.
        unless_missing(std::fs::remove_file(self.folders.run_of(Kind::Container, &container.id).join(INPUT)))?;
        locked(&container.streams).iter().for_each(|held| *locked(&held.input) = None);
        self.writer.send(&Order::CloseInput { id: container.id.clone() }, &[]).await
    }

    /// The end of a client's input ends the container's with `stdinOnce`, and otherwise the session.
    pub async fn attach(self: &Arc<Self>, container: Arc<Container>, request: AttachRequest) -> io::Result<Session> {
        let record = container.record().clone();
        let (out, out_end) = pipe_pair()?;
        let (errors, errors_end) = pipe_pair()?;
        let order = Order::Attach { id: container.id.clone() };
        let terminal = self.writer.ask(&order, &[out_end.as_fd(), errors_end.as_fd()]).await?.pop();
        let input = match &terminal {
            _ if !(request.stdin && record.stdin) => None,
            Some(terminal) => Some(terminal.try_clone()?),
            None => open(
                &self.folders.run_of(Kind::Container, &container.id).join(INPUT),
                OFlags::WRONLY | OFlags::NONBLOCK,
            )
            .ok(),
        };
        let input_ended = CancellationToken::new();
        let over = CancellationToken::new();
        let stdin = match input.map(pipe::Sender::from_owned_fd_unchecked).transpose()? {
            Some(pipe) => {
                let engine = self.clone();
                let container = container.clone();
                let ended = input_ended.clone();
                let over = over.clone();
                tokio::spawn(async move {
                    ended.cancelled().await;
                    if !record.stdin_once || record.tty {
                        over.cancel();
                    } else if let Err(error) = engine.close_input(&container).await {
                        tracing::warn!("cannot close the input of container {}: {error}", container.id);
                    }
                });
                Some(Box::new(Watched { pipe, _ended: input_ended.drop_guard() }) as Input)
            }
            None => request.stdin.then(|| Box::new(tokio::io::sink()) as Input),
        };
        let until_over = || over.clone().cancelled_owned().boxed();
        Ok(Session {
            stdin,
            stdout: request.stdout.then(|| output(out, until_over())).transpose()?,
            stderr: (request.stderr && !record.tty).then(|| output(errors, until_over())).transpose()?,
            resize: terminal.map(resizer),
            exit: Box::pin(async move {
                over.run_until_cancelled(container.stopped()).await;
                Ok(0)
            }),
        })
    }
}
