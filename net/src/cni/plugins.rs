//! The operations of CNI, each on all plugins of a chain.

use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_base::id::SandboxId;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;
use tracing::warn;

use super::chain::{Chain, Plugin, Version};
use super::concurrency::{self, Weight};
use super::process::{self, Log, quote};
use crate::error::{Error, off_thread};
use crate::pod::{INTERFACE, PodNetwork};

const POD_TIMEOUT: Duration = Duration::from_secs(100);
/// For the calls that concern no pod. The node's readiness or new pods wait for them.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(10);
const NSFS_MAGIC: u32 = 0x6e73_6673;

/// The installed plugins.
#[derive(Clone)]
pub struct Plugins {
    pub folders: Vec<PathBuf>,
}

impl Plugins {
    /// `log` is a file for the plugins' standard error, while they run.
    pub async fn add(&self, chain: &Chain, pod: &PodNetwork, log: PathBuf) -> Result<Value, Error> {
        let add = async {
            let log = Log::open(log).await?;
            let mut result = None;
            for plugin in &chain.plugins {
                let output = self.call("ADD", plugin, &chain.input(plugin, result.as_ref()), Some(pod), &log).await?;
                let parsed = serde_json::from_slice(&output).ok().filter(Value::is_object);
                result = Some(parsed.ok_or_else(|| Error::Plugin {
                    plugin: plugin.program().into(),
                    command: "ADD",
                    cause: format!("its result is no JSON object: {:?}", quote(&output)),
                })?);
            }
            log.close().await;
            Ok(result.unwrap_or_default())
        };
        concurrency::limit(Weight::Add, add).await
    }

    /// Calls every plugin of the `chain` that added the pod, in reverse, so that one that fails costs no address.
    /// Returns the first failure. `current` is the chain that a new pod would get.
    pub async fn delete(
        &self,
        chain: &Chain,
        current: Option<&Chain>,
        pod: &PodNetwork,
        result: Option<Value>,
        log: PathBuf,
    ) -> Result<(), Error> {
        let delete = async {
            let log = Log::open(log).await?;
            let mut pod = pod.clone();
            if !is_namespace(&pod.netns) {
                pod.netns.clear();
            }
            let result = result.filter(|_| chain.version >= Version::RESULT_IN_DEL);
            let delete = async |plugin: &Plugin| {
                self.call("DEL", plugin, &chain.input(plugin, result.as_ref()), Some(&pod), &log).await.map(drop)
            };
            let mut outcome = Ok(());
            for plugin in chain.plugins.iter().rev() {
                let Err(error) = delete(plugin).await else { continue };
                let successor = current.map(|current| current.successor(plugin));
                // A plugin that is uninstalled, or taken out of the network, will never succeed.
                if matches!(error, Error::NoPlugin { .. }) || successor == Some(None) {
                    warn!("sandbox {} is removed without a plugin that the network no longer has: {error}", pod.id);
                } else if let Some(changed) = successor.flatten().filter(|successor| successor != plugin) {
                    // Its old settings may name an agent or a file that has moved.
                    outcome = outcome.and(delete(&changed).await);
                } else {
                    outcome = outcome.and(Err(error));
                }
            }
            log.close().await;
            outcome
        };
        concurrency::limit(Weight::Delete, delete).await
    }

    /// Where the configuration allows several versions, settles on the newest that every plugin speaks.
    pub async fn agree_on_version(&self, mut chain: Chain) -> Result<Chain, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Answer {
            supported_versions: Vec<Version>,
        }
        if chain.older_versions.is_empty() {
            return Ok(chain);
        }
        let log = Log::in_memory()?;
        let mut shared = [&chain.older_versions[..], &[chain.version]].concat();
        for plugin in &chain.plugins {
            let answer = self.call("VERSION", plugin, &json!({"cniVersion": chain.version}), None, &log).await;
            // A plugin that does not say will speak up when it is called.
            if let Some(answer) = answer.ok().and_then(|output| serde_json::from_slice::<Answer>(&output).ok()) {
                shared.retain(|version| answer.supported_versions.contains(version));
            }
        }
        chain.version = shared.pop().unwrap_or(chain.version);
        Ok(chain)
    }

    /// Fails if a plugin says that it could not add a pod now.
    pub async fn status(&self, chain: &Chain) -> Result<(), Error> {
        let log = Log::in_memory()?;
        for plugin in chain.plugins.iter().filter(|_| chain.has_status_and_gc()) {
            self.call("STATUS", plugin, &chain.input(plugin, None), None, &log).await?;
        }
        Ok(())
    }

    /// Has each plugin free what it holds for any sandbox but the `valid` ones. No ADD or DEL may run meanwhile.
    pub async fn collect_garbage(&self, chain: &Chain, valid: &[SandboxId]) -> Result<(), Error> {
        let log = Log::in_memory()?;
        let attachments: Value = valid.iter().map(|id| json!({"containerID": id, "ifname": INTERFACE})).collect();
        let mut outcome = Ok(());
        for plugin in chain.plugins.iter().filter(|_| chain.has_status_and_gc() && chain.allows_gc) {
            let mut input = chain.input(plugin, None);
            // The specification was first published with the second name.
            input["cni.dev/valid-attachments"] = attachments.clone();
            input["cni.dev/attachments"] = attachments.clone();
            outcome = outcome.and(self.call("GC", plugin, &input, None, &log).await.map(drop));
        }
        outcome
    }

    /// The names of the chain's programs, if all are installed.
    pub async fn installed<'c>(&self, chain: &'c Chain) -> Result<Vec<&'c str>, Error> {
        let names = chain.plugins.iter().flat_map(|plugin| [Some(plugin.program()), plugin.ipam_program()]);
        let names: Vec<_> = names.flatten().collect();
        for name in &names {
            self.find(name).await?;
        }
        Ok(names)
    }

    async fn find(&self, program: &str) -> Result<PathBuf, Error> {
        let folders = self.folders.clone();
        let plugin = program.to_owned();
        off_thread(move || {
            let path = folders.iter().map(|folder| folder.join(&plugin)).find(|path| path.is_file());
            path.ok_or(Error::NoPlugin { plugin, folders })
        })
        .await
    }

    async fn call(
        &self,
        command: &'static str,
        plugin: &Plugin,
        input: &Value,
        pod: Option<&PodNetwork>,
        log: &Log,
    ) -> Result<Vec<u8>, Error> {
        let failed = |cause| Error::Plugin { plugin: plugin.program().into(), command, cause };
        let mut program = Command::new(self.find(plugin.program()).await?);
        program.env("CNI_COMMAND", command);
        program.env("CNI_PATH", std::env::join_paths(&self.folders).map_err(|error| failed(error.to_string()))?);
        if let Some(pod) = pod {
            program.env("CNI_CONTAINERID", pod.id.as_str()).env("CNI_NETNS", &pod.netns);
            program.env("CNI_IFNAME", INTERFACE).env("CNI_ARGS", arguments(pod));
        }
        process::run(program, input, log, if pod.is_some() { POD_TIMEOUT } else { NETWORK_TIMEOUT })
            .await
            .map_err(failed)
    }
}

fn is_namespace(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|mount| mount.f_type as u32 == NSFS_MAGIC)
}

/// The format has no escapes, so its separators are replaced.
fn arguments(pod: &PodNetwork) -> String {
    let values = [
        ("NAMESPACE", pod.namespace.as_str()),
        ("NAME", pod.name.as_str()),
        ("INFRA_CONTAINER_ID", pod.id.as_str()),
        ("UID", pod.uid.as_str()),
    ];
    let pairs = values.map(|(key, value)| format!(";K8S_POD_{key}={}", value.replace([';', '=', '\0'], "_")));
    format!("IgnoreUnknown=1{}", pairs.concat())
}
