//! The daemon's connection to a half of the keeper, which it starts, upgrades and replaces as needed.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::id::ContainerId;
use coracle_base::task;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Role, spawn};
use crate::error::{Context, blocking};
use crate::protocol::{self, Job, Notification, Request};
use crate::wire::{self, Channel};

const SEND_TIMEOUT: Duration = Duration::from_secs(30);
/// A process that has lived this long is replaced at once.
const STABLE_AFTER: Duration = Duration::from_secs(1);
/// How long start-up waits to hear a keeper's version.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(20);

/// What the log writer's client passes on.
pub enum WriterEvent {
    /// The writer may know of no container.
    Connected,
    Grown {
        id: ContainerId,
        size: u64,
    },
}

#[derive(Clone)]
enum State {
    Down(String),
    Up(Arc<Channel>),
}

pub struct KeeperClient {
    role: Role,
    state: watch::Receiver<State>,
    wanted: Arc<Notify>,
    supervisor: AbortOnDropHandle<()>,
}

impl KeeperClient {
    /// Connects to a process that runs already. A new one is started only when it is needed.
    pub fn new(role: Role, run_root: PathBuf, writer_events: Option<mpsc::Sender<WriterEvent>>) -> Self {
        let (publish, state) = watch::channel(State::Down("it is starting".into()));
        let wanted = Arc::new(Notify::new());
        let supervisor = Supervisor { role, run_root, publish, writer_events };
        Self { role, state, supervisor: AbortOnDropHandle::new(task::spawn(supervisor.run(wanted.clone()))), wanted }
    }

    /// Starts the process now, if there is none.
    pub fn ensure_started(&self) {
        self.wanted.notify_one();
    }

    pub async fn send(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.ensure_started();
        let mut state = self.state.clone();
        let attempts = async {
            loop {
                let current = state.borrow_and_update().clone();
                if let State::Up(channel) = current {
                    match channel.send(request, fds).await {
                        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {}
                        result => return result,
                    }
                }
                state.changed().await.map_err(|_| io::Error::other("the runtime has been dismantled"))?;
            }
        };
        let result = timeout(SEND_TIMEOUT, attempts).await.unwrap_or_else(|_| {
            Err(io::Error::other(match &*self.state.borrow() {
                State::Down(cause) => cause.clone(),
                State::Up(_) => "it does not read".into(),
            }))
        });
        result.context(|| format!("reach {}", self.role.name()))
    }

    /// Sends a request that has an answer, and returns the descriptors that come with that.
    pub async fn call(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<Vec<OwnedFd>> {
        let (ours, theirs) = wire::pair()?;
        self.send(request, &[&[theirs.as_fd()], fds].concat()).await?;
        drop(theirs);
        Ok(Channel::new(ours)?.reply().await?.1)
    }

    /// Has the reaper fork a worker for `job`.
    pub async fn start_worker(&self, job: &Job, fds: &[BorrowedFd<'_>]) -> io::Result<Channel> {
        let (ours, theirs) = wire::pair()?;
        let worker = Channel::new(ours)?;
        worker.send(job, fds).await.context(|| "hand the job to a worker")?;
        self.send(&Request::Fork, &[theirs.as_fd()]).await?;
        Ok(worker)
    }

    /// Ends the process, if there is one, and removes its cgroup.
    pub async fn stop(&self, run_root: &std::path::Path) -> io::Result<()> {
        self.supervisor.abort();
        let mut state = self.state.clone();
        while state.changed().await.is_ok() {}
        if let Ok(socket) = spawn::connect(self.role, run_root) {
            let channel = Channel::new(socket)?;
            channel.send(&Request::Quit, &[]).await?;
            let hung_up = async { while channel.receive::<Notification>().await.is_ok() {} };
            timeout(SEND_TIMEOUT, hung_up).await.context(|| format!("stop {}", self.role.name()))?;
        }
        spawn::plain_group(self.role.name())?.group()?.remove().await
    }
}

/// The protocol version of the process in this role, if one runs and answers.
pub async fn running_version(role: Role, run_root: &std::path::Path) -> Option<u32> {
    let socket = spawn::connect(role, run_root).ok()?;
    // The keeper then hangs up once it has sent the warnings that waited for a daemon.
    rustix::net::shutdown(&socket, rustix::net::Shutdown::Write).ok()?;
    let channel = Channel::new(socket).ok()?;
    let mut version = None;
    while let Ok(Ok((notification, _))) = timeout(HELLO_TIMEOUT, channel.receive()).await {
        match notification {
            Notification::Hello { protocol, .. } => version = Some(protocol),
            Notification::Warning(text) => tracing::warn!("{}: {text}", role.name()),
            Notification::Grown { .. } => break,
        }
    }
    version
}

struct Supervisor {
    role: Role,
    run_root: PathBuf,
    publish: watch::Sender<State>,
    writer_events: Option<mpsc::Sender<WriterEvent>>,
}

impl Supervisor {
    async fn run(self, wanted: Arc<Notify>) {
        let name = self.role.name();
        let mut found = spawn::connect(self.role, &self.run_root).ok();
        if found.is_none() {
            wanted.notified().await;
        }
        let mut pause = Duration::ZERO;
        loop {
            let begun = Instant::now();
            let cause = match self.handshake(found.take()).await {
                Ok(Some(channel)) => self.listen(Arc::new(channel)).await,
                Ok(None) => continue,
                Err(error) => error,
            };
            tracing::warn!("{name} is lost, and will be replaced: {cause}");
            self.publish.send_replace(State::Down(cause.to_string()));
            pause = if begun.elapsed() > STABLE_AFTER { Duration::ZERO } else { pause };
            sleep(pause).await;
            pause = (pause * 2).clamp(Duration::from_millis(20), Duration::from_secs(10));
        }
    }

    /// A connection to a process of our own build, or `None` after an upgrade.
    async fn handshake(&self, found: Option<OwnedFd>) -> io::Result<Option<Channel>> {
        let socket = match found.map_or_else(|| spawn::connect(self.role, &self.run_root), Ok) {
            Ok(socket) => socket,
            Err(_) => {
                spawn::start(self.role, &self.run_root).await?;
                spawn::connect(self.role, &self.run_root)?
            }
        };
        let channel = Channel::new(socket)?;
        let own = spawn::build()?;
        let (hello, _) = channel.receive().await?;
        match hello {
            Notification::Hello { protocol: protocol::VERSION, build } if build == own => return Ok(Some(channel)),
            Notification::Hello { protocol, .. } if protocol > protocol::VERSION => {
                return Err(io::Error::other(format!("it speaks the newer protocol version {protocol}")));
            }
            _ => {}
        }
        tracing::info!("upgrading {} in place", self.role.name());
        let executable = blocking(spawn::executable).await?;
        channel.send(&Request::Upgrade { build: own }, &[executable.as_fd()]).await?;
        // The connection ends when the new binary is executed.
        let ended = async {
            while let Ok((notification, _)) = channel.receive().await {
                if let Notification::Warning(text) = notification {
                    tracing::warn!("{}: {text}", self.role.name());
                }
            }
        };
        if timeout(UPGRADE_TIMEOUT, ended).await.is_err() {
            // Containers go on without a keeper, and a new one picks them up.
            channel.send(&Request::Quit, &[]).await?;
            return Err(io::Error::other("it has not taken the upgrade"));
        }
        Ok(None)
    }

    async fn listen(&self, channel: Arc<Channel>) -> io::Error {
        self.publish.send_replace(State::Up(channel.clone()));
        let mut report = Some(WriterEvent::Connected);
        loop {
            if let (Some(writer_events), Some(report)) = (&self.writer_events, report.take()) {
                let _ = writer_events.send(report).await;
            }
            match channel.receive().await {
                Ok((Notification::Grown { id, size }, _)) => report = Some(WriterEvent::Grown { id, size }),
                Ok((Notification::Warning(text), _)) => tracing::warn!("{}: {text}", self.role.name()),
                Ok((Notification::Hello { .. }, _)) => {}
                Err(error) => return error,
            }
        }
    }
}
