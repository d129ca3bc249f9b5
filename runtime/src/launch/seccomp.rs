//! Seccomp profiles. The daemon files each under its digest; the first worker to need it compiles it for all.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use coracle_proto::cri::{ProfileType, SecurityProfile};
use libseccomp::error::{SeccompErrno, SeccompError};
use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use serde::{Deserialize, Serialize};

use super::seccomp_default;
use crate::error::{Context, invalid_request};
use crate::sys;

const PROFILE_LIMIT: u64 = 1 << 20;

/// The part of the OCI runtime specification's profile that is honoured.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    pub default_action: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_errno_ret: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub architectures: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub syscalls: Option<Vec<Rule>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub names: Vec<String>,
    pub action: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno_ret: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<Condition>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub index: u32,
    #[serde(default)]
    pub value: u64,
    #[serde(default)]
    pub value_two: u64,
    pub op: String,
}

fn action(name: &str, errno: Option<i32>) -> io::Result<ScmpAction> {
    match ScmpAction::from_str(name, Some(errno.unwrap_or(libc::EPERM))) {
        Ok(ScmpAction::Notify) | Err(_) => Err(invalid_request(format!("the action {name:?} is not supported"))),
        Ok(action) => Ok(action),
    }
}

impl Condition {
    fn compare(&self) -> io::Result<ScmpArgCompare> {
        match self.op.parse() {
            Ok(ScmpCompareOp::MaskedEqual(_)) => {
                Ok(ScmpArgCompare::new(self.index, ScmpCompareOp::MaskedEqual(self.value), self.value_two))
            }
            Ok(op) => Ok(ScmpArgCompare::new(self.index, op, self.value)),
            Err(_) => Err(invalid_request(format!("the comparison {:?} is unknown", self.op))),
        }
    }
}

impl Profile {
    fn read(path: &str) -> io::Result<Self> {
        let mut text = Vec::new();
        if !fs::metadata(path)?.is_file()
            || File::open(path)?.take(PROFILE_LIMIT + 1).read_to_end(&mut text)? as u64 > PROFILE_LIMIT
        {
            return Err(invalid_request("it is not a regular file of at most 1 MiB"));
        }
        serde_json::from_slice::<Self>(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))?.checked()
    }

    pub fn checked(self) -> io::Result<Self> {
        action(&self.default_action, None)?;
        for rule in self.syscalls.iter().flatten() {
            action(&rule.action, None)?;
            rule.args.iter().flatten().try_for_each(|condition| condition.compare().map(drop))?;
        }
        Ok(self)
    }

    /// Gives its path in the `cache`.
    pub fn store(&self, cache: &Path) -> io::Result<PathBuf> {
        let text = serde_json::to_vec(self)?;
        let path = cache.join(hex::encode(ring::digest::digest(&ring::digest::SHA256, &text))).with_extension("json");
        if !path.exists() {
            publish(&path, &text)?;
        }
        Ok(path)
    }

    fn compile(&self) -> io::Result<Vec<u8>> {
        let failed = |error: SeccompError| io::Error::other(error.to_string());
        let otherwise = action(&self.default_action, self.default_errno_ret)?;
        let mut filter = ScmpFilterContext::new(otherwise).map_err(failed)?;
        // A binary tree is quicker to run than a list. An old library has none.
        let _ = filter.set_ctl_optimize(2);
        for name in self.architectures.iter().flatten() {
            filter.add_arch(name.parse::<ScmpArch>().map_err(failed)?).map_err(failed)?;
        }
        let mut newest = 0;
        for rule in self.syscalls.iter().flatten() {
            let verdict = action(&rule.action, rule.errno_ret)?;
            let given = rule.args.as_deref().unwrap_or_default();
            let conditions = given.iter().map(Condition::compare).collect::<io::Result<Vec<_>>>()?;
            // Two conditions on one argument are alternatives, as with runc.
            let repeats =
                given.iter().enumerate().any(|(at, it)| given[..at].iter().any(|other| other.index == it.index));
            let alternatives: Vec<_> = if repeats { conditions.chunks(1).collect() } else { vec![&conditions] };
            for call in rule.names.iter().filter_map(|name| ScmpSyscall::from_name(name).ok()) {
                newest = newest.max(Some(call.as_raw_syscall()).filter(|number| *number < 1024).unwrap_or(0));
                for conditions in alternatives.iter().filter(|_| verdict != otherwise) {
                    match filter.add_rule_conditional(verdict, call, conditions) {
                        Err(error) if error.errno() != Some(SeccompErrno::EEXIST) => return Err(failed(error)),
                        _ => {}
                    }
                }
            }
        }
        let mut exported = File::from(rustix::fs::memfd_create(c"filter", rustix::fs::MemfdFlags::CLOEXEC)?);
        filter.export_bpf(&exported).map_err(failed)?;
        exported.rewind()?;
        let mut program =
            if matches!(otherwise, ScmpAction::Errno(_)) { newer_calls_are_absent(newest) } else { Vec::new() };
        exported.read_to_end(&mut program)?;
        Ok(program)
    }
}

/// Answers ENOSYS for calls newer than the profile, so that a new libc falls back on an older call.
fn newer_calls_are_absent(newest: i32) -> Vec<u8> {
    /// From here to 1023, every architecture numbers its calls alike.
    const FIRST_COMMON: i32 = 424;
    const LOAD: u16 = 0x20;
    const IF_ABOVE: u16 = 0x25;
    const RETURN: u16 = 0x06;
    let program = [
        (LOAD, 0, 0, 0),
        (IF_ABOVE, 0, 2, newest.max(FIRST_COMMON - 1) as u32),
        (IF_ABOVE, 1, 0, 1023),
        (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ];
    // The kernel's struct sock_filter. `yes` and `no` count the instructions to skip.
    program
        .map(|(code, yes, no, value): (u16, u8, u8, u32)| {
            [&code.to_ne_bytes()[..], &[yes, no], &value.to_ne_bytes()].concat()
        })
        .concat()
}

fn publish(path: &Path, content: &[u8]) -> io::Result<()> {
    // Forked workers would share a random generator's state, so the name comes from the thread.
    let draft = path.with_extension(format!("draft-{}", rustix::thread::gettid().as_raw_pid()));
    fs::write(&draft, content).and_then(|()| fs::rename(&draft, path)).context(|| format!("write {}", path.display()))
}

/// Files the profile that is asked for in `cache`, and returns its path there.
pub fn choose(asked: Option<&SecurityProfile>, capabilities: u64, cache: &Path) -> io::Result<Option<PathBuf>> {
    let profile = match asked.map(|asked| (asked.profile_type(), asked.localhost_ref.as_str())) {
        Some((ProfileType::Localhost, path)) => {
            let path = path.strip_prefix("localhost/").unwrap_or(path);
            Profile::read(path).context(|| format!("load the seccomp profile {path}"))?
        }
        Some((_, path)) if !path.is_empty() => {
            return Err(invalid_request("only a Localhost seccomp profile may name a file"));
        }
        Some((ProfileType::RuntimeDefault, _)) => seccomp_default::profile(capabilities),
        Some((ProfileType::Unconfined, _)) | None => return Ok(None),
    };
    profile.store(cache).map(Some)
}

pub fn compiled(profile: &Path) -> io::Result<Vec<u8>> {
    let cached = profile.with_extension("bpf");
    fs::read(&cached).or_else(|_| {
        let program = crate::process::load::<Profile>(profile)?.compile().context(|| "compile the seccomp profile")?;
        publish(&cached, &program).map(|()| program)
    })
}

pub fn load(program: &[u8]) -> io::Result<()> {
    let len = u16::try_from(program.len() / size_of::<libc::sock_filter>()).map_err(io::Error::other)?;
    let header = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel only copies the `len` instructions that `program` holds.
    sys::check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &header) }).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_that_cannot_be_enforced_is_refused_with_its_name() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("listener.json");
        fs::write(&path, r#"{"defaultAction": "SCMP_ACT_NOTIFY"}"#).unwrap();
        let asked =
            SecurityProfile { profile_type: ProfileType::Localhost.into(), localhost_ref: path.display().to_string() };
        let error = choose(Some(&asked), 0, folder.path()).unwrap_err().to_string();
        assert!(error.contains("listener.json") && error.contains("SCMP_ACT_NOTIFY"), "{error}");
    }

    /// Runs the default filter as the kernel would, on a call with one argument.
    fn allows(program: &[u8], architecture: u32, call: u32, argument: u64) -> bool {
        let data = [call, architecture, 0, 0, argument as u32, (argument >> 32) as u32];
        let mut held = 0;
        let mut at = 0;
        loop {
            let [low, high, yes, no, value @ ..]: [u8; 8] = program.as_chunks().0[at];
            let value = u32::from_ne_bytes(value);
            let skip = |met| usize::from(if met { yes } else { no });
            match u16::from_ne_bytes([low, high]) {
                0x20 => held = data[value as usize / 4],
                0x54 => held &= value,
                0x05 => at += value as usize,
                0x15 => at += skip(held == value),
                0x25 => at += skip(held > value),
                0x35 => at += skip(held >= value),
                0x06 => return value == libc::SECCOMP_RET_ALLOW,
                code => panic!("instruction {code:#x}"),
            }
            at += 1;
        }
    }

    #[test]
    fn the_default_filter_refuses_crypto_and_hypervisor_sockets_by_every_way_in() {
        const X86_64: u32 = 0xc000_003e;
        const X86: u32 = 0x4000_0003;
        let entries: &[(u32, u32)] = if cfg!(target_arch = "x86_64") {
            &[(X86_64, 41), (X86_64, 0x4000_0000 + 41), (X86, 359)]
        } else {
            &[(0xc000_00b7, 198), (0x4000_0028, 281)]
        };
        for capabilities in [0, u64::MAX] {
            let program = seccomp_default::profile(capabilities).compile().unwrap();
            for &(architecture, socket) in entries {
                for family in 0..=45 {
                    let wanted = ![libc::AF_ALG, libc::AF_VSOCK].contains(&family);
                    assert_eq!(allows(&program, architecture, socket, family as u64), wanted, "{family}");
                    // The kernel ignores the argument's upper half.
                    assert!(wanted || !allows(&program, architecture, socket, 1 << 32 | family as u64), "{family}");
                }
            }
            assert!(!allows(&program, X86, 102, 1), "socketcall(SYS_SOCKET)");
        }
    }
}
