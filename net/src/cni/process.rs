//! Runs one plugin.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use coracle_base::task;
use rustix::process::{Pid, Signal};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::error::{Context, Error, blocking};

const ORPHAN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const QUOTED_BYTES: u64 = 1024;

/// Returns what the plugin printed, or why it failed.
pub async fn run(mut program: Command, input: &Value, log: &Log, timeout: Duration) -> Result<Vec<u8>, String> {
    let run = async {
        program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.file.try_clone()?).process_group(0);
        // Starting a program reads it from the disk.
        blocking(move || program.spawn().map(Running)).await?.finish(input.to_string().as_bytes()).await
    };
    match tokio::time::timeout(timeout, run).await {
        Ok(Ok((status, output))) if status.success() => Ok(output),
        Ok(Ok((status, output))) => {
            Err(error_message(&output).unwrap_or_else(|| format!("{status}: {} {}", quote(&output), log.tail())))
        }
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("it was killed after {timeout:?}: {}", log.tail())),
    }
}

pub fn quote(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(QUOTED_BYTES as usize)]).trim().to_owned()
}

fn error_message(output: &[u8]) -> Option<String> {
    let error: Value = serde_json::from_slice(output).ok()?;
    let details = error["details"].as_str().filter(|details| !details.is_empty());
    Some(quote([error["msg"].as_str()?].into_iter().chain(details).collect::<Vec<_>>().join("; ").as_bytes()))
}

/// A plugin that is killed, with those that it called, if it is dropped while it runs.
struct Running(Child);

impl Running {
    async fn finish(mut self, input: &[u8]) -> io::Result<(std::process::ExitStatus, Vec<u8>)> {
        let (stdin, stdout) = self.0.stdin.take().zip(self.0.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let mut output = Vec::new();
        let mut stdout = stdout.take(MAX_OUTPUT_BYTES + 1);
        // A plugin that does not read its input says so by its exit status.
        let write = async move { drop({ stdin }.write_all(input).await) };
        if tokio::join!(write, stdout.read_to_end(&mut output)).1? as u64 > MAX_OUTPUT_BYTES {
            return Err(io::Error::other(format!("it printed more than {MAX_OUTPUT_BYTES} bytes")));
        }
        Ok((self.0.wait().await?, output))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // There is an ID only until the child is reaped, so the group cannot be another's.
        if let Some(group) = self.0.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }
}

/// The plugins' standard error.
pub struct Log {
    file: File,
    path: Option<PathBuf>,
}

impl Log {
    /// For calls that concern no pod. It needs no room on any disk.
    pub fn in_memory() -> Result<Self, Error> {
        let file = rustix::fs::memfd_create("cni-log", rustix::fs::MemfdFlags::CLOEXEC).map_err(io::Error::from);
        Ok(Self { file: file.context("make a file in memory")?.into(), path: None })
    }

    /// A locked file. Plugins inherit the lock, so a DEL does not overtake an ADD that outlived a killed daemon.
    pub async fn open(path: PathBuf) -> Result<Self, Error> {
        let own = path.clone();
        let open = move || File::options().create(true).read(true).append(true).open(own);
        let file = blocking(open).await.context(format!("create {}", path.display()))?;
        let deadline = Instant::now() + ORPHAN_TIMEOUT;
        while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(Self { file, path: Some(path) })
    }

    /// Dropping it does the same, but on an async thread.
    pub async fn close(self) {
        task::spawn_blocking(move || drop(self)).await.ok();
    }

    fn tail(&self) -> String {
        let mut file = &self.file;
        let mut bytes = Vec::new();
        let start = file.metadata().map_or(0, |file| file.len().saturating_sub(QUOTED_BYTES));
        let _ = file.seek(io::SeekFrom::Start(start)).and_then(|_| file.take(QUOTED_BYTES).read_to_end(&mut bytes));
        quote(&bytes)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = std::fs::remove_file(path);
        }
    }
}
