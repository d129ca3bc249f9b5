//! Workers that have finished an exec and wait for the next, which spares each probe a fork.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use coracle_base::task;
use tokio::time::{Instant, sleep};

use super::KeeperClient;
use crate::locked;
use crate::protocol::{Exec, Job};
use crate::wire::Channel;

const IDLE_LIMIT: usize = 4;
/// A worker that has waited this long is let go within as long again. It is above a probe's default period.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct IdleWorkers(Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    /// The newest last, each with the time since which it waits.
    workers: Vec<(Channel, Instant)>,
    watched: bool,
}

impl IdleWorkers {
    /// Hands `exec` to a worker that waits, or else to a new one.
    pub async fn assign(&self, reaper: &KeeperClient, exec: Exec, fds: &[BorrowedFd<'_>]) -> io::Result<Channel> {
        let job = Job::Exec(exec);
        let newest = || locked(&self.0).workers.pop();
        while let Some((worker, _)) = newest() {
            if worker.send(&job, fds).await.is_ok() {
                return Ok(worker);
            }
        }
        reaper.start_worker(&job, fds).await
    }

    /// Takes a worker whose command has exited by itself.
    pub fn keep(&self, worker: Channel) {
        let mut waiting = locked(&self.0);
        if waiting.workers.len() < IDLE_LIMIT {
            waiting.workers.push((worker, Instant::now()));
        }
        if !std::mem::replace(&mut waiting.watched, true) {
            task::spawn(expire_idle_workers(self.0.clone()));
        }
    }

    pub fn clear(&self) {
        locked(&self.0).workers.clear();
    }
}

async fn expire_idle_workers(waiting: Arc<Mutex<Waiting>>) {
    loop {
        sleep(IDLE_TIMEOUT).await;
        let mut waiting = locked(&waiting);
        waiting.workers.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        waiting.watched = !waiting.workers.is_empty();
        if !waiting.watched {
            return;
        }
    }
}
