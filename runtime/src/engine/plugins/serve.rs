//! Taking plugins in, and answering their calls.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_proto::cri::ContainerState;
use coracle_proto::{Status, nri};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{Plugins, view};
use crate::error::{Context, blocking};
use crate::nri::installed::{self, Installed};
use crate::nri::{Call, Connection, Options, Plugin};
use crate::owner;

/// Further plugins wait.
const PLUGIN_LIMIT: usize = 100;

/// The plugins are dropped with it.
pub struct PluginServer {
    /// If it is this process that listens there.
    socket: Option<PathBuf>,
    _task: AbortOnDropHandle<()>,
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    if std::os::unix::net::UnixStream::connect(socket).is_ok() {
        return Err(io::Error::other(format!("another runtime serves {}", socket.display())));
    }
    if let Some(folder) = socket.parent() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .context(|| format!("create {}", folder.display()))?;
    }
    owner::listen(socket)
}

impl PluginServer {
    /// Returns once each installed plugin has joined or failed, so that no container is made without them.
    pub async fn start(plugins: Arc<Plugins>, options: &Options) -> Self {
        let mut sessions = JoinSet::new();
        let mut awaited = Vec::new();
        for name in installed::names(options) {
            match installed::start(options, &name) {
                Ok((process, socket)) => {
                    let (joining, joined) = oneshot::channel();
                    sessions.spawn(plugins.clone().serve(socket, Some(process), Some(joining)));
                    awaited.push(joined);
                }
                Err(error) => warn!("cannot start the NRI plugin {:?}: {error}", options.plugin_folder.join(name)),
            }
        }
        for joined in awaited {
            let _ = joined.await;
        }
        let listener = listen(&options.socket).inspect_err(|error| warn!("no NRI plugin can connect: {error}")).ok();
        let socket = listener.as_ref().map(|_| options.socket.clone());
        let task = task::spawn(async move {
            loop {
                let accepted = futures::future::OptionFuture::from(listener.as_ref().map(UnixListener::accept));
                tokio::select! {
                    Some(accepted) = accepted, if sessions.len() < PLUGIN_LIMIT => match accepted {
                        Ok((socket, _)) => drop(sessions.spawn(plugins.clone().serve(socket, None, None))),
                        Err(error) => {
                            warn!("cannot accept an NRI plugin: {error}");
                            tokio::time::sleep(Duration::from_millis(100)).await;
                        }
                    },
                    Some(_) = sessions.join_next() => {}
                    else => return,
                }
            }
        });
        Self { socket, _task: AbortOnDropHandle::new(task) }
    }

    /// Removes the socket, and its folder if that holds nothing else.
    pub fn remove_socket(&self) -> io::Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        crate::error::unless_missing(fs::remove_file(socket)).context(|| format!("remove {}", socket.display()))?;
        let _ = socket.parent().filter(|_| *socket == Options::default().socket).map(fs::remove_dir);
        Ok(())
    }
}

impl Plugins {
    /// Serves one plugin until it leaves or is dropped. `joining` is dropped when it has joined or failed to.
    async fn serve(
        self: Arc<Self>,
        socket: UnixStream,
        installed: Option<Installed>,
        joining: Option<oneshot::Sender<()>>,
    ) {
        let (connection, mut calls, reading) = Connection::new(socket);
        let id = installed.as_ref().map(|installed| installed.id.clone());
        let config = installed.as_ref().map(|installed| installed.config.clone()).unwrap_or_default();
        let mut name = id.as_ref().map_or_else(|| "with no name".into(), |id| format!("{}-{}", id.index, id.name));
        let session = Box::pin(async {
            let _closing = connection.closed.drop_guard_ref();
            let plugin = Plugin::register(connection.clone(), &mut calls, id).await?;
            name.clone_from(&plugin.name);
            let joined = async {
                let _joining = joining;
                self.join(plugin, config).await.inspect_err(|_| connection.closed.cancel())
            };
            // A plugin may call while it is being synchronized.
            let (joined, answered) = tokio::join!(joined, self.answer(&connection, &mut calls));
            joined.and(answered)
        });
        match tokio::join!(reading, session) {
            (Err(cause), _) if cause.kind() == io::ErrorKind::InvalidData => {
                warn!("NRI plugin {name} is dropped: {cause}")
            }
            (_, Err(cause)) => warn!("NRI plugin {name} is dropped: {cause}"),
            _ => info!("NRI plugin {name} is gone"),
        }
        self.all.lock().await.retain(|plugin| !plugin.connection.closed.is_cancelled());
    }

    async fn join(&self, mut plugin: Plugin, config: String) -> io::Result<()> {
        plugin.configure(config).await?;
        let _nothing_is_being_made = self.joining.write().await;
        let mut all = self.all.lock().await;
        let mut pods = Vec::new();
        let mut containers = Vec::new();
        for sandbox in self.inventory.sandboxes.all() {
            pods.push(view::pod(&sandbox));
            let live =
                self.inventory.containers_of(&sandbox.id).into_iter().filter(|it| it.state() != ContainerState::Exited);
            containers.extend(live.map(|container| view::Of::container(&self.folders, &sandbox, &container)));
        }
        let containers = blocking(move || Ok(Vec::from_iter(containers.into_iter().map(view::Of::read)))).await?;
        let updates = plugin.synchronize(&pods, &containers).await?;
        self.apply(updates, Vec::new()).await;
        info!("NRI plugin {} has joined", plugin.name);
        let place = all.partition_point(|other| other.id.index <= plugin.id.index);
        all.insert(place, Arc::new(plugin));
        Ok(())
    }

    async fn answer(&self, connection: &Connection, calls: &mut mpsc::Receiver<Call>) -> io::Result<()> {
        let _closing = connection.closed.drop_guard_ref();
        while let Some(call) = calls.recv().await {
            let result = match (call.request.service.as_str(), call.request.method.as_str()) {
                (nri::RUNTIME_SERVICE, "UpdateContainers") => {
                    let nri::Updates { update, evict } = Message::decode(&*call.request.payload)?;
                    Ok(nri::Updates { update: self.apply(update, evict).await, evict: Vec::new() }.encode_to_vec())
                }
                (_, other) => Err(Status::unimplemented(format!("method {other:?}"))),
            };
            connection.answer(&call, result).await?;
        }
        Ok(())
    }
}
