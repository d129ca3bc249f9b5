//! Sandboxes or containers by id, and the names that they hold.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use coracle_proto::Status;

use crate::locked;

pub struct Table<T> {
    noun: &'static str,
    by_id: Mutex<BTreeMap<String, Arc<T>>>,
    /// The id that holds each name, from before its creation begins.
    names: Mutex<BTreeMap<String, String>>,
}

impl<T> Table<T> {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, by_id: Mutex::default(), names: Mutex::default() }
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
        locked(&self.by_id).insert(id.into(), item);
    }

    /// Frees the name too, and tells whether the id was listed.
    pub fn remove(&self, id: &str) -> bool {
        locked(&self.names).retain(|_, holder| holder != id);
        locked(&self.by_id).remove(id).is_some()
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

    #[test]
    fn a_short_id_must_be_unambiguous() {
        let table = Table::new("container");
        table.insert("abc", Arc::new(1));
        table.insert("abd", Arc::new(2));
        assert_eq!(*table.get("abd").unwrap(), 2);
        assert!(table.find("ab").is_err());
        assert!(table.find("").unwrap().is_none());
        table.remove("abd");
        assert_eq!(*table.get("a").unwrap(), 1);
    }
}
