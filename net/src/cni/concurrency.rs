//! Limits how many chains run at once. A full node's plugins would take the memory and the CPUs of a small box.
//!
//! A permit covers a whole chain, or each pod's second plugin would queue behind every other pod's first.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::Semaphore;

/// A chain that takes longer than this is waiting for something, and gives up its permit.
const MAX_HOLD: Duration = Duration::from_millis(500);

static PERMITS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(4 * std::thread::available_parallelism().map_or(1, usize::from)));

pub enum Weight {
    /// A deletion mostly waits for the kernel.
    Delete = 1,
    Add = 2,
}

pub async fn limit<T>(weight: Weight, chain: impl Future<Output = T>) -> T {
    let permit = PERMITS.acquire_many(weight as u32).await;
    let mut chain = std::pin::pin!(chain);
    let early = tokio::time::timeout(MAX_HOLD, &mut chain).await;
    drop(permit);
    if let Ok(outcome) = early { outcome } else { chain.await }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn chains_that_hang_do_not_keep_the_others_waiting() {
        let hung = (0..PERMITS.available_permits().max(4)).map(|_| limit(Weight::Add, std::future::pending::<()>()));
        tokio::select! {
            biased;
            _ = futures::future::join_all(hung) => unreachable!(),
            ran = tokio::time::timeout(Duration::from_secs(60), limit(Weight::Delete, async {})) => ran.unwrap(),
        }
    }
}
