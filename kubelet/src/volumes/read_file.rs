//! Reads a file that a pod has written into one of its volumes, and that may so be a link, a pipe or of any size.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::mount;
use super::pod::{Location, PodVolumes};

const SIZE_LIMIT: u64 = 1 << 20;

impl PodVolumes {
    /// None if the file is missing, as it is in a volume that no container mounts.
    pub async fn read_text(&self, volume: &str, path: &str) -> Result<Option<String>> {
        let location = self.0.ready().get(volume).map(|ready| ready.location.clone());
        let Some(location) = location else { return Ok(None) };
        let Location::Path(folder) = location else { bail!("the volume is not a folder") };
        let path = path.to_owned();
        self.0.context.blocking(move || read(&folder, &path)).await
    }
}

fn read(folder: &Path, path: &str) -> Result<Option<String>> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let top = rustix::fs::open(folder, flags, Mode::empty())?;
    let found = match rustix::fs::openat2(top, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
        Err(Errno::NOENT) => return Ok(None),
        found => found?,
    };
    ensure!(FileType::from_raw_mode(rustix::fs::fstat(&found)?.st_mode).is_file(), "it is not a plain file");
    let mut text = String::new();
    File::open(mount::path_of(std::os::fd::AsFd::as_fd(&found)))?.take(SIZE_LIMIT + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= SIZE_LIMIT, "it is larger than the limit of 1 MiB");
    Ok(Some(text))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_leads_out_and_no_pipe_or_large_file_holds_the_node_up() {
        let root = tempfile::tempdir().unwrap();
        let volume = root.path().join("volume");
        fs::create_dir(&volume).unwrap();
        fs::write(root.path().join("secret"), "host").unwrap();
        fs::write(volume.join("plain"), "pod").unwrap();
        symlink("plain", volume.join("inside")).unwrap();
        symlink("../secret", volume.join("up")).unwrap();
        symlink(root.path().join("secret"), volume.join("absolute")).unwrap();
        let found = ["inside", "up", "absolute", "../secret"].map(|path| read(&volume, path).unwrap());
        assert_eq!(found, [Some("pod".into()), None, None, None]);

        rustix::fs::mkfifoat(rustix::fs::CWD, volume.join("pipe"), Mode::RWXU).unwrap();
        File::create(volume.join("large")).unwrap().set_len(1 << 30).unwrap();
        let faults = ["pipe", "large"].map(|path| read(&volume, path).unwrap_err().to_string());
        assert_eq!(faults, ["it is not a plain file", "it is larger than the limit of 1 MiB"]);
    }
}
