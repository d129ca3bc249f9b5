//! AppArmor profiles, and the refusal of SELinux labels.

use std::fs;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::{Mutex, Once};

use coracle_proto::cri::{ProfileType, SeLinuxOption, SecurityProfile};

use crate::error::{Context, invalid_request};
use crate::locked;

const DEFAULT: &str = "coracle-default";
const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

/// A process may use files, the network and its capabilities, and signal or trace its own kind. It may not mount,
/// or change the kernel through /proc and /sys.
const DEFAULT_RULES: &str = "
profile coracle-default flags=(attach_disconnected,mediate_deleted) {
  file,
  network,
  capability,
  umount,
  deny mount,
  signal (receive),
  signal (send) peer=coracle-default,
  ptrace (trace,read) peer=coracle-default,
  ptrace (tracedby,readby),
  unix,

  deny /proc/* w,
  deny /proc/{acpi,asound,bus,driver,fs,irq,scsi}/** w,
  deny /proc/sys/[^k]** w,
  deny /proc/sys/kernel/{?,??,[^s]**,s[^h]**,sh[^m]**} w,
  deny /proc/{kcore,sysrq-trigger} rwklx,
  deny /sys/{[^f],f[^s]}*/** wklx,
  deny /sys/fs/{[^c],c[^g]}*/** wklx,
  deny /sys/{firmware,kernel/security,devices/virtual/powercap}/** rwklx,
}
";

fn enabled() -> bool {
    fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|answer| answer.starts_with(b"Y"))
}

fn is_loaded(name: &str) -> io::Result<bool> {
    let profiles = fs::read_to_string(LOADED).context(|| format!("read {LOADED}"))?;
    Ok(profiles.lines().any(|line| line.rsplit_once(" (").is_some_and(|(loaded, _)| loaded == name)))
}

/// Loads it once for each run of the daemon, and again if someone has unloaded it.
fn load_default() -> io::Result<()> {
    static LOADED_BY_US: Mutex<bool> = Mutex::new(false);
    let mut by_us = locked(&LOADED_BY_US);
    if is_loaded(DEFAULT)? && *by_us {
        return Ok(());
    }
    let start = |program| {
        let mut command = Command::new(program);
        command
            .args(["--replace", "--skip-cache"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
    };
    let mut parser =
        start("apparmor_parser").or_else(|_| start("/sbin/apparmor_parser")).context(|| "run apparmor_parser")?;
    parser.stdin.take().into_iter().try_for_each(|mut input| input.write_all(DEFAULT_RULES.as_bytes()))?;
    let result = parser.wait_with_output()?;
    if !result.status.success() {
        return Err(io::Error::other(format!(
            "apparmor_parser failed: {}",
            String::from_utf8_lossy(&result.stderr).trim()
        )));
    }
    *by_us = true;
    Ok(())
}

/// The profile to run under. With none asked for, it is the default where the host can load that.
pub fn choose(asked: Option<&SecurityProfile>, privileged: bool) -> io::Result<Option<String>> {
    static WARNING: Once = Once::new();
    match asked.map(|asked| (asked.profile_type(), &asked.localhost_ref)) {
        Some((ProfileType::Unconfined, _)) => Ok(None),
        None | Some((ProfileType::RuntimeDefault, _)) if privileged => Ok(None),
        None if !enabled() => Ok(None),
        None => match load_default() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                WARNING.call_once(|| tracing::warn!("containers run without the default AppArmor profile: {error}"));
                Ok(None)
            }
            loaded => loaded.map(|()| Some(DEFAULT.into())),
        },
        Some(_) if !enabled() => {
            Err(invalid_request("an AppArmor profile is asked for, but this host has no AppArmor"))
        }
        Some((ProfileType::RuntimeDefault, _)) => load_default().map(|()| Some(DEFAULT.into())),
        Some((ProfileType::Localhost, name)) => match name.trim_start_matches("localhost/") {
            name if is_loaded(name)? => Ok(Some(name.into())),
            name => Err(invalid_request(format!("apparmor profile not found {name}: load it on this node"))),
        },
    }
}

/// Labels are not set. Where SELinux does not enforce, they would change nothing.
pub fn refuse_selinux(asked: Option<&SeLinuxOption>) -> io::Result<()> {
    let enforcing = || fs::read("/sys/fs/selinux/enforce").is_ok_and(|answer| answer.starts_with(b"1"));
    if asked.is_some_and(|asked| *asked != SeLinuxOption::default()) && enforcing() {
        return Err(invalid_request(
            "seLinuxOptions cannot be honoured: SELinux is enforcing, and coracle sets no labels",
        ));
    }
    Ok(())
}
