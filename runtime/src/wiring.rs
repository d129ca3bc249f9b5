//! Builds each part of the runtime from the handles that it needs.

use std::io;
use std::sync::Arc;

use coracle_base::task;
use coracle_images::Store;
use coracle_net::Network;
use tokio::sync::{OnceCell, Semaphore, broadcast, mpsc};
use tokio_util::task::TaskTracker;

use crate::engine::{
    self, Checkpointer, ContainerCreator, ContainerRemover, ContainerStarter, Executor, ExitWatcher, Inventory,
    Plugins, Records, Recovery, SandboxRemover, SandboxRunner, Settings, Stdio,
};
use crate::error::blocking;
use crate::folders::Folders;
use crate::image_service::Images;
use crate::keeper::{KeeperClient, Role};
use crate::service::{Disk, Service, Target};
use crate::streams;

/// Picks up whatever an earlier daemon left. The returned tasks free what is of no more use.
pub async fn open(
    folders: &Folders,
    settings: Settings,
    store: Store,
    network: Network,
) -> io::Result<(Service, TaskTracker)> {
    let unprepared = folders.clone();
    blocking(move || engine::prepare_folders(&unprepared)).await?;
    let settings = Arc::new(settings);
    let inventory = Arc::new(Inventory::default());
    let records = Arc::new(Records::new(folders.clone()));
    let (writer_events, received_events) = mpsc::channel(64);
    let reaper = Arc::new(KeeperClient::new(Role::Reaper, folders.run.clone(), None));
    let writer = Arc::new(KeeperClient::new(Role::Writer, folders.run.clone(), Some(writer_events)));
    let stdio =
        Arc::new(Stdio { folders: folders.clone(), writer: writer.clone(), growth: broadcast::Sender::new(256) });
    let plugins = Arc::new(Plugins::new(folders.clone(), inventory.clone(), records.clone()));
    let exits = Arc::new(ExitWatcher {
        folders: folders.clone(),
        inventory: inventory.clone(),
        records: records.clone(),
        reaper: reaper.clone(),
        stdio: stdio.clone(),
        plugins: plugins.clone(),
    });
    let remover = Arc::new(ContainerRemover {
        inventory: inventory.clone(),
        records: records.clone(),
        images: store.clone(),
        exits: exits.clone(),
    });
    let sandbox_remover = Arc::new(SandboxRemover {
        inventory: inventory.clone(),
        records: records.clone(),
        network: network.clone(),
        plugins: plugins.clone(),
        container_remover: remover.clone(),
    });

    let recovery = Arc::new(Recovery {
        folders: folders.clone(),
        inventory: inventory.clone(),
        records: records.clone(),
        images: store.clone(),
        network: network.clone(),
        exits: exits.clone(),
        remover: sandbox_remover.clone(),
    });
    let clean_up = recovery.run().await?;
    if inventory.containers.all().iter().any(|container| container.running().is_ok()) {
        reaper.ensure_started();
        writer.ensure_started();
    }
    task::spawn(engine::follow_writer(Arc::downgrade(&stdio), inventory.clone(), received_events));

    let executor =
        Arc::new(Executor { folders: folders.clone(), reaper: reaper.clone(), idle_workers: Default::default() });
    let target = Target { inventory: inventory.clone(), executor: executor.clone(), stdio: stdio.clone() };
    let service = Service {
        sandbox_runner: Arc::new(SandboxRunner {
            folders: folders.clone(),
            settings: settings.clone(),
            inventory: inventory.clone(),
            records: records.clone(),
            reaper: reaper.clone(),
            network: network.clone(),
            remover: sandbox_remover.clone(),
        }),
        creator: Arc::new(ContainerCreator {
            folders: folders.clone(),
            settings: settings.clone(),
            inventory: inventory.clone(),
            records: records.clone(),
            images: store.clone(),
            accounts: Default::default(),
            remover: remover.clone(),
            plugins: plugins.clone(),
            reaper: reaper.clone(),
        }),
        checkpointer: Checkpointer { folders: folders.clone(), inventory: inventory.clone(), reaper: reaper.clone() },
        starter: Arc::new(ContainerStarter {
            folders: folders.clone(),
            inventory: inventory.clone(),
            records: records.clone(),
            reaper,
            stdio: stdio.clone(),
            exits,
            permits: Semaphore::new(2 * std::thread::available_parallelism().map_or(1, usize::from)),
            empty_namespace: OnceCell::new(),
        }),
        disk: Arc::new(Disk { folders: folders.clone(), image_root: store.options().root.clone() }),
        images: Images::new(store),
        streams: streams::Server::new(Arc::new(target)),
        settings,
        inventory,
        records,
        network,
        sandbox_remover,
        remover,
        plugins,
        executor,
        stdio,
    };
    Ok((service, clean_up))
}
