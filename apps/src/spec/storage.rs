//! PersistentVolumeClaim and PersistentVolume.

use std::path::{Component, PathBuf};

use coracle_base::quantity::Amount;
use coracle_kubelet::sources::manifest::Rules;
use coracle_net::model::{Labels, Selector};
use serde_json::Value;

use super::{labels_of, selector_of};
use crate::json::{items, text};
use crate::key::{Key, Kind};

const SOURCES: [&str; 5] = ["hostPath", "local", "nfs", "csi", "flexVolume"];

/// What a claim asks for, and what a volume offers.
#[derive(Debug)]
pub struct Terms {
    pub class: Option<String>,
    pub size: Amount,
    access_modes: Vec<String>,
    is_block: bool,
}

#[derive(Debug)]
pub struct Claim {
    terms: Terms,
    volume_name: Option<String>,
    selector: Option<Selector>,
}

#[derive(Debug)]
pub struct Volume {
    pub terms: Terms,
    labels: Labels,
    reserved_for: Option<Key>,
    /// Its folder or device on this box.
    pub path: Option<PathBuf>,
}

impl Terms {
    fn read(spec: &Value, size: &Value, at: &str, size_field: &str, rules: &mut Rules) -> Option<Self> {
        let access_modes: Vec<_> = items(&spec["accessModes"]).iter().map(|mode| text(mode).to_owned()).collect();
        let known = ["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"];
        access_modes.iter().for_each(|mode| rules.one_of(Some(mode), &known, at, "accessModes"));
        rules.require(!access_modes.is_empty(), at, "accessModes", "must list a mode, such as ReadWriteOnce");
        rules.one_of(spec["volumeMode"].as_str(), &["Filesystem", "Block"], at, "volumeMode");
        let size = Amount::parse(&size.as_str().map_or_else(|| size.to_string(), str::to_owned)).ok();
        rules.require(size.is_some(), at, size_field, "must be a size, such as 1Gi");
        let class = spec["storageClassName"].as_str().map(str::to_owned);
        Some(Self { class, size: size?, access_modes, is_block: spec["volumeMode"] == "Block" })
    }
}

impl Claim {
    pub(super) fn read(spec: Value, at: &str, rules: &mut Rules) -> Option<Self> {
        let has_source = !spec["dataSource"].is_null() || !spec["dataSourceRef"].is_null();
        rules.require(!has_source, at, "dataSource", "is not implemented; copy the data into the claim's folder");
        let selector = spec.get("selector").map(selector_of).transpose();
        let selector = selector.map_err(|fault| rules.require(false, at, "selector", &fault.to_string())).ok()?;
        let terms =
            Terms::read(&spec, &spec["resources"]["requests"]["storage"], at, "resources.requests.storage", rules)?;
        let volume_name = spec["volumeName"].as_str().filter(|name| !name.is_empty()).map(str::to_owned);
        Some(Self { terms, volume_name, selector })
    }

    pub fn is_for_one_pod(&self) -> bool {
        self.terms.access_modes.iter().any(|mode| mode == "ReadWriteOncePod")
    }

    pub fn names_a_class(&self) -> bool {
        self.terms.class.is_some()
    }

    /// Whether a new folder will do, if no PersistentVolume fits.
    pub fn takes_a_folder(&self) -> bool {
        let Self { terms, volume_name, selector } = self;
        volume_name.is_none() && selector.is_none() && !terms.is_block && terms.class.as_deref() != Some("")
    }

    pub fn accepts(&self, own_key: &Key, name: &str, volume: &Volume) -> bool {
        if let Some(claim) = &volume.reserved_for {
            return claim == own_key && self.volume_name.as_ref().is_none_or(|wanted| wanted == name);
        }
        if let Some(wanted) = &self.volume_name {
            return wanted == name;
        }
        let asked = &self.terms;
        let offered = &volume.terms;
        asked.class.as_deref().unwrap_or_default() == offered.class.as_deref().unwrap_or_default()
            && asked.size <= offered.size
            && asked.is_block == offered.is_block
            && asked.access_modes.iter().all(|mode| offered.access_modes.contains(mode))
            && self.selector.as_ref().is_none_or(|selector| selector.matches(&volume.labels))
    }
}

impl Volume {
    pub(super) fn read(object: &Value, rules: &mut Rules) -> Option<Self> {
        let spec = &object["spec"];
        let sources = SOURCES.iter().filter(|source| spec[source].is_object()).count();
        rules.require(sources == 1, "spec", "", &format!("must have one of {}", SOURCES.join(", ")));
        let source = ["hostPath", "local"].into_iter().find(|source| spec[source].is_object());
        let path = source.map(|source| PathBuf::from(text(&spec[source]["path"])));
        let is_plain = |path: &PathBuf| path.is_absolute() && path.components().all(|it| it != Component::ParentDir);
        let field = format!("{}.path", source.unwrap_or_default());
        rules.require(path.iter().all(is_plain), "spec", &field, "must be an absolute path without '..'");
        let claim = &spec["claimRef"];
        let namespace = claim["namespace"].as_str().unwrap_or("default");
        Some(Self {
            terms: Terms::read(spec, &spec["capacity"]["storage"], "spec", "capacity.storage", rules)?,
            labels: labels_of(&object["metadata"]["labels"]),
            reserved_for: claim["name"].as_str().map(|name| Key::new(Kind::PersistentVolumeClaim, namespace, name)),
            path,
        })
    }
}
