//! Stop signals: an image's names, CRI's values and the kernel's numbers.

use std::io;
use std::str::FromStr;

use crate::error::invalid_request;

/// CRI's values from 1 on. The real-time signals follow them.
const NAMED: [&str; 34] = [
    "ABRT", "ALRM", "BUS", "CHLD", "CLD", "CONT", "FPE", "HUP", "ILL", "INT", "IO", "IOT", "KILL", "PIPE", "POLL",
    "PROF", "PWR", "QUIT", "SEGV", "STKFLT", "STOP", "SYS", "TERM", "TRAP", "TSTP", "TTIN", "TTOU", "URG", "USR1",
    "USR2", "VTALRM", "WINCH", "XCPU", "XFSZ",
];
/// As glibc numbers them, which is what images assume.
const FIRST_REAL_TIME: i32 = 34;
const LAST: i32 = 64;

fn parse(name: &str) -> Option<i32> {
    let name = name.to_ascii_uppercase();
    let offset = |text: &str| if text.is_empty() { Some(0) } else { text.parse::<i8>().ok().map(i32::from) };
    let number = match name.strip_prefix("SIG").unwrap_or(&name) {
        "CLD" => libc::SIGCHLD,
        "IOT" => libc::SIGABRT,
        "POLL" => libc::SIGIO,
        name if name.starts_with("RTMIN") => FIRST_REAL_TIME + offset(&name[5..])?,
        name if name.starts_with("RTMAX") => LAST + offset(&name[5..])?,
        name => {
            name.parse().ok().or(nix::sys::signal::Signal::from_str(&format!("SIG{name}")).ok().map(|it| it as i32))?
        }
    };
    (1..=LAST).contains(&number).then_some(number)
}

fn of_cri(value: i32) -> Option<i32> {
    match NAMED.get(usize::try_from(value).ok()?.checked_sub(1)?) {
        Some(name) => parse(name),
        None => Some(value - 1 - NAMED.len() as i32 + FIRST_REAL_TIME).filter(|number| *number <= LAST),
    }
}

/// The signal's number and its CRI value: the one asked for, else the image's, else SIGTERM.
pub fn stop_signal(asked: i32, of_image: &str) -> io::Result<(i32, i32)> {
    if asked != 0 {
        return Ok((
            of_cri(asked).ok_or_else(|| invalid_request(format!("the stop signal {asked} is unknown")))?,
            asked,
        ));
    }
    let number = if of_image.is_empty() { Some(libc::SIGTERM) } else { parse(of_image) };
    let number = number.ok_or_else(|| invalid_request(format!("the image's stop signal {of_image:?} is unknown")))?;
    Ok((number, (1..=65).find(|value| of_cri(*value) == Some(number)).unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use coracle_proto::cri::Signal;

    use super::*;

    #[test]
    fn every_spelling_gives_the_kernels_number() {
        assert_eq!(stop_signal(0, "").unwrap(), (15, Signal::Sigterm.into()));
        assert_eq!(stop_signal(0, "usr1").unwrap(), (10, Signal::Sigusr1.into()));
        assert_eq!(stop_signal(0, "3").unwrap(), (3, Signal::Sigquit.into()));
        assert_eq!(stop_signal(0, "SIGRTMIN+3").unwrap(), (37, Signal::Sigrtminplus3.into()));
        assert_eq!(stop_signal(Signal::Sigrtmax.into(), "SIGHUP").unwrap().0, 64);
        assert!(stop_signal(0, "SIGNONE").is_err() && stop_signal(0, "0").is_err() && stop_signal(66, "").is_err());
    }
}
