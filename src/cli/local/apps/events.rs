//! `coracle events`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use coracle_apps::Kind;
use coracle_cluster::events::{self, Event, Subject};
use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::get::Output;
use super::targets::{Target, Targets, kind_of};
use crate::cli::local::client;
use crate::cli::local::table::age;
use crate::cli::local::{Table, escaped};
use crate::cli::print;

/// Of the first five columns. A watch prints its rows one by one, and they are to line up all the same.
const WATCH_WIDTHS: [usize; 5] = [9, 9, 7, 16, 30];

#[derive(clap::Args)]
pub struct Arguments {
    /// Only those about this object, such as pod/web or deployment/front
    #[arg(long = "for", value_name = "KIND/NAME")]
    pub object: Option<String>,
    /// Only those of these types
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = ["Normal", "Warning"])]
    pub types: Vec<String>,
    /// The namespace, if not `default`
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// List every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only those about objects with these labels, such as app=front
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
    /// name, yaml, json or jsonpath=TEMPLATE
    #[arg(short, long, value_name = "FORMAT", value_parser = Output::parse, default_value = "table", hide_default_value = true)]
    pub output: Output,
    /// Go on, and print each new event
    #[arg(short, long)]
    pub watch: bool,
    /// Leave out the table's first line
    #[arg(long)]
    pub no_headers: bool,
}

/// The node's events, oldest first. An empty line divides the past from what a watch adds.
struct Feed {
    body: hyper::body::Incoming,
    unread: Vec<u8>,
}

impl Feed {
    async fn open(watch: bool) -> Result<(Self, Vec<Event>)> {
        let body = client::send(http::Request::get(format!("/events?watch={watch}"))).await?.into_body();
        let mut feed = Self { body, unread: Vec::new() };
        let mut past = Vec::new();
        while let Some(event) = feed.next().await? {
            past.push(event);
        }
        Ok((feed, past))
    }

    async fn next(&mut self) -> Result<Option<Event>> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                return Ok((end > 0).then(|| serde_json::from_str(&String::from_utf8_lossy(&line))).transpose()?);
            }
            let frame = self.body.frame().await.and_then(Result::ok).context("the node has stopped")?;
            self.unread.extend(frame.into_data().unwrap_or_default());
        }
    }
}

/// Those that the node remembers.
pub async fn recent() -> Result<Vec<Event>> {
    Ok(Feed::open(false).await?.1)
}

/// Which events a command line asks for.
struct Filter<'a> {
    arguments: &'a Arguments,
    /// Of `--for`: the kind's name, and the object's.
    object: Option<(&'static str, &'a str)>,
    /// By UID: whether `--for` and the selector mean that object.
    verdicts: HashMap<String, bool>,
}

impl<'a> Filter<'a> {
    fn new(arguments: &'a Arguments) -> Result<Self> {
        coracle_apps::spec::parse_selector(arguments.selector.as_deref().unwrap_or_default())?;
        let object = arguments.object.as_deref().map(|word| {
            let (kind, name) =
                word.split_once('/').with_context(|| format!("{word:?} is not of the form kind/name"))?;
            let is_node = ["no", "node", "nodes"].contains(&&*kind.to_lowercase());
            anyhow::Ok((if is_node { "Node" } else { kind_of(kind)?.name() }, name))
        });
        Ok(Self { arguments, object: object.transpose()?, verdicts: HashMap::new() })
    }

    async fn admits(&mut self, event: &Event) -> bool {
        let Arguments { types, namespace, all_namespaces, .. } = self.arguments;
        let subject = &event.subject;
        let is_of_type = types.is_empty() || types.iter().any(|wanted| wanted.eq_ignore_ascii_case(type_of(event)));
        if !is_of_type || !(*all_namespaces || namespace_of(subject) == namespace.as_deref().unwrap_or("default")) {
            return false;
        }
        if !self.verdicts.contains_key(&subject.uid) {
            let verdict = self.is_meant(subject).await;
            self.verdicts.insert(subject.uid.clone(), verdict);
        }
        self.verdicts[&subject.uid]
    }

    async fn is_meant(&self, subject: &Subject) -> bool {
        let selector = &self.arguments.selector;
        let own = (subject.kind.as_str(), subject.name.as_str());
        let (kind, name) = self.object.unwrap_or(own);
        if (kind, name) == own && selector.is_none() {
            return true;
        }
        // The node knows the labels, and the full name of a manifest's pod.
        let Some(kind) = Kind::named(kind).filter(|_| subject.name.starts_with(name)) else { return false };
        let nearby =
            Targets { words: Vec::new(), namespace: Some(subject.namespace.clone()), selector: selector.clone() };
        let found = nearby.list(&Target { kind, name: Some(name.to_owned()) }, false).await;
        found.is_ok_and(|objects| objects.iter().any(|object| object["metadata"]["uid"] == *subject.uid))
    }
}

pub async fn run(arguments: &Arguments) -> Result<()> {
    let mut filter = Filter::new(arguments)?;
    let (mut feed, past) = Feed::open(arguments.watch).await?;
    let mut shown = Vec::new();
    for event in past {
        shown.extend(filter.admits(&event).await.then_some(event));
    }
    if !arguments.watch && !arguments.output.is_table() && arguments.output != Output::Name {
        let items: Vec<_> = shown.iter().map(object).collect();
        return arguments.output.print(&json!({"apiVersion": "v1", "kind": "EventList", "items": items}), false);
    }
    if !arguments.watch && shown.is_empty() {
        let namespace = arguments.namespace.as_deref().unwrap_or("default");
        let place = if arguments.all_namespaces { String::new() } else { format!(" in {namespace} namespace") };
        say!("No events found{place}.");
        return Ok(());
    }
    arguments.print(&shown, !arguments.no_headers)?;
    while arguments.watch
        && let Some(event) = feed.next().await?
    {
        if filter.admits(&event).await {
            arguments.print(&[event], false)?;
        }
    }
    Ok(())
}

impl Arguments {
    fn print(&self, events: &[Event], with_heading: bool) -> Result<()> {
        if self.output == Output::Name {
            return Ok(events.iter().try_for_each(|it| print(format_args!("event/{}\n", escaped(&name_of(it)))))?);
        }
        if !self.output.is_table() {
            return events.iter().try_for_each(|event| self.output.print(&object(event), true));
        }
        let skipped = usize::from(!self.all_namespaces);
        let mut table = Table::with_widths(if self.watch { &WATCH_WIDTHS[skipped..] } else { &[] });
        if with_heading {
            table.row(&["NAMESPACE", "LAST SEEN", "TYPE", "REASON", "OBJECT", "MESSAGE"][skipped..]);
        }
        for event @ Event { subject, reason, message, .. } in events {
            let about = format!("{}/{}", subject.kind, subject.name);
            table.row(
                &[namespace_of(subject), &last_seen(event, ""), type_of(event), reason, &about, message][skipped..],
            );
        }
        Ok(print(format_args!("{table}"))?)
    }
}

/// Such as `5s (x12)`, with `unit` after the time.
pub fn last_seen(event: &Event, unit: &str) -> String {
    let repeats = if event.count > 1 { format!(" (x{})", event.count) } else { String::new() };
    format!("{}{unit}{repeats}", age(&json!(event.at)))
}

pub fn type_of(event: &Event) -> &'static str {
    match event.kind {
        events::Kind::Normal => "Normal",
        events::Kind::Warning => "Warning",
    }
}

/// As in a cluster, the node's own are in `default`.
fn namespace_of(subject: &Subject) -> &str {
    if subject.namespace.is_empty() { "default" } else { &subject.namespace }
}

fn name_of(event: &Event) -> String {
    format!("{}.{:x}", event.subject.name, event.at.as_nanosecond())
}

/// As an API server would hold it.
fn object(event: &Event) -> Value {
    let at = event.at.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name_of(event), "namespace": namespace_of(&event.subject), "creationTimestamp": at},
        "involvedObject": event.subject,
        "type": type_of(event),
        "reason": event.reason,
        "message": event.message,
        "count": event.count,
        "lastTimestamp": at,
    })
}
