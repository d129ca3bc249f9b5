//! `coracle completions` and `coracle man`: the command line, described for shells and for man(1).

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::shells::{Bash, Fish, Zsh};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Fish,
    Zsh,
}

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that is to read it
    shell: Shell,
}

#[derive(clap::Args)]
pub struct Pages {
    /// Where the pages go; it is made if it is missing
    folder: PathBuf,
}

pub fn completions(Completions { shell }: &Completions, mut line: clap::Command) -> Result<()> {
    // The generators panic at a closed pipe.
    let mut script = Vec::new();
    let name = line.get_name().to_owned();
    match shell {
        Shell::Bash => clap_complete::generate(Bash, &mut line, name, &mut script),
        Shell::Fish => clap_complete::generate(Fish, &mut line, name, &mut script),
        Shell::Zsh => clap_complete::generate(Zsh, &mut line, name, &mut script),
    }
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn pages(Pages { folder }: &Pages, line: clap::Command) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(line, folder))
        .with_context(|| format!("cannot write the pages into {}", folder.display()))
}
