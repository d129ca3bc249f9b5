//! The log writer: one read from each container that has output, in turn, so that a flood starves nobody.

mod displaced;
mod format;
mod journal;
pub mod log;
mod partial;
mod recorder;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use coracle_base::id::ContainerId;
use rustix::event::{Timespec, epoll};
use rustix::fs::MemfdFlags;
use rustix::io::{Errno, FdFlags};
use serde::{Deserialize, Serialize};

use self::displaced::LogWatcher;
use self::journal::{Journal, READ_SIZE};
use self::log::Log;
use self::partial::PartialLine;
use self::recorder::Recorder;
use self::source::Source;
use super::daemon_socket::DaemonSocket;
use crate::error::Context;
use crate::folders::{FolderId, shared};
use crate::protocol::{Notification, Reply, Request};
use crate::wire;

const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// The largest pipe that a container can ask for holds this many reads.
const LAST_READS: usize = (1 << 20) / READ_SIZE;
/// The event key of the watcher. No source has it, since containers are numbered from 1.
const WATCHER: u64 = 0;
const TICK: Duration = Duration::from_secs(1);

/// One container.
struct ContainerOutput {
    id: ContainerId,
    log: Option<Log>,
    /// The watch on the log's file, until it fires.
    watch: Option<i32>,
    sources: [Source; 2],
    partial: [PartialLine; 2],
    /// Held so that the container's input does not end while the daemon is away.
    input: Option<OwnedFd>,
}

/// A container as it crosses an upgrade, with its outputs and input as inherited descriptors.
#[derive(Serialize, Deserialize)]
struct Saved {
    id: ContainerId,
    log: Option<PathBuf>,
    fds: [Option<RawFd>; 3],
    pending: [Vec<u8>; 2],
}

struct Writer<'a> {
    daemon: &'a mut DaemonSocket,
    events: Rc<OwnedFd>,
    /// A source's event key is twice its container's number, plus its stream.
    containers: BTreeMap<u64, ContainerOutput>,
    next_number: u64,
    /// The containers that the next tick must look at.
    active: BTreeSet<u64>,
    recorder: Recorder,
    /// Without it, a deleted log is noticed at the container's next output.
    watcher: Option<LogWatcher>,
}

pub fn run(daemon: &mut DaemonSocket, inherited: Option<RawFd>) -> io::Result<()> {
    let events = Rc::new(daemon.events()?);
    let journal = Journal::open(&daemon.run_root.join(shared::LOG_JOURNAL)).unwrap_or_else(|error| {
        daemon.warn(format!("{error}; killing the log writer can lose output"));
        Journal::in_memory()
    });
    let mut recorder = Recorder::new(journal);
    daemon.report(recorder.recover());
    let watcher = daemon.report(LogWatcher::new(&events, WATCHER).context(|| "watch log files for their deletion"));
    let mut writer = Writer {
        daemon,
        events: events.clone(),
        containers: BTreeMap::new(),
        next_number: 0,
        active: BTreeSet::new(),
        recorder,
        watcher,
    };
    if let Some(state) = inherited {
        writer.resume(state)?;
    }
    let mut next_tick = Instant::now();
    loop {
        if !writer.active.is_empty() && Instant::now() >= next_tick {
            writer.tick();
            next_tick = Instant::now() + TICK;
        }
        let timeout = Timespec::try_from(next_tick.saturating_duration_since(Instant::now())).unwrap_or_default();
        let mut ready = [MaybeUninit::uninit(); 64];
        let ready = match epoll::wait(&*events, &mut ready, (!writer.active.is_empty()).then_some(&timeout)) {
            Err(Errno::INTR) => continue,
            result => result?.0,
        };
        for event in ready.iter() {
            if event.data.u64() == WATCHER {
                if writer.active.is_empty() {
                    // An `rm -r` of the folder should finish before a new file appears in it.
                    next_tick = Instant::now() + TICK;
                }
                writer.take_fired_watches();
                continue;
            }
            if !DaemonSocket::owns(event) {
                writer.copy_output(event.data.u64() / 2, (event.data.u64() % 2) as usize, false);
                continue;
            }
            match writer.daemon.serve(&events, event) {
                Some((Request::Quit, _)) => return Ok(()),
                Some((request, fds)) => writer.handle_request(request, fds),
                None => {}
            }
        }
    }
}

impl Writer<'_> {
    fn number(&self, id: &ContainerId) -> Option<u64> {
        self.containers.iter().find(|(_, container)| container.id == *id).map(|(number, _)| *number)
    }

    fn container(&mut self, id: &ContainerId) -> io::Result<&mut ContainerOutput> {
        let container = self.containers.values_mut().find(|container| container.id == *id);
        container.ok_or_else(|| io::Error::other("the container's output has ended"))
    }

    fn add(
        &mut self,
        id: ContainerId,
        log: Option<PathBuf>,
        [out, err, input]: [Option<OwnedFd>; 3],
    ) -> io::Result<u64> {
        self.next_number += 1;
        let source = |stream, output| Source::new(self.events.clone(), self.next_number * 2 + stream, output);
        let folder = self.daemon.run_root.join(ContainerId::PARENT).join(&id);
        let partial = STREAMS.map(|stream| PartialLine::load(folder.join(format!("{stream}.partial"))));
        let sources = [source(0, out)?, source(1, err)?];
        let container = ContainerOutput { id, log: log.map(Log::new), watch: None, sources, partial, input };
        self.containers.insert(self.next_number, container);
        self.active.insert(self.next_number);
        Ok(self.next_number)
    }

    /// Moves one read's worth of a stream, or with `last` all that is left of it.
    fn copy_output(&mut self, number: u64, stream: usize, last: bool) {
        let Some(container) = self.containers.get_mut(&number) else { return };
        let source = &mut container.sources[stream];
        let partial = &mut container.partial[stream];
        let prefix = format::prefix(STREAMS[stream]);
        for _ in 0..if last { LAST_READS * 4 } else { usize::from(!source.stalled) } {
            let mut count = 0;
            let mut read = |buffer: &mut [u8]| {
                count = source.read(buffer);
                count
            };
            match &mut container.log {
                Some(log) => drop(self.daemon.report(self.recorder.record(log, partial, &prefix, Some(&mut read)))),
                None => drop(read(&mut [0; READ_SIZE])),
            }
            if count == 0 {
                break;
            }
        }
        if last || source.output.is_none() {
            source.end();
            if let Some(log) = &mut container.log {
                self.daemon.report(self.recorder.record(log, partial, &prefix, None));
            }
        }
        source.deliver();
        self.active.insert(number);
        if container.input.is_none() && container.sources.iter().all(Source::is_over) {
            self.containers.remove(&number);
        }
    }

    fn take_fired_watches(&mut self) {
        let fired: BTreeSet<_> = self.watcher.iter().flat_map(LogWatcher::fired).collect();
        for (number, container) in &mut self.containers {
            if container.watch.take_if(|watch| fired.contains(watch)).is_some() {
                self.active.insert(*number);
            }
        }
    }

    /// Replaces deleted logs, reports growth, and drops the clients that have run out of time.
    fn tick(&mut self) {
        self.recorder.shrink();
        for number in std::mem::take(&mut self.active) {
            let Some(container) = self.containers.get_mut(&number) else { continue };
            if let Some(log) = &mut container.log {
                let reopened = self.daemon.report(log.reopen_if_displaced()) == Some(true);
                if reopened || container.watch.is_none() {
                    // At the host's limit on watches, the next output leads here all the same.
                    container.watch = self.watcher.as_ref().and_then(|watcher| watcher.watch(&log.path).ok());
                }
                if let size @ 1.. = log.position().size {
                    self.daemon.notify(&Notification::Grown { id: container.id.clone(), size });
                }
            }
            let stalled = container.sources.each_ref().map(|source| source.stalled);
            (0..2).filter(|stream| stalled[*stream]).for_each(|stream| self.copy_output(number, stream, false));
        }
    }

    fn handle_request(&mut self, request: Request, fds: Vec<OwnedFd>) {
        let mut fds = fds.into_iter();
        let first = fds.next();
        let result = match request {
            Request::Watch { id, log } => {
                if let Some(number) = self.number(&id) {
                    // A new daemon has not heard of this log's size.
                    self.active.insert(number);
                } else if let Some(Err(error)) = first.map(|out| self.add(id, log, [Some(out), fds.next(), fds.next()]))
                {
                    self.daemon.warn(format!("cannot follow a container's output: {error}"));
                }
                return;
            }
            Request::CloseInput { id } => {
                return self.container(&id).into_iter().for_each(|container| container.input = None);
            }
            Request::Upgrade { build } => return self.upgrade(first, &build),
            Request::Fork | Request::Quit => return,
            Request::Reopen { id } => self
                .container(&id)
                .ok()
                .and_then(|container| container.log.as_mut())
                .map_or(Ok(()), Log::reopen)
                .map(|()| None),
            Request::Finish { id } => {
                self.container(&id).into_iter().for_each(|container| container.input = None);
                self.number(&id)
                    .into_iter()
                    .for_each(|number| (0..2).for_each(|stream| self.copy_output(number, stream, true)));
                Ok(None)
            }
            Request::Attach { id } => self.container(&id).and_then(|container| {
                container.sources.iter_mut().zip(fds).try_for_each(|(source, pipe)| source.attach(pipe))?;
                let terminal = container.sources[0].output.as_ref().filter(|output| rustix::termios::isatty(output));
                terminal.map(OwnedFd::try_clone).transpose()
            }),
        };
        let Some(socket) = first else { return };
        let _ = match result {
            Ok(terminal) => wire::send(socket, &Reply::Done, terminal.as_ref().map(AsFd::as_fd).as_slice()),
            Err(error) => wire::send(socket, &Reply::Failed(error.to_string()), &[]),
        };
    }

    fn upgrade(&self, executable: Option<OwnedFd>, build: &str) {
        let pass_on = |fd: &Option<OwnedFd>| {
            fd.as_ref().filter(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty()).is_ok()).map(AsRawFd::as_raw_fd)
        };
        let save = |container: &ContainerOutput| Saved {
            id: container.id.clone(),
            log: container.log.as_ref().map(|log| log.path.clone()),
            fds: [&container.sources[0].output, &container.sources[1].output, &container.input].map(pass_on),
            pending: container.partial.each_ref().map(|partial| partial.get().to_vec()),
        };
        let state = || -> io::Result<File> {
            let mut state = File::from(rustix::fs::memfd_create(c"containers", MemfdFlags::empty())?);
            state.write_all(&serde_json::to_vec(&self.containers.values().map(save).collect::<Vec<_>>())?)?;
            state.rewind()?;
            Ok(state)
        };
        match state() {
            Ok(state) => self.daemon.upgrade(executable.as_ref(), build, Some(state.as_raw_fd())),
            Err(error) => self.daemon.warn(format!("cannot save its state: {error}")),
        }
    }

    /// If this fails the writer exits, and the daemon starts a fresh one on the same pipes.
    fn resume(&mut self, state: RawFd) -> io::Result<()> {
        // SAFETY: the previous program left these descriptors open for this one, and names each of them once.
        let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
        let saved: Vec<Saved> = serde_json::from_slice(io::read_to_string(File::from(own(state)))?.as_bytes())?;
        for Saved { id, log, fds, pending } in saved {
            let fds = fds.map(|fd| fd.map(own));
            fds.iter().flatten().try_for_each(|fd| rustix::io::fcntl_setfd(fd, FdFlags::CLOEXEC))?;
            let number = self.add(id, log, fds)?;
            let partial = self.containers.get_mut(&number).into_iter().flat_map(|container| &mut container.partial);
            for (partial, line) in partial.zip(pending) {
                self.daemon.report(partial.set(line));
            }
        }
        Ok(())
    }
}
