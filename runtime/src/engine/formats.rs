//! Refuses to start on what a newer coracle has left, before anything is changed.

use std::io;

use coracle_base::id::{ContainerId, SandboxId};

use super::records;
use crate::folders::{FolderId, Folders};
use crate::keeper::{self, Role};
use crate::launch::{self, Launch};
use crate::protocol;

fn check_version(what: impl std::fmt::Display, found: u32, known: u32) -> io::Result<()> {
    if found > known {
        let advice = "run the newer coracle again";
        return Err(io::Error::other(format!(
            "{what} has version {found}, and this coracle knows up to {known}: {advice}"
        )));
    }
    Ok(())
}

/// Blocks, and only reads.
pub fn check_records(folders: &Folders) -> io::Result<()> {
    check_records_of::<SandboxId>(folders)?;
    check_records_of::<ContainerId>(folders)
}

fn check_records_of<I: FolderId>(folders: &Folders) -> io::Result<()> {
    for id in folders.ids::<I>() {
        let run = folders.run_of(&id);
        for (path, version) in [&run, &folders.data_of(&id)].into_iter().filter_map(|at| records::version_in(at)) {
            check_version(path.display(), version, records::VERSION)?;
        }
        if let Some((path, version)) = Launch::version_in(&run) {
            check_version(path.display(), version, launch::VERSION)?;
        }
    }
    Ok(())
}

/// A keeper serves one connection at a time, so only the runtime's owner may call this.
pub async fn check_keeper(folders: &Folders) -> io::Result<()> {
    for role in [Role::Reaper, Role::Writer] {
        if let Some(version) = keeper::running_version(role, &folders.run).await {
            check_version(format!("the protocol of the running {}", role.name()), version, protocol::VERSION)?;
        }
    }
    Ok(())
}
