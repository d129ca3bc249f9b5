//! Fails over between the servers of one control plane.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;

use super::Address;

/// A server that has not answered by now is still waited for, but the next one is tried too.
const HEAD_START: Duration = Duration::from_secs(2);

/// The servers, in the order in which they are tried. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Servers(Arc<Mutex<Vec<Address>>>);

impl Servers {
    pub fn new(addresses: impl IntoIterator<Item = Address>) -> Self {
        let servers = Self::default();
        servers.replace(addresses.into_iter().collect());
        servers
    }

    fn order(&self) -> MutexGuard<'_, Vec<Address>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those that stay keep their places.
    pub fn replace(&self, addresses: Vec<Address>) {
        let mut order = self.order();
        order.retain(|known| addresses.contains(known));
        for address in addresses {
            if !order.contains(&address) {
                order.push(address);
            }
        }
    }

    pub fn try_last(&self, address: &Address) {
        self.order().sort_by_key(|known| known == address);
    }

    /// The first server with which `attempt` succeeds. It is tried first from now on.
    pub(super) async fn first_to_answer<'a, T>(
        &self,
        attempt: impl Fn(Address) -> BoxFuture<'a, Result<T>>,
    ) -> Result<(Address, T)> {
        let mut untried = self.order().clone().into_iter();
        let mut running = FuturesUnordered::new();
        let mut causes = Vec::new();
        loop {
            if let Some(address) = untried.next() {
                let outcome = attempt(address.clone());
                running.push(async move { (address, outcome.await) });
            }
            match tokio::time::timeout(HEAD_START, running.next()).await {
                Ok(Some((address, Ok(answer)))) => {
                    self.order().sort_by_key(|known| *known != address);
                    return Ok((address, answer));
                }
                Ok(Some((_, Err(cause)))) => causes.push(format!("{cause:#}")),
                Ok(None) => bail!("{}", causes.join("; ")),
                Err(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_server_that_refuses_or_hangs_gives_way_to_the_next() {
        let servers = Servers::new(["refuses:1", "hangs:1", "answers:1"].map(|text| text.parse().unwrap()));
        let attempt = |address: Address| {
            async move {
                match address.host() {
                    "refuses" => bail!("refused"),
                    "hangs" => std::future::pending().await,
                    _ => Ok(()),
                }
            }
            .boxed()
        };
        let (winner, ()) = servers.first_to_answer(attempt).await.unwrap();
        assert_eq!((winner.host(), servers.order()[0].host()), ("answers", "answers"));
        servers.try_last(&winner);
        assert_eq!(servers.order()[2], winner);
        servers.replace(vec!["refuses:1".parse().unwrap()]);
        assert_eq!(servers.first_to_answer(attempt).await.unwrap_err().to_string(), "refused");
    }
}
