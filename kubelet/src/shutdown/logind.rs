//! systemd-logind's delay lock, which holds a shutdown back while pods stop.

use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use tracing::warn;
use zbus::zvariant::{OwnedFd, OwnedValue};
use zbus::{Connection, MessageStream};

const NAME: &str = "org.freedesktop.login1";
const PATH: &str = "/org/freedesktop/login1";
const MANAGER: &str = "org.freedesktop.login1.Manager";
const DROP_IN: &str = "/run/systemd/logind.conf.d/99-kubelet.conf";

pub struct Logind {
    bus: Connection,
    signals: MessageStream,
}

impl Logind {
    /// Connects, and raises logind's longest delay to `needed`.
    pub async fn connect(needed: Duration) -> Result<Self> {
        let bus = Connection::system().await?;
        let rule = format!("type='signal',sender='{NAME}',interface='{MANAGER}',member='PrepareForShutdown'");
        let logind = Self { signals: MessageStream::for_match_rule(rule.as_str(), &bus, Some(4)).await?, bus };
        if logind.longest_delay().await? < needed
            && let Err(cause) = logind.raise_delay(needed).await
        {
            warn!("pods may get less than {needed:?} at shutdown: {cause:#}");
        }
        Ok(logind)
    }

    async fn longest_delay(&self) -> Result<Duration> {
        let properties = Some("org.freedesktop.DBus.Properties");
        let answer =
            self.bus.call_method(Some(NAME), PATH, properties, "Get", &(MANAGER, "InhibitDelayMaxUSec")).await?;
        Ok(Duration::from_micros(answer.body().deserialize::<OwnedValue>()?.try_into()?))
    }

    async fn raise_delay(&self, needed: Duration) -> Result<()> {
        std::fs::create_dir_all(std::path::Path::new(DROP_IN).with_file_name(""))?;
        std::fs::write(DROP_IN, format!("[Login]\nInhibitDelayMaxSec={}\n", needed.as_secs_f64().ceil()))?;
        let systemd = Some("org.freedesktop.systemd1");
        let manager = Some("org.freedesktop.systemd1.Manager");
        let reload = ("systemd-logind.service", "main", libc::SIGHUP);
        self.bus.call_method(systemd, "/org/freedesktop/systemd1", manager, "KillUnit", &reload).await?;
        for _ in 0..10 {
            tokio::time::sleep(Duration::from_millis(300)).await;
            if self.longest_delay().await? >= needed {
                return Ok(());
            }
        }
        anyhow::bail!("another file overrides InhibitDelayMaxSec in {DROP_IN}")
    }

    /// The lock lasts until the descriptor is dropped.
    pub async fn delay(&self) -> Result<OwnedFd> {
        let lock = ("shutdown", "kubelet", "Pods need time to stop", "delay");
        Ok(self.bus.call_method(Some(NAME), PATH, Some(MANAGER), "Inhibit", &lock).await?.body().deserialize()?)
    }

    /// Waits until a shutdown begins (`true`) or is called off (`false`).
    pub async fn wait_for(&mut self, shutting_down: bool) -> Result<()> {
        while let Some(signal) = self.signals.next().await {
            if signal?.body().deserialize::<bool>()? == shutting_down {
                return Ok(());
            }
        }
        anyhow::bail!("the system bus has closed")
    }
}
