//! Runs a chain's programs.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tracing::warn;

use super::chain::Chain;
use super::turns::{self, Weight};
use crate::error::Doing;
use crate::pod::INTERFACE;
use crate::{Error, PodNetwork};

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(100);
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const QUOTED_BYTES: u64 = 1024;
const NSFS_MAGIC: u32 = 0x6e73_6673;

pub struct Plugins<'a> {
    pub folders: &'a [PathBuf],
    /// The plugins' standard error, while they run.
    pub log: PathBuf,
}

impl Plugins<'_> {
    pub async fn add(&self, chain: &Chain, pod: &PodNetwork) -> Result<Value, Error> {
        turns::take(Weight::Add, self.add_now(chain, pod)).await
    }

    async fn add_now(&self, chain: &Chain, pod: &PodNetwork) -> Result<Value, Error> {
        let log = Log::open(self.log.clone()).await?;
        let mut result = None;
        for plugin in &chain.plugins {
            let output = self.call("ADD", chain.input(plugin, result.as_ref()), pod, &log).await?;
            let parsed = serde_json::from_slice(&output).ok().filter(Value::is_object);
            result = Some(parsed.ok_or_else(|| Error::Plugin {
                plugin: program(plugin).into(),
                command: "ADD",
                cause: format!("its result is no JSON object: {:?}", quote(&output)),
            })?);
        }
        Ok(result.unwrap_or_default())
    }

    /// Calls every plugin, in reverse, so that one that fails costs no address. Returns the first failure.
    pub async fn delete(&self, chain: &Chain, pod: &PodNetwork, result: Option<Value>) -> Result<(), Error> {
        turns::take(Weight::Delete, self.delete_now(chain, pod, result)).await
    }

    async fn delete_now(&self, chain: &Chain, pod: &PodNetwork, result: Option<Value>) -> Result<(), Error> {
        let log = Log::open(self.log.clone()).await?;
        let mut pod = pod.clone();
        if !rustix::fs::statfs(&pod.netns).is_ok_and(|mount| mount.f_type as u32 == NSFS_MAGIC) {
            pod.netns.clear();
        }
        let result = result.filter(|_| chain.delete_takes_result());
        let mut outcome = Ok(());
        for plugin in chain.plugins.iter().rev() {
            match self.call("DEL", chain.input(plugin, result.as_ref()), &pod, &log).await {
                // A pod must not be kept for ever by a network that has been uninstalled.
                Err(missing @ Error::NoPlugin { .. }) => warn!("sandbox {} is removed without it: {missing}", pod.id),
                called => outcome = outcome.and(called.map(drop)),
            }
        }
        outcome
    }

    fn find(&self, plugin: &str) -> Result<PathBuf, Error> {
        let path = self.folders.iter().map(|folder| folder.join(plugin)).find(|path| path.is_file());
        path.ok_or_else(|| Error::NoPlugin { plugin: plugin.into(), folders: self.folders.into() })
    }

    /// The names of the chain's programs, if all are installed.
    pub fn installed<'c>(&self, chain: &'c Chain) -> Result<Vec<&'c str>, Error> {
        let named = chain.plugins.iter().flat_map(|plugin| [program(plugin), program(&plugin["ipam"])]);
        named.filter(|name| !name.is_empty()).map(|name| self.find(name).map(|_| name)).collect()
    }

    async fn call(&self, command: &'static str, input: Value, pod: &PodNetwork, log: &Log) -> Result<Vec<u8>, Error> {
        let plugin = program(&input);
        let path = self.find(plugin)?;
        let run = async {
            let mut program = Command::new(path);
            program.env("CNI_COMMAND", command).env("CNI_CONTAINERID", &pod.id).env("CNI_NETNS", &pod.netns);
            program.env("CNI_IFNAME", INTERFACE).env("CNI_ARGS", arguments(pod));
            program.env("CNI_PATH", std::env::join_paths(self.folders).map_err(io::Error::other)?);
            program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.file.try_clone()?).process_group(0);
            Running(program.spawn()?).finish(input.to_string().as_bytes()).await
        };
        let cause = match tokio::time::timeout(PLUGIN_TIMEOUT, run).await {
            Ok(Ok((status, output))) if status.success() => return Ok(output),
            Ok(Ok((status, output))) => {
                complaint(&output).unwrap_or_else(|| format!("{status}: {} {}", quote(&output), log.tail()))
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("it was killed after {PLUGIN_TIMEOUT:?}: {}", log.tail()),
        };
        Err(Error::Plugin { plugin: plugin.into(), command, cause })
    }
}

fn program(plugin: &Value) -> &str {
    plugin["type"].as_str().unwrap_or_default()
}

/// The format has no escapes, so its separators are replaced.
fn arguments(pod: &PodNetwork) -> String {
    let values =
        [("NAMESPACE", &pod.namespace), ("NAME", &pod.name), ("INFRA_CONTAINER_ID", &pod.id), ("UID", &pod.uid)];
    let pairs = values.map(|(key, value)| format!(";K8S_POD_{key}={}", value.replace([';', '=', '\0'], "_")));
    format!("IgnoreUnknown=1{}", pairs.concat())
}

fn quote(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(QUOTED_BYTES as usize)]).trim().to_owned()
}

fn complaint(output: &[u8]) -> Option<String> {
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

/// A locked file. Plugins inherit the lock, so a DEL does not overtake an ADD that outlived a killed daemon.
struct Log {
    file: File,
    path: PathBuf,
}

impl Log {
    async fn open(path: PathBuf) -> Result<Self, Error> {
        let opened = tokio::fs::File::options().create(true).read(true).append(true).open(&path).await;
        let file = opened.doing(format!("create {}", path.display()))?.into_std().await;
        let deadline = Instant::now() + ORPHAN_TIMEOUT;
        while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(Self { file, path })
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
        let _ = std::fs::remove_file(&self.path);
    }
}
