//! Sandboxes or containers by id, and the names that they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use coracle_proto::Status;

use crate::locked;

/// Has owners by which it is looked up at every step of a pod: the pod's UID, or a sandbox's id.
pub trait Owned {
    fn owners(&self) -> impl Iterator<Item = &String>;
}

pub struct Table<T> {
    noun: &'static str,
    by_id: Mutex<BTreeMap<String, Arc<T>>>,
    /// Each owner with each of its ids.
    by_owner: Mutex<BTreeSet<(String, String)>>,
    /// The id that holds each name, from before its creation begins.
    names: Mutex<BTreeMap<String, String>>,
}

impl<T: Owned> Table<T> {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, by_id: Mutex::default(), by_owner: Mutex::default(), names: Mutex::default() }
    }

    /// Keeps a request that is sent again from making a second one.
    pub fn reserve(&self, name: String, id: &str) -> Result<(), Status> {
        let mut names = locked(&self.names);
        if let Some(holder) = names.get(&name) {
            return Err(Status::already_exists(format!("the {} name {name:?} is reserved for {holder}", self.noun)));
        }
        names.insert(name, id.into());
        Ok(())
    }

    pub fn insert(&self, id: &str, item: Arc<T>) {
        locked(&self.by_owner).extend(item.owners().map(|owner| (owner.clone(), id.into())));
        locked(&self.by_id).insert(id.into(), item);
    }

    /// Frees the name too, and tells whether the id was listed.
    pub fn remove(&self, id: &str) -> bool {
        locked(&self.names).retain(|_, holder| holder != id);
        let Some(item) = locked(&self.by_id).remove(id) else { return false };
        for owner in item.owners() {
            locked(&self.by_owner).remove(&(owner.clone(), id.into()));
        }
        true
    }

    /// Finds an id, or a start of one that no other shares.
    pub fn find(&self, id: &str) -> Result<Option<Arc<T>>, Status> {
        let by_id = locked(&self.by_id);
        let from = (std::ops::Bound::Included(id), std::ops::Bound::Unbounded);
        let mut matches = by_id.range::<str, _>(from).take_while(|(whole, _)| !id.is_empty() && whole.starts_with(id));
        match (matches.next(), matches.next()) {
            (Some(_), Some(_)) => {
                Err(Status::invalid_argument(format!("more than one {} starts with {id:?}", self.noun)))
            }
            (only, _) => Ok(only.map(|(_, item)| item.clone())),
        }
    }

    pub fn get(&self, id: &str) -> Result<Arc<T>, Status> {
        self.find(id)?.ok_or_else(|| Status::not_found(format!("{} {id:?} not found", self.noun)))
    }

    pub fn of(&self, owner: &str) -> Vec<Arc<T>> {
        let by_owner = locked(&self.by_owner);
        let by_id = locked(&self.by_id);
        let own = by_owner.range((owner.to_owned(), String::new())..).take_while(|(listed, _)| listed == owner);
        own.filter_map(|(_, id)| by_id.get(id).cloned()).collect()
    }

    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        locked(&self.by_id).values().filter(|item| wanted(item)).cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.select(|_| true)
    }

    /// Whether nothing is listed or being made.
    pub fn is_unused(&self) -> bool {
        locked(&self.names).is_empty() && locked(&self.by_id).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Owned for String {
        fn owners(&self) -> impl Iterator<Item = &String> {
            [self].into_iter()
        }
    }

    fn table(owners: &[(&str, &str)]) -> Table<String> {
        let table = Table::new("container");
        owners.iter().for_each(|(id, owner)| table.insert(id, Arc::new(owner.to_string())));
        table
    }

    #[test]
    fn a_short_id_must_be_unambiguous() {
        let table = table(&[("abc", "one"), ("abd", "two")]);
        assert_eq!(*table.get("abd").unwrap(), "two");
        assert!(table.find("ab").is_err());
        assert!(table.find("").unwrap().is_none());
        table.remove("abd");
        assert_eq!(*table.get("a").unwrap(), "one");
    }

    #[test]
    fn an_owner_has_its_own_until_they_are_removed() {
        let table = table(&[("a", "pod"), ("b", "pod-2"), ("c", "pod")]);
        assert_eq!(["po", "pod", "pod-2"].map(|owner| table.of(owner).len()), [0, 2, 1]);
        table.remove("a");
        assert_eq!((table.of("pod").len(), locked(&table.by_owner).len()), (1, 2));
    }
}
