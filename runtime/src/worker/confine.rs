//! The last steps before a command runs. The main process and every exec go through the same ones.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{Gid, OFlags, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::write_own;
use crate::error::Context;
use crate::launch::{Process, Variable, accounts, seccomp};
use crate::{overlay, sys};

#[derive(Clone)]
pub struct Confinement {
    process: Process,
    filter: Option<Vec<u8>>,
}

pub fn set_ids(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    let user = Uid::from_raw(uid);
    let group = Gid::from_raw(gid);
    let all: Vec<_> = groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
    thread::set_thread_groups(&all).context(|| format!("join the groups {groups:?}"))?;
    thread::set_thread_res_gid(group, group, group).context(|| format!("become group {gid}"))?;
    thread::set_thread_res_uid(user, user, user).context(|| format!("become user {uid}"))
}

fn each(capabilities: u64) -> impl Iterator<Item = CapabilitySet> {
    (0..64).map(|bit| 1 << bit).filter(move |bit| capabilities & bit != 0).map(CapabilitySet::from_bits_retain)
}

pub fn set_capabilities(held: u64, inheritable: u64) -> io::Result<()> {
    let held = CapabilitySet::from_bits_retain(held);
    let inheritable = CapabilitySet::from_bits_retain(inheritable);
    thread::set_capabilities(None, CapabilitySets { effective: held, permitted: held, inheritable })
        .context(|| "set the capabilities")
}

/// The file that `name` means, found as a shell would.
fn locate(name: &str, env: &[Variable]) -> io::Result<String> {
    let runnable = |path: &str| match fs::metadata(path)? {
        file if file.is_file() && file.permissions().mode() & 0o111 != 0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EACCES)),
    };
    if name.contains('/') {
        return runnable(name).map(|()| name.into());
    }
    let path = String::from_utf8_lossy(env.iter().find_map(|entry| entry.value_of("PATH")).unwrap_or_default());
    let folders = path.split(':');
    let mut candidates = folders.filter(|folder| !folder.is_empty()).map(|folder| format!("{folder}/{name}"));
    candidates.find(|path| runnable(path).is_ok()).ok_or_else(|| io::Error::other("executable file not found in $PATH"))
}

impl Confinement {
    /// Reads what it needs from the host.
    pub fn prepare(process: Process) -> io::Result<Self> {
        Ok(Self { filter: process.seccomp.as_deref().map(seccomp::compiled).transpose()?, process })
    }

    /// Chooses the AppArmor profile for the next exec. `processes` must be a /proc that no container has mounted.
    pub fn choose_profile(&self, processes: BorrowedFd) -> io::Result<()> {
        let Some(profile) = &self.process.apparmor else { return Ok(()) };
        write_own(processes, "attr/apparmor/exec", &format!("exec {profile}"))
            .context(|| format!("apply the AppArmor profile {profile}"))
    }

    /// Takes the container's identity and limits, and executes the command. Only `report` stays open until then.
    pub fn execute(&self, report: BorrowedFd) -> io::Result<Infallible> {
        let process = &self.process;
        let arguments =
            process.command.iter().map(|word| CString::new(word.as_str())).collect::<Result<Vec<_>, _>>()?;
        let home = process.env.iter().all(|entry| entry.value_of("HOME").is_none());
        let home = home.then(|| Variable::new("HOME", accounts::home_in_container(process.uid).as_bytes()));
        let env = process.env.iter().chain(&home).map(|entry| CString::new(entry.as_bytes()));
        let env = env.collect::<Result<Vec<_>, _>>()?;
        let name = process.command.first().ok_or_else(|| io::Error::other("there is no command"))?;

        // SAFETY: this process executes or exits without returning to the descriptors' owners.
        unsafe { sys::close_others(report.as_fd()) }?;
        let cwd =
            overlay::open_beneath(overlay::handle("/")?, Path::new(&process.cwd), OFlags::PATH | OFlags::DIRECTORY);
        cwd.and_then(rustix::process::fchdir).context(|| format!("enter the working folder {}", process.cwd))?;
        if rustix::termios::isatty(rustix::stdio::stdin()) {
            rustix::fs::fchown(rustix::stdio::stdin(), Some(Uid::from_raw(process.uid)), None)?;
        }
        // A keyring of its own, where the kernel has keyrings.
        // SAFETY: a null name is allowed.
        unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) };
        sys::reset_signals();
        process.tuning.apply()?;

        for capability in each(!process.capabilities) {
            match thread::remove_capability_from_bounding_set(capability) {
                // Past the last one that this kernel knows.
                Err(rustix::io::Errno::INVAL) => break,
                result => result.context(|| "drop a capability")?,
            }
        }
        thread::set_keep_capabilities(true)?;
        set_ids(process.uid, process.gid, &process.groups)?;
        // Without no_new_privs the kernel takes a filter only from a holder of CAP_SYS_ADMIN.
        let borrows = self.filter.is_some() && !process.no_new_privileges;
        let borrowed = if borrows { CapabilitySet::SYS_ADMIN.bits() } else { 0 };
        set_capabilities(process.capabilities | borrowed, process.ambient)?;
        each(process.ambient)
            .try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))?;
        let program = CString::new(locate(name, &process.env).context(|| format!("execute {name:?}"))?)?;
        if process.no_new_privileges {
            thread::set_no_new_privs(true)?;
        }
        if let Some(filter) = &self.filter {
            seccomp::load(filter).context(|| "load the seccomp filter")?;
        }
        if borrows {
            set_capabilities(process.capabilities, process.ambient)?;
        }
        nix::unistd::execve(&program, &arguments, &env).context(|| format!("execute {name:?}"))
    }
}
