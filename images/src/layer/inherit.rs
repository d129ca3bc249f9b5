//! Owner and mode of folders that a layer only implies.
//!
//! A layer with `tmp/x` and no entry for `tmp` must leave `tmp` as the layers below made it, but overlayfs shows
//! the topmost folder. Layers are unpacked on their own, so that they can be shared and unpacked in parallel, and an
//! image that needs it gets one more layer on top that holds only such folders.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Stat};
use rustix::io::Errno;

use super::{Summary, tree};

/// The tar stream of that layer, if `stack` (top first) needs one.
pub fn parents_layer(stack: &[(PathBuf, Summary)]) -> io::Result<Option<Vec<u8>>> {
    let implied: BTreeSet<&String> = stack.iter().flat_map(|(_, summary)| &summary.implied).collect();
    let mut folders = BTreeMap::new();
    for path in implied {
        let Some(Found { shown, declared }) = look_up(stack, path)? else { continue };
        if owner_and_mode(&shown) == owner_and_mode(&declared) {
            continue;
        }
        for ancestor in Path::new(path).ancestors().filter_map(Path::to_str).filter(|path| !path.is_empty()) {
            if folders.contains_key(ancestor) {
                break;
            }
            folders.extend(look_up(stack, ancestor)?.map(|seen| (ancestor, seen.declared)));
        }
    }
    if folders.is_empty() {
        return Ok(None);
    }
    let mut tar = tar::Builder::new(Vec::new());
    for (path, stat) in folders {
        tar.append_data(&mut super::pack::header(&stat, tar::EntryType::Directory), path, io::empty())?;
    }
    tar.into_inner().map(Some)
}

struct Found {
    /// The topmost folder.
    shown: Stat,
    /// The topmost one that had an entry of its own.
    declared: Stat,
}

fn look_up(stack: &[(PathBuf, Summary)], path: &str) -> io::Result<Option<Found>> {
    let mut shown = None;
    for (root, summary) in stack {
        let (found, hides_lower) = find(root, path)?;
        if let Some(stat) = found {
            let shown = *shown.get_or_insert(stat);
            if summary.implied.binary_search_by(|implied| implied.as_str().cmp(path)).is_err() {
                return Ok(Some(Found { shown, declared: stat }));
            }
        }
        if hides_lower {
            break;
        }
    }
    Ok(shown.map(|shown| Found { shown, declared: shown }))
}

/// The folder at `path` in one layer, and whether this layer hides that path of the layers below.
fn find(root: &Path, path: &str) -> io::Result<(Option<Stat>, bool)> {
    let mut folder = OwnedFd::from(File::open(root)?);
    let mut hides_lower = false;
    for part in path.split('/') {
        hides_lower |= tree::is_opaque(folder.as_fd());
        folder = match tree::open_folder(folder.as_fd(), part.as_bytes()) {
            Ok(inner) => inner,
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::NOENT) => return Ok((None, hides_lower)),
                Some(Errno::NOTDIR | Errno::LOOP) => return Ok((None, true)),
                _ => return Err(error),
            },
        };
    }
    Ok((Some(fs::fstat(&folder)?), hides_lower))
}

fn owner_and_mode(stat: &Stat) -> (u32, u32, u32) {
    (stat.st_uid, stat.st_gid, stat.st_mode)
}
