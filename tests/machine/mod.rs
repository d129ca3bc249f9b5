//! Runs a test on a private machine: `tests/lab/lab run --bare`, with its own namespaces, cgroups and system folders.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

pub const BINARY: &str = env!("CARGO_BIN_EXE_coracle");
const INSIDE: &str = "CORACLE_TEST_MACHINE";

/// Starts the calling test again inside a private machine, and runs `test` only there. It needs root.
pub fn run(test: impl Future<Output = ()>) {
    let name = std::env::var(INSIDE).unwrap_or_else(|_| std::thread::current().name().unwrap().to_owned());
    if std::env::var_os(INSIDE).is_some() {
        let lab = std::fs::read("/proc/1/cmdline").unwrap();
        assert!(String::from_utf8_lossy(&lab).contains("\0--bare\0"), "{INSIDE} is set outside the lab");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        return runtime.block_on(async { tokio::time::timeout(wait_limit() * 6, test).await.expect("the test hangs") });
    }
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/lab/lab"))
        .args(["run", "--bare", BINARY, "--"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", &name, "--nocapture", "--include-ignored"])
        .env(INSIDE, &name)
        .output()
        .unwrap();
    let said = format!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    println!("{said}");
    assert!(output.status.success() && said.contains(" 1 passed;"), "{name} failed on its machine");
}

/// `LAB_SLOW` stretches it, as it does the lab's own waits.
fn wait_limit() -> Duration {
    Duration::from_secs(30) * std::env::var("LAB_SLOW").map_or(1, |factor| factor.parse().unwrap())
}

/// Asks until there is an answer.
pub async fn eventually<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let begun = Instant::now();
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(begun.elapsed() < wait_limit(), "waited in vain for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Runs a shell script that must succeed, and returns its output without the last newline.
pub fn sh(script: &str) -> String {
    let output = Command::new("bash").args(["-euc", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}
