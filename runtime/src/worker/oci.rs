//! A launch as an OCI bundle's config.json, for external runtimes and for hooks.

use std::io;
use std::path::Path;

use serde_json::{Value, json};

use crate::cgroups::layout;
use crate::launch::{Launch, Mount, Process, Propagation, capabilities};

pub fn process(process: &Process, terminal: bool) -> Value {
    let held = capabilities::names(process.capabilities);
    let ambient = capabilities::names(process.ambient);
    let mut value = json!({
        "terminal": terminal,
        "user": {"uid": process.uid, "gid": process.gid, "additionalGids": process.groups},
        "args": process.command,
        "env": process.env,
        "cwd": process.cwd,
        "capabilities": {"bounding": held, "effective": held, "permitted": held, "inheritable": ambient, "ambient": ambient},
        "rlimits": process.tuning.oci_rlimits(),
        "noNewPrivileges": process.no_new_privileges,
    });
    if let Some(profile) = &process.apparmor {
        value["apparmorProfile"] = json!(profile);
    }
    value
}

/// `pids` is the path of a PID namespace to join.
pub fn config(launch: &Launch, root: &Path, binds: Vec<Mount>, pids: Option<String>) -> io::Result<Value> {
    let mut namespaces = vec![json!({"type": "mount"})];
    for (pin, name, _) in launch.pins.each() {
        namespaces.push(json!({"type": if name == "net" { "network" } else { name }, "path": pin}));
    }
    namespaces.extend(pids.map(|path| json!({"type": "pid", "path": path})));
    namespaces.extend(launch.own_pids.then(|| json!({"type": "pid"})));
    namespaces.extend(launch.own_cgroup_namespace().then(|| json!({"type": "cgroup"})));

    let mut devices = vec![json!({"allow": launch.device_rules.is_none(), "access": "rwm"})];
    for rule in launch.device_rules.iter().flatten() {
        let mut entry = json!({"allow": true, "type": rule.kind, "access": rule.access});
        for (name, number) in [("major", rule.major), ("minor", rule.minor)] {
            number.into_iter().for_each(|number| entry[name] = json!(number));
        }
        devices.push(entry);
    }

    let access = if launch.privileged { "nosuid,noexec,nodev,rw" } else { "nosuid,noexec,nodev,ro" };
    let mut mounts = launch.kernel_mounts();
    mounts.push(if launch.binds_host_cgroups() {
        Mount {
            source: layout::ROOT.into(),
            ..Mount::kernel(layout::ROOT, "bind", "rbind,rprivate,nosuid,noexec,nodev,rw")
        }
    } else {
        Mount::kernel(layout::ROOT, "cgroup", access)
    });
    let mut added: Vec<_> = binds.into_iter().chain(launch.device_mounts.iter().cloned()).collect();
    added.sort_by_key(|mount| Path::new(&mount.destination).components().count());
    mounts.extend(added);
    let shares = launch.binds.iter().any(|bind| bind.propagation == Propagation::BothWays);
    let mut config = json!({
        "ociVersion": "1.0.2",
        "process": process(&launch.process, launch.terminal),
        "root": {"path": root, "readonly": launch.read_only},
        "mounts": mounts,
        "annotations": launch.annotations,
        "linux": {
            "namespaces": namespaces,
            "devices": launch.nodes,
            "cgroupsPath": launch.cgroup,
            "resources": {"devices": devices},
            "rootfsPropagation": if shares { "rshared" } else { "rslave" },
            "maskedPaths": launch.masked_paths,
            "readonlyPaths": launch.read_only_paths,
        },
    });
    if let Some(profile) = &launch.process.seccomp {
        config["linux"]["seccomp"] = crate::process::load(profile)?;
    }
    for hook in &launch.hooks {
        let mut entry = json!({"path": hook.path, "args": hook.args, "env": hook.env});
        hook.timeout.into_iter().for_each(|timeout| entry["timeout"] = json!(timeout));
        match &mut config["hooks"][&hook.stage] {
            Value::Array(earlier) => earlier.push(entry),
            first => *first = json!([entry]),
        }
    }
    Ok(config)
}
