//! A dump by CRIU, through its RPC.
//!
//! CRIU stops the processes by tracing them, and no cgroup is frozen. So whatever dies meanwhile, they run on.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};

use prost::Message;

use crate::error::Context;
use crate::wire;

const DUMP: i32 = 1;
const NOTIFY: i32 = 6;
const LOG: &str = "dump.log";
/// Where operators put CRIU's options for containers, as runc has taught them.
const CONFIGURATION: &str = "/etc/criu/runc.conf";
/// CRIU runs `tar`, `ip` and `iptables-restore`.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Message)]
struct Request {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
    #[prost(bool, optional, tag = "3")]
    notify_success: Option<bool>,
}

#[derive(Message)]
struct Options {
    #[prost(int32, required, tag = "1")]
    images_dir_fd: i32,
    #[prost(int32, tag = "2")]
    pid: i32,
    #[prost(bool, tag = "3")]
    leave_running: bool,
    #[prost(bool, tag = "4")]
    ext_unix_sk: bool,
    #[prost(bool, tag = "5")]
    tcp_established: bool,
    #[prost(bool, tag = "8")]
    file_locks: bool,
    #[prost(int32, tag = "9")]
    log_level: i32,
    #[prost(string, tag = "10")]
    log_file: String,
    #[prost(bool, tag = "12")]
    notify_scripts: bool,
    #[prost(int32, tag = "17")]
    work_dir_fd: i32,
    #[prost(bool, tag = "24")]
    manage_cgroups: bool,
    #[prost(string, repeated, tag = "37")]
    external: Vec<String>,
    #[prost(uint32, tag = "45")]
    timeout: u32,
    #[prost(bool, tag = "46")]
    tcp_skip_in_flight: bool,
    #[prost(bool, tag = "50")]
    orphan_pts_master: bool,
    #[prost(string, tag = "51")]
    config_file: String,
}

#[derive(Message)]
struct Response {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(bool, tag = "2")]
    success: bool,
    /// A message whose first field names the step, which is all that is read of it.
    #[prost(message, optional, tag = "5")]
    step: Option<String>,
}

pub struct Dump<'a> {
    pub program: &'a Path,
    pub pid: i32,
    pub images: &'a Path,
    /// For the log and the statistics.
    pub work: &'a Path,
    pub external: Vec<String>,
    /// How long the processes get to stop.
    pub seconds: u32,
}

fn send(criu: &OwnedFd, request: &Request) -> io::Result<()> {
    wire::send_bytes(criu.as_fd(), &request.encode_to_vec(), &[])
}

impl Dump<'_> {
    /// Calls `while_stopped` when the images are written and before the processes go on.
    pub fn run(self, while_stopped: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
        let images = File::open(self.images)?;
        let work = File::open(self.work)?;
        let options = Options {
            images_dir_fd: images.as_raw_fd(),
            pid: self.pid,
            leave_running: true,
            ext_unix_sk: true,
            tcp_established: true,
            file_locks: true,
            log_level: 4,
            log_file: LOG.into(),
            notify_scripts: true,
            work_dir_fd: work.as_raw_fd(),
            manage_cgroups: true,
            external: self.external,
            timeout: self.seconds,
            tcp_skip_in_flight: true,
            orphan_pts_master: true,
            config_file: if Path::new(CONFIGURATION).exists() { CONFIGURATION.into() } else { String::new() },
        };
        let (ours, theirs) = wire::pair()?;
        rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?;
        let mut criu = Command::new(self.program);
        criu.arg("swrk").arg(theirs.as_raw_fd().to_string()).env("PATH", PATH);
        let criu = criu.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let mut criu = criu.context(|| format!("run {}", self.program.display()))?;
        drop(theirs);
        let dumped = converse(&ours, options, while_stopped);
        // Killed, CRIU could leave its code in the container. Without its client, it gives up and tidies.
        drop(ours);
        let status = criu.wait()?;
        if dumped? {
            return Ok(());
        }
        let log = fs::read(self.work.join(LOG)).unwrap_or_default();
        Err(io::Error::other(format!("CRIU failed ({status}): {}", errors(&String::from_utf8_lossy(&log)))))
    }
}

/// Tells whether CRIU has succeeded.
fn converse(criu: &OwnedFd, options: Options, while_stopped: &dyn Fn() -> io::Result<()>) -> io::Result<bool> {
    let mut request = Request { kind: DUMP, options: Some(options), notify_success: None };
    loop {
        let Ok((response, _)) = send(criu, &request).and_then(|()| wire::receive_bytes(criu.as_fd())) else {
            return Ok(false);
        };
        let response = Response::decode(&*response)?;
        if response.kind != NOTIFY {
            return Ok(response.success);
        }
        if response.step.as_deref() == Some("post-dump") {
            while_stopped()?;
        }
        request = Request { kind: NOTIFY, options: None, notify_success: Some(true) };
    }
}

/// The last errors of a log, which goes with the scratch folder.
fn errors(log: &str) -> String {
    let errors: Vec<_> = log.lines().filter_map(|line| Some(line.split_once("Error ")?.1)).collect();
    match &errors[errors.len().saturating_sub(5)..] {
        [] => "`criu check` may say why".into(),
        last => last.join("; "),
    }
}
