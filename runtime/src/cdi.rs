//! The Container Device Interface: turns names such as `vendor.com/gpu=0` into edits to a container.
//!
//! Spec files are read when a container names a device, so a driver may write one just before.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use coracle_base::yaml::{self, Dialect};
use serde::Deserialize;

/// A device in a later folder takes the place of one with the same name in an earlier folder.
const FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a CDI device name such as vendor.com/class=name")]
    Name(String),
    #[error("unresolvable CDI device {name}: no spec in /etc/cdi or /var/run/cdi has it{}", .unreadable.concat())]
    Unknown { name: String, unreadable: Vec<String> },
    #[error("CDI device {name} is defined twice, in {} and {}", .files[0].display(), .files[1].display())]
    Conflict { name: String, files: [PathBuf; 2] },
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Edits {
    /// Each is `NAME=value`.
    pub env: Vec<String>,
    #[serde(rename = "deviceNodes")]
    pub devices: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<Hook>,
    pub additional_gids: Vec<u32>,
    /// Read only to be refused: a container would start without what its driver promised.
    pub intel_rdt: Option<serde_json::Value>,
    pub net_devices: Option<serde_json::Value>,
}

/// What is `None` or empty is to be read from the file at `host_path`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: String,
    pub host_path: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub major: Option<i64>,
    pub minor: Option<i64>,
    pub file_mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub permissions: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    pub host_path: String,
    pub container_path: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Hook {
    /// The stage, such as `createContainer`.
    #[serde(rename = "hookName")]
    pub name: String,
    pub path: String,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub timeout: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    cdi_version: String,
    kind: String,
    #[serde(default)]
    devices: Vec<Device>,
    /// Applied once if any of the devices is.
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    #[serde(default)]
    container_edits: Edits,
}

impl Edits {
    pub fn check(&self) -> Result<(), String> {
        const HOOK_STAGES: [&str; 6] =
            ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];
        let faults = [
            (self.env.iter().any(|pair| pair.find('=').unwrap_or(0) == 0), "an env entry is not NAME=value"),
            (self.devices.iter().any(|node| node.path.is_empty()), "a device node has no path"),
            (
                self.devices.iter().any(|node| !["", "b", "c", "u", "p"].contains(&&*node.kind)),
                "a device type is unknown",
            ),
            (
                self.mounts.iter().any(|it| it.host_path.is_empty() || it.container_path.is_empty()),
                "a mount lacks a path",
            ),
            (
                self.hooks.iter().any(|hook| !HOOK_STAGES.contains(&&*hook.name) || hook.path.is_empty()),
                "a hook is invalid",
            ),
            (self.intel_rdt.is_some() || self.net_devices.is_some(), "intelRdt and netDevices are not supported"),
        ];
        faults.into_iter().find(|(is_present, _)| *is_present).map_or(Ok(()), |(_, fault)| Err(fault.to_owned()))
    }

    fn append(&mut self, other: &Self) {
        self.env.extend_from_slice(&other.env);
        for mut node in other.devices.iter().cloned() {
            if node.host_path.is_empty() {
                node.host_path.clone_from(&node.path);
            }
            if node.permissions.is_empty() {
                node.permissions = "rwm".into();
            }
            self.devices.retain(|known| known.path != node.path);
            self.devices.push(node);
        }
        for mount in &other.mounts {
            self.mounts.retain(|known| known.container_path != mount.container_path);
            self.mounts.push(mount.clone());
        }
        self.hooks.extend_from_slice(&other.hooks);
        self.additional_gids.extend(other.additional_gids.iter().filter(|gid| **gid != 0));
    }
}

fn read(file: &Path) -> Result<Spec, String> {
    let documents = yaml::read(file).and_then(|bytes| yaml::parse(&bytes)).map_err(|error| format!("{error:#}"))?;
    let document = documents.into_iter().next().ok_or("it is empty")?;
    let decoded = document.decode::<Spec>(Dialect::YamlAsJson).map_err(|error| error.to_string())?;
    for field in decoded.repeated {
        tracing::warn!("{}: {field} is written twice, and the last counts", file.display());
    }
    let spec = decoded.value;
    if !["0.", "1."].iter().any(|major| spec.cdi_version.starts_with(major)) {
        return Err(format!("cdiVersion {} is not supported", spec.cdi_version));
    }
    spec.devices
        .iter()
        .map(|device| &device.container_edits)
        .chain([&spec.container_edits])
        .try_for_each(Edits::check)?;
    Ok(spec)
}

/// The edits for all of these devices together. It blocks.
pub fn edits(names: &[String]) -> Result<Edits, Error> {
    if names.is_empty() { Ok(Edits::default()) } else { edits_from(&FOLDERS.map(Path::new), names) }
}

fn edits_from(folders: &[&Path], names: &[String]) -> Result<Edits, Error> {
    let mut specs = BTreeMap::new();
    let mut unreadable = Vec::new();
    for (rank, folder) in folders.iter().enumerate() {
        let files = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for file in
            files.filter(|file| file.extension().is_some_and(|end| end == "json" || end == "yaml") && file.is_file())
        {
            match read(&file) {
                Ok(spec) => drop(specs.insert((rank, file), spec)),
                Err(fault) => unreadable.push(format!("; {} is ignored: {fault}", file.display())),
            }
        }
    }
    let mut edits = Edits::default();
    let mut used = BTreeSet::new();
    let mut seen = BTreeSet::new();
    for name in names.iter().filter(|name| seen.insert(*name)) {
        let (kind, short) =
            name.split_once('=').filter(|(kind, _)| kind.contains('/')).ok_or_else(|| Error::Name(name.clone()))?;
        let is_named = |device: &&Device| device.name == short;
        let of_kind = specs.iter().rev().filter(|(_, spec)| spec.kind == kind);
        let mut found = of_kind.filter_map(|(key, spec)| Some((key, spec, spec.devices.iter().find(is_named)?)));
        let Some(((rank, file), spec, device)) = found.next() else {
            return Err(Error::Unknown { name: name.clone(), unreadable });
        };
        if let Some(((_, other), ..)) = found.next().filter(|((other_rank, _), ..)| other_rank == rank) {
            return Err(Error::Conflict { name: name.clone(), files: [other.clone(), file.clone()] });
        }
        if used.insert(file) {
            edits.append(&spec.container_edits);
        }
        edits.append(&device.container_edits);
    }
    Ok(edits)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEC: &str = "
cdiVersion: 0.6.0
kind: lab.test/card
containerEdits: {env: [COMMON=1], mounts: null}
devices:
- {name: 0, containerEdits: {env: [CARD=0], deviceNodes: [{path: /dev/card0}]}}
- {name: one, containerEdits: {env: [CARD=1], additionalGids: [0, 44]}}";

    fn resolve(files: &[(&str, &str)], names: &[&str]) -> Result<Edits, String> {
        let root = tempfile::tempdir().unwrap();
        let etc = root.path().join("etc");
        let run = root.path().join("run");
        [&etc, &run].into_iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
        files.iter().for_each(|(name, text)| std::fs::write(root.path().join(name), text).unwrap());
        let names: Vec<_> = names.iter().map(|name| format!("lab.test/card={name}")).collect();
        edits_from(&[&etc, &run], &names).map_err(|error| error.to_string())
    }

    #[test]
    fn common_edits_apply_once_and_defaults_are_filled_in() {
        let edits = resolve(&[("etc/a.yaml", SPEC), ("etc/broken.json", "{")], &["0", "one", "0"]).unwrap();
        assert_eq!(edits.env, ["COMMON=1", "CARD=0", "CARD=1"]);
        assert_eq!((&*edits.devices[0].host_path, &*edits.devices[0].permissions), ("/dev/card0", "rwm"));
        assert_eq!(edits.additional_gids, [44]);
    }

    #[test]
    fn the_later_folder_wins_and_equals_conflict() {
        let newer = SPEC.replace("CARD=1", "CARD=new");
        assert_eq!(resolve(&[("etc/a.yaml", SPEC), ("run/a.yaml", &newer)], &["one"]).unwrap().env[1], "CARD=new");
        assert!(
            resolve(&[("etc/a.yaml", SPEC), ("etc/b.yaml", &newer)], &["one"]).unwrap_err().contains("defined twice")
        );
    }

    #[test]
    fn an_unknown_device_names_the_specs_that_were_ignored() {
        let fault = resolve(&[("run/a.yaml", &SPEC.replace("COMMON=1", "COMMON"))], &["one"]).unwrap_err();
        assert!(fault.ends_with("a.yaml is ignored: an env entry is not NAME=value"), "{fault}");
    }

    #[test]
    fn a_spec_is_read_as_go_reads_it() {
        let edits = "{ENV: [A=1], deviceNodes: [{path: /dev/x, type: '', permissions: null, fileMode: 0660}]}";
        let spec = format!("cdiVersion: 0.6.0\nkind: lab.test/card\ndevices: [{{name: 1.5, containerEdits: {edits}}}]");
        let edits = resolve(&[("etc/a.yaml", &spec)], &["1.5"]).unwrap();
        assert_eq!(edits.env, ["A=1"]);
        assert_eq!((edits.devices[0].file_mode, &*edits.devices[0].permissions), (Some(0o660), "rwm"));
    }
}
