//! Replaces all the files of a volume at one stroke.
//!
//! ```text
//! name   -> ..data/name
//! ..data -> ..2026_01_02_03_04_05.123456789
//! ```
//!
//! A new set goes into a new folder, and a rename moves `..data`. Programs watch for exactly that rename.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle_base::tree;

pub(super) const PATH_LIMIT: usize = 4096;
const CURRENT: &str = "..data";
const NEXT: &str = "..data_tmp";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Content {
    pub bytes: Vec<u8>,
    pub mode: u32,
    pub user: Option<u32>,
}

/// Files by their paths in the volume.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Files(BTreeMap<PathBuf, Content>);

impl Files {
    pub fn add(&mut self, path: &str, content: Content) -> Result<()> {
        ensure!(path.len() <= PATH_LIMIT, "invalid path {path:.40}...: it is longer than {PATH_LIMIT} bytes");
        let parts = || Path::new(path).components().filter(|part| *part != Component::CurDir);
        let clean: PathBuf = parts().collect();
        ensure!(
            parts().all(|part| matches!(part, Component::Normal(_))) && !clean.to_string_lossy().starts_with(".."),
            "invalid path {path:?}: it must be relative, and neither start with nor contain '..'"
        );
        ensure!(parts().next().is_some(), "invalid path {path:?}: it names no file");
        self.0.insert(clean, content);
        Ok(())
    }

    fn folders(&self) -> BTreeSet<&Path> {
        self.0.keys().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect()
    }

    fn are_in(&self, folder: &Path, group: Option<u32>) -> bool {
        let same = |(path, content): (&PathBuf, &Content)| {
            let path = folder.join(path);
            path.metadata().is_ok_and(|found| found.mode() & 0o777 == file_mode(content, group))
                && fs::read(path).is_ok_and(|bytes| bytes == content.bytes)
        };
        let count = (self.0.len() + self.folders().len()) as u64;
        self.0.iter().all(same) && tree::measure(folder).is_ok_and(|found| found.inodes == count)
    }

    fn create_in(&self, folder: &Path, group: Option<u32>) -> Result<()> {
        for inner in self.folders() {
            let inner = folder.join(inner);
            fs::create_dir(&inner)?;
            chown(&inner, None, group)?;
            fs::set_permissions(&inner, Permissions::from_mode(if group.is_some() { 0o2755 } else { 0o755 }))?;
        }
        for (path, content) in &self.0 {
            let create = || {
                let mut file = File::create_new(folder.join(path))?;
                file.write_all(&content.bytes)?;
                fchown(&file, content.user, group)?;
                file.set_permissions(Permissions::from_mode(file_mode(content, group)))
            };
            create().with_context(|| format!("write {path:?}"))?;
        }
        Ok(())
    }
}

fn file_mode(content: &Content, group: Option<u32>) -> u32 {
    content.mode & 0o777 | if group.is_some() { 0o440 } else { 0 }
}

/// Whether a whole set of files has been written to the volume.
pub(super) fn is_filled(volume: &Path) -> bool {
    volume.join(CURRENT).exists()
}

/// Makes the volume hold `files`. Nothing is written if it does already, and a write that was cut short is finished.
pub(super) fn write(volume: &Path, files: &Files, group: Option<u32>) -> Result<()> {
    let names: BTreeSet<OsString> = files.0.keys().filter_map(|path| Some(path.iter().next()?.to_owned())).collect();
    let current = match fs::read_link(volume.join(CURRENT)) {
        Ok(current) if files.are_in(&volume.join(&current), group) => {
            link(volume, &names)?;
            current
        }
        before => {
            let now = jiff::Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S");
            let next = PathBuf::from(format!("..{now}.{}", fastrand::u32(..)));
            if let Err(error) = files.create_in(&volume.join(&next), group) {
                tree::remove_tree(&volume.join(&next))?;
                return Err(error);
            }
            // A first `..data` stands for a finished volume. Later on, no link may dangle while a pod looks.
            if before.is_err() {
                link(volume, &names)?;
            }
            tree::remove_tree(&volume.join(NEXT))?;
            symlink(&next, volume.join(NEXT))?;
            fs::rename(volume.join(NEXT), volume.join(CURRENT))?;
            link(volume, &names)?;
            next
        }
    };
    for entry in fs::read_dir(volume)? {
        let entry = entry?;
        let name = entry.file_name();
        // Anything else is the mount point of a volume nested in this one.
        let is_ours = entry.file_type()?.is_symlink() || name.as_encoded_bytes().starts_with(b"..");
        if is_ours && name != CURRENT && name != current && !names.contains(&name) {
            tree::remove_tree(&entry.path())?;
        }
    }
    Ok(())
}

fn link(volume: &Path, names: &BTreeSet<OsString>) -> io::Result<()> {
    for name in names {
        match symlink(Path::new(CURRENT).join(name), volume.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content(text: &str) -> Content {
        Content { bytes: text.into(), mode: 0o640, user: None }
    }

    #[test]
    fn paths_cannot_leave_the_volume_or_pose_as_its_links() {
        for path in ["", ".", "/etc/passwd", "../a", "a/../../b", "..data", "./..data/a"] {
            assert!(Files::default().add(path, content("")).is_err(), "{path}");
        }
        for path in ["a..b", "a/..b", "./a//b", ".hidden"] {
            Files::default().add(path, content("")).unwrap();
        }
    }

    #[test]
    fn any_sequence_of_sets_leaves_exactly_the_last_and_swaps_only_on_change() {
        let volume = tempfile::tempdir().unwrap();
        let volume = volume.path();
        let mut random = fastrand::Rng::with_seed(3);
        let mut last = None;
        let mut last_folder = PathBuf::new();
        for _ in 0..200 {
            let mut files = Files::default();
            for path in [["a", "a/b/c"][random.usize(..2)], "d"] {
                if random.bool() {
                    files.add(path, content(["1", "2"][random.usize(..2)])).unwrap();
                }
            }
            // What a crash in the middle of an earlier write leaves.
            fs::create_dir(volume.join("..half")).unwrap();
            symlink("..half", volume.join(NEXT)).unwrap();
            write(volume, &files, None).unwrap();
            for (path, content) in &files.0 {
                assert_eq!(fs::read(volume.join(path)).unwrap(), content.bytes);
            }
            assert_eq!(fs::read_dir(volume).unwrap().count(), files.0.len() + 2);
            let folder = fs::read_link(volume.join(CURRENT)).unwrap();
            assert_eq!(folder == last_folder, last.as_ref() == Some(&files));
            last = Some(files);
            last_folder = folder;
        }
    }
}
