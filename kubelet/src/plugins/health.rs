//! What DRA drivers say of the health of their devices.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use coracle_proto::plugins::Empty;
use coracle_proto::plugins::dra::{self, DraHealth, DraHealthAlpha};
use coracle_proto::{Code, Status, grpc};
use futures::StreamExt;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::spec::seconds;

/// How long a report holds, unless its driver says otherwise.
const REPORT_LIFE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(5);
/// The API server refuses a status with a longer one.
const LONGEST_MESSAGE: usize = 1024;

struct Report {
    /// As a pod's status spells it.
    health: &'static str,
    message: String,
    expires: Instant,
}

/// By `driver/pool/device`.
type Reports = BTreeMap<String, Report>;

#[derive(Clone)]
pub(super) struct Health {
    reports: Arc<Mutex<Reports>>,
    changed: watch::Sender<()>,
}

/// Takes in a driver's list, and drops what has expired. Returns whether a pod's status could change by that.
fn update(reports: &mut Reports, driver: &str, devices: Vec<dra::DeviceHealth>, now: Instant) -> bool {
    let mut has_changed = false;
    for dra::DeviceHealth { device, health, health_check_timeout_seconds, mut message } in devices {
        let device = device.unwrap_or_default();
        let health = match health {
            dra::HEALTHY => "Healthy",
            dra::UNHEALTHY => "Unhealthy",
            _ => "Unknown",
        };
        if message.len() > LONGEST_MESSAGE {
            message.truncate(message.floor_char_boundary(LONGEST_MESSAGE - 3));
            message += "...";
        }
        let life = if health_check_timeout_seconds > 0 { seconds(health_check_timeout_seconds) } else { REPORT_LIFE };
        let id = format!("{driver}/{}/{}", device.pool_name, device.device_name);
        has_changed |= reports.get(&id).is_none_or(|old| old.health != health || old.message != message);
        reports.insert(id, Report { health, message, expires: now + life });
    }
    let count = reports.len();
    reports.retain(|_, report| report.expires > now);
    has_changed || reports.len() < count
}

/// Forgets a driver's reports when its stream ends, or the driver goes.
struct Listening<'a>(&'a Health, &'a str);

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.0.reports().retain(|id, _| id.split('/').next() != Some(self.1));
        self.0.changed.send_replace(());
    }
}

impl Health {
    pub fn new(changed: watch::Sender<()>) -> Self {
        Self { reports: Arc::default(), changed }
    }

    fn reports(&self) -> MutexGuard<'_, Reports> {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The health of `driver/pool/device`, and the driver's words on it.
    pub fn of(&self, device: &str) -> (&'static str, String) {
        self.reports().get(device).map_or(("Unknown", String::new()), |report| (report.health, report.message.clone()))
    }

    /// Returns only if the driver does not report health.
    pub async fn follow(&self, driver: &str, client: grpc::Client) {
        for is_alpha in [false, true] {
            while !self.listen(driver, &client, is_alpha).await.is_err_and(|it| it.code() == Code::Unimplemented) {
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    async fn listen(&self, driver: &str, client: &grpc::Client, is_alpha: bool) -> Result<(), Status> {
        let opened = match is_alpha {
            true => DraHealthAlpha::node_watch_resources(client, Empty {}),
            false => DraHealth::node_watch_resources(client, Empty {}),
        };
        let mut lists = opened.await?;
        let _listening = Listening(self, driver);
        loop {
            let expiry = self.reports().values().map(|report| report.expires).min();
            let devices = tokio::select! {
                list = lists.next() => match list {
                    Some(list) => list?.devices,
                    None => return Ok(()),
                },
                () = tokio::time::sleep_until(expiry.unwrap_or_else(Instant::now)), if expiry.is_some() => Vec::new(),
            };
            if update(&mut self.reports(), driver, devices, Instant::now()) {
                self.changed.send_replace(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_holds_until_its_timeout_and_its_message_is_cut() {
        let said = || vec![dra::DeviceHealth { health: dra::UNHEALTHY, message: "é".repeat(600), ..<_>::default() }];
        let start = Instant::now();
        let mut reports = Reports::new();
        assert!(update(&mut reports, "d", said(), start));
        assert_eq!(reports["d//"].message, "é".repeat(510) + "...");
        assert!(!update(&mut reports, "d", said(), start + REPORT_LIFE / 2));
        assert!(!update(&mut reports, "d", Vec::new(), start + REPORT_LIFE));
        assert!(update(&mut reports, "d", Vec::new(), start + REPORT_LIFE * 2) && reports.is_empty());
    }
}
