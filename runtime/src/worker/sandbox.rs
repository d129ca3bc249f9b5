//! A sandbox's namespaces, its sysctls, and the PID 1 of a pod that shares its processes.

use std::convert::Infallible;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::sys::signal::{SigHandler, Signal};
use rustix::mount::MountFlags;
use rustix::process::DumpableBehavior;

use super::cgroup::CgroupFiles;
use super::{
    await_exec, become_namespace_root, confine, enter_pins, exit_with_error, lock_and_await_cgroup, set_oom_score, wait,
};
use crate::error::Context;
use crate::folders::shared;
use crate::process::Started;
use crate::protocol::{Job, Pins, Reply, SandboxPlan};
use crate::wire;
use crate::{empty_namespace, sys, sysctl};

const NOBODY: u32 = 65535;

/// A child is born in the new namespaces. It stays only if the pod needs a PID 1.
pub fn create(daemon: &OwnedFd, run_root: &Path, plan: &SandboxPlan) -> io::Result<()> {
    let _lock = lock_and_await_cgroup(daemon, &plan.folder)?;
    let mut cgroup = plan.init_group.as_deref().map(CgroupFiles::open).transpose()?;
    let namespaces = plan.pins.each().fold(0, |all, (.., kind)| all | kind);
    let oom_score_refused = cgroup.is_some() && !set_oom_score(fs::File::open("/proc")?, -998);
    let (ours, theirs) = wire::pair()?;
    let forked = match &cgroup {
        Some(cgroup) => cgroup.fork(namespaces | libc::CLONE_NEWPID | libc::CLONE_NEWNS),
        // SAFETY: a worker has one thread.
        None => unsafe { sys::clone(namespaces, None) },
    };
    let Some(child) = forked.context(|| "make the pod's namespaces")? else {
        drop(ours);
        let Err(cause) = set_up_namespaces(&theirs, plan, cgroup.take(), run_root);
        exit_with_error(&theirs, &cause)
    };
    drop(theirs);
    for (file, map) in ["uid_map", "gid_map"].into_iter().zip(plan.id_maps.iter().flatten()) {
        fs::write(format!("/proc/{}/{file}", child.pid), map).context(|| format!("set the {file} {map:?}"))?;
    }
    for (pin, name, _) in plan.pins.each() {
        fs::write(pin, "")
            .and_then(|()| Ok(rustix::mount::mount_bind(format!("/proc/{}/ns/{name}", child.pid), pin)?))
            .context(|| format!("pin the {name} namespace at {}", pin.display()))?;
    }
    wire::send(&ours, &Job::Proceed, &[])?;
    await_exec(&ours)?;
    if cgroup.is_none() {
        wire::send(daemon, &Reply::Done, &[])?;
        return wait(&child.handle).map(drop);
    }
    let process = Started::announce(child.pid, sys::now(), run_root, &plan.folder)?;
    wire::send(daemon, &Reply::Started { process, oom_score_refused }, &[child.handle.as_fd()])
}

fn set_up_namespaces(
    worker: &OwnedFd,
    plan: &SandboxPlan,
    init: Option<CgroupFiles>,
    run_root: &Path,
) -> io::Result<Infallible> {
    let stays = init.map(CgroupFiles::join).transpose()?.is_some();
    wire::receive::<Job>(worker)?;
    if plan.pins.user.is_some() {
        become_namespace_root()?;
    }
    if plan.pins.uts.is_some() && !plan.hostname.is_empty() {
        rustix::system::sethostname(plan.hostname.as_bytes())
            .context(|| format!("set the host name {:?}", plan.hostname))?;
    }
    if plan.pins.net.is_some() {
        coracle_net::loopback_up().map_err(io::Error::other)?;
        sysctl::set("net.ipv4.ip_unprivileged_port_start", "0")?;
        // The kernel refuses groups that a user namespace does not map.
        if plan.pins.user.is_none() {
            sysctl::set("net.ipv4.ping_group_range", "0 2147483647")?;
        }
    }
    if !stays {
        sys::exit(0);
    }
    set_process_title(b"/pause");
    drop_host_access(&run_root.join(shared::STAGE)).context(|| "confine the pod's first process")?;
    // SAFETY: this process never returns to the owners of its descriptors. With SIGCHLD ignored, the kernel reaps.
    unsafe {
        nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigIgn)?;
        libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
    }
    loop {
        nix::unistd::pause();
    }
}

/// Replaces the reaper's command line, which `ps` in the pod would show.
fn set_process_title(title: &[u8]) {
    let Some(place) = crate::process::own_arguments().filter(|place| place.len() > title.len()) else { return };
    // SAFETY: the kernel put the arguments in this writable range, and nothing in this process reads them again.
    let arguments = unsafe { std::slice::from_raw_parts_mut(place.start as *mut u8, place.len()) };
    arguments.fill(0);
    arguments[..title.len()].copy_from_slice(title);
    // After a last byte that is not zero, the kernel shows only the first string.
    if let Some(last) = arguments[title.len() + 1..].last_mut() {
        *last = b' ';
    }
}

/// Leaves the process an empty root and no privilege, since the pod's containers can see it.
fn drop_host_access(stage: &Path) -> io::Result<()> {
    empty_namespace::replace_root(stage, MountFlags::RDONLY, || Ok(()))?;
    rustix::process::setsid()?;
    rustix::thread::set_name(c"pause")?;
    // A small user namespace may not map this id. Its root has no rights on the host either.
    if confine::set_ids(NOBODY, NOBODY, &[]).is_err() && rustix::process::getgid().as_raw() == NOBODY {
        become_namespace_root()?;
    }
    confine::set_capabilities(0, 0)?;
    rustix::thread::set_no_new_privs(true)?;
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

pub fn set_sysctls(pins: &Pins, sysctls: &[(String, String)]) -> io::Result<()> {
    enter_pins(pins)?;
    if pins.user.is_some() {
        become_namespace_root()?;
    }
    sysctls.iter().try_for_each(|(name, value)| sysctl::set(name, value))
}
