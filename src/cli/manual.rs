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
    Ok(std::io::stdout().write_all(with_names(*shell, &String::from_utf8_lossy(&script)).as_bytes())?)
}

/// Has the script ask `complete` for names first. Where that has none, the generated rules apply.
fn with_names(shell: Shell, script: &str) -> String {
    const START: &str = "_coracle() {\n";
    let asking = match shell {
        Shell::Bash => {
            r#"    mapfile -t COMPREPLY < <("$1" __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
    [[ ${COMPREPLY[0]-} == *[:/] ]] && compopt -o nospace 2>/dev/null
    ((${#COMPREPLY[@]})) && return 0
"#
        }
        Shell::Zsh => {
            r#"    local -a names=(${(f)"$($words[1] __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    (($#names)) && { compadd -S '' -- ${(M)names:#*[:/]}; compadd -- ${names:#*[:/]}; return 0 }
"#
        }
        Shell::Fish => {
            return script.to_owned()
                + r#"
function __fish_coracle_names
    set -l typed (commandline -ct)
    coracle __complete (commandline -opc)[2..-1] "$typed" 2>/dev/null
end
complete -c coracle -n 'count (__fish_coracle_names) >/dev/null' -f -a '(__fish_coracle_names)'
complete -c coracle -n 'count (__fish_coracle_names) >/dev/null' -x -a '(__fish_coracle_names)' \
    -s c -s n -l container -l namespace -l target -l image -l for
"#;
        }
    };
    script.replacen(START, &format!("{START}{asking}"), 1)
}

pub fn pages(Pages { folder }: &Pages, line: clap::Command) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(line, folder))
        .with_context(|| format!("cannot write the pages into {}", folder.display()))
}
