//! Asks the linker for a smaller release binary, where it can give one.

use std::env::var_os;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A release aborts at a panic and has no symbols, so nothing would read these tables. They are an eighth of the file.
const NO_UNWIND_TABLES: &str = "SECTIONS { /DISCARD/ : { *(.eh_frame) } } INSERT AFTER .text;";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // A flag is tried by running a program that was linked with it, which a cross build cannot do.
    let is_native_release = var_os("PROFILE") == Some("release".into()) && var_os("HOST") == var_os("TARGET");
    let Some(folder) = var_os("OUT_DIR").map(PathBuf::from).filter(|_| is_native_release) else { return Ok(()) };
    let script = folder.join("no-unwind-tables.ld");
    std::fs::write(&script, NO_UNWIND_TABLES)?;
    // The first keeps one copy of identical functions, which lld and gold can do.
    for flag in ["-Wl,--icf=all".to_owned(), format!("-Wl,--no-eh-frame-hdr,-T,{}", script.display())] {
        if works(&flag, &folder) == Some(true) {
            println!("cargo::rustc-link-arg-bins={flag}");
        }
    }
    Ok(())
}

fn works(flag: &str, folder: &Path) -> Option<bool> {
    let program = folder.join("trial");
    let source = program.with_extension("rs");
    std::fs::write(&source, "fn main() {}").ok()?;
    let mut rustc = Command::new(var_os("RUSTC")?);
    rustc.arg(&source).arg("-o").arg(&program).arg("-Clink-arg=-Wl,--fatal-warnings").arg(format!("-Clink-arg={flag}"));
    rustc.args(var_os("RUSTC_LINKER").map(|linker| OsString::from_iter(["-Clinker=".into(), linker])));
    Some(rustc.output().ok()?.status.success() && Command::new(&program).output().ok()?.status.success())
}
