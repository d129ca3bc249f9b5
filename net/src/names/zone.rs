//! The Services as files, which the daemon writes and the server reads at each question.
//!
//! `services/NAMESPACE/NAME` holds a Service, and the empty `addresses/ADDRESS/NAME.NAMESPACE` leads back to it.
//! So the two processes need no protocol, and either may restart alone.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::service::Service;

#[derive(Clone)]
pub struct Zone {
    services: PathBuf,
    addresses: PathBuf,
}

/// Only such a name becomes part of a path.
fn is_label(name: &str) -> bool {
    (1..=63).contains(&name.len()) && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

fn entries(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

/// Removes a file if it is there, and its folder if that is then empty.
fn remove_with_folder(folder: &Path, name: &str) -> io::Result<()> {
    match fs::remove_file(folder.join(name)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => _ = fs::remove_dir(folder),
    }
    Ok(())
}

impl Zone {
    pub fn new(folder: &Path) -> Self {
        // The version is in the path, because a server of the last release may still be reading.
        Self { services: folder.join("v1/services"), addresses: folder.join("v1/addresses") }
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Service> {
        let path = (is_label(namespace) && is_label(name)).then(|| self.services.join(namespace).join(name))?;
        serde_json::from_str(&fs::read_to_string(path).ok()?).ok()
    }

    pub fn has_namespace(&self, namespace: &str) -> bool {
        is_label(namespace) && self.services.join(namespace).exists()
    }

    /// The Services that have the address, or have a pod that has it.
    pub fn with_address(&self, address: IpAddr) -> Vec<Service> {
        let service = |entry: String| entry.split_once('.').and_then(|(name, namespace)| self.get(namespace, name));
        entries(&self.addresses.join(address.to_string())).filter_map(service).collect()
    }

    pub fn set(&self, service: &Service) -> io::Result<()> {
        let Service { namespace, name, .. } = service;
        if !is_label(namespace) || !is_label(name) {
            return Err(io::Error::other(format!("{namespace:?} and {name:?} are not both DNS labels")));
        }
        let old = self.get(namespace, name);
        if old.as_ref() == Some(service) {
            return Ok(());
        }
        self.index(namespace, name, old.as_ref(), Some(service))?;
        let folder = self.services.join(namespace);
        let draft = folder.join(format!("{name}.new"));
        fs::create_dir_all(&folder)?;
        fs::write(&draft, serde_json::to_vec(service)?)?;
        fs::rename(draft, folder.join(name))
    }

    pub fn remove(&self, namespace: &str, name: &str) -> io::Result<()> {
        let Some(old) = self.get(namespace, name) else { return Ok(()) };
        self.index(namespace, name, Some(&old), None)?;
        remove_with_folder(&self.services.join(namespace), name)
    }

    pub fn retain(&self, keep: &dyn Fn(&str, &str) -> bool) -> io::Result<()> {
        for namespace in entries(&self.services) {
            for name in entries(&self.services.join(&namespace)).filter(|name| !keep(&namespace, name)) {
                self.remove(&namespace, &name)?;
            }
        }
        Ok(())
    }

    fn index(&self, namespace: &str, name: &str, old: Option<&Service>, new: Option<&Service>) -> io::Result<()> {
        let [old, new] =
            [old, new].map(|it| BTreeSet::<IpAddr>::from_iter(it.into_iter().flat_map(Service::addresses)));
        let entry = format!("{name}.{namespace}");
        for address in old.difference(&new) {
            remove_with_folder(&self.addresses.join(address.to_string()), &entry)?;
        }
        for address in new.difference(&old) {
            let folder = self.addresses.join(address.to_string());
            fs::create_dir_all(&folder)?;
            fs::write(folder.join(&entry), "")?;
        }
        Ok(())
    }
}
