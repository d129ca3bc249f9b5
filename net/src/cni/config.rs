//! Reads the network's configuration from its folder. All calls block.

use std::io::Read;
use std::path::{Path, PathBuf};

use coracle_base::yaml::{self, Dialect, Node};
use serde::Deserialize;
use serde_json::Value;

use super::chain::{Chain, Plugin, Version};
use crate::error::Error;

const MAX_FILE_BYTES: u64 = 1 << 20;

type Fault = Box<dyn std::error::Error + Send + Sync>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Document {
    name: String,
    cni_version: String,
    cni_versions: Vec<String>,
    plugins: Option<Vec<Plugin>>,
    #[serde(rename = "disableGC")]
    disable_gc: Value,
    load_only_inlined_plugins: Value,
}

/// The first configuration file of `folder`, by name. If it is broken, no other takes its place.
pub fn find(folder: &Path) -> Result<Chain, Error> {
    let file = files(folder, &["conf", "conflist", "json"]).into_iter().next();
    let file = file.ok_or_else(|| Error::NoConfiguration(folder.into()))?;
    read_network(&file).map_err(|cause| Error::Configuration { file, cause: cause.to_string() })
}

fn files(folder: &Path, endings: &[&str]) -> Vec<PathBuf> {
    let wanted = |path: &PathBuf| {
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        path.extension().is_some_and(|end| endings.iter().any(|ending| end == *ending)) && !hidden && path.is_file()
    };
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(wanted).collect();
    files.sort();
    files
}

fn read(file: &Path) -> Result<Node, Fault> {
    let mut bytes = Vec::new();
    if std::fs::File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than {MAX_FILE_BYTES} bytes").into());
    }
    Ok(yaml::parse_json(&bytes)?)
}

fn plugin(document: Node) -> Result<Plugin, Fault> {
    Ok(document.decode(Dialect::GoJson)?.value)
}

fn read_network(file: &Path) -> Result<Chain, Fault> {
    let written = read(file)?;
    let document: Document = written.clone().decode(Dialect::GoJson)?.value;
    let name = document.name;
    // The name is also that of folders, here and in plugins.
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
    if !name.starts_with(|letter: char| letter.is_ascii_alphanumeric()) || !name.chars().all(is_plain) {
        return Err("it needs a \"name\" of letters, digits, '_', '.' and '-'".into());
    }
    let whole_file = plugin(written)?;
    let is_list = document.plugins.is_some() || whole_file.program().is_empty();
    let mut plugins = document.plugins.unwrap_or_default();
    if !is_list {
        plugins.push(whole_file);
    } else if !is_true(&document.load_only_inlined_plugins) {
        for file in files(&file.with_file_name(&name), &["conf"]) {
            plugins.push(read(&file).and_then(plugin).map_err(|cause| format!("{}: {cause}", file.display()))?);
        }
    }
    if plugins.is_empty() || plugins.iter().any(|plugin| plugin.program().is_empty() || plugin.program().contains('/'))
    {
        return Err("each plugin needs a \"type\", the name of its program".into());
    }
    let versions = versions(&document.cni_version, &document.cni_versions)?;
    Ok(Chain::new(name, versions, plugins, !is_true(&document.disable_gc)))
}

/// The versions that the file offers and this node speaks, oldest first.
fn versions(single: &str, several: &[String]) -> Result<Vec<Version>, Fault> {
    let mut offered = Vec::new();
    for text in several.iter().map(String::as_str).chain([single]).filter(|text| !text.is_empty()) {
        offered.push(Version::try_from(text.to_owned())?);
    }
    offered.sort();
    offered.dedup();
    // A lone version is for the plugins to refuse.
    if offered.len() > 1 {
        offered.retain(|version| *version <= Version::NEWEST);
        if offered.is_empty() {
            return Err(format!("cniVersions: this node speaks none after {}", Version::NEWEST).into());
        }
    }
    Ok(offered)
}

/// CNI's own library also takes the word in quotes.
fn is_true(value: &Value) -> bool {
    *value == true || value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("true"))
}
