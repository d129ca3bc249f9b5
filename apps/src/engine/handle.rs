//! How the rest of the node starts the engine and talks to it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_base::task;
use coracle_cluster::events::Recorder;
use coracle_kubelet::config::Config;
use coracle_kubelet::node::Node;
use coracle_kubelet::objects::Objects;
use coracle_kubelet::pod::steps::Prefetcher;
use coracle_kubelet::pod_table::Pods;
use coracle_kubelet::sources::applications::Applications;
use coracle_kubelet::sources::{ManifestSink, ServiceLinks};
use coracle_net::names::Names;
use coracle_net::{Policies, Services};
use ipnet::IpNet;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use super::Engine;
use crate::api::Request;
use crate::key::{Key, Kind};
use crate::spec::check_in_folder;
use crate::store::Store;

const LONGEST_POLL: Duration = Duration::from_secs(1);

pub struct Settings {
    /// Where the records are.
    pub state_folder: PathBuf,
    pub claims_folder: PathBuf,
    /// A folder that a person has chosen may be on a disk that is not mounted, so the node does not make it.
    pub may_make_claims_folder: bool,
    /// One for each family.
    pub service_ranges: Vec<IpNet>,
}

pub struct Handles {
    pub config: Arc<Config>,
    pub node: Node,
    pub pods: Pods,
    pub events: Recorder,
    pub sink: ManifestSink,
    pub objects: Objects,
    pub service_links: ServiceLinks,
    pub prefetcher: Prefetcher,
    pub names: Names,
    /// None where they are turned off.
    pub services: Option<Services>,
    pub policies: Option<Policies>,
}

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

pub(super) enum Message {
    Command(Request, Reply<String>),
    /// A pod is about to mount this claim, and asks for its PersistentVolume.
    UseClaim(Key, Reply<Value>),
    ClaimRemoved(Key, Result<()>),
    Pulled {
        key: Key,
        hash: String,
        outcome: Result<(), String>,
    },
    ClockSet,
}

#[derive(Clone)]
pub struct Apps {
    messages: mpsc::UnboundedSender<Message>,
    version: watch::Receiver<u64>,
}

impl Apps {
    /// The engine lists its pods once the manifests folder has spoken through the second value, or that is dropped.
    pub async fn start(handles: Handles, settings: Settings) -> Result<(Self, Applications)> {
        let folder = settings.state_folder.clone();
        let store = task::spawn_blocking(move || Store::open(&folder)).await?;
        let (messages, received) = mpsc::unbounded_channel();
        let (changes, folder_changes) = mpsc::channel(1);
        let version = watch::Sender::new(1);
        let apps = Self { messages: messages.clone(), version: version.subscribe() };
        let for_claims = apps.clone();
        handles.objects.server().serve_claims(Box::new(move |namespace, name| {
            let key = Key::new(Kind::PersistentVolumeClaim, &namespace, &name);
            Box::pin(for_claims.ask(|reply| Message::UseClaim(key, reply)))
        }));
        let engine = Engine {
            handles,
            settings,
            store,
            messages,
            version,
            files: <_>::default(),
            running: <_>::default(),
            failed: <_>::default(),
            sightings: <_>::default(),
            dirty: <_>::default(),
            timers: <_>::default(),
            draining: <_>::default(),
            updates: Vec::new(),
            unsaved: <_>::default(),
            check_balancers_at: None,
            claims_being_removed: <_>::default(),
            namespaces: <_>::default(),
            clock_watch: None,
            started: jiff::Timestamp::now(),
            settling_until: None,
            has_synced_policies: false,
        };
        task::spawn(engine.run(received, folder_changes));
        Ok((apps, Applications { checker: check_in_folder, changes }))
    }

    /// Answers a [`Request`]. Both are JSON.
    pub async fn command(mut self, request: &[u8]) -> Result<String> {
        match serde_json::from_str(str::from_utf8(request)?).context("the node and this command differ in version")? {
            Request::Changes { since } => {
                let _ = tokio::time::timeout(LONGEST_POLL, self.version.wait_for(|version| *version != since)).await;
                Ok(self.version.borrow().to_string())
            }
            request => self.ask(|reply| Message::Command(request, reply)).await,
        }
    }

    fn ask<T, F: FnOnce(Reply<T>) -> Message>(&self, message: F) -> impl Future<Output = Result<T>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        let _ = self.messages.send(message(reply));
        async { answer.await.context("the node is stopping")? }
    }
}

impl Engine {
    pub(super) fn receive(&mut self, message: Message) {
        match message {
            Message::Command(request, reply) => self.command(request, reply),
            Message::UseClaim(key, reply) => drop(reply.send(self.use_claim(&key))),
            Message::ClaimRemoved(key, outcome) => self.claim_removed(&key, outcome),
            Message::Pulled { key, hash, outcome } => self.pulled(key, &hash, outcome),
            Message::ClockSet => {
                let timed = self.store.of_kind(Kind::CronJob).chain(self.store.of_kind(Kind::Job));
                self.dirty.extend(timed.map(|record| record.key.clone()));
            }
        }
    }
}
