//! Hands a volume to the pod's `fsGroup`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result};
use coracle_base::tree::{self, Mounts};
use k8s_openapi::api::core::v1::Pod;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Stat};

use super::mount;

const FILE_BITS: u32 = 0o660;
const FOLDER_BITS: u32 = 0o2770;

#[derive(Clone, Copy)]
pub(super) struct FsGroup {
    pub id: u32,
    only_on_root_mismatch: bool,
}

impl FsGroup {
    pub fn of(pod: &Pod) -> Option<Self> {
        let context = pod.spec.as_ref()?.security_context.as_ref()?;
        Some(Self {
            id: i32::try_from(context.fs_group?).ok()?.try_into().ok()?,
            only_on_root_mismatch: context.fs_group_change_policy.as_deref() == Some("OnRootMismatch"),
        })
    }

    /// The top folder comes last, so that it vouches for the rest only once they are done.
    ///
    /// A file that refuses the change is left as it is: a root-squashed share or a snapshot may be usable all the same.
    pub fn apply(self, volume: &Path) -> Result<()> {
        let mut refusals = 0_u64;
        let mut first_refusal = None;
        let mut change = |file: BorrowedFd, stat: &Stat| {
            if let Err(error) = self.change_owner(file, stat) {
                refusals += 1;
                first_refusal.get_or_insert(error);
            }
            Ok(())
        };
        let mut apply = || {
            let top = tree::open_folder(volume)?;
            let stat = fs::fstat(&top)?;
            if self.only_on_root_mismatch && self.holds(&stat) {
                return Ok(());
            }
            tree::walk(top.try_clone()?, Mounts::Skip, &mut |entry| change(entry.file, entry.stat))?;
            change(top.as_fd(), &stat)
        };
        apply().with_context(|| format!("give {} to group {}", volume.display(), self.id))?;
        if let Some(error) = first_refusal {
            tracing::warn!("{refusals} files in {} cannot be given to group {}: {error}", volume.display(), self.id);
        }
        Ok(())
    }

    fn holds(self, stat: &Stat) -> bool {
        stat.st_gid == self.id && stat.st_mode & bits(stat) == bits(stat)
    }

    fn change_owner(self, file: BorrowedFd, stat: &Stat) -> io::Result<()> {
        if self.holds(stat) {
            return Ok(());
        }
        let owned = fs::chownat(file, c"", None, Some(Gid::from_raw(self.id)), AtFlags::EMPTY_PATH);
        // A share may refuse a change of group and still take a change of mode.
        if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
            fs::chmod(mount::path_of(file), Mode::from_raw_mode(stat.st_mode | bits(stat)))?;
        }
        Ok(owned?)
    }
}

fn bits(stat: &Stat) -> u32 {
    if tree::is_folder(stat) { FOLDER_BITS } else { FILE_BITS }
}

#[cfg(test)]
mod tests {
    use std::fs::{Permissions, set_permissions};
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use super::*;

    #[test]
    fn a_matching_root_spares_the_rest_only_under_its_policy() {
        let root = tempfile::tempdir().unwrap();
        let file = root.path().join("file");
        std::fs::write(&file, "").unwrap();
        let mode_after = |only_on_root_mismatch| {
            set_permissions(&file, Permissions::from_mode(0o400)).unwrap();
            FsGroup { id: rustix::process::getegid().as_raw(), only_on_root_mismatch }.apply(root.path()).unwrap();
            file.metadata().unwrap().mode() & 0o7777
        };
        assert_eq!([mode_after(true), mode_after(true), mode_after(false)], [0o660, 0o400, 0o660]);
    }
}
