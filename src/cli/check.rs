//! `coracle check`: reads files as the node would.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use coracle_apps::Kind;
use coracle_apps::spec::check_in_folder;
use coracle_base::yaml;
use coracle_kubelet::config::{self, Config, Flags};
use coracle_kubelet::sources::Source;
use coracle_kubelet::sources::applications::Checker;
use coracle_kubelet::sources::manifest::Reader;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// Manifests, a KubeletConfiguration, registries.yaml or coracle's config.yaml; - is standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Read manifests as a node with an API server does, whose static pods may not use ConfigMaps and Secrets
    #[arg(long)]
    in_cluster: bool,
}

/// Results go to standard output as JSON; faults and warnings go to standard error.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let reader = Reader { node: Config::load(&Flags::default())?.0.node_name, standalone: !arguments.in_cluster };
    let mut code = ExitCode::SUCCESS;
    let mut has_effect = false;
    let mut has_pods = false;
    let mut has_ignored = false;
    for path in &arguments.files {
        let mut warnings = Vec::new();
        let copy = (path == Path::new("-") || !path.is_file()).then(|| copy_of(path)).transpose();
        let read_as = copy.iter().flatten().next().map_or_else(|| path.clone(), |copy| copy.path().into());
        let outcome = copy.and_then(|_copy| check(&read_as, &reader, &mut warnings));
        let named = |text: &str| {
            let name = path.to_string_lossy();
            let text = text.replace(&*read_as.to_string_lossy(), &path.to_string_lossy());
            if name != "-" && text.contains(&*name) {
                text
            } else {
                format!("{name}: {}", text.trim_start_matches("-: "))
            }
        };
        warnings.iter().for_each(|warning| say!("warning: {}", named(warning)));
        match outcome {
            Ok(results) => {
                let kind = |result: &Value| Kind::named(result["kind"].as_str()?);
                has_effect |= results.iter().any(|result| !kind(result).is_some_and(Kind::is_only_accepted));
                has_pods |= results.iter().filter_map(kind).any(Kind::is_workload);
                has_ignored |= warnings.iter().any(|warning| warning.contains("kind: "));
                results.iter().try_for_each(|result| super::print(format_args!("{result:#}\n")))?
            }
            Err(error) => {
                format!("{error:#}").lines().for_each(|fault| say!("error: {}", named(fault)));
                code = ExitCode::FAILURE;
            }
        }
    }
    // A file of accounts and roles is in order beside the files of their application.
    ensure!(
        has_effect || code != ExitCode::SUCCESS,
        "nothing would run: there are only comments, accounts, roles or the like"
    );
    ensure!(has_pods || !has_ignored || code != ExitCode::SUCCESS, "nothing would run: no workload is left");
    Ok(code)
}

/// A pipe can be read only once, and a file is read first to learn its kind.
fn copy_of(path: &Path) -> Result<NamedTempFile> {
    let bytes = yaml::read(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
    let mut copy = NamedTempFile::new()?;
    copy.write_all(&bytes)?;
    Ok(copy)
}

fn check(path: &Path, reader: &Reader, warnings: &mut Vec<String>) -> Result<Vec<Value>> {
    let bytes = yaml::read(path)?;
    let first = yaml::documents(&bytes)?.into_iter().next().unwrap_or_default();
    let has = |keys: &[&str]| keys.iter().any(|key| first.get(key).is_some());
    if first["kind"] == "KubeletConfiguration" {
        let (result, said) = config::check(path)?;
        *warnings = said;
        return Ok(vec![result]);
    }
    if has(&["mirrors", "configs"]) {
        *warnings = coracle_images::check_registries(path)?;
        return Ok(vec![json!({"registries": "valid"})]);
    }
    // An empty file is an empty configuration of ours, and of nothing else.
    let is_ours = ["config.yaml", "registries.yaml"].iter().any(|name| path.ends_with(name));
    if first.is_null() && is_ours && !path.starts_with("/var/lib/kubelet") {
        return Ok(vec![json!({})]);
    }
    if first.is_object() && !has(&["kind", "apiVersion", "metadata", "spec"]) {
        let (_, said) = Settings::read(path)?;
        *warnings = said;
        return Ok(vec![first]);
    }
    let reading = reader.read_with(&bytes, Source::File, reader.standalone.then_some(check_in_folder as Checker));
    *warnings = reading.warnings.iter().map(ToString::to_string).collect();
    ensure!(
        reading.faults.is_empty(),
        "{}",
        reading.faults.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
    );
    let mut objects = reading.objects;
    // A Secret's values are not for the screen.
    for secret in objects.iter_mut().filter(|object| object["kind"] == "Secret") {
        *secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": secret["metadata"]});
    }
    objects.extend(reading.contents.pods.iter().map(|pod| json!(pod)));
    Ok(objects)
}
