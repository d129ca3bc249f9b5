//! `coracle debug`: an ephemeral container in a running pod.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::client::{self, Matching, PodName, text, title};
use super::stream::{Connection, Interaction};
use super::table::escaped;
use super::{describe, logs};

const POLL: Duration = Duration::from_millis(100);
/// A container's end shows in its pod's status within this time.
const EXIT_LAG: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pod: PodName,
    /// The image that has the tools
    #[arg(long)]
    image: String,
    /// When to ask the registry for it
    #[arg(long, value_parser = ["Always", "IfNotPresent", "Never"], default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// The container whose processes it sees
    #[arg(long, value_name = "CONTAINER")]
    target: Option<String>,
    /// The new container's name [default: debugger-…]
    #[arg(short, long)]
    container: Option<String>,
    /// Variables to set
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// What it may do
    #[arg(long, value_enum, default_value = "general")]
    profile: Profile,
    #[command(flatten)]
    interaction: Interaction,
    /// Show its output and wait for its end, as --stdin does
    #[arg(long)]
    attach: bool,
    /// Do not say what is going on
    #[arg(short, long)]
    quiet: bool,
    /// The program and its arguments, in place of the image's
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Profile {
    /// Trace the target's processes
    General,
    /// No more than any container
    Baseline,
    /// Not as root, and with no capability
    Restricted,
    /// Change and capture the pod's network
    Netadmin,
    /// Anything: it is privileged
    Sysadmin,
}

impl Profile {
    fn security_context(self) -> Value {
        match self {
            Self::General => json!({"capabilities": {"add": ["SYS_PTRACE"]}}),
            Self::Baseline => Value::Null,
            Self::Restricted => json!({
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            }),
            Self::Netadmin => json!({"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}}),
            Self::Sysadmin => json!({"privileged": true}),
        }
    }
}

impl Arguments {
    fn container(&self, name: &str) -> Result<Value> {
        let variable = |pair: &String| {
            let (name, value) = pair.split_once('=').with_context(|| format!("--env {pair:?} is not NAME=VALUE"))?;
            Ok(json!({"name": name, "value": value}))
        };
        Ok(json!({
            "name": name,
            "image": self.image,
            "imagePullPolicy": self.image_pull_policy,
            "command": (!self.command.is_empty()).then_some(&self.command),
            "env": self.env.iter().map(variable).collect::<Result<Vec<_>>>()?,
            "targetContainerName": self.target,
            "securityContext": self.profile.security_context(),
            "stdin": self.interaction.stdin,
            // So a shell ends with its session.
            "stdinOnce": self.interaction.stdin,
            "tty": self.interaction.tty,
        }))
    }
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { interaction, attach, quiet, .. } = &arguments;
    interaction.check()?;
    let pod = arguments.pod.find(Matching::WholeName).await?;
    let random = || format!("debugger-{}", String::from_iter((0..5).map(|_| fastrand::lowercase())));
    let name = arguments.container.clone().unwrap_or_else(random);
    let request = http::Request::post(format!("/ephemeralContainers/{}", title(&pod)));
    client::send_with(request, arguments.container(&name)?.to_string()).await?;
    if !quiet {
        say!("Starting container {name} in pod {}.", title(&pod));
    }
    let path = format!("{}/{name}", title(&pod));
    let state = await_state(&pod, &name, &["running", "terminated"]).await?;
    if !interaction.stdin && !attach {
        return Ok(ExitCode::SUCCESS);
    }
    let attached = match interaction.stdin && state["running"].is_object() {
        true => Some(Connection::open(&format!("/attach/{path}?{}", interaction.query())).await),
        false => None,
    };
    if let Some(Ok(connection)) = attached {
        if interaction.tty && !quiet {
            say!("If you see no prompt, press Enter.");
        }
        match interaction.relay(connection).await? {
            0 => {}
            interrupted => return Ok(interrupted.into()),
        }
    } else {
        // A short command may have ended by now. Its output is in its log.
        if let Some(Err(refusal)) = attached {
            tokio::time::timeout(EXIT_LAG, await_state(&pod, &name, &["terminated"])).await.map_err(|_| refusal)??;
        }
        logs::print_log(&format!("/containerLogs/{path}?follow=true"), None).await?;
    }
    let code = await_state(&pod, &name, &["terminated"]).await?["terminated"]["exitCode"].as_u64();
    Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
}

async fn await_state(pod: &Value, container: &str, wanted: &[&str]) -> Result<Value> {
    loop {
        let pods = client::pods(Some(text(&pod["metadata"]["namespace"]))).await?;
        let now = pods.iter().find(|now| now["metadata"]["uid"] == pod["metadata"]["uid"]);
        let status = &now.with_context(|| format!("pod {} is gone", title(pod)))?["status"];
        let own = client::statuses(status).find(|own| own["name"] == container);
        let state = own.map_or(&Value::Null, |own| &own["state"]);
        let is_stuck = !matches!(text(&state["waiting"]["reason"]), "" | "ContainerCreating" | "PodInitializing");
        if is_stuck || state["terminated"]["reason"] == "StartError" {
            bail!("container {container} cannot start: {}", escaped(&describe::state(state)));
        }
        if wanted.iter().any(|name| state[name].is_object()) {
            return Ok(state.clone());
        }
        if matches!(text(&status["phase"]), "Succeeded" | "Failed") {
            bail!("pod {} has ended", title(pod));
        }
        tokio::time::sleep(POLL).await;
    }
}
