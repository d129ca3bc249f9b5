//! `coracle get`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use coracle_apps::{Key, Kind};
use coracle_base::yaml;
use serde_json::{Value, json};

use super::targets::Targets;
use super::wait::next_change;
use super::{columns, events, json_path, warn_of_refusals};
use crate::cli::local::client::text;
use crate::cli::local::{Table, escaped};
use crate::cli::print;

#[derive(clap::Args)]
#[command(mut_arg("words", |words| words.required(true)))]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// List every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// wide, name, yaml, json or jsonpath=TEMPLATE
    #[arg(short, long, value_name = "FORMAT", value_parser = Output::parse, default_value = "table", hide_default_value = true)]
    output: Output,
    /// Go on, and print each object again when it changes
    #[arg(short, long)]
    watch: bool,
    /// Leave out the table's first line
    #[arg(long)]
    no_headers: bool,
    /// Add a column of labels
    #[arg(long)]
    show_labels: bool,
    /// Do not fail for an object that is not there
    #[arg(long)]
    ignore_not_found: bool,
}

#[derive(Clone, PartialEq)]
pub enum Output {
    Table,
    Wide,
    Name,
    Yaml,
    Json,
    JsonPath(String),
}

impl Output {
    pub fn parse(word: &str) -> Result<Self, &'static str> {
        Ok(match word {
            "table" => Self::Table,
            "wide" => Self::Wide,
            "name" => Self::Name,
            "yaml" => Self::Yaml,
            "json" => Self::Json,
            _ => {
                Self::JsonPath(word.strip_prefix("jsonpath=").ok_or("not wide, name, yaml, json or jsonpath=…")?.into())
            }
        })
    }

    pub fn is_table(&self) -> bool {
        matches!(self, Self::Table | Self::Wide)
    }

    /// As YAML, JSON or a template. In a `stream`, more documents follow.
    pub fn print(&self, object: &Value, stream: bool) -> Result<()> {
        let text = match self {
            Self::JsonPath(template) => json_path::fill(template, object)?,
            Self::Yaml => format!("{}{}", if stream { "---\n" } else { "" }, yaml::to_text(object)),
            _ => format!("{object:#}\n"),
        };
        Ok(print(format_args!("{text}"))?)
    }
}

fn key_of(kind: Kind, object: &Value) -> Key {
    Key::new(kind, text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    if matches!(&arguments.targets.words[..], [word] if ["ev", "event", "events"].contains(&&*word.to_lowercase())) {
        let Arguments {
            targets: Targets { namespace, selector, .. }, all_namespaces, output, watch, no_headers, ..
        } = arguments;
        let types = Vec::new();
        let all =
            events::Arguments { object: None, types, namespace, all_namespaces, selector, output, watch, no_headers };
        return events::run(&all).await.map(|()| ExitCode::SUCCESS);
    }
    let Arguments { targets, all_namespaces, output, .. } = &arguments;
    let wanted = targets.parse()?;
    let has_several_kinds = wanted.iter().any(|target| target.kind != wanted[0].kind);
    let is_single = wanted.len() == 1 && wanted[0].name.is_some();
    let mut shown = BTreeMap::new();
    let mut headed = BTreeSet::new();
    let mut version = 0;
    let mut is_first = true;
    loop {
        let mut found = Vec::new();
        let mut missing = Vec::new();
        for target in &wanted {
            let objects = targets.list(target, *all_namespaces).await?;
            missing
                .extend(target.name.iter().filter(|_| objects.is_empty()).map(|name| Key::new(target.kind, "", name)));
            found.extend(objects.into_iter().map(|object| (key_of(target.kind, &object), object)));
        }
        let before = std::mem::replace(
            &mut shown,
            found.iter().map(|(key, it)| (key.clone(), arguments.gist(key, it))).collect(),
        );
        found.retain(|(key, _)| before.get(key) != shown.get(key));
        match output {
            Output::Table | Output::Wide => arguments.print_tables(&found, has_several_kinds, &mut headed)?,
            Output::Name => {
                found.iter().try_for_each(|(key, _)| print(format_args!("{}\n", escaped(&key.to_string()))))?
            }
            _ if is_single || arguments.watch => {
                found.iter().try_for_each(|(_, object)| output.print(object, arguments.watch))?
            }
            _ => {
                let items: Vec<_> = found.iter().map(|(_, object)| object).collect();
                output.print(&json!({"apiVersion": "v1", "kind": "List", "items": items}), false)?;
            }
        }
        if output.is_table() {
            before.keys().filter(|key| !shown.contains_key(key)).for_each(|key| say!("{key} is gone"));
            found.iter().filter_map(|(_, object)| columns::trouble(object)).for_each(|it| say!("warning: {it}"));
        }
        if std::mem::take(&mut is_first) {
            warn_of_refusals().await;
            missing.retain(|_| !arguments.ignore_not_found);
            missing.iter().for_each(|key| say!("error: {} is not found", escaped(&key.to_string())));
            if !missing.is_empty() {
                return Ok(ExitCode::FAILURE);
            }
        }
        if !arguments.watch {
            if found.is_empty() && output.is_table() && !arguments.ignore_not_found {
                let is_anywhere = *all_namespaces || !wanted[0].kind.is_namespaced();
                let place = if is_anywhere { String::new() } else { format!(" in {} namespace", targets.namespace()) };
                say!("No resources found{place}.");
            }
            return Ok(ExitCode::SUCCESS);
        }
        next_change(&mut version, Duration::from_secs(5)).await;
    }
}

impl Arguments {
    /// What must change for a watched object to be printed again. The mere passing of time does not count.
    fn gist(&self, key: &Key, object: &Value) -> String {
        if !self.watch {
            return String::new();
        }
        if self.output.is_table() {
            let cells = columns::of(key.kind, object, self.output == Output::Wide).into_iter();
            return cells
                .filter(|(heading, _)| !columns::TIMES.contains(heading))
                .map(|(_, cell)| cell + "\n")
                .collect();
        }
        let mut object = object.clone();
        object["metadata"]["deletionTimestamp"] = object["metadata"]["deletionTimestamp"].is_null().into();
        object.to_string()
    }

    /// One table for each kind. `headed` are the kinds whose heading has been printed.
    fn print_tables(&self, found: &[(Key, Value)], has_several_kinds: bool, headed: &mut BTreeSet<Kind>) -> Result<()> {
        for of_kind in found.chunk_by(|(one, _), (other, _)| one.kind == other.kind) {
            let mut table = Table::default();
            for (key, object) in of_kind {
                let mut cells = vec![("NAME", if has_several_kinds { key.to_string() } else { key.name.clone() })];
                if self.all_namespaces && key.kind.is_namespaced() {
                    cells.insert(0, ("NAMESPACE", key.namespace.clone()));
                }
                cells.extend(columns::of(key.kind, object, self.output == Output::Wide));
                cells.extend(self.show_labels.then(|| ("LABELS", columns::pairs(&object["metadata"]["labels"]))));
                if table.is_empty() {
                    table.row(&cells.iter().map(|(heading, _)| *heading).collect::<Vec<_>>());
                }
                table.row(
                    &cells.iter().map(|(_, cell)| if cell.is_empty() { "<none>" } else { cell }).collect::<Vec<_>>(),
                );
            }
            let table = table.to_string();
            let gap = if headed.is_empty() { "" } else { "\n" };
            if headed.insert(of_kind[0].0.kind) && !self.no_headers {
                print(format_args!("{gap}{table}"))?;
            } else {
                print(format_args!("{}", table.split_once('\n').unwrap_or_default().1))?;
            }
        }
        Ok(())
    }
}
