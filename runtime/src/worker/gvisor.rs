//! Running a pod in gVisor, whose `runsc` has runc's command line and another model.
//!
//! One host process, the sandbox, is the kernel of the whole pod, and a container has no process on the host. So each
//! gets a stand-in there, which exits when it does and with its code. Signals go through `runsc kill`.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::{Value, json};

use super::cgroup::CgroupFiles;
use super::external::{self, Invocation};
use super::start::{Prepared, Running};
use super::{enter, lock_and_await_cgroup, oci, set_oom_score};
use crate::error::Context;
use crate::folders::shared;
use crate::gvisor::pause;
use crate::launch::{Gvisor, Handler, Launch, annotation};
use crate::overlay::{self, OwnMounts, Stage};
use crate::process::{self, Started};
use crate::protocol::Reply;
use crate::{sys, wire};

fn handler_of(launch: &Launch) -> io::Result<&Handler> {
    launch.handler.as_ref().ok_or_else(|| io::Error::other("the launch names no runtime"))
}

/// Starts a pod's sandbox, which takes the addresses of the pod's network namespace over.
pub fn boot(daemon: &OwnedFd, run_root: &Path, folder: &Path) -> io::Result<()> {
    let launch = Launch::load(folder)?;
    let _lock = lock_and_await_cgroup(daemon, folder)?;
    // The pod's memory is the sandbox's, so it must not inherit the keeper's protection.
    set_oom_score(overlay::handle("/proc")?, 0);
    let root = Stage::mount(OwnMounts::enter()?, &run_root.join(shared::STAGE))?.place();
    fs::create_dir(&root)?;
    let mut program = File::options().write(true).create_new(true).mode(0o555).open(root.join("pause"))?;
    io::Write::write_all(&mut program, &pause::program()?)?;
    drop(program);
    let config = json!({
        "ociVersion": "1.0.2",
        "process": oci::process(&launch.process, false),
        "root": {"path": root, "readonly": true},
        "hostname": launch.gvisor.as_ref().map(|gvisor| &gvisor.hostname),
        "annotations": launch.annotations,
        "linux": {"cgroupsPath": launch.cgroup, "namespaces": [{"type": "network", "path": launch.pins.net}]},
    });
    process::store(&folder.join("config.json"), &config)?;

    let invocation = Invocation::new(handler_of(&launch)?, &launch, folder)?;
    let mut create = invocation.command("create");
    create.arg("--bundle").arg(folder);
    let null = || File::open("/dev/null").map(OwnedFd::from);
    let (sandbox, _) = invocation.spawn(create, &launch.id, Some([null()?, null()?, null()?]))?;
    invocation.run(invocation.command("start").arg(launch.id.as_str()))?;
    let process = Started::announce(sandbox.pid, sys::now(), run_root, folder)?;
    wire::send(daemon, &Reply::Started { process, oom_score_refused: false }, &[sandbox.handle.as_fd()])
}

/// Turns a container's configuration into one for the pod's sandbox.
fn join_sandbox(config: &mut Value, gvisor: &Gvisor) -> io::Result<()> {
    // Containers that name the same path share a namespace. One with no entry is in that of the pause process.
    let pids = gvisor.pids_of.iter().map(|id| json!({"type": "pid", "path": format!("/{id}")}));
    config["linux"]["namespaces"] = pids.collect();
    config["linux"]["cgroupsPath"] = json!("");
    config["hostname"] = json!(gvisor.hostname);
    config["annotations"][annotation::CONTAINER_TYPE] = json!("container");
    config["annotations"][annotation::SANDBOX_ID] = json!(gvisor.sandbox_id);
    // runsc gives the sandbox the lowest score of its containers, and fails at one that the node may not set.
    config["process"]["oomScoreAdj"] = process::load(Path::new("/proc/self/oom_score_adj"))?;
    Ok(())
}

pub fn run(gvisor: &Gvisor, prepared: Prepared, host_mounts: File) -> io::Result<Running> {
    let Prepared { launch, folder, mut stage, root, trees, streams, pause, .. } = prepared;
    let handler = handler_of(launch)?;
    let mut config = oci::config(launch, &root, external::hold_binds(launch, &trees, &mut stage)?, None)?;
    join_sandbox(&mut config, gvisor)?;
    process::store(&folder.join("config.json"), &config)?;

    // A start that the daemon's death cut short may have left the container in the sandbox.
    external::release(handler, launch, folder)?;
    let invocation = Invocation::new(handler, launch, folder)?;
    let mut create = invocation.command("create");
    let console = launch.terminal.then(|| invocation.offer_console(&mut create)).transpose()?;
    invocation.run(create.arg("--bundle").arg(folder).arg(launch.id.as_str()))?;
    let terminal = console.map(external::Console::terminal).transpose()?.flatten();
    super::await_plugins(pause, 0)?;
    let [input, output, errors] = streams;
    invocation.run(invocation.command("start").arg(launch.id.as_str()).stdin(input).stdout(output).stderr(errors))?;

    // In the worker's copy of the host's mounts, the stand-in would keep other pods' volumes busy.
    enter(host_mounts, libc::CLONE_NEWNS)?;
    let cgroup = CgroupFiles::open(&launch.cgroup)?;
    let Some(stand_in) = cgroup.fork(0)? else {
        // gVisor has no code for a container whose sandbox was killed.
        sys::exit(stand_in(handler, launch, folder, cgroup).unwrap_or(128 + libc::SIGKILL))
    };
    Ok((stand_in, terminal))
}

/// Waits for the container's exit code.
fn stand_in(handler: &Handler, launch: &Launch, folder: &Path, cgroup: CgroupFiles) -> io::Result<i32> {
    cgroup.join()?;
    rustix::thread::set_name(c"coracle-wait")?;
    // SAFETY: this process exits without returning to the descriptors' owners.
    unsafe { sys::close_others(rustix::stdio::stderr()) }?;
    let mut wait = handler.command(&launch.state_folder(folder));
    let answer = wait.arg("wait").arg(launch.id.as_str()).stderr(Stdio::null()).output()?;
    let answer: Value = serde_json::from_slice(&answer.stdout)?;
    answer["exitStatus"].as_i64().and_then(|code| code.try_into().ok()).ok_or(io::ErrorKind::InvalidData.into())
}

/// Signals the container's main process, or else the one with the number `pid` in the sandbox.
pub fn signal(launch: &Launch, folder: &Path, pid: Option<i32>, signal: i32) -> io::Result<()> {
    let invocation = Invocation::new(handler_of(launch)?, launch, folder)?;
    let mut kill = invocation.command("kill");
    kill.args(pid.map(|pid| format!("--pid={pid}"))).arg(launch.id.as_str()).arg(signal.to_string());
    invocation.run(&mut kill).context(|| format!("send signal {signal}"))
}

/// The file in which `runsc exec` notes the number that this worker's command has in the sandbox.
pub struct ExecPid(pub PathBuf);

impl ExecPid {
    pub fn in_folder(folder: &Path) -> Self {
        Self(folder.join(format!("exec-{}.pid", std::process::id())))
    }

    pub fn signal(&self, launch: &Launch, folder: &Path, number: i32) -> io::Result<()> {
        signal(launch, folder, Some(process::load(&self.0)?), number)
    }
}

impl Drop for ExecPid {
    fn drop(&mut self) {
        // What stays goes with the container's folder.
        let _ = fs::remove_file(&self.0);
    }
}
