//! The objects of one kind, as far as the network needs them, kept equal to what a watch tells.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use coracle_net::model::Name;
use futures::stream::BoxStream;
use tracing::warn;

use super::object::Object;
use crate::api::{self, Client, Event, Query};
use crate::series;

/// A page is in memory whole, and a pod takes some 10 KiB of it.
const PAGE_SIZE: u32 = 100;

/// An event, or the words with which the server has begun to refuse.
pub type Watch = BoxStream<'static, Result<Event<Object>, String>>;

pub fn watch(client: &Client, path: &str, fields: &str, labels: &'static str) -> Watch {
    api::watch_query(client.clone(), Query { path: path.into(), fields: fields.into(), labels, page_size: PAGE_SIZE })
}

pub type Items<T> = BTreeMap<Name, Arc<T>>;

pub struct Store<T> {
    kind: &'static str,
    pub items: Items<T>,
    /// While a list is under way, the items that it has not named yet.
    unseen: BTreeSet<Name>,
    pub is_listed: bool,
}

/// An item that is no longer what it was.
pub struct Change<T> {
    pub name: Name,
    pub before: Option<Arc<T>>,
}

impl<T: PartialEq> Store<T> {
    pub fn new(kind: &'static str) -> Self {
        Self { kind, items: Items::new(), unseen: BTreeSet::new(), is_listed: false }
    }

    pub fn get(&self, name: &Name) -> Option<Arc<T>> {
        self.items.get(name).cloned()
    }

    /// An object that `read` cannot read is named in the log, and counts as absent.
    pub fn take(&mut self, event: &Event<Object>, read: &dyn Fn(&Object) -> Result<Option<T>>) -> Vec<Change<T>> {
        match event {
            Event::Init => {
                self.unseen = self.items.keys().cloned().collect();
                Vec::new()
            }
            Event::InitDone => {
                self.is_listed = true;
                std::mem::take(&mut self.unseen).into_iter().filter_map(|name| self.set(name, None)).collect()
            }
            Event::Delete(object) => Vec::from_iter(self.set(object.name(), None)),
            Event::InitApply(object) | Event::Apply(object) => {
                let name = object.name();
                self.unseen.remove(&name);
                let item = read(object).unwrap_or_else(|fault| {
                    report(self.kind, &name, "is skipped", &fault);
                    None
                });
                Vec::from_iter(self.set(name, item))
            }
        }
    }

    /// Takes the offline copy for what no list has told yet. The first whole list corrects it.
    pub fn fill_in(&mut self, mut copy: Items<T>) -> Vec<Change<T>> {
        copy.retain(|name, _| !self.is_listed && !self.items.contains_key(name));
        self.unseen.extend(copy.keys().cloned());
        let changes = copy.keys().map(|name| Change { name: name.clone(), before: None }).collect();
        self.items.append(&mut copy);
        changes
    }

    pub fn clear(&mut self) -> Vec<Change<T>> {
        let items = std::mem::replace(self, Self::new(self.kind)).items;
        items.into_iter().map(|(name, before)| Change { name, before: Some(before) }).collect()
    }

    fn set(&mut self, name: Name, item: Option<T>) -> Option<Change<T>> {
        if self.items.get(&name).map(|present| &**present) == item.as_ref() {
            return None;
        }
        let before = match item {
            Some(item) => self.items.insert(name.clone(), Arc::new(item)),
            None => self.items.remove(&name),
        };
        Some(Change { name, before })
    }
}

pub fn report(kind: &'static str, name: &Name, outcome: &str, fault: &anyhow::Error) {
    warn!("{kind} {name} cannot be read, and {outcome}: {fault:#}");
    series::UNREADABLE_OBJECTS.count(&[kind]);
}
