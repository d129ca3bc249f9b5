//! The runtime's folders at start-up.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};

use coracle_base::id::{ContainerId, SandboxId};

use super::sandbox_files::NETWORK_PINS;
use crate::error::{Context, remove_tree};
use crate::folders::{FolderId, Folders, shared};

/// Makes them, and empties those that an earlier boot has left. Blocks.
pub fn prepare_folders(folders: &Folders) -> io::Result<()> {
    let kinds = [SandboxId::PARENT, ContainerId::PARENT];
    let of_this_boot = kinds.iter().chain(&[shared::PIDS, shared::SECCOMP]).map(|name| folders.run.join(name));
    // The run root need not be a tmpfs.
    let note = folders.run.join("boot");
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let noted = fs::read(&note).unwrap_or_default();
    if noted != boot {
        if !noted.is_empty() {
            let mut stale = of_this_boot.clone().chain([folders.run.join(shared::LOG_JOURNAL)]);
            stale.try_for_each(|path| remove_tree(&path))?;
        }
        remove_tree(&note)?;
        fs::write(&note, boot).context(|| format!("write {}", note.display()))?;
    }
    let private =
        of_this_boot.chain(kinds.map(|name| folders.data.join(name))).chain([folders.trash(), folders.stage()]);
    for (folder, mode) in private.map(|folder| (folder, 0o700)).chain([(NETWORK_PINS.into(), 0o755)]) {
        if fs::symlink_metadata(&folder).is_ok_and(|about| !about.is_dir() && !about.is_symlink()) {
            tracing::warn!("{} is not a folder, and is replaced", folder.display());
            remove_tree(&folder)?;
        }
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(&folder)
            .context(|| format!("create {}", folder.display()))?;
    }
    // The root of a pod's user namespace has to pass through it to reach the stage.
    fs::set_permissions(&folders.run, fs::Permissions::from_mode(0o711))
}
