//! One watch for each object in use, shared by the pods that name it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_base::task;
use coracle_cluster::api;
use coracle_cluster::api::Event;
use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use kube::api::ObjectMeta;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::offline::{self, OfflineCopy};
use super::requests::{Server, path};

/// How long a reader waits for a new watch before it asks by itself, which also brings out the cause of a failure.
const WATCH_HEAD_START: Duration = Duration::from_millis(30);

/// ConfigMap or Secret.
pub(super) trait Kind:
    kube::Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + PartialEq
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl Kind for k8s_openapi::api::core::v1::ConfigMap {}
impl Kind for k8s_openapi::api::core::v1::Secret {}

/// Namespace and name.
type Key = (String, String);

#[derive(PartialEq)]
pub(super) enum Known<K> {
    NotYet,
    As(Option<Arc<K>>),
}

/// The objects of one kind.
pub(super) struct Cache<K> {
    server: Server,
    copy: OfflineCopy,
    contents: Mutex<Contents<K>>,
}

struct Contents<K> {
    in_use: BTreeMap<Key, Weak<Shared<K>>>,
    from_manifests: BTreeMap<Key, Arc<K>>,
    /// They come and go one by one, and hide their namesakes from manifests.
    from_applications: BTreeMap<Key, Arc<K>>,
}

impl<K> Contents<K> {
    fn local(&self, key: &Key) -> Option<Arc<K>> {
        self.from_applications.get(key).or_else(|| self.from_manifests.get(key)).cloned()
    }
}

/// One object, kept current for as long as this value lives.
pub(super) struct Shared<K> {
    slot: Arc<Slot<K>>,
    _watch: Option<AbortOnDropHandle<()>>,
}

struct Slot<K> {
    key: Key,
    known: watch::Sender<Known<K>>,
    server: Server,
    copy: OfflineCopy,
}

impl<K: Kind> Cache<K> {
    pub fn new(server: Server, copy: OfflineCopy) -> Self {
        let contents =
            Contents { in_use: BTreeMap::new(), from_manifests: BTreeMap::new(), from_applications: BTreeMap::new() };
        Self { server, copy, contents: Mutex::new(contents) }
    }

    pub fn share(&self, namespace: &str, name: &str) -> Arc<Shared<K>> {
        let key = (namespace.to_owned(), name.to_owned());
        let mut contents = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shared) = contents.in_use.get(&key).and_then(Weak::upgrade) {
            return shared;
        }
        let known = if self.server.exists() { Known::NotYet } else { Known::As(contents.local(&key)) };
        let server = self.server.clone();
        let copy = self.copy.clone();
        let slot = Arc::new(Slot { key: key.clone(), known: watch::Sender::new(known), server, copy });
        let follow = |client| AbortOnDropHandle::new(task::spawn(slot.clone().follow(client)));
        let shared = Arc::new(Shared { _watch: self.server.client.clone().map(follow), slot });
        contents.in_use.retain(|_, shared| shared.strong_count() > 0);
        contents.in_use.insert(key, Arc::downgrade(&shared));
        shared
    }

    pub fn set_local(&self, objects: Vec<K>) {
        let keyed = objects.into_iter().map(|object| {
            let meta = object.meta();
            let namespace = meta.namespace.clone().unwrap_or_else(|| "default".into());
            ((namespace, meta.name.clone().unwrap_or_default()), without_metadata(object))
        });
        let mut contents = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        contents.from_manifests = keyed.collect();
        for shared in contents.in_use.values().filter_map(Weak::upgrade) {
            shared.slot.set(contents.local(&shared.slot.key));
        }
    }

    pub fn put_local(&self, namespace: &str, name: &str, object: Option<K>) {
        let key = (namespace.to_owned(), name.to_owned());
        let mut contents = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        match object {
            Some(object) => contents.from_applications.insert(key.clone(), without_metadata(object)),
            None => contents.from_applications.remove(&key),
        };
        if let Some(shared) = contents.in_use.get(&key).and_then(Weak::upgrade) {
            shared.slot.set(contents.local(&key));
        }
    }

    /// Puts every object that is known into the offline copy.
    pub fn save_all(&self) {
        let contents = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        contents.in_use.values().filter_map(Weak::upgrade).for_each(|shared| shared.slot.save());
    }
}

/// Managed fields and annotations often outweigh the data, and edits to them concern no pod.
fn without_metadata<K: Kind>(mut object: K) -> Arc<K> {
    let ObjectMeta { name, namespace, uid, .. } = std::mem::take(object.meta_mut());
    *object.meta_mut() = ObjectMeta { name, namespace, uid, ..ObjectMeta::default() };
    Arc::new(object)
}

pub(super) fn file_name<K: Kind>(namespace: &str, name: &str) -> String {
    offline::file_name(&K::plural(&()), &[namespace, name])
}

impl<K: Kind> Slot<K> {
    async fn follow(self: Arc<Self>, client: api::Client) {
        let (namespace, name) = &self.key;
        let mut events = api::watch(kube::Api::<K>::namespaced(client, namespace), &format!("metadata.name={name}"));
        let mut listed = None;
        while let Some(event) = events.next().await {
            let object = match event {
                Event::Init => {
                    listed = None;
                    continue;
                }
                Event::InitApply(object) => {
                    listed = Some(without_metadata(object));
                    continue;
                }
                Event::InitDone => listed.take(),
                Event::Apply(object) => Some(without_metadata(object)),
                Event::Delete(_) => None,
            };
            self.set(object);
            self.save();
        }
    }

    fn set(&self, object: Option<Arc<K>>) {
        let new = Known::As(object);
        self.known.send_if_modified(|known| {
            let differs = *known != new;
            *known = new;
            differs
        });
    }

    /// Takes a value from elsewhere than the watch, unless the watch has spoken meanwhile.
    fn set_first(&self, object: Option<K>) {
        self.known.send_if_modified(|known| {
            let is_first = matches!(known, Known::NotYet);
            if is_first {
                *known = Known::As(object.map(without_metadata));
            }
            is_first
        });
    }

    fn save(&self) {
        if let Known::As(object) = &*self.known.borrow() {
            self.copy.save(|| file_name::<K>(&self.key.0, &self.key.1), object);
        }
    }

    async fn ask(&self) -> Result<()> {
        let (namespace, name) = &self.key;
        let path = path("api/v1", &["namespaces", namespace, &K::plural(&()), name]);
        let request = self.server.get(&path);
        let (object, _) = self.copy.unless_answered(&file_name::<K>(namespace, name), request).await?;
        let text = object.map(|object| object.to_string());
        self.set_first(text.as_deref().map(serde_json::from_str).transpose()?);
        self.save();
        Ok(())
    }
}

impl<K: Kind> Shared<K> {
    /// The object, or `None` if it does not exist.
    pub async fn get(&self) -> Result<Option<Arc<K>>> {
        let mut known = self.subscribe();
        loop {
            if let Known::As(object) = &*known.borrow_and_update() {
                return Ok(object.clone());
            }
            let ask = async {
                tokio::time::sleep(WATCH_HEAD_START).await;
                Box::pin(self.slot.ask()).await
            };
            let (namespace, name) = &self.slot.key;
            tokio::select! {
                _ = known.changed() => {}
                asked = ask => asked.with_context(|| format!("get {} {namespace}/{name}", K::kind(&())))?,
            }
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Known<K>> {
        self.slot.known.subscribe()
    }
}
