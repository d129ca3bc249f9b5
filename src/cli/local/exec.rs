//! `coracle exec`.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::client::{ContainerName, Matching};
use super::describe;
use super::stream::{Connection, Interaction};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    container: ContainerName,
    #[command(flatten)]
    interaction: Interaction,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// A container that commands can be run in.
pub struct Container {
    /// `namespace/pod/container`.
    pub path: String,
    status: Value,
}

pub async fn run(Arguments { container, interaction, command }: Arguments) -> Result<ExitCode> {
    interaction.check()?;
    let command: Vec<_> = command.iter().map(String::as_str).collect();
    let connection = Container::find(&container).await?.start(&command, &interaction).await?;
    Ok(interaction.relay(connection).await?.into())
}

impl Container {
    pub async fn find(name: &ContainerName) -> Result<Self> {
        let (path, status) = name.find(Matching::WholeName).await?;
        Ok(Self { path, status })
    }

    pub async fn start(&self, command: &[&str], interaction: &Interaction) -> Result<Connection> {
        let words = command.iter().map(|word| ("command", word));
        let query = form_urlencoded::Serializer::new(interaction.query()).extend_pairs(words).finish();
        let opened = Connection::open(&format!("/exec/{}?{query}", self.path)).await;
        opened.map_err(|refusal| match &self.status["state"] {
            state if state["running"].is_object() => refusal,
            state => anyhow!("container {} is not running: {}", self.path, describe::state(state)),
        })
    }
}
