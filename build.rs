//! Asks the linker for a smaller release binary, where it and the C library can give one.

use std::env::var_os;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

const WANTED: [&str; 2] = [
    // Relocations as bitmaps: glibc 2.36 and later.
    "-Wl,-z,pack-relative-relocs",
    // One copy of identical functions: lld and gold.
    "-Wl,--icf=all",
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A flag is tried by running a program that was linked with it, which a cross build cannot do.
    if var_os("PROFILE") == Some("release".into()) && var_os("HOST") == var_os("TARGET") {
        for flag in WANTED.into_iter().filter(|flag| works(flag) == Some(true)) {
            println!("cargo::rustc-link-arg-bins={flag}");
        }
    }
}

fn works(flag: &str) -> Option<bool> {
    let program = PathBuf::from(var_os("OUT_DIR")?).join("trial");
    let source = program.with_extension("rs");
    std::fs::write(&source, "fn main() {}").ok()?;
    let mut rustc = Command::new(var_os("RUSTC")?);
    rustc.arg(&source).arg("-o").arg(&program).arg("-Clink-arg=-Wl,--fatal-warnings").arg(format!("-Clink-arg={flag}"));
    rustc.args(var_os("RUSTC_LINKER").map(|linker| OsString::from_iter(["-Clinker=".into(), linker])));
    Some(rustc.output().ok()?.status.success() && Command::new(&program).output().ok()?.status.success())
}
