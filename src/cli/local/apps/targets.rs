//! The objects that a command's words name: `deployment/web`, `deployment web api` or `pods,services`.

use anyhow::{Context, Result, ensure};
use coracle_apps::api::Request;
use coracle_apps::spec::{labels_of, parse_selector};
use coracle_apps::{Key, Kind};
use serde_json::Value;

use super::ask;
use crate::cli::local::client::{self, text};

/// What `all` stands for, in kubectl's order.
const ALL: [Kind; 8] = [
    Kind::Pod,
    Kind::Service,
    Kind::DaemonSet,
    Kind::Deployment,
    Kind::ReplicaSet,
    Kind::StatefulSet,
    Kind::CronJob,
    Kind::Job,
];

#[derive(clap::Args)]
pub struct Targets {
    /// A kind and any names, such as `deployment front`, or several of the form deployment/front
    #[arg(value_name = "KIND[/NAME]")]
    pub words: Vec<String>,
    /// The namespace, if not `default`
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Only the objects with these labels, such as app=front,tier!=test
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
}

pub struct Target {
    pub kind: Kind,
    pub name: Option<String>,
}

pub fn kind_of(word: &str) -> Result<Kind> {
    let known = || Kind::all().map(Kind::plural).collect::<Vec<_>>().join(", ");
    Kind::typed(word).with_context(|| format!("a box keeps no kind {word:?}, only {}", known()))
}

impl Targets {
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    pub fn parse(&self) -> Result<Vec<Target>> {
        let (first, names) = self.words.split_first().context("name a kind or an object, as in deployment/front")?;
        if first.contains('/') {
            let target = |word: &String| {
                let (kind, name) =
                    word.split_once('/').with_context(|| format!("{word:?} is not of the form kind/name"))?;
                Ok(Target { kind: kind_of(kind)?, name: Some(name.to_owned()) })
            };
            return self.words.iter().map(target).collect();
        }
        let mut targets = Vec::new();
        for word in first.split(',') {
            for kind in if word == "all" { ALL.to_vec() } else { vec![kind_of(word)?] } {
                targets.extend(names.iter().map(|name| Target { kind, name: Some(name.clone()) }));
                targets.extend(names.is_empty().then_some(Target { kind, name: None }));
            }
        }
        Ok(targets)
    }

    /// In the order of namespace and name.
    pub async fn list(&self, target: &Target, all_namespaces: bool) -> Result<Vec<Value>> {
        let selector = parse_selector(self.selector.as_deref().unwrap_or_default())?;
        let namespace = Some(self.namespace().to_owned()).filter(|_| !all_namespaces);
        let mut objects = match target.kind {
            Kind::Pod => pods(namespace.as_deref(), target.name.as_deref()).await?,
            kind => ask(&Request::Get { kind, namespace, name: target.name.clone() }).await?,
        };
        objects.retain(|object| selector.matches(&labels_of(&object["metadata"]["labels"])));
        objects.sort_by_cached_key(client::title);
        Ok(objects)
    }

    /// A kind with no name stands for its objects only with a selector, or with `whole_kinds`.
    pub async fn keys(&self, whole_kinds: bool) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for target in self.parse()? {
            let key = |name: &str| Key::new(target.kind, self.namespace(), name);
            if let Some(name) = &target.name {
                ensure!(self.selector.is_none(), "give names or a selector, not both");
                keys.push(key(name));
                continue;
            }
            ensure!(whole_kinds || self.selector.is_some(), "say which {}: give a name or -l", target.kind.plural());
            // A Deployment's ReplicaSets are only a view of it.
            let is_real = |it: &&Value| target.kind != Kind::ReplicaSet || it["metadata"]["ownerReferences"].is_null();
            let objects = self.list(&target, false).await?;
            keys.extend(objects.iter().filter(is_real).map(|object| key(text(&object["metadata"]["name"]))));
        }
        Ok(keys)
    }
}

/// With those that are still stopping. A static pod answers to its name with or without the node's.
async fn pods(namespace: Option<&str>, name: Option<&str>) -> Result<Vec<Value>> {
    let mut pods = client::items(&client::get("/pods?removed=true").await?["items"]).to_vec();
    pods.retain(|pod| {
        let own = text(&pod["metadata"]["name"]);
        let is_meant = |name: &str| own == name || own == format!("{name}-{}", text(&pod["spec"]["nodeName"]));
        !own.is_empty() && name.is_none_or(is_meant) && namespace.is_none_or(|it| pod["metadata"]["namespace"] == it)
    });
    // Of a pod and its successor, the one that is still stopping has the name.
    pods.sort_by_cached_key(|pod| (client::title(pod), pod["metadata"]["deletionTimestamp"].is_null()));
    pods.dedup_by_key(|pod| client::title(pod));
    for pod in &mut pods {
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
    }
    Ok(pods)
}
