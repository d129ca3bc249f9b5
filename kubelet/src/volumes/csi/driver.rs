//! Calls to a CSI driver.

use std::path::Path;

use anyhow::{Context, Result};
use coracle_proto::plugins::Empty;
use coracle_proto::plugins::csi::{Ability, Node};
use coracle_proto::{Code, Status, grpc};

use crate::plugins::{self, Drivers, Protocol};
use crate::volumes::mount::HELPER_TIMEOUT;

pub struct Driver {
    pub client: grpc::Client,
    pub capabilities: Vec<Ability>,
}

pub fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub async fn call<T>(name: &str, answer: impl Future<Output = Result<T, Status>>) -> Result<T> {
    plugins::call(name, HELPER_TIMEOUT, answer).await
}

pub fn is_final(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(plugins::RpcError::is_final)
}

/// A volume that the driver does not know has nothing left to undo. Its mount point shows whether that is true.
pub async fn undo(name: &str, answer: impl Future<Output = Result<Empty, Status>>) -> Result<()> {
    let unless_unknown = |status: Status| if status.code() == Code::NotFound { Ok(()) } else { Err(status) };
    call(name, async { answer.await.map(drop).or_else(unless_unknown) }).await
}

impl Driver {
    pub async fn connect(drivers: &Drivers, name: &str) -> Result<Self> {
        let found = drivers.find(Protocol::Csi, name).await;
        let found =
            found.with_context(|| format!("driver name {name} not found in the list of registered CSI drivers"))?;
        let client = grpc::Client::new(&found.endpoint);
        let listed = call("NodeGetCapabilities", client.node_get_capabilities(Empty {})).await?.capabilities;
        Ok(Self {
            client,
            capabilities: listed.iter().filter_map(|listed| Some(listed.rpc.as_ref()?.ability())).collect(),
        })
    }

    pub fn can(&self, ability: Ability) -> bool {
        self.capabilities.contains(&ability)
    }
}
