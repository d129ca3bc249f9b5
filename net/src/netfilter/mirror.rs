//! Keeps the kernel's tables of one name equal to a model.
//!
//! Nothing is written until the model is whole, so what an earlier process wrote holds meanwhile. The first transaction
//! replaces the tables, and each later one has only what has changed. They are replaced again only after another
//! program has touched them.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use coracle_base::task;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use super::changes::Changes;
use super::events::{Events, names};
use super::iptables::{concerns_kube_proxy, kube_proxy_rules};
use super::table::Table;
use super::transaction::{Connection, SharedConnection};
use super::uapi::NFTA_TABLE_NAME;
use crate::error::{blocking, locked};

/// The least time between two replacements, so that a program that keeps removing a table cannot take a whole core.
const REPLACE_PAUSE: Duration = Duration::from_millis(100);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Blocking work that is due once a transaction is in the kernel. It is told how long that took, if it succeeded.
pub type FollowUp = Box<dyn FnOnce(Option<Duration>) + Send>;

pub trait Model: Default + Send + 'static {
    const TABLE: &str;
    const YIELDS_TO_KUBE_PROXY: bool;

    /// A model that needs no tables has none, and costs packets nothing.
    fn needs_tables(&self) -> bool;
    fn tables(&self) -> Vec<Table>;
    fn follow_up(&mut self, is_replacement: bool) -> FollowUp;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    /// For the model to be whole.
    #[default]
    Waiting,
    Applied,
    /// The kernel has these rules of kube-proxy's, and none of ours.
    StoodAside(&'static str),
    Failed(String),
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub state: State,
    /// How many edits the state speaks of.
    edits: u64,
}

#[derive(Default)]
struct Inner<M> {
    model: M,
    /// None while the tables are due to be replaced, or are not needed.
    pending: Option<Changes>,
    edits: u64,
    is_started: bool,
}

pub struct Mirror<M> {
    /// Mirrors share it, so that none takes another's changes for those of another program.
    connection: SharedConnection,
    inner: Mutex<Inner<M>>,
    edited: Notify,
    status: watch::Sender<Status>,
}

/// Open only while there are tables, since the kernel reports every program's changes.
struct Sockets {
    connection: Arc<Connection>,
    events: Events,
}

impl<M: Model> Mirror<M> {
    pub fn new(connection: SharedConnection) -> Arc<Self> {
        Arc::new(Self { connection, inner: Mutex::default(), edited: Notify::new(), status: watch::Sender::default() })
    }

    fn lock(&self) -> MutexGuard<'_, Inner<M>> {
        locked(&self.inner)
    }

    pub fn read<T>(&self, read: impl FnOnce(&M) -> T) -> T {
        read(&self.lock().model)
    }

    /// `edit` records what it does to the tables, if it is given somewhere to.
    pub fn edit(&self, edit: impl FnOnce(&mut M, Option<&mut Changes>)) {
        let inner = &mut *self.lock();
        let needed_tables = inner.model.needs_tables();
        edit(&mut inner.model, inner.pending.as_mut());
        if needed_tables != inner.model.needs_tables() {
            inner.pending = None;
        } else if !needed_tables {
            return;
        }
        inner.edits += 1;
        self.edited.notify_one();
    }

    /// The model is whole, and the kernel follows it from now on.
    pub fn start(self: &Arc<Self>) {
        if !std::mem::replace(&mut self.lock().is_started, true) {
            task::spawn(self.clone().run());
        }
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub fn is_started(&self) -> bool {
        self.lock().is_started
    }

    /// What has come of the edits so far. It waits for `start`.
    pub async fn settled(&self) -> State {
        let edits = self.lock().edits;
        let is_settled = |status: &Status| status.state != State::Waiting && status.edits >= edits;
        self.status().wait_for(is_settled).await.map(|status| status.state.clone()).unwrap_or_default()
    }

    async fn run(self: Arc<Self>) {
        let mut sockets = None;
        let mut pause = FIRST_RETRY;
        loop {
            let (edits, outcome) = self.write(&mut sockets).await;
            let state = outcome.unwrap_or_else(|cause| State::Failed(cause.to_string()));
            let before = self.status.send_replace(Status { state: state.clone(), edits }).state;
            if state != before {
                log(M::TABLE, &before, &state);
            }
            if let State::Failed(_) = state {
                // Another edit may be what mends it, and someone may wait to hear of that one.
                tokio::time::sleep(REPLACE_PAUSE).await;
                tokio::time::timeout(pause, self.edited.notified()).await.ok();
                pause = LONGEST_RETRY.min(pause * 2);
                continue;
            }
            pause = FIRST_RETRY;
            tokio::select! {
                biased;
                () = touched::<M>(sockets.as_ref()) => {
                    self.lock().pending = None;
                    info!("another program has changed nftables, so the table {} is written again", M::TABLE);
                    tokio::time::sleep(REPLACE_PAUSE).await;
                }
                () = self.edited.notified() => {}
            }
        }
    }

    /// Returns how many edits it has dealt with.
    async fn write(self: &Arc<Self>, sockets: &mut Option<Sockets>) -> (u64, io::Result<State>) {
        if let Some(Sockets { connection, .. }) = sockets {
            let connection = connection.clone();
            let mirror = self.clone();
            match blocking(move || mirror.write_changes(&connection)).await {
                Ok(Some(edits)) => return (edits, Ok(State::Applied)),
                Ok(None) => {}
                Err(cause) => warn!("cannot change the nftables table {}, so it is written again: {cause}", M::TABLE),
            }
        }
        let (edits, needs_tables) = {
            let inner = &mut *self.lock();
            inner.pending = None;
            (inner.edits, inner.model.needs_tables())
        };
        let outcome = async {
            if !needs_tables {
                *sockets = None;
                let follow_up = self.lock().model.follow_up(false);
                blocking(move || Table::delete(M::TABLE).map(|()| follow_up(Some(Duration::ZERO)))).await?;
                return Ok(State::Applied);
            }
            let connection = match sockets {
                Some(sockets) => sockets.connection.clone(),
                None => sockets.insert(Sockets::open(&self.connection)?).connection.clone(),
            };
            let mirror = self.clone();
            blocking(move || mirror.replace(&connection)).await
        };
        (edits, outcome.await)
    }

    /// None if the tables are due to be replaced. It blocks.
    fn write_changes(&self, connection: &Connection) -> io::Result<Option<u64>> {
        let started = Instant::now();
        let mut inner = self.lock();
        let Some(changes) = inner.pending.as_mut().map(std::mem::take) else { return Ok(None) };
        let edits = inner.edits;
        let follow_up = inner.model.follow_up(false);
        drop(inner);
        let steps = changes.steps();
        let written = if steps.is_empty() { Ok(()) } else { connection.commit(&steps) };
        follow_up(written.is_ok().then(|| started.elapsed()));
        written.map(|()| Some(edits))
    }

    /// It blocks.
    fn replace(&self, connection: &Connection) -> io::Result<State> {
        if let Some(rules) = M::YIELDS_TO_KUBE_PROXY.then(kube_proxy_rules).flatten() {
            return Table::delete(M::TABLE).map(|()| State::StoodAside(rules));
        }
        let started = Instant::now();
        let mut inner = self.lock();
        let tables = inner.model.tables();
        inner.pending = inner.model.needs_tables().then(Changes::default);
        let follow_up = inner.model.follow_up(true);
        drop(inner);
        let replacement = |mut table: Table| table.keep_learned_keys().map(|()| (table.family, table.replacement()));
        let steps: io::Result<Vec<_>> = tables.into_iter().map(replacement).collect();
        let written = steps.and_then(|steps| connection.commit(&steps));
        if written.is_err() {
            self.lock().pending = None;
        }
        follow_up(written.is_ok().then(|| started.elapsed()));
        written.map(|()| State::Applied)
    }
}

impl Sockets {
    fn open(shared: &SharedConnection) -> io::Result<Self> {
        let connection = shared.open()?;
        let events = Events::subscribe()?;
        events.ignore(&connection)?;
        Ok(Self { connection, events })
    }
}

/// Returns when another program may have changed our tables.
async fn touched<M: Model>(sockets: Option<&Sockets>) {
    let Some(Sockets { events, .. }) = sockets else { return std::future::pending().await };
    let matters = |kind, attributes: &[u8]| {
        names(attributes, NFTA_TABLE_NAME, M::TABLE) || M::YIELDS_TO_KUBE_PROXY && concerns_kube_proxy(kind, attributes)
    };
    if let Err(cause) = events.reported(&matters).await {
        warn!("cannot read the changes to nftables: {cause}");
        tokio::time::sleep(LONGEST_RETRY).await;
    }
}

fn log(table: &str, before: &State, now: &State) {
    match (before, now) {
        (_, State::Failed(cause)) => warn!("cannot write the nftables table {table}: {cause}"),
        (_, State::StoodAside(rules)) => {
            warn!("kube-proxy's rules exist ({rules}), so coracle stands aside and leaves Services to it");
        }
        (State::Waiting, _) => {}
        _ => info!("the nftables table {table} is in force again"),
    }
}
