//! Sandboxes or containers by id, and the names that they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use coracle_base::id::{PodUid, SandboxId};
use coracle_proto::Status;

use crate::folders::FolderId;
use crate::locked;

/// What an item is looked up by at every step of a pod.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Pod(PodUid),
    Sandbox(SandboxId),
}

/// A sandbox or a container.
pub trait Item: Send + Sync + 'static {
    type Id: FolderId;
    const NOUN: &str;

    fn id(&self) -> &Self::Id;
    fn owners(&self) -> impl Iterator<Item = Owner>;
}

pub struct Table<T: Item> {
    by_id: Mutex<BTreeMap<T::Id, Arc<T>>>,
    by_owner: Mutex<BTreeMap<Owner, BTreeSet<T::Id>>>,
    /// The id that holds each name, from before its creation begins.
    names: Mutex<BTreeMap<String, T::Id>>,
}

impl<T: Item> Default for Table<T> {
    fn default() -> Self {
        Self { by_id: Mutex::default(), by_owner: Mutex::default(), names: Mutex::default() }
    }
}

impl<T: Item> Table<T> {
    /// Keeps a request that is sent again from making a second one.
    pub fn reserve(&self, name: String, id: &T::Id) -> Result<(), Status> {
        let mut names = locked(&self.names);
        if let Some(holder) = names.get(&name).map(|holder| &**holder) {
            return Err(Status::already_exists(format!("the {} name {name:?} is reserved for {holder}", T::NOUN)));
        }
        names.insert(name, id.clone());
        Ok(())
    }

    pub fn insert(&self, item: Arc<T>) {
        for owner in item.owners() {
            locked(&self.by_owner).entry(owner).or_default().insert(item.id().clone());
        }
        locked(&self.by_id).insert(item.id().clone(), item);
    }

    /// Frees the name too, and tells whether the id was listed.
    pub fn remove(&self, id: &T::Id) -> bool {
        locked(&self.names).retain(|_, holder| holder != id);
        let Some(item) = locked(&self.by_id).remove(id) else { return false };
        let mut by_owner = locked(&self.by_owner);
        for owner in item.owners() {
            if by_owner.get_mut(&owner).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
                by_owner.remove(&owner);
            }
        }
        true
    }

    /// Finds an id, or a start of one that no other shares.
    pub fn find(&self, id: &str) -> Result<Option<Arc<T>>, Status> {
        let by_id = locked(&self.by_id);
        let from = T::Id::from(id.to_owned());
        let mut matches = by_id.range(from..).take_while(|(whole, _)| !id.is_empty() && whole.starts_with(id));
        match (matches.next(), matches.next()) {
            (Some(_), Some(_)) => {
                Err(Status::invalid_argument(format!("more than one {} starts with {id:?}", T::NOUN)))
            }
            (only, _) => Ok(only.map(|(_, item)| item.clone())),
        }
    }

    pub fn get(&self, id: &str) -> Result<Arc<T>, Status> {
        self.find(id)?.ok_or_else(|| Status::not_found(format!("{} {id:?} not found", T::NOUN)))
    }

    pub fn of(&self, owner: &Owner) -> Vec<Arc<T>> {
        let by_owner = locked(&self.by_owner);
        let by_id = locked(&self.by_id);
        by_owner.get(owner).into_iter().flatten().filter_map(|id| by_id.get(id).cloned()).collect()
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

    struct Fake(SandboxId, PodUid);

    impl Item for Fake {
        type Id = SandboxId;
        const NOUN: &str = "sandbox";

        fn id(&self) -> &SandboxId {
            &self.0
        }

        fn owners(&self) -> impl Iterator<Item = Owner> {
            [Owner::Pod(self.1.clone())].into_iter()
        }
    }

    fn table(owners: &[(&str, &str)]) -> Table<Fake> {
        let table = Table::default();
        owners.iter().for_each(|&(id, owner)| table.insert(Arc::new(Fake(id.into(), owner.into()))));
        table
    }

    #[test]
    fn a_short_id_must_be_unambiguous() {
        let table = table(&[("abc", "one"), ("abd", "two")]);
        assert_eq!(&*table.get("abd").unwrap().1, "two");
        assert!(table.find("ab").is_err());
        assert!(table.find("").unwrap().is_none());
        table.remove(&"abd".into());
        assert_eq!(&*table.get("a").unwrap().1, "one");
    }

    #[test]
    fn an_owner_has_its_own_until_they_are_removed() {
        let table = table(&[("a", "pod"), ("b", "pod-2"), ("c", "pod")]);
        let count = |pod: &str| table.of(&Owner::Pod(pod.into())).len();
        assert_eq!(["po", "pod", "pod-2"].map(count), [0, 2, 1]);
        table.remove(&"a".into());
        table.remove(&"b".into());
        assert_eq!((count("pod"), locked(&table.by_owner).len()), (1, 1));
    }
}
