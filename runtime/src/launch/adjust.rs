//! A launch with what NRI plugins have asked for. What cannot be honoured is an error.

use std::io;
use std::path::Path;

use coracle_proto::nri::{self, Adjustment};

use super::mounts::{check_propagation, clean};
use super::tuning::Tuning;
use super::{Access, Bind, Launch, Propagation, Variable, devices, environment, seccomp};
use crate::cdi;
use crate::cgroups::devices::Rule;
use crate::error::{Context, invalid_request};
use crate::nri::{Changes, removed};

fn unsupported(what: impl std::fmt::Display) -> io::Error {
    invalid_request(format!("{what} is not supported"))
}

/// A bind whose options all have a meaning for a volume.
fn plain_bind(mount: &nri::Mount) -> Option<Bind> {
    let mut bind = Bind::private(&mount.source, clean(&mount.destination), Access::Writable);
    let mut is_bind = mount.kind == "bind";
    for option in &mount.options {
        match option.as_str() {
            "bind" | "rbind" => is_bind = true,
            "rw" | "private" | "rprivate" => {}
            "ro" => bind.access = Access::ReadOnly,
            "rro" => bind.access = Access::RecursiveReadOnly,
            "slave" | "rslave" => bind.propagation = Propagation::FromHost,
            "shared" | "rshared" => bind.propagation = Propagation::BothWays,
            _ => return None,
        }
    }
    is_bind.then_some(bind)
}

fn mount(launch: &mut Launch, asked: &nri::Mount, edits: &mut cdi::Edits) -> io::Result<()> {
    let removal = removed(&asked.destination);
    let target = clean(removal.unwrap_or(&asked.destination));
    let is_kernels = launch.kernel_mounts().iter().any(|mount| Path::new(&mount.destination) == target);
    if target == Path::new("/") || is_kernels && removal.is_some() {
        return Err(unsupported(format_args!("this change of the mount at {}", target.display())));
    }
    launch.binds.retain(|bind| bind.target != target);
    launch.device_mounts.retain(|mount| clean(&mount.destination) != target);
    if removal.is_some() {
        return Ok(());
    }
    if let Some(bind) = plain_bind(asked) {
        let source = Path::new(&asked.source).canonicalize().context(|| format!("find {:?}", asked.source))?;
        check_propagation(&source, bind.propagation)?;
        launch.binds.push(bind);
    } else if asked.options.iter().any(|option| option.ends_with("shared")) {
        return Err(unsupported(format_args!("a shared mount with the options {:?}", asked.options)));
    } else {
        let nri::Mount { kind, source, options, .. } = asked.clone();
        edits.mounts.push(cdi::Mount {
            host_path: source,
            container_path: target.to_string_lossy().into(),
            kind,
            options,
        });
    }
    Ok(())
}

fn device(launch: &mut Launch, asked: &nri::Device, edits: &mut cdi::Edits) {
    let path = removed(&asked.path).unwrap_or(&asked.path);
    launch.binds.retain(|bind| bind.target != Path::new(path));
    for node in launch.nodes.extract_if(.., |node| node.path == path) {
        let is_its =
            |rule: &Rule| (rule.kind, rule.major, rule.minor) == (node.kind, Some(node.major), Some(node.minor));
        // An earlier rule for the same device is a default, or another node's.
        if let Some(rules) = &mut launch.device_rules
            && let Some(place) = rules.iter().rposition(is_its)
        {
            rules.remove(place);
        }
    }
    if removed(&asked.path).is_none() {
        edits.devices.push(cdi::DeviceNode {
            path: path.into(),
            host_path: String::new(),
            kind: asked.kind.clone(),
            major: Some(asked.major),
            minor: Some(asked.minor),
            file_mode: asked.file_mode.map(|mode| mode & 0o7777),
            uid: asked.uid.or(Some(0)),
            gid: asked.gid.or(Some(0)),
            permissions: if asked.kind == "b" { "rwm" } else { "rw" }.into(),
        });
    }
}

fn device_rule(launch: &mut Launch, asked: &nri::DeviceRule) -> io::Result<()> {
    let kinds = match asked.kind.as_str() {
        _ if !asked.allow => return Err(unsupported("a rule that denies a device")),
        "" | "a" => "bc",
        kind @ ("b" | "c") => kind,
        other => return Err(unsupported(format_args!("the device type {other:?}"))),
    };
    devices::check_access(&asked.access, "in a rule")?;
    let number = |given: Option<i64>| given.and_then(|number| u32::try_from(number).ok());
    let access = if asked.access.is_empty() { "rwm" } else { &asked.access };
    let rule = |kind| Rule { kind, major: number(asked.major), minor: number(asked.minor), access: access.into() };
    launch.device_rules.iter_mut().for_each(|rules| rules.extend(kinds.chars().map(rule)));
    Ok(())
}

fn namespace(launch: &mut Launch, asked: &nri::Namespace) -> io::Result<()> {
    let removal = removed(&asked.kind);
    let can_change = launch.gvisor.is_none() && (removal.is_some() || !asked.path.is_empty());
    let pin = match removal.unwrap_or(&asked.kind) {
        "network" if can_change => &mut launch.pins.net,
        "ipc" if can_change => &mut launch.pins.ipc,
        "uts" if can_change => &mut launch.pins.uts,
        other => return Err(unsupported(format_args!("this change of the {other:?} namespace"))),
    };
    *pin = removal.is_none().then(|| asked.path.as_str().into());
    Ok(())
}

fn seccomp_profile(asked: nri::Seccomp) -> io::Result<seccomp::Profile> {
    if !asked.listener_path.is_empty() {
        return Err(unsupported("a seccomp listener"));
    }
    let condition =
        |nri::SyscallArgument { index, value, value_two, op }| seccomp::Condition { index, value, value_two, op };
    let rule = |call: nri::Syscall| seccomp::Rule {
        names: call.names,
        action: call.action,
        errno_ret: call.errno_ret.map(u32::cast_signed),
        args: Some(call.args.into_iter().map(condition).collect()),
    };
    Ok(seccomp::Profile {
        default_action: asked.default_action,
        default_errno_ret: asked.default_errno.map(u32::cast_signed),
        architectures: Some(asked.architectures).filter(|names| !names.is_empty()),
        syscalls: Some(asked.syscalls.into_iter().map(rule).collect()),
    })
}

fn environment(launch: &mut Launch, edits: &[nri::KeyValue]) -> io::Result<()> {
    let mut env = std::mem::take(&mut launch.process.env);
    for nri::KeyValue { key, value } in edits {
        match removed(key) {
            Some(name) => env.retain(|variable| variable.value_of(name).is_none()),
            None if key.is_empty() || key.contains(['=', '\0']) || value.contains(&0) => {
                return Err(invalid_request(format!("the variable {key:?} is not valid")));
            }
            None => env.push(Variable::new(key, value)),
        }
    }
    launch.process.env = environment::merge(env);
    Ok(())
}

/// Takes all of the adjustment but the cgroup, its limits and the sysctls. Blocks.
pub fn adjust(launch: &mut Launch, mut asked: Adjustment, seccomp_cache: &Path) -> io::Result<()> {
    if !asked.linux.net_devices.is_empty() {
        return Err(unsupported("moving a network device"));
    }
    if !asked.linux.rdt.is_empty() {
        return Err(unsupported("RDT"));
    }
    launch.process.tuning = Tuning::new(&asked)?;
    if launch.handler.is_some() && !launch.process.tuning.has_only_rlimits() {
        return Err(unsupported("with an external runtime, an I/O priority, a scheduling policy or a memory policy"));
    }
    Changes::edit_map(&mut launch.annotations, &asked.annotations);
    environment(launch, &asked.env)?;
    if !asked.args.is_empty() {
        launch.process.command = asked.args;
    }
    launch.process.oom_score_adj = asked.linux.oom_score_adj.unwrap_or(launch.process.oom_score_adj);
    if let Some(policy) = asked.linux.seccomp_policy {
        launch.process.seccomp = Some(seccomp_profile(policy)?.checked()?.store(seccomp_cache)?);
    }
    asked.linux.namespaces.iter().try_for_each(|asked| namespace(launch, asked))?;
    asked.linux.resources.devices.iter().try_for_each(|asked| device_rule(launch, asked))?;

    if !asked.cdi_devices.is_empty() {
        let names: Vec<_> = asked.cdi_devices.into_iter().map(|device| device.name).collect();
        devices::edit(launch, cdi::edits(&names).map_err(|error| invalid_request(error.to_string()))?)?;
    }
    let mut edits = cdi::Edits::default();
    asked.linux.devices.iter().for_each(|asked| device(launch, asked, &mut edits));
    asked.mounts.iter().try_for_each(|asked| mount(launch, asked, &mut edits))?;
    for (stage, hooks) in asked.hooks.stages() {
        let hook = |nri::Hook { path, args, env, timeout }| cdi::Hook { name: stage.into(), path, args, env, timeout };
        edits.hooks.extend(hooks.drain(..).map(hook));
    }
    edits.check().map_err(invalid_request)?;
    devices::edit(launch, edits)?;
    launch.binds.sort_by_key(|bind| bind.target.components().count());
    Ok(())
}
