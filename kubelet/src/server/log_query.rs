//! `/logs/?query=…`: the log of a service from the journal, or else from its file.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use futures::StreamExt;
use http::StatusCode;
use jiff::Timestamp;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio_util::io::ReaderStream;

use super::reply::{self, Outcome, Query, Refusal};
use super::system_logs;

const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_SERVICES: usize = 4;
const MOST_LINES: i64 = 100_000;

/// The query's options, as those of journalctl.
fn options(query: &Query) -> Result<Vec<String>, Refusal> {
    let given = |name| query.get(name).filter(|value| !value.is_empty());
    let invalid = |name: &str, value: &str, why: &str| Refusal::bad(format!("{name}: Invalid value: {value:?}: {why}"));
    let mut options = Vec::new();
    let mut earliest = Timestamp::MIN;
    for (name, option) in [("sinceTime", "since"), ("untilTime", "until")] {
        let Some(value) = given(name) else { continue };
        let time: Timestamp = value.parse().map_err(|_| invalid(name, value, "invalid time format"))?;
        if time < std::mem::replace(&mut earliest, time) {
            return Err(invalid(name, value, "must be after `sinceTime`"));
        }
        options.push(format!("--{option}=@{}", time.as_second()));
    }
    for (name, option, least, most) in [("tailLines", "lines", 0, MOST_LINES), ("boot", "boot", -MOST_LINES, 0)] {
        let Some(value) = given(name) else { continue };
        let number = value.parse().ok().filter(|number: &i64| (least..=most).contains(number));
        let number =
            number.ok_or_else(|| invalid(name, value, &format!("must be between {least} and {most}, inclusive")))?;
        options.push(format!("--{option}={number}"));
    }
    options.extend(given("pattern").map(|pattern| format!("--grep={pattern}")));
    Ok(options)
}

fn is_service(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:@".contains(&byte));
    is_plain && (1..=256).contains(&name.len())
}

pub async fn serve(query: &Query, pod_logs: &Path) -> Outcome {
    let names: Vec<_> = query.all("query").collect();
    let options = options(query)?;
    let refuse = |why: &str| Err(Refusal::new(StatusCode::NOT_ACCEPTABLE, format!("query: Invalid value: {why}")));
    match names[..] {
        [file] if file.contains('/') && options.is_empty() => return system_logs::serve(file, pod_logs).await,
        [file] if file.contains('/') => return refuse("cannot specify file with options"),
        _ if names.len() > MOST_SERVICES => return refuse("must have at most 4 items"),
        _ if !names.iter().all(|name| is_service(name)) => return refuse("must be one file, or names of services"),
        _ => {}
    }
    let listed = journalctl().args(["--field", "_SYSTEMD_UNIT"]).output();
    let listed = tokio::time::timeout(TIMEOUT, listed).await.ok().and_then(Result::ok).map(|output| output.stdout);
    let listed = String::from_utf8(listed.unwrap_or_default()).unwrap_or_default();
    let has = |name: &str| listed.lines().any(|unit| unit == name || unit.strip_suffix(".service") == Some(name));
    let units = names.iter().map(|name| if *name == "kubelet" && has("coracle") { "coracle" } else { name });
    let units: Vec<_> = units.collect();
    match units.iter().find(|unit| !has(unit)) {
        None => from_journal(&units, &options),
        Some(name) if units.len() > 1 || !options.is_empty() => {
            refuse(&format!("the journal lacks {name}, and a log file is served only alone and without options"))
        }
        Some(name) => from_file(name, pod_logs).await,
    }
}

fn journalctl() -> Command {
    let mut command = Command::new("journalctl");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

fn from_journal(units: &[&str], options: &[String]) -> Outcome {
    let mut command = journalctl();
    command.args(["--utc", "--no-pager", "--output=short-precise"]).args(options);
    let mut child =
        command.args(units.iter().map(|unit| format!("--unit={unit}"))).spawn().map_err(Refusal::internal)?;
    let pipes = child.stdout.take().zip(child.stderr.take());
    let (lines, errors) = pipes.ok_or_else(|| Refusal::internal("journalctl has no output"))?;
    // The program is killed when its time is over, or the caller has gone.
    let end = async move {
        tokio::time::sleep(TIMEOUT).await;
        drop(child);
    };
    Ok(reply::streamed(reply::TEXT, ReaderStream::new(lines.chain(errors)).take_until(end).boxed()))
}

async fn from_file(service: &str, pod_logs: &Path) -> Outcome {
    for file in [format!("/{service}"), format!("/{service}.log"), format!("/{service}/{service}.log")] {
        match system_logs::serve(&file, pod_logs).await {
            Ok(found) if found.status() == StatusCode::OK => return Ok(found),
            _ => {}
        }
    }
    Ok(reply::text(format!("\nlog not found for {service}\n")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_option_is_one_argument_and_a_bad_one_is_refused() {
        let of = |query: &str| options(&Query::parse(query.as_bytes())).ok();
        let all = of("sinceTime=1970-01-01T01:00:09%2B01:00&tailLines=5&boot=-1&pattern=a+--file%3D/x").unwrap();
        assert_eq!(all, ["--since=@9", "--lines=5", "--boot=-1", "--grep=a --file=/x"]);
        let backwards = "sinceTime=2001-01-01T00:00:00Z&untilTime=2000-01-01T00:00:00Z";
        for bad in ["boot=1", "tailLines=100001", "tailLines=all", "sinceTime=today", backwards] {
            assert_eq!(of(bad), None, "{bad}");
        }
    }
}
