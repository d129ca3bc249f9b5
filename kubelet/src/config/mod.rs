//! The kubelet's flags and KubeletConfiguration.
//!
//! `table` lists every setting once. Defaults lie under `--config`, then the drop-ins of `--config-dir`, then flags.

mod changes;
mod document;
pub mod duration;
mod flags;
mod gates;
mod numa;
mod ranges;
mod reload;
mod remembered;
mod resolve;
mod schema;
mod table;
#[cfg(test)]
mod tests;
mod validate;
mod value;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use changes::Changes;
pub use flags::Flags;
pub use reload::watch;
pub use table::Config;
pub use validate::check_host;
pub use value::{
    AuthorizationMode, CgroupDriver, CpuManagerPolicy, LogFormat, MemoryManagerPolicy, ShutdownPeriod, SwapBehavior,
    Threshold, TopologyPolicy, TopologyScope, VerificationPolicy, parse_bool,
};

/// The Kubernetes release whose kubelet this node stands in for.
pub const KUBELET_VERSION: &str = concat!("v1.34.3+coracle.", env!("CARGO_PKG_VERSION"));

/// The current configuration, which changes on a reload.
pub type Live = tokio::sync::watch::Receiver<Arc<Config>>;

impl Default for Config {
    fn default() -> Self {
        let values = table::FIELDS.iter().map(schema::Field::default).collect();
        Self::from_values(values).expect("each default has its setting's type")
    }
}

impl Config {
    /// Reads the files that `flags` name, once. Returns warnings too.
    pub fn load(flags: &Flags) -> Result<(Self, Vec<String>)> {
        let mut warnings = Vec::new();
        let document = document::read(flags, &mut warnings)?;
        Ok((resolve::resolve(&document, flags, &mut warnings)?, warnings))
    }

    /// A `Live` that never changes.
    pub fn fixed(self) -> Live {
        let (sender, live) = tokio::sync::watch::channel(Arc::new(self));
        // Readers wait for changes, and a closed channel would wake them without end.
        std::mem::forget(sender);
        live
    }

    /// A field as it was given, for what its type does not show: a sign, or a setting that has no effect.
    fn given(&self, path: &str) -> &Value {
        let mut fields = table::FIELDS.iter().zip(&self.values);
        fields.find(|(field, _)| field.path == path).map_or(&Value::Null, |(_, value)| value)
    }

    pub fn gate(&self, name: &str) -> bool {
        gates::enabled(&self.feature_gates, name)
    }

    /// The percentage of a class's memory requests that the classes below it are kept from.
    pub fn qos_reserved_memory(&self) -> Option<i64> {
        self.qos_reserved.get("memory").filter(|_| self.gate("QOSReserved")).and_then(|text| ranges::percentage(text))
    }

    /// The runtime and image sockets, if the configuration names a runtime other than the built-in one.
    pub fn external_runtime(&self) -> Option<(PathBuf, PathBuf)> {
        let socket = |endpoint: &str| PathBuf::from(endpoint.strip_prefix("unix://").unwrap_or(endpoint));
        let runtime = socket(&self.container_runtime_endpoint);
        let images = self.image_service_endpoint.as_deref().map_or_else(|| runtime.clone(), socket);
        (!runtime.ends_with("run/coracle/cri.sock")).then_some((runtime, images))
    }

    /// As a KubeletConfiguration, for `/configz` and `coracle check`. Header values may be secrets, and are hidden.
    pub fn to_json(&self) -> Value {
        let mut document = json!({"apiVersion": document::API_VERSION, "kind": document::KIND});
        for (field, value) in table::FIELDS.iter().zip(&self.values).filter(|(field, _)| !field.path.is_empty()) {
            document::set(&mut document, field.path, value.clone());
        }
        for name in self.static_pod_url_header.keys() {
            document["staticPodURLHeader"][name] = json!(["<masked>"]);
        }
        document
    }

    /// A line for each flag, with the value that is in force. Those of headers are hidden.
    pub fn to_flags(&self) -> String {
        let line = |(field, value): (&schema::Field, &Value)| match value {
            _ if field.path == "staticPodURLHeader" => format!("{}: <masked>\n", field.flag),
            Value::String(text) => format!("{}: {}\n", field.flag, text.escape_debug()),
            other => format!("{}: {other}\n", field.flag),
        };
        let flags = table::FIELDS.iter().zip(&self.values).filter(|(field, _)| !field.flag.is_empty());
        flags.map(line).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The fields in which two configurations differ.
    pub fn differences(&self, other: &Self) -> impl Iterator<Item = &'static schema::Field> {
        let pairs = table::FIELDS.iter().zip(self.values.iter().zip(&other.values));
        pairs.filter(|(_, (ours, theirs))| ours != theirs).map(|(field, _)| field)
    }
}

/// Reads a KubeletConfiguration as the node would. Returns the result and its warnings.
pub fn check(path: &Path) -> Result<(Value, Vec<String>)> {
    let flags = Flags::default().with("config", path.to_string_lossy());
    let mut warnings = Vec::new();
    let document = document::read(&flags, &mut warnings)?;
    let config = resolve::resolve(&document, &flags, &mut warnings).with_context(|| path.display().to_string())?;
    Ok((config.to_json(), warnings))
}

/// Reads the kernel's list format, such as `0-3,8`.
pub fn cpu_list(text: &str) -> Option<BTreeSet<u16>> {
    let mut cpus = BTreeSet::new();
    for range in text.split(',').map(str::trim).filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = first.parse::<u16>().ok()?..=last.parse().ok()?;
        cpus.extend((!range.is_empty()).then_some(range)?);
    }
    Some(cpus)
}
