//! The API objects that pods name: ConfigMaps, Secrets, service account tokens, trust bundles and their own certificates.
//!
//! [`Objects`] is the node's store, and [`PodObjects`] one pod's hold on it. An object is watched while a pod holds it.

mod certificates;
mod offline;
mod references;
mod requests;
mod shared;
mod tokens;
mod trust_bundles;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::Result;
use coracle_cluster::api;
use futures::future::{BoxFuture, FutureExt, select_all};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, PodCertificateProjection, Secret};

use self::certificates::{Certificate, Certificates};
use self::offline::OfflineCopy;
use self::references::References;
pub use self::requests::{LocalClaims, Server, path};
use self::shared::{Cache, Kind, Shared};
pub use self::tokens::Token;
use self::tokens::Tokens;
use crate::spec::PodExt;

#[derive(Clone)]
pub struct Objects(Arc<Store>);

struct Store {
    server: Server,
    copy: OfflineCopy,
    config_maps: Cache<ConfigMap>,
    secrets: Cache<Secret>,
    holds: Mutex<Vec<Weak<Hold>>>,
}

#[derive(Clone)]
pub struct PodObjects(Arc<Hold>);

struct Hold {
    store: Arc<Store>,
    namespace: String,
    config_maps: Held<ConfigMap>,
    secrets: Held<Secret>,
    tokens: Tokens,
    certificates: Certificates,
}

struct Held<K>(Mutex<BTreeMap<String, Arc<Shared<K>>>>);

impl Objects {
    /// Must be called on a tokio runtime.
    pub fn new(client: Option<api::Client>) -> Self {
        let server = Server::new(client);
        let copy = OfflineCopy::new();
        Self(Arc::new(Store {
            config_maps: Cache::new(server.clone(), copy.clone()),
            secrets: Cache::new(server.clone(), copy.clone()),
            holds: Mutex::default(),
            server,
            copy,
        }))
    }

    pub fn server(&self) -> &Server {
        &self.0.server
    }

    /// Replaces the objects that come from manifests. A node that has an API server does not use them.
    pub fn set_local(&self, config_maps: Vec<ConfigMap>, mut secrets: Vec<Secret>) {
        if self.0.server.exists() {
            return;
        }
        secrets.iter_mut().for_each(merge_string_data);
        self.0.config_maps.set_local(config_maps);
        self.0.secrets.set_local(secrets);
    }

    /// Adds, replaces or removes one ConfigMap of a lone box's applications.
    pub fn put_config_map(&self, namespace: &str, name: &str, map: Option<ConfigMap>) {
        self.0.config_maps.put_local(namespace, name, map);
    }

    pub fn put_secret(&self, namespace: &str, name: &str, mut secret: Option<Secret>) {
        secret.iter_mut().for_each(merge_string_data);
        self.0.secrets.put_local(namespace, name, secret);
    }

    /// Keeps the offline copy in `folder`, or removes it from there.
    pub fn keep_offline(&self, folder: &Path, wanted: bool) {
        if self.0.copy.keep(folder, wanted && self.0.server.exists()) {
            self.0.config_maps.save_all();
            self.0.secrets.save_all();
            let holds = self.0.holds.lock().unwrap_or_else(PoisonError::into_inner);
            holds.iter().filter_map(Weak::upgrade).for_each(|hold| hold.tokens.save_all());
        }
    }

    /// Removes from the offline copy what none of these pods names.
    pub fn retain_offline(&self, pods: impl FnOnce() -> Vec<Arc<Pod>>) {
        self.0.copy.retain(|| {
            let mut names = BTreeSet::new();
            for pod in pods() {
                let namespace = pod.namespace();
                let References { config_maps, secrets } = References::of(&pod);
                names.extend(config_maps.iter().map(|name| shared::file_name::<ConfigMap>(namespace, name)));
                names.extend(secrets.iter().map(|name| shared::file_name::<Secret>(namespace, name)));
                names.extend(pod.metadata.uid.as_deref().map(tokens::file_prefix));
            }
            names
        });
    }

    /// Starts to fetch all that the pod names. An object that it names later is added when it is first read.
    pub fn for_pod(&self, pod: &Pod) -> PodObjects {
        let store = &self.0;
        let namespace = pod.namespace();
        let named = References::of(pod);
        let hold = Arc::new(Hold {
            store: store.clone(),
            namespace: namespace.to_owned(),
            config_maps: Held::new(&store.config_maps, namespace, named.config_maps),
            secrets: Held::new(&store.secrets, namespace, named.secrets),
            tokens: Tokens::new(store.server.clone(), store.copy.clone(), namespace, pod),
            certificates: Certificates::default(),
        });
        let mut holds = store.holds.lock().unwrap_or_else(PoisonError::into_inner);
        holds.retain(|hold| hold.strong_count() > 0);
        holds.push(Arc::downgrade(&hold));
        PodObjects(hold)
    }
}

pub fn merge_string_data(secret: &mut Secret) {
    for (key, text) in secret.string_data.take().into_iter().flatten() {
        secret.data.get_or_insert_default().insert(key, k8s_openapi::ByteString(text.into_bytes()));
    }
}

impl<K: Kind> Held<K> {
    fn new(cache: &Cache<K>, namespace: &str, names: BTreeSet<&str>) -> Self {
        Self(Mutex::new(names.into_iter().map(|name| (name.to_owned(), cache.share(namespace, name))).collect()))
    }

    fn hold(&self, cache: &Cache<K>, namespace: &str, name: &str) -> Arc<Shared<K>> {
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        held.entry(name.to_owned()).or_insert_with(|| cache.share(namespace, name)).clone()
    }

    fn changes(&self) -> Vec<BoxFuture<'static, ()>> {
        let held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let change = |shared: &Arc<Shared<K>>| {
            let mut known = shared.subscribe();
            let shared = shared.clone();
            async move {
                let _ = known.changed().await;
                drop(shared);
            }
            .boxed()
        };
        held.values().map(change).collect()
    }
}

impl PodObjects {
    /// The ConfigMap of that name in the pod's namespace, or `None` if there is none.
    pub async fn config_map(&self, name: &str) -> Result<Option<Arc<ConfigMap>>> {
        if name.is_empty() {
            return Ok(None);
        }
        self.0.config_maps.hold(&self.0.store.config_maps, &self.0.namespace, name).get().await
    }

    /// The Secret of that name in the pod's namespace, or `None` if there is none.
    pub async fn secret(&self, name: &str) -> Result<Option<Arc<Secret>>> {
        if name.is_empty() {
            return Ok(None);
        }
        self.0.secrets.hold(&self.0.store.secrets, &self.0.namespace, name).get().await
    }

    /// A token of the pod's service account. An empty audience is the API server's own.
    pub async fn token(&self, audience: &str, seconds: Option<i64>) -> Result<Token> {
        self.0.tokens.get(audience, seconds).await
    }

    /// `id` is `VOLUME/INDEX` of the projected source.
    pub async fn certificate(&self, pod: &Pod, id: &str, source: &PodCertificateProjection) -> Result<Certificate> {
        self.0.certificates.get(&self.0.store.server, pod, id, source).await
    }

    /// Completes when one of the pod's objects changes after this call, even if that is before the first poll.
    pub fn changed(&self) -> BoxFuture<'static, ()> {
        let mut changes = self.0.config_maps.changes();
        changes.extend(self.0.secrets.changes());
        if changes.is_empty() { std::future::pending().boxed() } else { select_all(changes).map(drop).boxed() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[tokio::test]
    async fn a_pod_follows_the_objects_of_manifests() {
        let objects = Objects::new(None);
        let held = objects.for_pod(&Pod::default());
        assert_eq!(held.secret("login").await.unwrap(), None);
        let secret = |namespace| {
            from_value(json!({"metadata": {"name": "login", "namespace": namespace}, "stringData": {"word": "tulip"}}))
        };
        let mut changed = held.changed();
        objects.set_local(vec![], vec![secret("other").unwrap()]);
        assert_eq!((&mut changed).now_or_never(), None);
        objects.set_local(vec![], vec![secret("default").unwrap()]);
        assert_eq!(changed.now_or_never(), Some(()));
        assert_eq!(held.secret("login").await.unwrap().unwrap().data.as_ref().unwrap()["word"].0, b"tulip");
    }
}
