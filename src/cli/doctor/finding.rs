//! What a check found, and how it is shown.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::cli::local::{Format, escaped};
use crate::cli::print;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Pods run, but something will not work.
    Warning,
    /// The node or its pods will not start.
    Fault,
}

#[derive(Serialize)]
pub struct Finding {
    check: &'static str,
    pub status: Status,
    detail: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    mend: String,
}

impl Finding {
    pub fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, status: Status::Ok, detail: detail.into(), mend: String::new() }
    }

    pub fn warning(check: &'static str, detail: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { check, status: Status::Warning, detail: detail.into(), mend: mend.into() }
    }

    pub fn fault(check: &'static str, detail: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { check, status: Status::Fault, detail: detail.into(), mend: mend.into() }
    }

    pub fn sentence(&self) -> String {
        escaped(&format!("{}: {}. {}", self.check, self.detail, self.mend))
    }

    pub fn at_most_a_warning_unless(self, check: &str) -> Self {
        let is_lowered = self.status == Status::Fault && self.check != check;
        Self { status: if is_lowered { Status::Warning } else { self.status }, ..self }
    }
}

/// Prints the warnings, and makes one error of the faults.
pub fn refuse_faults(findings: &[Finding]) -> Result<()> {
    let with = |status| findings.iter().filter(move |finding| finding.status == status);
    let faults: Vec<_> = with(Status::Fault).map(Finding::sentence).collect();
    anyhow::ensure!(faults.is_empty(), "this box is not ready to be a node. {}", faults.join("\n"));
    Ok(with(Status::Warning).try_for_each(|finding| print(format_args!("warning: {}\n", finding.sentence())))?)
}

/// Prints the findings. The code is 1 if one of them is a fault.
pub fn report(findings: &[Finding], format: Format) -> Result<ExitCode> {
    let count = |status| findings.iter().filter(|finding| finding.status == status).count();
    let faults = count(Status::Fault);
    let warnings = count(Status::Warning);
    if format == Format::Json {
        print(format_args!("{:#}\n", json!({"faults": faults, "warnings": warnings, "checks": findings})))?;
    } else {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        let colour = std::io::stdout().is_terminal() && !refused;
        findings.iter().try_for_each(|finding| print(format_args!("{}", lines(finding, colour))))?;
        print(format_args!("\nFaults: {faults}. Warnings: {warnings}.\n"))?;
    }
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn lines(Finding { check, status, detail, mend }: &Finding, colour: bool) -> String {
    let (word, code) = match status {
        Status::Ok => ("ok", 32),
        Status::Warning => ("warning", 33),
        Status::Fault => ("FAULT", 31),
    };
    let word = if colour { format!("\x1b[{code}m{word:7}\x1b[0m") } else { format!("{word:7}") };
    let mend = if mend.is_empty() { String::new() } else { format!("{:24}-> {}\n", "", escaped(mend)) };
    format!("{word}  {check:13}  {}\n{mend}", escaped(detail))
}
