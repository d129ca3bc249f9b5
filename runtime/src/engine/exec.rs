//! The daemon's side of an exec.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_proto::Status;
use coracle_proto::cri::{ExecRequest, ExecSyncResponse};
use futures::FutureExt;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::container::Container;
use super::pipes::{output, pipe_pair, resizer};
use crate::error::status;
use crate::folders::Folders;
use crate::keeper::{IdleWorkers, KeeperClient};
use crate::protocol::{Exec, Job, OnDisconnect, Reply};
use crate::session::{Input, Output, Resize, Session};
use crate::wire::Channel;

/// How long a command's children may keep its terminal, or an output that is collected, open after it has exited.
const LINGER: Duration = Duration::from_millis(500);
/// What ExecSync keeps of each output, so that both fit in one gRPC message.
const KEPT_BYTES: u64 = 7 << 20;

async fn exit_code(worker: &Channel) -> io::Result<i32> {
    match worker.reply().await? {
        (Reply::Exited(code), _) => Ok(code),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

async fn collect(mut output: Output) -> io::Result<Vec<u8>> {
    let mut kept = Vec::new();
    if (&mut output).take(KEPT_BYTES).read_to_end(&mut kept).await? as u64 == KEPT_BYTES {
        tokio::io::copy(&mut output, &mut tokio::io::sink()).await?;
    }
    Ok(kept)
}

/// A command that runs. Its [`OnDisconnect`] applies when `worker` is dropped.
struct Command {
    worker: Channel,
    input: OwnedFd,
    stdout: Output,
    stderr: Option<Output>,
    resize: Option<Resize>,
    /// To be cancelled when the command has exited.
    exited: CancellationToken,
}

/// Where a command's output goes.
#[derive(Clone, Copy, PartialEq)]
enum OutputMode {
    Terminal,
    /// To a client, for as long as any process holds the pipes.
    Streamed,
    /// Into one answer, within a time limit.
    Limited,
    /// Into one answer, however long that takes. Hooks run this way, and outlive the daemon.
    Unlimited,
    /// The same, once in the container's life.
    PostStart,
}

pub struct Executor {
    pub folders: Folders,
    pub reaper: Arc<KeeperClient>,
    pub idle_workers: IdleWorkers,
}

impl Executor {
    async fn spawn(&self, container: &Container, command: Vec<String>, mode: OutputMode) -> Result<Command, Status> {
        let process = container.running()?;
        if command.is_empty() {
            return Err(Status::invalid_argument("there is no command to execute"));
        }
        let terminal = mode == OutputMode::Terminal;
        let on_disconnect = match mode {
            OutputMode::Terminal | OutputMode::Streamed => OnDisconnect::HangUp,
            OutputMode::Limited => OnDisconnect::Kill,
            OutputMode::Unlimited | OutputMode::PostStart => OnDisconnect::Continue,
        };
        let folder = self.folders.run_of(&container.id);
        let job = Exec { folder, command, terminal, on_disconnect, post_start: mode == OutputMode::PostStart };
        let exited = CancellationToken::new();
        let lingering = |source| match mode {
            OutputMode::Streamed => output(source, std::future::pending().boxed()),
            _ => output(source, exited.clone().cancelled_owned().then(|()| sleep(LINGER)).boxed()),
        };
        let spawned = async {
            if terminal {
                let worker = self.idle_workers.assign(&self.reaper, job, &[process.as_fd()]).await?;
                let terminal =
                    worker.reply().await?.1.pop().ok_or_else(|| io::Error::other("no terminal was opened"))?;
                let input = terminal.try_clone()?;
                let stdout = lingering(terminal.try_clone()?)?;
                return Ok(Command {
                    worker,
                    input,
                    stdout,
                    stderr: None,
                    resize: Some(resizer(terminal)),
                    exited: exited.clone(),
                });
            }
            let (input_end, input) = pipe_pair()?;
            let (out, out_end) = pipe_pair()?;
            let (errors, errors_end) = pipe_pair()?;
            let ends = [input_end, out_end, errors_end];
            let mut fds = vec![process.as_fd()];
            fds.extend(ends.iter().map(AsFd::as_fd));
            if on_disconnect == OnDisconnect::Continue {
                fds.extend([out.as_fd(), errors.as_fd()]);
            }
            let worker = self.idle_workers.assign(&self.reaper, job, &fds).await?;
            drop(ends);
            worker.reply().await?;
            io::Result::Ok(Command {
                worker,
                input,
                stdout: lingering(out)?,
                stderr: Some(lingering(errors)?),
                resize: None,
                exited: exited.clone(),
            })
        };
        spawned.await.map_err(status)
    }

    pub async fn exec(&self, container: &Container, request: ExecRequest) -> Result<Session, Status> {
        let Command { worker, input, stdout, stderr, resize, exited } = self
            .spawn(container, request.cmd, if request.tty { OutputMode::Terminal } else { OutputMode::Streamed })
            .await?;
        let wanted = |output: Option<Output>, asked: bool| {
            // A command must not block on, or die of, an output that nobody asked for.
            let (kept, unread) = if asked { (output, None) } else { (None, output) };
            if let Some(mut unread) = unread {
                task::spawn(async move { tokio::io::copy(&mut unread, &mut tokio::io::sink()).await });
            }
            kept
        };
        let stdin = request.stdin.then(|| {
            rustix::io::ioctl_fionbio(&input, true)?;
            io::Result::Ok(Box::new(pipe::Sender::from_owned_fd_unchecked(input)?) as Input)
        });
        // A task, since the outputs end only after the exit is seen, whenever the caller comes to ask for it.
        let exit = tokio_util::task::AbortOnDropHandle::new(task::spawn(async move {
            let _exited = exited.drop_guard();
            exit_code(&worker).await
        }));
        Ok(Session {
            stdin: stdin.transpose().map_err(status)?,
            stdout: wanted(Some(stdout), request.stdout),
            stderr: wanted(stderr, request.stderr),
            resize,
            exit: Box::pin(async move { exit.await.map_err(io::Error::other).flatten().map_err(status) }),
        })
    }

    /// After `seconds`, unless that is 0, the command and all that it started are killed.
    pub async fn exec_sync(
        &self,
        container: &Container,
        command: Vec<String>,
        seconds: i64,
    ) -> Result<ExecSyncResponse, Status> {
        match u64::try_from(seconds) {
            Ok(seconds @ 1..) => {
                self.collect(container, command, OutputMode::Limited, Duration::from_secs(seconds)).await
            }
            _ => self.collect(container, command, OutputMode::Unlimited, Duration::MAX).await,
        }
    }

    /// Runs the container's postStart hook, or waits for the run that an earlier call began.
    pub async fn post_start(&self, container: &Container, command: Vec<String>) -> Result<ExecSyncResponse, Status> {
        self.collect(container, command, OutputMode::PostStart, Duration::MAX).await
    }

    async fn collect(
        &self,
        container: &Container,
        command: Vec<String>,
        mode: OutputMode,
        limit: Duration,
    ) -> Result<ExecSyncResponse, Status> {
        let late = || Status::deadline_exceeded(format!("the command timed out after {limit:?}"));
        let begun = std::time::Instant::now();
        let spawned = timeout(limit, self.spawn(container, command, mode)).await.map_err(|_| late())?;
        let Command { worker, input, stdout, stderr, exited, .. } = spawned?;
        drop(input);
        let exit = async {
            let _exited = exited.drop_guard();
            if let Ok(code) = timeout(limit.saturating_sub(begun.elapsed()), exit_code(&worker)).await {
                return code.map_err(status);
            }
            if worker.send(&Job::Proceed, &[]).await.is_ok() {
                // A process that is stuck in the kernel dies when it gets out.
                let _ = timeout(Duration::from_secs(2), exit_code(&worker)).await;
            }
            Err(late())
        };
        let read = |output: Option<Output>| async {
            collect(output.unwrap_or_else(|| Box::new(tokio::io::empty()))).await.map_err(status)
        };
        let (exit_code, stdout, stderr) = tokio::try_join!(exit, read(Some(stdout)), read(stderr))?;
        // Any other worker stays with the outputs for as long as the command's children hold them.
        if mode == OutputMode::Limited {
            self.idle_workers.keep(worker);
        }
        Ok(ExecSyncResponse { stdout, stderr, exit_code })
    }
}
