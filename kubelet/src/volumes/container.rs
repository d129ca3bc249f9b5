//! A pod's volumes as one container's mounts and block devices.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coracle_proto::cri;
use k8s_openapi::api::core::v1::{Container, VolumeMount};

use super::pod::{Location, PodVolumes, ReadyVolume};
use super::{layout, nested, sub_path};
use crate::downward;

/// Whether a mount is to be read-only all the way down, given whether the pod's runtime handler can do that.
pub fn recursive_read_only(mount: &VolumeMount, supported: bool) -> Result<bool> {
    match mount.recursive_read_only.as_deref().filter(|_| mount.read_only == Some(true)) {
        Some("Enabled") if !supported => {
            bail!("volume {:?} requested recursive read-only mode, but the runtime does not support it", mount.name)
        }
        Some("Enabled" | "IfPossible") => Ok(supported),
        _ => Ok(false),
    }
}

impl PodVolumes {
    fn find(&self, name: &str, container: &Container) -> Result<Arc<ReadyVolume>> {
        let ready = self.0.ready().get(name).cloned();
        ready.with_context(|| format!("cannot find volume {name:?} to mount into container {:?}", container.name))
    }

    /// The container's mounts and block devices. Call it for each start, since a subPath is looked up afresh.
    pub async fn mounts(
        &self,
        container: &Container,
        env: &BTreeMap<String, String>,
    ) -> Result<(Vec<cri::Mount>, Vec<cri::Device>)> {
        self.forget_lost(container).await?;
        // An ephemeral container may be the first to use a volume.
        self.set_up_for(vec![container]).await?;
        let mut mounts = Vec::new();
        let mut devices = Vec::new();
        for (index, mount) in container.volume_mounts.iter().flatten().enumerate() {
            mounts.push(self.mount(container, index, mount, &sub_path_of(mount, env)?).await?);
        }
        let memory = self.0.context.folder.memory();
        let mount_points = nested::mount_points(&mounts, |source| source.starts_with(&memory));
        if !mount_points.is_empty() {
            self.0.context.blocking(move || mount_points.iter().try_for_each(nested::MountPoint::make)).await?;
        }
        for device in container.volume_devices.iter().flatten() {
            let ready = self.find(&device.name, container)?;
            let Location::Device(path) = &ready.location else {
                bail!("volume {} has volumeMode Filesystem, but is specified in volumeDevices", device.name)
            };
            devices.push(cri::Device {
                container_path: device.device_path.clone(),
                host_path: path.to_string_lossy().into(),
                permissions: if ready.read_only { "r" } else { "mrw" }.into(),
            });
        }
        Ok((mounts, devices))
    }

    async fn mount(&self, container: &Container, index: usize, mount: &VolumeMount, sub: &str) -> Result<cri::Mount> {
        let context = &self.0.context;
        let ready = self.find(&mount.name, container)?;
        let propagation = match mount.mount_propagation.as_deref() {
            Some("HostToContainer") => cri::MountPropagation::HostToContainer,
            Some("Bidirectional") => cri::MountPropagation::Bidirectional,
            _ => cri::MountPropagation::Private,
        };
        let mut result = cri::Mount {
            container_path: format!("/{}", mount.mount_path.trim_start_matches('/')),
            readonly: ready.read_only || mount.read_only == Some(true),
            selinux_relabel: ready.is_managed,
            propagation: propagation.into(),
            ..cri::Mount::default()
        };
        match ready.location.clone() {
            Location::Device(_) => {
                bail!("volume {} has volumeMode Block, but is specified in volumeMounts", mount.name)
            }
            Location::Image(image) => {
                result.image =
                    Some(cri::ImageSpec { user_specified_image: image.clone(), image, ..Default::default() });
                result.image_sub_path = sub.to_owned();
            }
            Location::Path(path) if sub.is_empty() => result.host_path = path.to_string_lossy().into(),
            Location::Path(path) => {
                layout::check_name("container", &container.name)?;
                let target = context.folder.sub_paths().join(format!("{}/{}/{index}", mount.name, container.name));
                result.host_path = target.to_string_lossy().into();
                let sub = PathBuf::from(sub);
                context.blocking(move || sub_path::bind(&path, &sub, &target)).await.with_context(|| {
                    format!(
                        "failed to prepare subPath for volumeMount {:?} of container {:?}",
                        mount.name, container.name
                    )
                })?;
            }
        }
        Ok(result)
    }
}

fn sub_path_of(mount: &VolumeMount, env: &BTreeMap<String, String>) -> Result<String> {
    let Some(expression) = mount.sub_path_expr.as_deref().filter(|expression| !expression.is_empty()) else {
        let path = mount.sub_path.clone().unwrap_or_default();
        return sub_path::validate(&path).map(|()| path);
    };
    let missing = std::cell::RefCell::new(BTreeSet::new());
    let path = downward::Expander::new("subPathExpr").expand(expression, |name| {
        let value = env.get(name).map(String::as_str).filter(|value| !value.is_empty());
        missing.borrow_mut().extend(value.is_none().then(|| name.to_owned()));
        value
    })?;
    let missing = Vec::from_iter(missing.into_inner());
    ensure!(missing.is_empty(), "missing value for {}", missing.join(", "));
    sub_path::validate(&path).map(|()| path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_needs_its_variables_and_stays_in_the_volume() {
        let env =
            [("POD", "web"), ("UP", ".."), ("ROOT", "/etc"), ("EMPTY", "")].map(|(k, v)| (k.into(), v.into())).into();
        for (expression, expected) in [
            ("logs/$(POD)", Ok("logs/web")),
            ("$(EMPTY)/$(NONE)", Err("missing value for EMPTY, NONE")),
            ("a/$(UP)", Err("subPath `a/..` must not contain '..'")),
            ("$(ROOT)", Err("subPath `/etc` must not be an absolute path")),
        ] {
            let mount = VolumeMount { sub_path_expr: Some(expression.into()), ..VolumeMount::default() };
            let found = sub_path_of(&mount, &env).map_err(|error| error.to_string());
            assert_eq!(found.as_deref().map_err(String::as_str), expected);
        }
    }
}
