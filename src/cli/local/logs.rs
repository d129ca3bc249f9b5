//! `coracle logs`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_kubelet::config::duration;
use http_body_util::BodyExt;

use super::client::{self, ContainerName, Matching};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    container: ContainerName,
    /// Go on until the container ends
    #[arg(short, long)]
    follow: bool,
    /// The run before the current one
    #[arg(short, long)]
    previous: bool,
    /// Only the last lines
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// Only what is newer than this, such as 30s or 2h
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| duration::parse(text).ok_or("not a duration such as 10m"))]
    since: Option<Duration>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
}

pub async fn run(Arguments { container, follow, previous, tail, since, timestamps }: Arguments) -> Result<()> {
    let mut path = format!(
        "/containerLogs/{}?follow={follow}&previous={previous}&timestamps={timestamps}",
        container.path(Matching::Start).await?
    );
    path.extend(tail.map(|lines| format!("&tailLines={lines}")));
    path.extend(since.map(|since| format!("&sinceSeconds={}", since.as_secs().max(1))));
    let mut body = client::send(http::Request::get(path)).await?.into_body();
    let mut output = std::io::stdout();
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame.context("the node has broken off the log")?.into_data() {
            output.write_all(&data)?;
            output.flush()?;
        }
    }
    Ok(())
}
