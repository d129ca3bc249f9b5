//! The flags of the node's last start, from which `coracle doctor`, `reset` and `images` learn how it is set up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_base::state_file;
use serde::{Deserialize, Serialize};

use super::Flags;
use super::table::FIELDS;

const FILE: &str = "/var/lib/coracle/last-flags.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Start {
    /// What relative paths start from.
    folder: PathBuf,
    flags: BTreeMap<String, Vec<String>>,
}

impl Flags {
    pub fn remember(&self) {
        let given = FIELDS.iter().filter_map(|field| Some((field.flag.to_owned(), self.uses(field.flag)?.to_vec())));
        let start = Start { folder: std::env::current_dir().unwrap_or_else(|_| "/".into()), flags: given.collect() };
        if let Err(cause) = state_file::save(Path::new(FILE), VERSION, &start) {
            tracing::warn!("`coracle doctor` and `coracle reset` will have to be given this node's flags: {cause}");
        }
    }

    /// The `--root-dir` of the last start, if it had one.
    pub fn recall_root_dir() -> Option<PathBuf> {
        let start = state_file::load::<Start>(Path::new(FILE), VERSION)?;
        Some(start.folder.join(start.flags.get("root-dir")?.last()?))
    }

    /// The flags of the last start, if there was one. This process moves to the working folder of that start.
    pub fn recall() -> Result<Option<Self>> {
        let Some(mut start) = state_file::load::<Start>(Path::new(FILE), VERSION) else { return Ok(None) };
        std::env::set_current_dir(&start.folder)
            .or_else(|_| std::env::set_current_dir("/"))
            .context("cannot enter the root folder")?;
        Ok(Some(FIELDS.iter().filter_map(|field| Some((field.flag, start.flags.remove(field.flag)?))).collect()))
    }
}
