//! From a CRI request and an image to a launch.

use std::io;
use std::path::{Path, PathBuf};

use coracle_base::id::ContainerId;
use coracle_proto::cri::{self, ContainerConfig, IdMapping, ProfileType, SecurityProfile, UserNamespace};

use super::{
    Handler, Launch, Process, VERSION, accounts, apparmor, capabilities, devices, environment, mounts, seccomp,
};
use crate::error::invalid_request;
use crate::folders::{Folders, shared};
use crate::protocol::Pins;

/// For a request that lists no path of either kind.
const MASKED: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/timer_list /proc/timer_stats /proc/sched_debug /proc/scsi /sys/firmware /sys/devices/virtual/powercap";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

pub struct Inputs<'a> {
    pub id: &'a ContainerId,
    pub config: &'a ContainerConfig,
    pub image_id: &'a str,
    pub image: &'a coracle_images::Config,
    /// Leases an image for this container, and gives its layers.
    pub lease: &'a (dyn Fn(&str) -> io::Result<Vec<PathBuf>> + Sync),
    pub accounts: &'a accounts::Cache,
    pub folders: &'a Folders,
    pub cgroup: &'a str,
    pub own_pids: bool,
    pub hostname: &'a str,
    pub pins: Pins,
    /// The pod's user namespace, if it has its own.
    pub ids: Option<&'a UserNamespace>,
    /// What the sandbox gives each container, as host path and path inside.
    pub pod_files: Vec<(PathBuf, &'static str)>,
    pub handler: Option<Handler>,
}

fn command(config: &ContainerConfig, image: &coracle_images::Config) -> io::Result<Vec<String>> {
    // Docker writes an entry point that was cleared as one empty string.
    let entrypoint = if image.entrypoint == [""] { &[] } else { &image.entrypoint[..] };
    let command = match (&config.command[..], &config.args[..]) {
        ([], []) => [entrypoint, &image.cmd].concat(),
        ([], args) => [entrypoint, args].concat(),
        (command, args) => [command, args].concat(),
    };
    if command.is_empty() { Err(invalid_request("no command is given, and the image has none")) } else { Ok(command) }
}

/// A profile, which older clients give as a string.
fn profile(given: &Option<SecurityProfile>, older: &str) -> io::Result<Option<SecurityProfile>> {
    let (kind, name) = match (given, older.strip_prefix("localhost/"), older) {
        (Some(_), ..) | (None, _, "") => return Ok(given.clone()),
        (None, Some(name), _) => (ProfileType::Localhost, name),
        (None, None, "unconfined") => (ProfileType::Unconfined, ""),
        (None, None, "runtime/default" | "docker/default") => (ProfileType::RuntimeDefault, ""),
        (None, None, other) => {
            return Err(invalid_request(format!("the profile {other:?} does not start with localhost/")));
        }
    };
    Ok(Some(SecurityProfile { profile_type: kind.into(), localhost_ref: name.into() }))
}

fn on_host(id: u32, mappings: Option<&Vec<IdMapping>>) -> io::Result<u32> {
    let Some(mappings) = mappings else { return Ok(id) };
    let mapped = mappings.iter().find_map(|range| {
        range.host_id.checked_add(id.checked_sub(range.container_id).filter(|offset| *offset < range.length)?)
    });
    mapped.ok_or_else(|| invalid_request(format!("the pod's user namespace does not map the id {id}")))
}

/// Blocks: it reads the image and the host, and makes the image's volumes.
pub fn plan(inputs: Inputs) -> io::Result<Launch> {
    let linux = inputs.config.linux.clone().unwrap_or_default();
    let asked: cri::LinuxContainerSecurityContext = linux.security_context.unwrap_or_default();
    apparmor::refuse_selinux(asked.selinux_options.as_ref())?;
    let layers = (inputs.lease)(inputs.image_id)?;
    let user =
        inputs.accounts.of(inputs.image_id, &layers, &inputs.folders.stage())?.user(&asked, &inputs.image.user)?;
    let uids = inputs.ids.map(|ids| &ids.uids);
    let gids = inputs.ids.map(|ids| &ids.gids);
    let available = capabilities::available()?;
    let (capabilities, ambient) =
        if asked.privileged { (available, 0) } else { capabilities::choose(asked.capabilities.as_ref(), available)? };
    let filter = profile(&asked.seccomp, &asked.seccomp_profile_path)?.filter(|_| !asked.privileged);
    let cwd = if inputs.config.working_dir.is_empty() { &inputs.image.working_dir } else { &inputs.config.working_dir };
    let process = Process {
        command: command(inputs.config, inputs.image)?,
        env: environment::build(inputs.config, &inputs.image.env, inputs.hostname, inputs.handler.is_some())?,
        cwd: Path::new("/").join(cwd).to_string_lossy().into(),
        uid: user.uid,
        gid: user.gid,
        groups: user.groups,
        host_uid: on_host(user.uid, uids)?,
        capabilities,
        ambient,
        no_new_privileges: asked.no_new_privs,
        seccomp: seccomp::choose(filter.as_ref(), capabilities, &inputs.folders.run.join(shared::SECCOMP))?,
        apparmor: apparmor::choose(profile(&asked.apparmor, &asked.apparmor_profile)?.as_ref(), asked.privileged)?,
        oom_score_adj: linux.resources.map_or(0, |resources| resources.oom_score_adj),
        tuning: Default::default(),
    };
    // An empty list cannot be told from an absent one. The kubelet asks for none only in a user namespace.
    let defaults = inputs.ids.is_none() && asked.masked_paths.is_empty() && asked.readonly_paths.is_empty();
    let paths = |given: Vec<String>, default: &str| match (asked.privileged, defaults) {
        (true, _) => Vec::new(),
        (false, true) => default.split_whitespace().map(String::from).collect(),
        (false, false) => given,
    };
    let mut launch = Launch {
        version: VERSION,
        id: inputs.id.clone(),
        process,
        terminal: inputs.config.tty,
        layers,
        data: inputs.folders.data_of(inputs.id),
        read_only: asked.readonly_rootfs,
        masked_paths: paths(asked.masked_paths, MASKED),
        read_only_paths: paths(asked.readonly_paths, READ_ONLY),
        privileged: asked.privileged,
        pins: inputs.pins.clone(),
        own_pids: inputs.own_pids,
        root_ids: (on_host(0, uids)?, on_host(0, gids)?),
        cgroup: inputs.cgroup.into(),
        handler: inputs.handler.clone(),
        ..Launch::default()
    };
    devices::add(&mut launch, inputs.config)?;
    mounts::add(&mut launch, &inputs)?;
    Ok(launch)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_replaces_both_parts_and_arguments_only_the_second() {
        let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let image = coracle_images::Config { entrypoint: words("entry"), cmd: words("cmd"), ..Default::default() };
        for (given, args, whole) in [("", "", "entry cmd"), ("", "a", "entry a"), ("c", "", "c"), ("c", "a", "c a")] {
            let config = ContainerConfig { command: words(given), args: words(args), ..Default::default() };
            assert_eq!(command(&config, &image).unwrap(), words(whole));
        }
        assert!(command(&ContainerConfig::default(), &Default::default()).is_err());
    }
}
