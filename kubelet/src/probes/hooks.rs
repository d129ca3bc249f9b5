//! postStart and preStop.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use coracle_proto::cri;
use k8s_openapi::api::core::v1::LifecycleHandler;

use super::Target;
use super::http::Get;
use crate::spec::seconds;

/// Which hook is run.
pub enum Hook<'a> {
    /// It may have been begun `age` ago, by a daemon that has restarted since. The built-in runtime then still runs
    /// its command, and a sleep has only the rest to go. Any other is delivered again.
    PostStart {
        extras: Option<&'a dyn cri::Extras>,
        age: Duration,
    },
    PreStop,
}

/// A hook has no time limit of its own. An error may hold the hook's output, and so must not go into an event.
pub async fn run_hook(target: &Target, which: Hook<'_>, hook: &LifecycleHandler) -> anyhow::Result<()> {
    let (extras, age) = match which {
        Hook::PostStart { extras, age } => (extras, age),
        Hook::PreStop => (None, Duration::ZERO),
    };
    let name = &target.name;
    match hook {
        LifecycleHandler { exec: Some(action), .. } => {
            let cmd = action.command.clone().unwrap_or_default();
            let failed = format!("Exec lifecycle hook ([{}]) for Container {name:?} failed", cmd.join(" "));
            let request = cri::ExecSyncRequest { container_id: target.id.to_string(), cmd, timeout: 0 };
            let done = match extras {
                Some(extras) => extras.exec_post_start(request).await,
                None => target.runtime.exec_sync(request).await,
            };
            let done = done.map_err(|error| anyhow!("{failed}: {}", error.message()))?;
            let output: Vec<u8> = done.stdout.into_iter().chain(done.stderr).take(1024).collect();
            ensure!(
                done.exit_code == 0,
                "{failed}: exited with {}: {}",
                done.exit_code,
                String::from_utf8_lossy(&output)
            );
        }
        // Any answer will do, whatever its status.
        LifecycleHandler { http_get: Some(action), .. } => {
            let sent = async { Get::new(target, action, "kube-lifecycle/1.34")?.send().await };
            sent.await.with_context(|| format!("HTTP lifecycle hook for Container {name:?} failed"))?;
        }
        LifecycleHandler { sleep: Some(action), .. } => {
            tokio::time::sleep(seconds(action.seconds).saturating_sub(age)).await
        }
        _ => bail!("the hook of Container {name:?} has no exec, httpGet or sleep"),
    }
    Ok(())
}
