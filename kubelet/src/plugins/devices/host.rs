//! Device files that the node's settings offer as resources, with no plugin.
//!
//! A device's ID is its path, followed by `#` and a number where several containers may share it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coracle_base::task;
use coracle_proto::plugins::device::{ContainerAllocateResponse, Device, DeviceSpec, HEALTHY};
use serde::{Deserialize, Serialize};

use super::{DevicePlugins, Provider, is_extended};
use crate::plugins::socket::FolderWatch;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostDevices {
    /// Device files; `*` and `?` match within a file's name.
    pub paths: Vec<String>,
    /// How many containers may hold each device at once. Unset: one.
    pub shares: Option<u32>,
}

/// Matches `*` and `?` in time proportional to the product of the lengths.
fn matches(pattern: &str, name: &str) -> bool {
    let name: Vec<char> = name.chars().collect();
    let mut reached: Vec<bool> = (0..=name.len()).map(|length| length == 0).collect();
    for symbol in pattern.chars() {
        reached = match symbol {
            '*' => reached.iter().scan(false, |any, here| Some(*any | here).inspect(|now| *any = *now)).collect(),
            _ => {
                let stepped =
                    name.iter().zip(&reached).map(|(letter, here)| *here && (symbol == '?' || symbol == *letter));
                [false].into_iter().chain(stepped).collect()
            }
        };
    }
    reached[name.len()]
}

fn is_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.file_type().is_char_device() || found.file_type().is_block_device())
}

/// Lists the devices, one share of each before a second of any, and watches where more could appear.
fn list(settings: &HostDevices, watch: &FolderWatch) -> Vec<Device> {
    let mut paths = BTreeSet::new();
    for pattern in settings.paths.iter().map(Path::new) {
        let Some((folder, name)) = pattern.parent().zip(pattern.file_name()) else { continue };
        // udev makes folders such as /dev/serial/by-id only while there is a device to put in them.
        folder.ancestors().find(|folder| watch.add(folder).is_ok());
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let named = entries.filter(|entry| matches(&name.to_string_lossy(), &entry.file_name().to_string_lossy()));
        paths.extend(named.map(|entry| entry.path()).filter(|path| is_device(path)));
    }
    let suffixes =
        (1..=settings.shares.unwrap_or(1)).map(|share| if share > 1 { format!("#{share}") } else { String::new() });
    let ids = suffixes.flat_map(|suffix| paths.iter().map(move |path| format!("{}{suffix}", path.display())));
    ids.map(|id| Device { id, health: HEALTHY.into(), topology: None }).collect()
}

/// Links are followed at each start, since a device that is plugged in again may have another number. It blocks.
pub fn grant(ids: &[String]) -> Result<ContainerAllocateResponse> {
    let paths = ids
        .iter()
        .map(|id| id.rsplit_once('#').filter(|(_, n)| n.parse::<u32>().is_ok()).map_or(&**id, |(path, _)| path));
    let mut answer = ContainerAllocateResponse::default();
    for path in paths.collect::<BTreeSet<_>>() {
        let real = Path::new(path).canonicalize().with_context(|| format!("host device {path}"))?;
        ensure!(is_device(&real), "{path} is no longer a device");
        let container_path = path.to_owned();
        let host_path = real.to_string_lossy().into_owned();
        answer.devices.push(DeviceSpec { container_path, host_path, permissions: "rw".into() });
    }
    Ok(answer)
}

impl DevicePlugins {
    /// Offers the devices that are there now, and follows them as they are plugged in and out. It blocks.
    pub fn offer_host_devices(self: &Arc<Self>, settings: BTreeMap<String, HostDevices>) -> Result<()> {
        if settings.is_empty() {
            return Ok(());
        }
        for name in settings.keys() {
            ensure!(is_extended(name), "hostDevices: {name:?} is not the name of an extended resource");
        }
        let plugins = self.clone();
        let scan = Arc::new(move |watch: FolderWatch| {
            for (resource, settings) in &settings {
                let devices = list(settings, &watch);
                plugins.edit(resource, |entry| {
                    entry.provider = Provider::Host;
                    entry.devices = devices;
                });
            }
            watch
        });
        let mut watch = scan(FolderWatch::new()?);
        task::spawn(async move {
            loop {
                watch.changed().await;
                let scan = scan.clone();
                let Ok(returned) = task::spawn_blocking(move || scan(watch)).await else { return };
                watch = returned;
            }
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names() {
        for (pattern, name, expected) in [
            ("ttyUSB*", "ttyUSB", true),
            ("tty*0", "ttyACM10", true),
            ("video?", "video10", false),
            ("video?", "video1", true),
            ("tty", "ttyS0", false),
            ("*a*a*a*a*a*a*a*a*b", &"a".repeat(255), false),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }

    #[tokio::test]
    async fn only_devices_are_offered_and_shares_are_spread() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| format!("{}/{name}", folder.path().display());
        std::os::unix::fs::symlink("/dev/null", path("a")).unwrap();
        std::os::unix::fs::symlink("/dev/zero", path("b")).unwrap();
        std::fs::write(path("c"), "").unwrap();
        let devices = list(&HostDevices { paths: vec![path("*")], shares: Some(2) }, &FolderWatch::new().unwrap());
        let ids: Vec<_> = devices.into_iter().map(|device| device.id).collect();
        assert_eq!(ids, ["a", "b", "a#2", "b#2"].map(path));
        let granted = grant(&ids[..3]).unwrap().devices;
        assert_eq!(granted.iter().map(|device| &device.host_path).collect::<Vec<_>>(), ["/dev/null", "/dev/zero"]);
    }
}
