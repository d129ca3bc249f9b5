//! Reads and checks the files, folders and standard input that `-f` names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle_apps::spec::{check_applied, key_of};
use coracle_base::yaml;
use coracle_kubelet::sources::Source;
use coracle_kubelet::sources::manifest::{Reader, Reading};
use serde_json::Value;

use crate::cli::local::escaped;

#[derive(clap::Args)]
pub struct Files {
    /// A manifest, a folder of them, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    pub paths: Vec<PathBuf>,
    /// Also read the folders inside a folder
    #[arg(short = 'R', long)]
    recursive: bool,
}

impl Files {
    /// Prints each warning and fault, and fails if there is a fault. `namespace` is for the objects that name none.
    pub fn read(&self, namespace: Option<&str>) -> Result<Vec<Value>> {
        let mut files = Vec::new();
        self.paths.iter().try_for_each(|path| self.find(path, &mut files))?;
        let reader = Reader { node: String::new(), standalone: true };
        let mut objects = Vec::new();
        let mut is_good = true;
        for file in files {
            let is_piped = file == Path::new("-");
            let read = |bytes: Vec<u8>| reader.read_with(&bytes, Source::Apps, Some(check_applied));
            let bytes = yaml::read(if is_piped { Path::new("/dev/stdin") } else { &file });
            let mut reading = bytes.map_or_else(|error| Reading::failed(&error), read);
            // A chart's files are one whole, so one of them may hold only an Ingress, or nothing.
            if reading.is_useless {
                reading.warnings.append(&mut reading.faults);
            }
            let name = if is_piped { "standard input".into() } else { file.to_string_lossy() };
            reading.warnings.iter().for_each(|it| say!("warning: {}", escaped(&format!("{name}: {it}"))));
            reading.faults.iter().for_each(|it| say!("error: {}", escaped(&format!("{name}: {it}"))));
            is_good &= reading.faults.is_empty();
            objects.append(&mut reading.objects);
        }
        ensure!(is_good, "nothing was changed");
        ensure!(!objects.is_empty(), "the input holds nothing that works on this box");
        for object in &mut objects {
            let Some((key, namespace)) = key_of(object).filter(|key| key.kind.is_namespaced()).zip(namespace) else {
                continue;
            };
            let own = &mut object["metadata"]["namespace"];
            ensure!(
                own.is_null() || *own == "" || *own == namespace,
                "{key} is in the namespace {own}, not {namespace}"
            );
            *own = namespace.into();
        }
        Ok(objects)
    }

    fn find(&self, path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
        if !path.is_dir() {
            files.push(path.to_owned());
            return Ok(());
        }
        let entries = std::fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut entries = entries.with_context(|| format!("cannot list {}", path.display()))?;
        entries.sort_by_key(std::fs::DirEntry::file_name);
        for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
            let path = entry.path();
            let is_manifest =
                path.extension().is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|it| ending == *it));
            if entry.file_type()?.is_dir() && self.recursive {
                self.find(&path, files)?;
            } else if is_manifest && !path.is_dir() {
                files.push(path);
            }
        }
        Ok(())
    }
}
