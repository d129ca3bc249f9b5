//! Slices and scopes, made through systemd's D-Bus interface.

use std::io;
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::Mutex;
use zbus::zvariant::{DynamicType, OwnedObjectPath, Value};
use zbus::{Connection, MatchRule, Message, MessageStream};

use super::layout;
use super::limits::{Limits, group_weight};

const MANAGER: &str = "org.freedesktop.systemd1.Manager";
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

type Properties = Vec<(&'static str, Value<'static>)>;

static BUS: Mutex<Option<Connection>> = Mutex::const_new(None);

async fn call(bus: &Connection, method: &str, body: &(impl serde::Serialize + DynamicType)) -> zbus::Result<Message> {
    bus.call_method(Some("org.freedesktop.systemd1"), "/org/freedesktop/systemd1", Some(MANAGER), method, body).await
}

/// Calls a method that queues a job, and waits for the job's end.
async fn job(bus: &Connection, method: &str, body: &(impl serde::Serialize + DynamicType)) -> zbus::Result<()> {
    let rule = MatchRule::builder().msg_type(zbus::message::Type::Signal).interface(MANAGER)?.member("JobRemoved")?;
    // The queue must hold the signals that come before the answer, or the connection stalls.
    let mut ended = MessageStream::for_match_rule(rule.build(), bus, Some(4096)).await?;
    let queued: OwnedObjectPath = call(bus, method, body).await?.body().deserialize()?;
    while let Some(signal) = ended.next().await {
        let (_, job, _, result): (u32, OwnedObjectPath, String, String) = signal?.body().deserialize()?;
        if job == queued {
            return if result == "done" {
                Ok(())
            } else {
                Err(zbus::Error::Failure(format!("its job ended as {result}")))
            };
        }
    }
    Err(zbus::Error::Failure("the bus closed".into()))
}

/// Runs `work` on the shared connection, which is dialled anew when it fails.
async fn with_bus<F>(unit: &str, work: impl FnOnce(Connection) -> F) -> io::Result<()>
where
    F: Future<Output = zbus::Result<()>>,
{
    let attempt = async {
        let mut shared = BUS.lock().await;
        let bus = match &*shared {
            Some(bus) => bus.clone(),
            None => shared.insert(Connection::system().await?).clone(),
        };
        drop(shared);
        work(bus).await
    };
    let cause = match tokio::time::timeout(CALL_TIMEOUT, attempt).await {
        Ok(Ok(())) => return Ok(()),
        // systemd has answered, so the connection is sound.
        Ok(Err(error @ zbus::Error::MethodError(..))) => {
            return Err(io::Error::other(format!("systemd unit {unit}: {error}")));
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => "no answer".into(),
    };
    *BUS.lock().await = None;
    Err(io::Error::other(format!("systemd unit {unit}: {cause}")))
}

fn is(error: &zbus::Error, kind: &str) -> bool {
    matches!(error, zbus::Error::MethodError(name, ..) if name.ends_with(kind))
}

async fn start(bus: &Connection, unit: &str, properties: &Properties) -> zbus::Result<()> {
    job(bus, "StartTransientUnit", &(unit, "replace", properties, Vec::<(&str, Properties)>::new())).await
}

fn accounting() -> Properties {
    let on = ["CPUAccounting", "MemoryAccounting", "TasksAccounting"].map(|name| (name, true.into()));
    on.into_iter().chain([("DefaultDependencies", false.into())]).collect()
}

/// systemd rewrites a unit's files from its properties on every reload, so it must know the limits too.
fn limit_properties(limits: &Limits) -> Properties {
    let v2 = layout::get().is_v2();
    let amount = |value: i64| u64::try_from(value).unwrap_or(u64::MAX);
    let period = limits.cpu_period.unwrap_or(100_000).max(1);
    // systemd stores a quota in whole percent.
    let per_second = |quota: i64| match u64::try_from(quota) {
        Ok(quota) => (quota.saturating_mul(1_000_000) / period).div_ceil(10_000).saturating_mul(10_000),
        Err(_) => u64::MAX,
    };
    let values = [
        if v2 { ("CPUWeight", limits.cpu_shares.map(group_weight)) } else { ("CPUShares", limits.cpu_shares) },
        ("CPUQuotaPerSecUSec", limits.cpu_quota.map(per_second)),
        ("CPUQuotaPeriodUSec", limits.cpu_period),
        (if v2 { "MemoryMax" } else { "MemoryLimit" }, limits.memory.map(amount)),
        ("MemoryMin", limits.memory_min.filter(|_| v2).map(amount)),
        ("MemorySwapMax", limits.swap.filter(|_| v2).map(amount)),
        ("TasksMax", limits.pids.map(amount)),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name, value?.into()))).collect()
}

pub async fn ensure_slice(unit: &str, limits: &Limits) -> io::Result<()> {
    with_bus(unit, |bus| async move {
        let all = accounting().into_iter().chain(limit_properties(limits)).collect();
        match start(&bus, unit, &all).await {
            Err(error) if is(&error, "UnitExists") => {
                call(&bus, "SetUnitProperties", &(unit, true, limit_properties(limits))).await?;
                job(&bus, "StartUnit", &(unit, "replace")).await
            }
            result => result,
        }
    })
    .await
}

/// Makes a scope around `pid`, whose subtree systemd leaves to us.
pub async fn start_scope(unit: &str, slice: &str, pid: i32) -> io::Result<()> {
    let mut properties = accounting();
    properties.extend([
        ("Slice", slice.to_owned().into()),
        ("Delegate", true.into()),
        ("TasksMax", u64::MAX.into()),
        ("CollectMode", "inactive-or-failed".into()),
        ("PIDs", vec![pid.unsigned_abs()].into()),
    ]);
    with_bus(unit, |bus| async move {
        // By default, newer versions stop a whole scope when the OOM killer takes one of its processes.
        properties.push(("OOMPolicy", "continue".into()));
        match start(&bus, unit, &properties).await {
            Err(error) if is(&error, "PropertyReadOnly") => {
                properties.pop();
                start(&bus, unit, &properties).await
            }
            result => result,
        }
    })
    .await
}

pub async fn stop(unit: &str) -> io::Result<()> {
    with_bus(unit, |bus| async move {
        match job(&bus, "StopUnit", &(unit, "replace")).await {
            Err(error) if is(&error, "NoSuchUnit") => Ok(()),
            result => result,
        }
    })
    .await
}
