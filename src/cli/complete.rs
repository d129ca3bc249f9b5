//! The names that a shell offers: it runs `coracle __complete WORD…`, whose last word is the one being typed.

use std::collections::{BTreeMap, BTreeSet};

use clap::Command;
use coracle_apps::Kind;
use serde_json::Value;

use super::local::apps::targets::{Target, Targets};
use super::local::{self, items, text};
use super::{images, print};

pub const COMMAND: &str = "__complete";

/// What stands before the word that is being typed.
#[derive(Debug, Default, PartialEq)]
struct Context {
    /// Such as `["images", "remove"]`.
    commands: Vec<String>,
    positionals: Vec<String>,
    /// By their long names.
    flags: BTreeMap<String, String>,
    /// The flag whose value it is.
    open_flag: Option<String>,
}

/// Prints nothing where the shell's own script knows better, or the node cannot be asked.
pub async fn run(line: Command, words: Vec<String>) {
    let (mut words, is_split) = rejoined(words);
    let typed = words.pop().unwrap_or_default();
    let Some(context) = Context::of(&line, words).filter(|_| !typed.starts_with('-')) else { return };
    // A shell that splits at a colon replaces only what follows it.
    let kept = typed.rfind(':').filter(|_| is_split).map_or(0, |colon| colon + 1);
    let names = BTreeSet::from_iter(context.names(&typed).await.unwrap_or_default());
    for name in names.iter().filter(|name| name.starts_with(&typed)) {
        let _ = print(format_args!("{}\n", &name[kept..]));
    }
}

/// bash makes words of their own of `:` and `=`. Also tells whether the last word had a colon taken out.
fn rejoined(words: Vec<String>) -> (Vec<String>, bool) {
    let mut joined: Vec<String> = Vec::new();
    let mut is_split = false;
    let count = words.len();
    for (at, word) in words.into_iter().enumerate() {
        match joined.last_mut() {
            Some(last) if word == ":" || last.ends_with(':') => {
                *last += &word;
                is_split = true;
            }
            _ if word == "=" => joined.extend((at + 1 == count).then(String::new)),
            _ => {
                joined.push(word);
                is_split = false;
            }
        }
    }
    (joined, is_split)
}

impl Context {
    /// None after `--`.
    fn of(mut command: &Command, words: Vec<String>) -> Option<Self> {
        let mut context = Self::default();
        for word in words {
            if let Some(flag) = context.open_flag.take() {
                context.flags.insert(flag, word);
            } else if word == "--" {
                return None;
            } else if let Some((flag, value)) = word.strip_prefix("--").and_then(|rest| rest.split_once('=')) {
                context.flags.insert(flag.to_owned(), value.to_owned());
            } else if let Some(name) = word.strip_prefix('-') {
                let is_it = |flag: &&clap::Arg| match name.strip_prefix('-') {
                    Some(long) => flag.get_long() == Some(long),
                    None => flag.get_short().is_some_and(|short| name == short.to_string()),
                };
                let flag = command.get_arguments().find(is_it).filter(|flag| flag.get_action().takes_values());
                context.open_flag = flag.and_then(|flag| flag.get_long()).map(str::to_owned);
            } else if let Some(inner) = command.find_subcommand(&word) {
                context.commands.push(inner.get_name().to_owned());
                command = inner;
            } else {
                context.positionals.push(word);
            }
        }
        Some(context)
    }

    async fn names(&self, typed: &str) -> Option<Vec<String>> {
        let commands: Vec<_> = self.commands.iter().map(String::as_str).collect();
        let first = self.positionals.first();
        let pods = async || local::pods(self.flags.get("namespace").map(String::as_str)).await.unwrap_or_default();
        let field = |pods: Vec<Value>, key: &str| pods.iter().map(|pod| text(&pod["metadata"][key]).into()).collect();
        Some(match (self.open_flag.as_deref(), &commands[..]) {
            (Some("namespace"), _) => [field(pods().await, "namespace"), self.objects("ns", "").await].concat(),
            (Some("container" | "target"), _) => {
                let pod = local::PodName { pod: first?.clone(), namespace: self.flags.get("namespace").cloned() };
                let pod = pod.find(local::Matching::Start).await.ok()?;
                let containers =
                    ["containers", "initContainers"].into_iter().flat_map(|list| items(&pod["spec"][list]));
                containers.map(|container| text(&container["name"]).into()).collect()
            }
            (Some("image"), _) | (None, ["images", "remove" | "export" | "inspect" | "tag" | "pull"]) => image_names()?,
            (None, ["cp"]) if !typed.is_empty() && !typed.contains([':', '/', '.']) => {
                Vec::into_iter(field(pods().await, "name")).map(|name: String| name + ":").collect()
            }
            (Some("for"), _) => self.kind_or_object(typed, "/").await,
            (None, ["describe" | "logs" | "exec" | "port-forward" | "debug"]) if first.is_none() => {
                let mut names: Vec<String> = field(pods().await, "name");
                names.retain(|name| name.starts_with(typed));
                if names.is_empty() { self.kind_or_object(typed, "/").await } else { names }
            }
            (None, ["get" | "delete" | "scale" | "describe"] | ["rollout", _]) => match first {
                Some(kind) if !kind.contains('/') => self.objects(kind, "").await,
                _ if commands == ["get"] => {
                    [self.kind_or_object(typed, "").await, vec!["all".into(), "events".into()]].concat()
                }
                _ => self.kind_or_object(typed, "/").await,
            },
            _ => return None,
        })
    }

    async fn kind_or_object(&self, typed: &str, after_kind: &str) -> Vec<String> {
        match typed.split_once('/') {
            Some((kind, _)) => self.objects(kind, &format!("{kind}/")).await,
            None => {
                let kinds = Kind::all().filter(|kind| *kind == Kind::Namespace || !kind.is_only_accepted());
                kinds.map(|kind| format!("{}{after_kind}", kind.plural())).collect()
            }
        }
    }

    async fn objects(&self, kind: &str, prefix: &str) -> Vec<String> {
        let Some(kind) = Kind::typed(kind) else { return Vec::new() };
        let nearby = Targets { words: Vec::new(), namespace: self.flags.get("namespace").cloned(), selector: None };
        let objects = nearby.list(&Target { kind, name: None }, false).await.unwrap_or_default();
        objects.iter().map(|object| format!("{prefix}{}", text(&object["metadata"]["name"]))).collect()
    }
}

/// As people write them, which is without what Docker Hub's names imply, and in full.
fn image_names() -> Option<Vec<String>> {
    let tags: Vec<_> = images::open_store().ok()?.list().iter().flat_map(|image| image.tags.clone()).collect();
    let short = |tag: &String| Some(tag.strip_prefix("docker.io/")?.trim_start_matches("library/").to_owned());
    Some(tags.iter().filter_map(short).chain(tags.iter().cloned()).collect())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Line;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(str::to_owned).collect()
    }

    #[test]
    fn a_flags_value_is_not_taken_for_a_name() {
        let context = Context::of(&Line::command(), words("logs -n shop -f web -c")).unwrap();
        assert_eq!((context.positionals, context.open_flag.as_deref()), (words("web"), Some("container")));
        assert_eq!(context.flags["namespace"], "shop");
        assert_eq!(Context::of(&Line::command(), words("exec web --")), None);
        assert_eq!(Context::of(&Line::command(), words("get --namespace=shop")).unwrap().flags["namespace"], "shop");
    }

    #[test]
    fn any_line_that_bash_splits_at_its_colons_is_put_together_as_it_was() {
        let mut random = fastrand::Rng::with_seed(17);
        for _ in 0..2000 {
            let mut word = || (0..random.usize(1..4)).filter_map(|_| random.choice(["web", "5000/é", "-n"])).collect();
            let parts: [Vec<&str>; 3] = [word(), word(), word()];
            let split = parts.iter().flat_map(|parts| words(&parts.join(" : "))).collect();
            assert_eq!(rejoined(split), (parts.iter().map(|parts| parts.join(":")).collect(), parts[2].len() > 1));
        }
    }

    #[test]
    fn the_words_that_bash_has_split_are_whole_again() {
        assert_eq!(rejoined(words("rm localhost : 5000/web : 1")), (words("rm localhost:5000/web:1"), true));
        assert_eq!(rejoined(words("logs --namespace =")), (words("logs --namespace "), false));
    }
}
