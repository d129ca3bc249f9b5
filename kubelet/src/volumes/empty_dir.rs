//! emptyDir volumes: on disk, in memory, or in huge pages.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, bail};
use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Pod};

use super::ownership::FsGroup;
use super::{layout, mount};
use crate::resources;
use crate::spec::PodExt;

#[derive(Debug, PartialEq)]
pub(super) enum Medium {
    Disk,
    /// With no size, the kernel allows half of the memory.
    Memory {
        size: Option<i64>,
    },
    HugePages {
        page_size: i64,
    },
}

impl Medium {
    pub fn of(source: &EmptyDirVolumeSource, pod: &Pod, allocatable: &BTreeMap<String, Amount>) -> Result<Self> {
        match source.medium.as_deref().unwrap_or_default() {
            "" => Ok(Self::Disk),
            "Memory" => {
                let has_limit = |of| resources::limit(of, "memory") > Amount::ZERO;
                let is_limited = has_limit(&pod.spec().resources) || pod.containers().all(|c| has_limit(&c.resources));
                let pod_limit = resources::limits(pod).get("memory").copied().filter(|_| is_limited);
                let bounds =
                    [source.size_limit.as_ref().map(Amount::of), pod_limit, allocatable.get("memory").copied()];
                Ok(Self::Memory {
                    size: bounds.into_iter().flatten().map(Amount::whole).filter(|size| *size > 0).min(),
                })
            }
            medium if medium.starts_with("HugePages") => Ok(Self::HugePages { page_size: page_size(medium, pod)? }),
            medium => bail!("unknown storage medium {medium:?}"),
        }
    }
}

fn page_size(medium: &str, pod: &Pod) -> Result<i64> {
    let size_in = |name: &str, prefix| Some(Amount::parse(name.strip_prefix(prefix)?).ok()?.whole());
    let requested: Vec<i64> = resources::requests(pod).keys().filter_map(|name| size_in(name, "hugepages-")).collect();
    match (size_in(medium, "HugePages-"), &requested[..]) {
        (None, &[only]) if medium == "HugePages" => Ok(only),
        (Some(size), _) if requested.contains(&size) => Ok(size),
        _ => bail!("medium {medium} must match exactly one size of huge pages that the pod requests"),
    }
}

/// Leaves a volume that exists as the pod has it.
pub(super) fn set_up(path: &Path, medium: &Medium, group: Option<FsGroup>) -> Result<()> {
    let group = group.map(|group| group.id);
    let mode = if group.is_some() { 0o2777 } else { 0o777 };
    if !path.exists() {
        // The folder gets its name last, so that a crash never leaves it with the wrong mode or group.
        let draft = path.with_added_extension("new");
        layout::create(&draft)?;
        if let Err(error) = chown(&draft, None, group) {
            tracing::warn!("{} cannot be given to the pod's fsGroup: {error}", path.display());
        }
        fs::set_permissions(&draft, Permissions::from_mode(mode))?;
        fs::rename(&draft, path)?;
    }
    let group = group.map(|id| format!(",gid={id}")).unwrap_or_default();
    match medium {
        Medium::Disk => Ok(()),
        _ if mount::is_mount_point(path)? => Ok(()),
        Medium::Memory { size } => {
            let size = size.map(|bytes| format!(",size={bytes}")).unwrap_or_default();
            mount::tmpfs(path, &format!("mode={:o}{group}{size}", mode | 0o1000))
        }
        Medium::HugePages { page_size } => {
            mount::memory("hugetlbfs", path, &format!("mode=777,pagesize={page_size}{group}"))
                .with_context(|| format!("mount hugetlbfs with pages of {page_size} bytes"))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn medium(source: Value, resources: &[Value]) -> Result<Medium> {
        let containers: Vec<_> = resources.iter().map(|list| json!({"name": "c", "resources": list})).collect();
        let pod = from_value(json!({"spec": {"containers": containers}})).unwrap();
        Medium::of(&from_value(source).unwrap(), &pod, &[("memory".into(), Amount::from_whole(1000))].into())
    }

    #[test]
    fn memory_is_the_least_of_its_bounds() {
        let limited = json!({"limits": {"memory": "100"}});
        for (size_limit, containers, size) in [
            ("0", vec![limited.clone(), limited.clone()], 200),
            ("50", vec![limited.clone()], 50),
            ("5000", vec![limited, json!({})], 1000),
        ] {
            let found = medium(json!({"medium": "Memory", "sizeLimit": size_limit}), &containers).unwrap();
            assert_eq!(found, Medium::Memory { size: Some(size) });
        }
    }

    #[test]
    fn huge_pages_take_a_size_that_the_pod_requests() {
        let small = json!({"requests": {"hugepages-2Mi": "2Mi"}});
        let large = json!({"requests": {"hugepages-1Gi": "1Gi"}});
        let both = [small, large];
        let pages = |name, containers| medium(json!({"medium": name}), containers).ok();
        assert_eq!(pages("HugePages", &both[..1]), Some(Medium::HugePages { page_size: 2 << 20 }));
        assert_eq!(pages("HugePages-1Gi", &both), Some(Medium::HugePages { page_size: 1 << 30 }));
        assert_eq!([pages("HugePages", &both), pages("HugePages-1Gi", &both[..1])], [None, None]);
    }
}
