//! The daemon's side of the log writer: handing it containers' streams, and attaching to them.

use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::Poll;

use coracle_base::task;
use coracle_proto::Status;
use coracle_proto::cri::{AttachRequest, LogGrowth};
use futures::FutureExt;
use rustix::fs::OFlags;
use tokio::io::AsyncWrite;
use tokio::net::unix::pipe;
use tokio::sync::{broadcast, mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::container::Container;
use super::inventory::Inventory;
use super::pipes::{output, pipe_pair, resizer};
use super::stream_ends::{INPUT, StreamEnds, open};
use crate::error::{blocking, status, unless_missing};
use crate::folders::Folders;
use crate::keeper::{KeeperClient, WriterEvent};
use crate::locked;
use crate::protocol::Request;
use crate::session::{Input, Session};

/// A client's input, whose end is told to `_ended`.
struct AttachedInput {
    pipe: pipe::Sender,
    _ended: DropGuard,
}

impl AsyncWrite for AttachedInput {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut std::task::Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.pipe).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut std::task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut std::task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

pub struct Stdio {
    pub folders: Folders,
    pub writer: Arc<KeeperClient>,
    pub growth: broadcast::Sender<LogGrowth>,
}

/// Passes on the growth of logs, and gives each new writer every container's streams.
pub async fn follow_writer(
    stdio: Weak<Stdio>,
    inventory: Arc<Inventory>,
    mut received_events: mpsc::Receiver<WriterEvent>,
) {
    while let (Some(report), Some(stdio)) = (received_events.recv().await, stdio.upgrade()) {
        match report {
            WriterEvent::Grown { id, size } => drop(stdio.growth.send(LogGrowth { container_id: id.into(), size })),
            WriterEvent::Connected => {
                let containers = inventory.containers.all();
                // Apart from this loop, which the connection waits for.
                task::spawn(async move {
                    for container in containers {
                        if let Err(error) = stdio.watch_output(&container).await {
                            tracing::warn!("container {}: {error}", container.id);
                        }
                    }
                });
            }
        }
    }
}

impl Stdio {
    /// Has the writer log what is left of an exited container's output, and closes the streams.
    pub(super) async fn finish_output(&self, container: &Container) {
        let finish = async || {
            self.watch_output(container).await?;
            self.writer.call(&Request::Finish { id: container.id.clone() }, &[]).await
        };
        // A writer that dies meanwhile leaves the output in the pipes, for the next one.
        for attempts_left in (0..3).rev() {
            match finish().await {
                Ok(_) => break,
                Err(error) if attempts_left == 0 => {
                    tracing::warn!("the end of container {}'s log may be missing: {error}", container.id)
                }
                Err(_) => {}
            }
        }
        locked(&container.streams).take();
    }

    /// Hands the container's streams to the log writer, which ignores those that it has already.
    pub(super) async fn watch_output(&self, container: &Container) -> io::Result<()> {
        let Some(held) = locked(&container.streams).clone() else { return Ok(()) };
        if held.outputs.is_empty() {
            // An earlier daemon made the terminal. With a copy here, it outlives the writer.
            let terminal = self
                .writer
                .call(&Request::Attach { id: container.id.clone() }, &[])
                .await
                .ok()
                .and_then(|mut fds| fds.pop());
            if let Some((streams, terminal)) = locked(&container.streams).as_mut().zip(terminal) {
                *streams = Arc::new(StreamEnds::terminal(terminal));
            }
        }
        let log = Some(container.record().status.log_path.clone()).filter(|path| !path.is_empty());
        let input = locked(&held.input).clone();
        let fds: Vec<_> = held.outputs.iter().chain(input.as_deref()).map(AsFd::as_fd).collect();
        self.writer.send(&Request::Watch { id: container.id.clone(), log: log.map(Into::into) }, &fds).await
    }

    pub async fn reopen_log(&self, container: &Container) -> Result<(), Status> {
        container.running()?;
        self.writer.call(&Request::Reopen { id: container.id.clone() }, &[]).await.map(drop).map_err(status)
    }

    async fn close_input(&self, container: &Container) -> io::Result<()> {
        // Without its name, a later daemon does not open it again.
        let path = self.folders.run_of(&container.id).join(INPUT);
        blocking(move || unless_missing(std::fs::remove_file(path))).await?;
        locked(&container.streams).iter().for_each(|held| *locked(&held.input) = None);
        self.writer.send(&Request::CloseInput { id: container.id.clone() }, &[]).await
    }

    /// The end of a client's input ends the container's with `stdinOnce`, and otherwise the session.
    pub async fn attach(self: &Arc<Self>, container: Arc<Container>, request: AttachRequest) -> io::Result<Session> {
        let record = container.record().clone();
        let (out, out_end) = pipe_pair()?;
        let (errors, errors_end) = pipe_pair()?;
        let attach = Request::Attach { id: container.id.clone() };
        let terminal = self.writer.call(&attach, &[out_end.as_fd(), errors_end.as_fd()]).await?.pop();
        let input = match &terminal {
            _ if !(request.stdin && record.stdin) => None,
            Some(terminal) => Some(terminal.try_clone()?),
            None => open(&self.folders.run_of(&container.id).join(INPUT), OFlags::WRONLY | OFlags::NONBLOCK).ok(),
        };
        let input_ended = CancellationToken::new();
        let over = CancellationToken::new();
        let stdin = match input.map(pipe::Sender::from_owned_fd_unchecked).transpose()? {
            Some(pipe) => {
                let stdio = self.clone();
                let container = container.clone();
                let ended = input_ended.clone();
                let over = over.clone();
                task::spawn(async move {
                    ended.cancelled().await;
                    if !record.stdin_once || record.tty {
                        over.cancel();
                    } else if let Err(error) = stdio.close_input(&container).await {
                        tracing::warn!("cannot close the input of container {}: {error}", container.id);
                    }
                });
                Some(Box::new(AttachedInput { pipe, _ended: input_ended.drop_guard() }) as Input)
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
