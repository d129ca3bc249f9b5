//! Starts and stops the node under the host's service manager. A binary that no package has installed brings its own
//! service files.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coracle_base::state_file;
use coracle_cluster::join::Progress;
use coracle_kubelet::config::Flags;
use coracle_kubelet::server::LOCAL_SOCKET;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};

/// The last line of each service file that `join` has written, and that `leave` removes.
const MARK: &str = "# Written by coracle join.\n";
const UNITS: [(&str, &str); 3] = [
    ("/etc/systemd/system/coracle-runtime.socket", include_str!("../../../packaging/systemd/coracle-runtime.socket")),
    ("/etc/systemd/system/coracle-runtime.service", include_str!("../../../packaging/systemd/coracle-runtime.service")),
    // Last, since its presence says that all are there.
    ("/etc/systemd/system/coracle.service", include_str!("../../../packaging/systemd/coracle.service")),
];
const INIT_SCRIPT: (&str, &str) = ("/etc/init.d/coracle", include_str!("../../../packaging/openrc/coracle"));
const LOG: &str = "/var/log/coracle.log";
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Systemd,
    OpenRc,
    /// As in a container.
    Unmanaged,
}

fn run(line: &str) -> Result<()> {
    let mut words = line.split(' ');
    succeed(Command::new(words.next().unwrap_or_default()).args(words), line)
}

/// `line` is the command as an error shows it.
pub fn succeed(command: &mut Command, line: &str) -> Result<()> {
    let output = without_secrets(command).output().with_context(|| format!("cannot run `{line}`"))?;
    ensure!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn without_secrets(command: &mut Command) -> &mut Command {
    command.env_remove("K3S_TOKEN").stdin(Stdio::null())
}

fn running_node() -> Option<Pid> {
    Some(rustix::net::sockopt::socket_peercred(UnixStream::connect(LOCAL_SOCKET).ok()?).ok()?.pid)
}

fn node_command(flags: &Flags) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    without_secrets(&mut command).args(flags.to_arguments());
    Ok(command)
}

/// Returns only if it fails. A new image has no token in its command line, which every user of the box can read.
pub fn become_node(flags: &Flags) -> anyhow::Error {
    node_command(flags).map_or_else(|cause| cause, |mut command| anyhow!("cannot run the node: {}", command.exec()))
}

impl Service {
    pub fn of_host() -> Self {
        if Path::new("/run/systemd/system").is_dir() {
            Self::Systemd
        } else if Path::new("/run/openrc").is_dir() {
            Self::OpenRc
        } else {
            Self::Unmanaged
        }
    }

    fn files(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Systemd => &UNITS,
            Self::OpenRc => &[INIT_SCRIPT],
            Self::Unmanaged => &[],
        }
    }

    fn is_installed(self) -> bool {
        match self {
            Self::Systemd => run("systemctl cat coracle.service").is_ok(),
            Self::OpenRc => Path::new(INIT_SCRIPT.0).exists(),
            Self::Unmanaged => false,
        }
    }

    fn install(self) -> Result<()> {
        let program = std::env::current_exe()?.to_string_lossy().into_owned();
        ensure!(
            program.bytes().all(|c| c.is_ascii_alphanumeric() || b"/._-+".contains(&c)),
            "a service cannot name {program:?}: move it to /usr/local/bin/coracle, and run the same line again"
        );
        for (path, text) in self.files() {
            let mode = if self == Self::OpenRc { 0o755 } else { 0o644 };
            let text = text.replace("/usr/bin/coracle", &program) + MARK;
            state_file::replace(path.as_ref(), text.as_bytes(), mode)
                .with_context(|| format!("cannot write {path}"))?;
        }
        Ok(())
    }

    /// Has the node run as a member, now and after each boot. `flags` are for a host with no service manager.
    pub fn start(self, flags: &Flags, progress: &dyn Progress) -> Result<()> {
        if self != Self::Unmanaged && !self.is_installed() {
            self.install()?;
            progress.step(&format!("Installed a service that runs {}.", std::env::current_exe()?.display()));
        }
        match self {
            Self::Systemd => run("systemctl daemon-reload").and_then(|()| run("systemctl enable coracle.service"))?,
            Self::OpenRc => run("rc-update add coracle default")?,
            Self::Unmanaged => progress.warn("There is no systemd or OpenRC, so after a boot run `coracle` yourself."),
        }
        // The link that enables the service must outlive a power cut too.
        rustix::fs::syncfs(File::open("/etc")?)?;
        if let Some(node) = running_node() {
            progress.step("The node is running, and takes up its membership in place.");
            return Ok(kill_process(node, Signal::HUP)?);
        }
        if self == Self::Unmanaged {
            let log = File::options().append(true).create(true).mode(0o600).open(LOG).context(LOG)?;
            let mut command = node_command(flags)?;
            // SAFETY: setsid is one system call, and so is safe between fork and exec.
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
            command.stdout(Stdio::null()).stderr(log).spawn().context("cannot start the node")?;
            progress.step(&format!("Started the node in the background, with its log in {LOG}."));
        } else {
            self.restart()?;
            progress.step("Started the service.");
        }
        Ok(())
    }

    fn restart(self) -> Result<()> {
        run(if self == Self::Systemd { "systemctl restart coracle.service" } else { "rc-service coracle restart" })
    }

    /// Ends the node, however it was started, and no container.
    pub async fn stop(self) -> Result<()> {
        if self.is_installed() {
            run(if self == Self::Systemd { "systemctl stop coracle.service" } else { "rc-service coracle stop" })?;
        }
        let Some(node) = running_node() else { return Ok(()) };
        kill_process(node, Signal::TERM)?;
        let deadline = tokio::time::Instant::now() + STOP_TIMEOUT;
        // It closes its socket as it exits, which its parent may take long to notice.
        while running_node().is_some() && test_kill_process(node).is_ok() {
            ensure!(tokio::time::Instant::now() < deadline, "the node, process {}, does not stop", node.as_raw_pid());
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    fn is_ours(self) -> bool {
        self.files().iter().any(|(path, _)| std::fs::read_to_string(path).is_ok_and(|text| text.ends_with(MARK)))
    }

    /// Undoes `start`. A package's service stays enabled if `keep` is set.
    pub fn retire(self, keep: bool) -> Result<()> {
        let is_ours = self.is_ours();
        if self.is_installed() && (is_ours || !keep) {
            match self {
                Self::Systemd => {
                    run("systemctl disable coracle.service")?;
                    run("systemctl stop coracle-runtime.socket coracle-runtime.service")?;
                }
                // It fails if the service is not enabled.
                _ => drop(run("rc-update del coracle default")),
            }
        }
        if is_ours {
            self.files().iter().rev().try_for_each(|(path, _)| state_file::remove(path.as_ref()))?;
            if self == Self::Systemd {
                run("systemctl daemon-reload")?;
            }
        }
        Ok(())
    }

    /// Keeps another program's service from starting at boot. Returns whether it was enabled.
    pub fn disable_other(self, name: &str) -> Result<bool> {
        match self {
            Self::Systemd if run(&format!("systemctl is-enabled {name}.service")).is_ok() => {
                run(&format!("systemctl disable {name}.service")).map(|()| true)
            }
            Self::OpenRc => Ok(run(&format!("rc-update del {name} default")).is_ok()),
            _ => Ok(false),
        }
    }

    /// Returns whether there is a service to start.
    pub fn start_if_installed(self) -> Result<bool> {
        self.is_installed().then(|| self.restart()).transpose().map(|started| started.is_some())
    }
}
