//! Refuses to start on what a newer coracle has left, before anything is changed.

use std::io;

use super::archive;
use super::recover::ids_in;
use crate::folders::{Folders, Kind};
use crate::keeper::{self, Role, protocol};
use crate::launch::{self, Launch};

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
    for kind in [Kind::Sandbox, Kind::Container] {
        for id in ids_in(folders, kind) {
            let run = folders.run_of(kind, &id);
            for (path, version) in
                [&run, &folders.data_of(kind, &id)].into_iter().filter_map(|at| archive::version_in(at))
            {
                check_version(path.display(), version, archive::VERSION)?;
            }
            if let Some((path, version)) = Launch::version_in(&run) {
                check_version(path.display(), version, launch::VERSION)?;
            }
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
