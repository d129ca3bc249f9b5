//! What must outlive the daemon and the boot: who this node is to its peers, and who they last were.

use std::io;
use std::path::Path;

use coracle_base::state_file;
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};

use super::model::{Backend, Key, Mac, Topology};
use crate::error::blocking;

const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub backend: Backend,
    pub mac: Mac,
    pub private_key: Key,
    /// The name of the link that last carried the node's address.
    pub uplink: Option<String>,
    pub pod_mtu: Option<u32>,
    /// With only the peers that were given a route.
    pub topology: Topology,
}

impl Saved {
    pub fn generate(backend: Backend) -> io::Result<Self> {
        let random = SystemRandom::new();
        let failed = |_| io::Error::other("the kernel gives no random numbers");
        let mut mac: Mac = generate(&random).map_err(failed)?.expose();
        // Unicast, and locally administered.
        mac[0] = mac[0] & !1 | 2;
        let mut private_key: Key = generate(&random).map_err(failed)?.expose();
        // The kernel clamps a key like this, and would otherwise take it for a new one each time.
        private_key[0] &= 248;
        private_key[31] = private_key[31] & 127 | 64;
        Ok(Self { backend, mac, private_key, uplink: None, pod_mtu: None, topology: Topology::default() })
    }

    pub async fn load(file: &Path) -> Option<Self> {
        let file = file.to_owned();
        blocking(move || Ok(state_file::load(&file, VERSION))).await.ok()?
    }

    pub async fn save(&self, file: &Path) -> io::Result<()> {
        let file = file.to_owned();
        let saved = self.clone();
        blocking(move || state_file::save(&file, VERSION, &saved)).await
    }
}
