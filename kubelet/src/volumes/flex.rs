//! flexVolume drivers: programs on the host that answer in JSON. They are looked for at each call.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::mount::{self, HELPER_TIMEOUT};
use super::pod::PodContext;
use super::source::{Flex, Source};
use super::{blocking, layout};
use crate::spec::PodExt;

/// `vendor~driver`, which names both the driver's folder and that of its volumes.
pub(super) fn folder_name(driver: &str) -> Result<String> {
    let name = driver.replace('/', "~");
    layout::check_name("flexVolume driver", &name)?;
    ensure!(is_driver(&name), "the name of flexVolume driver {driver:?} is reserved");
    Ok(name)
}

pub(super) fn is_driver(folder_name: &str) -> bool {
    !folder_name.starts_with("kubernetes.io~")
}

/// The driver's answer, or `None` if it does not support the call.
async fn call(drivers: &Path, folder_name: &str, arguments: &[&OsStr]) -> Result<Option<Value>> {
    let program = drivers.join(folder_name).join(folder_name.rsplit('~').next().unwrap_or(folder_name));
    let output = mount::output(program.as_ref(), arguments, HELPER_TIMEOUT).await?;
    let answer = [&output.stdout, &output.stderr]
        .into_iter()
        .find_map(|output_text| serde_json::from_slice::<Value>(output_text).ok());
    let call = format!("{} of flexVolume driver {folder_name}", arguments[0].display());
    let answer = answer.with_context(|| {
        let output_text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        format!("{call} did not answer in JSON: {output_text:.1024}")
    })?;
    match answer["status"].as_str() {
        Some("Success") => Ok(Some(answer)),
        Some("Not supported") => Ok(None),
        _ => bail!("{call} failed: {}", answer["message"].as_str().unwrap_or("it gave no reason")),
    }
}

/// Returns whether the driver wants fsGroup applied.
pub(super) async fn mount(
    context: &PodContext,
    source: &Source,
    flex: &Flex,
    target: &Path,
    is_mounted: bool,
) -> Result<bool> {
    let drivers = context.volumes.config().volume_plugin_dir.clone();
    let name = folder_name(&flex.driver)?;
    let pod = context.pod();
    let abilities = call(&drivers, &name, &["init".as_ref()]).await?.unwrap_or_default()["capabilities"].clone();
    let applies_fs_group = abilities["fsGroup"] != false;
    if is_mounted {
        return Ok(applies_fs_group);
    }
    let mut options = BTreeMap::new();
    let mut add = |key: &str, value: &str| options.insert(format!("kubernetes.io/{key}"), value.to_owned());
    add("fsType", &flex.fs_type);
    add("readwrite", if source.read_only { "ro" } else { "rw" });
    add("pvOrVolumeName", &source.name);
    add("pod.name", pod.name());
    add("pod.namespace", pod.namespace());
    add("pod.uid", pod.uid());
    add("serviceAccount.name", pod.spec().service_account_name.as_deref().unwrap_or_default());
    if let Some(group) = pod.security().fs_group {
        add("mounterArgs.FsGroup", &group.to_string());
    }
    if let Some(secret) = &flex.secret_ref {
        let (kind, data) = secret.read(context).await?;
        ensure!(kind == flex.driver, "its Secret must be of type {}, not {kind}", flex.driver);
        for (key, bytes) in data {
            add(&format!("secret/{key}"), &BASE64_STANDARD.encode(bytes));
        }
    }
    options.extend(flex.options.clone());
    let options = serde_json::to_string(&options)?;
    ensure!(
        abilities["attach"] != true,
        "driver {} attaches its volumes, which this node does not support",
        flex.driver
    );
    let mounted = call(&drivers, &name, &["mount".as_ref(), target.as_ref(), options.as_ref()]).await?;
    mounted.with_context(|| format!("driver {} does not support the call mount", flex.driver))?;
    Ok(applies_fs_group)
}

pub(super) async fn unmount(drivers: &Path, folder_name: &str, target: &Path) -> Result<()> {
    let path = target.to_owned();
    // A mount that never happened must not make the pod's end wait for a driver that was never there.
    if blocking(move || Ok(std::fs::remove_dir(path).is_ok())).await? {
        return Ok(());
    }
    let by_driver = call(drivers, folder_name, &["unmount".as_ref(), target.as_ref()]).await?.is_some();
    let target = target.to_owned();
    blocking(move || {
        if !by_driver && mount::is_mount_point(&target)? {
            mount::unmount(&target)?;
        }
        layout::remove_mount_point(&target)
    })
    .await
}
