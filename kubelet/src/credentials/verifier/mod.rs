//! `imagePullCredentialsVerificationPolicy`: whether a pod may use an image that is on the node without asking its registry.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_base::{state_file, task};
use coracle_images::Reference;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::{Pod, Secret};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tracing::warn;

use super::login::{Login, Owner};
use super::pull_records::{Grant, PullRecords, id_of, names};
use super::{Keyring, of_secrets};
use crate::config::{Config, VerificationPolicy};
use crate::spec::PodExt;

const FORMAT_VERSION: u32 = 1;

pub struct Verifier {
    policy: VerificationPolicy,
    allowlist: Vec<String>,
    images: Arc<dyn cri::ImageService>,
    timeout: Duration,
    path: PathBuf,
    /// Held until the file is written, so that the file never falls behind an earlier change.
    state: Arc<Mutex<State>>,
}

struct State {
    records: PullRecords,
    saved: PullRecords,
    /// How many pulls rely on each intent. One that was cancelled stays counted, since the runtime may go on with it.
    pulls: HashMap<String, usize>,
}

/// The state, kept from this process's other tasks and from a `coracle run` that shares the file.
struct Locked {
    state: OwnedMutexGuard<State>,
    _folder: Option<File>,
}

impl Deref for Locked {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Verifier {
    /// Fails if a later release wrote the file. It blocks.
    pub fn open(config: &Config, images: Arc<dyn cri::ImageService>, path: PathBuf) -> Result<Self> {
        state_file::check_version(&path)?;
        let records = state_file::load(&path, FORMAT_VERSION).unwrap_or_else(|| {
            let mut empty = PullRecords::default();
            empty.were_lost = path.exists() || path.with_added_extension("damaged").exists();
            empty
        });
        Ok(Self {
            policy: config.image_verification_policy,
            allowlist: config.image_verification_allowlist.clone(),
            images,
            timeout: config.runtime_request_timeout,
            path,
            state: Arc::new(Mutex::new(State { saved: records.clone(), records, pulls: HashMap::new() })),
        })
    }

    /// Takes in what the other process has recorded, unless a full disk has left changes of our own unsaved.
    async fn lock(&self) -> Locked {
        let mut state = self.state.clone().lock_owned().await;
        let path = self.path.clone();
        let read = task::spawn_blocking(move || {
            let folder = File::open(path.with_file_name("")).and_then(|folder| folder.lock().map(|()| folder));
            (folder.ok(), state_file::load::<PullRecords>(&path, FORMAT_VERSION))
        });
        let (folder, stored) = read.await.unwrap_or_default();
        if let Some(stored) = stored.filter(|_| state.records == state.saved) {
            state.saved = stored.clone();
            state.records = stored;
        }
        Locked { state, _folder: folder }
    }

    /// Whether every pod may use `image`, which one has called `name`.
    pub async fn is_open(&self, name: &Reference, image: &cri::Image) -> bool {
        let records = &self.lock().await.records;
        let is_exempt = match self.policy {
            VerificationPolicy::NeverVerify => true,
            VerificationPolicy::NeverVerifyPreloadedImages => records.is_preloaded(image),
            VerificationPolicy::NeverVerifyAllowlistedImages => {
                repositories(name, image).iter().any(|name| self.is_allowlisted(&name.name()))
            }
            VerificationPolicy::AlwaysVerify => false,
        };
        is_exempt || records.grants(image).contains(&Grant::Anyone)
    }

    fn is_allowlisted(&self, name: &str) -> bool {
        self.allowlist
            .iter()
            .any(|entry| entry.strip_suffix('*').map_or(entry == name, |start| name.starts_with(start)))
    }

    /// Whether the pod has a login that has worked for `image` before. No registry and no provider is asked.
    pub async fn has_known_login(
        &self,
        keyring: &Keyring,
        name: &Reference,
        image: &cri::Image,
        pod: &Pod,
        secrets: &[Arc<Secret>],
    ) -> bool {
        let granted = self.lock().await.records.grants(image).to_vec();
        let own = of_secrets(pod, secrets);
        for login in repositories(name, image).iter().flat_map(|name| own.clone().matching(name)) {
            let shown = Grant::of(&login, &id_of(image));
            if granted.iter().any(|grant| grant.has_same_login(&shown)) {
                // This secret too may be rotated while the registry is away.
                let mut state = self.lock().await;
                state.records.grant(image, shown);
                self.save_or_warn(state).await;
                return true;
            }
            if granted.iter().any(|grant| grant.has_same_secret(&shown)) {
                return true;
            }
        }
        let account_name = pod.spec().service_account_name.as_ref().filter(|_| !pod.is_static());
        for grant in &granted {
            if let Grant::ServiceAccount(account) = grant
                && (&*account.namespace, Some(&account.name)) == (pod.namespace(), account_name)
                && keyring.providers.still_exists(account).await
            {
                return true;
            }
        }
        false
    }

    /// Must succeed before a pull with any of `logins` begins, and be followed by [`Self::end_pull`].
    pub async fn begin_pull(&self, name: &Reference, logins: &[Login]) -> Result<()> {
        if !has_own(logins) {
            return Ok(());
        }
        let mut state = self.lock().await;
        self.reconcile(&mut state).await?;
        state.records.intents.insert(name.key());
        *state.pulls.entry(name.key()).or_default() += 1;
        let saved = self.save(state).await.context("cannot note whose image it is");
        if saved.is_err() && self.policy != VerificationPolicy::NeverVerify {
            self.end_pull(name, logins, None).await;
            return saved;
        }
        Ok(())
    }

    /// `pulled` is the image, and the one of `logins` that got it.
    pub async fn end_pull(&self, name: &Reference, logins: &[Login], pulled: Option<(&cri::Image, &Login)>) {
        let mut state = self.lock().await;
        if let Some((image, login)) = pulled {
            // A node whose pods have no logins of their own needs no file.
            let needs_no_record = login.owner == Owner::Node
                && state.records.is_preloaded(image)
                && matches!(
                    self.policy,
                    VerificationPolicy::NeverVerify | VerificationPolicy::NeverVerifyPreloadedImages
                );
            if !needs_no_record {
                state.records.grant(image, Grant::of(login, &id_of(image)));
            }
        }
        if has_own(logins) {
            let others = state.pulls.remove(&name.key()).unwrap_or_default().saturating_sub(1);
            if others > 0 {
                state.pulls.insert(name.key(), others);
            } else if let Err(error) = self.reconcile(&mut state).await {
                warn!("new images of {} stay private: {error:#}", name.name());
            } else {
                state.records.intents.remove(&name.key());
            }
        }
        self.save_or_warn(state).await;
    }

    async fn reconcile(&self, state: &mut State) -> Result<()> {
        let listed =
            tokio::time::timeout(self.timeout, self.images.list_images(cri::ListImagesRequest::default())).await;
        state.records.reconcile(&listed.context("cannot list the images")?.context("cannot list the images")?.images);
        Ok(())
    }

    async fn save(&self, mut state: Locked) -> Result<()> {
        if state.records == state.saved {
            return Ok(());
        }
        let path = self.path.clone();
        let write = move || {
            state_file::save(&path, FORMAT_VERSION, &state.records)?;
            state.saved = state.records.clone();
            Ok(())
        };
        task::spawn_blocking(write).await?
    }

    async fn save_or_warn(&self, state: Locked) {
        if let Err(error) = self.save(state).await {
            warn!("after a restart, a login that has worked may need its registry again: {error:#}");
        }
    }
}

fn has_own(logins: &[Login]) -> bool {
    logins.iter().any(|login| login.owner != Owner::Node)
}

/// The name that a pod gave. An ID only looks like a name, and stands for all of the image's names.
fn repositories(name: &Reference, image: &cri::Image) -> Vec<Reference> {
    if names(image).any(|own| own.name() == name.name()) { vec![name.clone()] } else { names(image).collect() }
}
