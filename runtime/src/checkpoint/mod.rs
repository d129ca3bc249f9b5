//! Checkpoints of a running container, in the layout that containerd writes and `checkpointctl` reads.
//!
//! This is a worker's part, so it blocks. The daemon has put the container's description into the scratch folder.
//! `criu` adds the processes, `archive` the files that they have changed, and then the folder becomes one tar file.

mod archive;
mod criu;
mod external;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;

use crate::error::{Context, remove_tree, unless_missing};
use crate::folders::file;
use crate::launch::Launch;
use crate::process::{self, Started};
use crate::protocol::Checkpoint;
pub use criu::PATH;

/// Leaves the archive only if the `daemon` still waits for it when it is whole.
pub fn take(daemon: &OwnedFd, job: &Checkpoint) -> io::Result<()> {
    let taken = write(daemon, job);
    taken.and(remove_tree(&job.scratch))
}

fn write(daemon: &OwnedFd, job: &Checkpoint) -> io::Result<()> {
    let draft = archive::Draft::beside(&job.location).context(|| format!("create {}", job.location.display()))?;
    // Only one process can trace the container.
    let lock = File::create(job.folder.join("checkpoint.lock"))?;
    lock.lock()?;
    check_awaited(daemon)?;
    let launch = Launch::load(&job.folder)?;
    let main: Started = process::load(&job.folder.join(file::STARTED))?;
    let images = job.scratch.join("checkpoint");
    fs::create_dir(&images)?;
    process::store(&images.join("descriptors.json"), &external::standard_streams(main.pid))?;
    let dump = criu::Dump {
        program: &job.criu,
        pid: main.pid,
        images: &images,
        work: &job.scratch,
        external: external::resources(&launch, main.pid).context(|| "look at the container's process")?,
        seconds: job.seconds,
    };
    let awaited = || check_awaited(daemon);
    dump.run(&|| {
        archive::changes(&launch.data.join("upper"), &job.scratch, &awaited)
            .context(|| "save the container's changed files")
    })?;
    unless_missing(fs::copy(&job.log, job.scratch.join("container.log")).map(drop))?;
    draft.fill(&job.scratch, &awaited).context(|| format!("write {}", job.location.display()))?;
    // A new daemon empties the scratch folder, so an archive that outlasted the old one may lack files.
    check_awaited(daemon)?;
    draft.publish().context(|| format!("create {}", job.location.display()))
}

/// The daemon sends nothing more, so a socket that can be read has been closed.
fn check_awaited(daemon: &OwnedFd) -> io::Result<()> {
    match rustix::net::recv(daemon, &mut [0; 1], rustix::net::RecvFlags::DONTWAIT) {
        Err(rustix::io::Errno::AGAIN) => Ok(()),
        _ => Err(io::Error::other("nobody waits for the checkpoint")),
    }
}
