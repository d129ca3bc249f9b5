//! A sandbox's namespaces, its sysctls, and the PID 1 of a pod that shares its processes.

use std::convert::Infallible;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::sys::signal::{SigHandler, Signal};
use rustix::mount::MountFlags;
use rustix::process::DumpableBehavior;

use super::membership::Membership;
use super::{await_exec, become_namespace_root, claim, confine, enter_pins, give_up, set_oom_score, wait};
use crate::fault::Context;
use crate::folders::shared;
use crate::process::Started;
use crate::protocol::{Answer, Job, Pins, SandboxPlan};
use crate::wire;
use crate::{blank, sys, sysctl};

const NOBODY: u32 = 65535;

/// A child is born in the new namespaces. It stays only if the pod needs a PID 1.
pub fn create(daemon: &OwnedFd, run_root: &Path, plan: &SandboxPlan) -> io::Result<()> {
    let _lock = claim(daemon, &plan.folder)?;
    let mut membership = plan.init_group.as_deref().map(Membership::open).transpose()?;
    let namespaces = plan.pins.each().fold(0, |all, (.., kind)| all | kind);
    let oom_score_refused = membership.is_some() && !set_oom_score(fs::File::open("/proc")?, -998);
    let (ours, theirs) = wire::pair()?;
    let forked = match &membership {
        Some(membership) => membership.fork(namespaces | libc::CLONE_NEWPID | libc::CLONE_NEWNS),
        // SAFETY: a worker has one thread.
        None => unsafe { sys::clone(namespaces, None) },
    };
    let Some(child) = forked.context(|| "make the pod's namespaces")? else {
        drop(ours);
        let Err(cause) = furnish(&theirs, plan, membership.take(), run_root);
        give_up(&theirs, &cause)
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
    if membership.is_none() {
        wire::send(daemon, &Answer::Done, &[])?;
        return wait(&child.handle).map(drop);
    }
    let process = Started::announce(child.pid, sys::now(), run_root, &plan.folder)?;
    wire::send(daemon, &Answer::Started { process, oom_score_refused }, &[child.handle.as_fd()])
}

fn furnish(worker: &OwnedFd, plan: &SandboxPlan, init: Option<Membership>, run_root: &Path) -> io::Result<Infallible> {
    let stays = init.map(Membership::join).transpose()?.is_some();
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
    retitle(b"/pause");
    shed_the_host(&run_root.join(shared::STAGE)).context(|| "confine the pod's first process")?;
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
fn retitle(title: &[u8]) {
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
fn shed_the_host(stage: &Path) -> io::Result<()> {
    blank::replace_root(stage, MountFlags::RDONLY, || Ok(()))?;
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

pub fn tune(pins: &Pins, sysctls: &[(String, String)]) -> io::Result<()> {
    enter_pins(pins)?;
    if pins.user.is_some() {
        become_namespace_root()?;
    }
    sysctls.iter().try_for_each(|(name, value)| sysctl::set(name, value))
}
