//! `coracle login` and `coracle logout`: the registry logins with which the node pulls for every pod.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_base::{state_file, yaml};
use coracle_images::{Login, Reference};
use coracle_kubelet::credentials;
use rustix::termios::{self, LocalModes, OptionalActions};
use serde_json::{Map, Value, json};

use super::{images, print};

const PASSWORD_LIMIT: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Registry {
    /// Its host, with the port if it has one
    #[arg(default_value = "docker.io")]
    registry: String,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    registry: Registry,
    /// The user's name; without it, you are asked
    #[arg(short, long)]
    username: Option<String>,
    /// The password or token. Other users of this machine can see it there, unlike on standard input
    #[arg(short, long, conflicts_with = "password_stdin")]
    password: Option<String>,
    /// Read the password or token from standard input
    #[arg(long, requires = "username")]
    password_stdin: bool,
    /// Store it without asking the registry whether it is right
    #[arg(long)]
    offline: bool,
}

/// The host that a key of config.json, or an argument, stands for. None for one that has a path of its own.
fn host_of(key: &str) -> Option<&str> {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let host = if matches!(host, "index.docker.io" | "registry-1.docker.io") { "docker.io" } else { host };
    matches!(path.trim_end_matches('/'), "" | "v1" | "v2").then_some(host)
}

impl Registry {
    /// The name of an image there.
    fn parse(&self) -> Result<Reference> {
        let host = host_of(&self.registry).unwrap_or_default();
        let image = Reference::parse(&format!("{host}/any")).ok().filter(|image| image.registry == host);
        image.with_context(|| format!("{:?} is no registry's host, such as registry.example:5000", self.registry))
    }
}

pub async fn login(arguments: Arguments) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root may change the node's logins");
    let image = arguments.registry.parse()?;
    let user = arguments.username.map_or_else(|| ask("Username", true), Ok)?;
    let password = match arguments.password {
        Some(password) => password,
        None if arguments.password_stdin => std::io::read_to_string(std::io::stdin().take(PASSWORD_LIMIT))?,
        None => ask("Password", false)?,
    };
    let password = password.trim_end_matches(['\r', '\n']);
    ensure!(!user.is_empty() && !user.contains(':'), "the user's name is empty, or has a colon");
    ensure!(!password.is_empty(), "the password is empty");
    if !arguments.offline {
        let login = Login::Password { user: user.clone(), password: password.to_owned() };
        let checked = images::open_store()?.check_login(&image, &login).await;
        checked.with_context(|| format!("cannot log in to {}, and nothing is stored", image.registry))?;
    }
    let entry = json!({"auth": BASE64_STANDARD.encode(format!("{user}:{password}"))});
    let file = store(&image.registry, Some(entry))?;
    Ok(print(format_args!("Login succeeded. It is in {}, and serves every pod of this node.\n", file.display()))?)
}

pub fn logout(registry: &Registry) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root may change the node's logins");
    let host = registry.parse()?.registry;
    let file = store(&host, None)?;
    Ok(print(format_args!("The login for {host} is removed from {}.\n", file.display()))?)
}

fn ask(what: &str, echo: bool) -> Result<String> {
    let stdin = std::io::stdin();
    ensure!(stdin.is_terminal(), "there is no terminal to ask on: give --username and --password-stdin");
    let before = termios::tcgetattr(&stdin)?;
    let mut asking = before.clone();
    asking.local_modes.set(LocalModes::ECHO, echo);
    asking.local_modes.insert(LocalModes::ECHONL);
    termios::tcsetattr(&stdin, OptionalActions::Now, &asking)?;
    eprint!("{what}: ");
    let mut line = String::new();
    let read = stdin.read_line(&mut line);
    termios::tcsetattr(&stdin, OptionalActions::Now, &before)?;
    Ok(read.map(|_| line.trim_end_matches(['\r', '\n']).to_owned())?)
}

/// Sets or removes one registry's entry, and returns the file.
fn store(host: &str, entry: Option<Value>) -> Result<PathBuf> {
    let root_dir = images::root_dir();
    let file = root_dir.join("config.json");
    // The node reads only the first file that it finds, so the logins of the one that this hides come along.
    let mut document = match credentials::node_files(&root_dir).into_iter().find(|path| path.is_file()) {
        None => Map::new(),
        Some(own) if own == file => read(&own)?,
        Some(other) => {
            let mut hidden = read(&other)?;
            let auths = if other.ends_with("config.json") { hidden.remove("auths") } else { Some(hidden.into()) };
            say!("The logins of {} are copied, since the node will no longer read it.", other.display());
            Map::from_iter([("auths".to_owned(), auths.unwrap_or_default())])
        }
    };
    let mut auths = match document.remove("auths") {
        Some(Value::Object(auths)) => auths,
        _ => Map::new(),
    };
    let count = auths.len();
    auths.retain(|key, _| host_of(key) != Some(host));
    match entry {
        Some(entry) => drop(auths.insert(host.to_owned(), entry)),
        None => ensure!(auths.len() < count, "the node has no login for {host}"),
    }
    document.insert("auths".to_owned(), auths.into());
    let text = format!("{:#}\n", Value::from(document));
    state_file::replace(&file, text.as_bytes(), 0o600).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(file)
}

fn read(file: &Path) -> Result<Map<String, Value>> {
    let bytes = yaml::read(file)?;
    // The parser's own message may quote a password.
    match yaml::parse_json(&bytes).map(yaml::Node::into_value) {
        Ok(Value::Object(document)) => Ok(document),
        _ if bytes.trim_ascii().is_empty() => Ok(Map::new()),
        _ => bail!("{} is not a JSON object: mend or remove it", file.display()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_registry_is_one_entry() {
        let keys = ["https://index.docker.io/v1/", "docker.io", "http://r.test:5000/", "r.test/team"];
        assert_eq!(keys.map(host_of), [Some("docker.io"), Some("docker.io"), Some("r.test:5000"), None]);
        assert!(["busybox", "r.test/team", ""].iter().all(|it| Registry { registry: (*it).into() }.parse().is_err()));
    }
}
