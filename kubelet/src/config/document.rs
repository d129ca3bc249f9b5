//! Reads the configuration file and its drop-ins into one JSON document.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coracle_base::yaml;
use serde_json::{Value, json};

use super::flags::Flags;
use super::table::drop_bad_addresses;
use super::table::{FIELDS, RELATIVE_TO_FILE};

pub const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";
pub const KIND: &str = "KubeletConfiguration";
const MAX_FOLDER_DEPTH: usize = 16;

pub fn get<'a>(document: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(document, |value, key| &value[key])
}

pub fn set(document: &mut Value, path: &str, value: Value) {
    merge(document, path.rsplit('.').fold(value, |value, key| json!({key: value})));
}

/// A JSON merge patch: maps merge, null removes, anything else replaces.
fn merge(target: &mut Value, patch: Value) {
    let Value::Object(patch) = patch else { return *target = patch };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in patch {
        match (target.as_object_mut(), value) {
            (Some(map), Value::Null) => drop(map.remove(&key)),
            (_, value) => merge(&mut target[&key], value),
        }
    }
}

/// What the files named by `flags` say, merged in order.
pub fn read(flags: &Flags, warnings: &mut Vec<String>) -> Result<Value> {
    let mut read = |path: &Path| read_one(path, warnings).with_context(|| path.display().to_string());
    let mut document = match flags.path("config") {
        Some(path) => read(&path)?,
        None => json!({}),
    };
    if let Some(folder) = flags.path("config-dir") {
        // As upstream, a drop-in adds to the default thresholds of a main file that names none.
        if flags.path("config").is_some() && document["evictionHard"].is_null() {
            document["evictionHard"] = default_eviction();
        }
        for path in walk(&folder, 0).with_context(|| format!("drop-in folder {}", folder.display()))? {
            if path.extension().is_some_and(|extension| extension == "conf") && !path.is_dir() {
                merge(&mut document, read(&path)?);
            }
        }
    }
    Ok(document)
}

/// `document` over the defaults of a node that has no cluster.
pub fn with_standalone_defaults(document: &Value, flags: &Flags) -> Value {
    // There is no admission policy to ask for a filter.
    let mut merged = json!({"seccompDefault": true});
    if get(document, "clusterDNS").as_array().is_none_or(Vec::is_empty) && flags.uses("cluster-dns").is_none() {
        // The node serves the names itself.
        set(&mut merged, "clusterDomain", json!("cluster.local"));
    }
    if flags.path("config").is_none() {
        // As in the packaged configuration. With no way to sign in, everyone is refused.
        set(&mut merged, "address", json!("127.0.0.1"));
        set(&mut merged, "authentication.webhook.enabled", json!(false));
        set(&mut merged, "authorization.mode", json!("AlwaysAllow"));
    }
    for field in FIELDS.iter().filter(|field| !field.path.is_empty()) {
        let given = get(document, field.path);
        if !given.is_null() && (given != "" || get(&merged, field.path).is_null()) {
            *field.path.split('.').fold(&mut merged, |section, key| &mut section[key]) = given.clone();
        }
    }
    merged
}

fn default_eviction() -> Value {
    FIELDS.iter().find(|field| field.path == "evictionHard").map(|field| field.default()).unwrap_or_default()
}

/// Everything beneath `folder`, in lexical order.
pub fn walk(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    ensure!(depth <= MAX_FOLDER_DEPTH, "folders are nested more than {MAX_FOLDER_DEPTH} deep");
    let mut found = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        found.push(entry.path());
        if entry.file_type()?.is_dir() {
            found.extend(walk(&entry.path(), depth + 1)?);
        }
    }
    found.sort();
    Ok(found)
}

fn read_one(path: &Path, warnings: &mut Vec<String>) -> Result<Value> {
    let mut documents =
        yaml::parse(&yaml::read(path)?)?.into_iter().map(|node| (node.repeated_keys(), node.into_value()));
    let Some((repeated, mut document)) = documents.find(|(_, document)| document["kind"] == KIND) else {
        bail!("it holds no document with kind: {KIND}");
    };
    ensure!(
        document["apiVersion"] == API_VERSION,
        "apiVersion: expected {API_VERSION}, found {}",
        document["apiVersion"]
    );
    for name in repeated {
        warnings.push(format!("{}: field {name:?} is written more than once, and the last counts", path.display()));
    }
    for name in unknown_fields(&document, "")? {
        warnings.push(format!("{}: unknown field {name:?}", path.display()));
    }
    for field in FIELDS.iter().filter(|field| !field.path.is_empty()) {
        let mut value = get(&document, field.path).clone();
        drop_bad_addresses(field, &mut value);
        let value = &value;
        // A drop-in removes a map's entry with null, so maps are checked after merging.
        if !value.is_null() && value != "" && !value.as_object().is_some_and(|map| map.values().any(Value::is_null)) {
            (field.check)(value).map_err(anyhow::Error::msg).context(field.path)?;
        }
    }
    let folder = std::path::absolute(path)?.with_file_name("");
    for field in RELATIVE_TO_FILE {
        if let Some(relative) = get(&document, field).as_str().filter(|path| !path.is_empty()) {
            let absolute = folder.join(relative);
            set(&mut document, field, json!(absolute.to_string_lossy()));
        }
    }
    Ok(document)
}

fn unknown_fields(value: &Value, prefix: &str) -> Result<Vec<String>> {
    let mut unknown = Vec::new();
    for (key, value) in value.as_object().into_iter().flatten() {
        let path = format!("{prefix}{key}");
        let section = format!("{prefix}{key}.");
        if key.contains('.') || key.is_empty() {
            unknown.push(path);
        } else if FIELDS.iter().any(|field| field.path.starts_with(&section)) {
            ensure!(value.is_object() || value.is_null(), "{path}: expected a map, found {value}");
            unknown.extend(unknown_fields(value, &section)?);
        } else if !FIELDS.iter().any(|field| field.path == path) && path != "apiVersion" && path != "kind" {
            unknown.push(path);
        }
    }
    Ok(unknown)
}
