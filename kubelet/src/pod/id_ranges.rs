//! The host's user and group ids that stand behind the pods' user namespaces.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use coracle_base::state_file;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const FILE: &str = "id-range.json";
/// The host keeps the ids below this.
const FIRST: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdRange {
    pub first: u32,
    pub length: u32,
}

/// A pod's range, which is its own until its folder in `pods` is removed. Blocks.
pub fn claim(pods: &Path, uid: &str, length: u32) -> anyhow::Result<IdRange> {
    static CHOOSING: Mutex<()> = Mutex::new(());
    let _guard = CHOOSING.lock().unwrap_or_else(PoisonError::into_inner);
    let file = pods.join(uid).join(FILE);
    if let Some(range) = state_file::load(&file, FORMAT) {
        return Ok(range);
    }
    let folders = std::fs::read_dir(pods).with_context(|| format!("cannot list {}", pods.display()))?.flatten();
    let mut taken: Vec<IdRange> = folders.filter_map(|pod| state_file::load(&pod.path().join(FILE), FORMAT)).collect();
    taken.sort_by_key(|range| range.first);
    let (mut first, end) = pool(&std::fs::read_to_string("/etc/subuid").unwrap_or_default());
    for range in taken {
        if u64::from(range.first) < first + u64::from(length) {
            first = first.max(u64::from(range.first) + u64::from(range.length));
        }
    }
    anyhow::ensure!(first + u64::from(length) <= end, "no range of {length} user ids is free for a user namespace");
    let range = IdRange { first: first as u32, length };
    state_file::save(&file, FORMAT, &range)?;
    Ok(range)
}

/// What /etc/subuid gives the user `kubelet`, or else all above the host's own.
fn pool(subuid: &str) -> (u64, u64) {
    let given = subuid.lines().find_map(|line| {
        let (first, count) = line.trim().strip_prefix("kubelet:")?.split_once(':')?;
        let first = u64::from(first.parse::<u32>().ok()?);
        Some((first, first + u64::from(count.parse::<u32>().ok()?)))
    });
    let (first, end) = given.unwrap_or((0, u64::MAX));
    (first.max(FIRST.into()), end.min(u32::MAX.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_keeps_its_range_and_a_freed_one_is_used_again() {
        let pods = tempfile::tempdir().unwrap();
        let first = |uid| claim(pods.path(), uid, FIRST).unwrap().first;
        let base = first("a");
        assert_eq!([first("b"), first("c"), first("a")], [base + FIRST, base + 2 * FIRST, base]);
        coracle_base::tree::remove_tree(&pods.path().join("b")).unwrap();
        assert_eq!([first("d"), first("e")], [base + FIRST, base + 3 * FIRST]);
        assert_eq!(pool("other:1:2\nkubelet:131072:65536\n"), (131_072, 196_608));
    }
}
