//! The wall clock, by which certificates are judged.

use jiff::Timestamp;

use super::finding::Finding;

pub const CHECK: &str = "clock";
pub const MEND: &str = "Run an NTP client (`timedatectl set-ntp true`, or chrony), or set the clock with `date -s`.";
/// The day on which Kubernetes 1.34 came out. A board with no battery wakes up long before it.
const EARLIEST: Timestamp = Timestamp::constant(1_756_252_800, 0);

pub fn examine() -> Finding {
    // SAFETY: timex is plain data, and with `modes` at zero the call only fills it in.
    let state = unsafe { libc::adjtimex(&mut std::mem::zeroed()) };
    judge(Timestamp::now(), state != libc::TIME_ERROR && state != -1)
}

fn judge(now: Timestamp, is_synchronised: bool) -> Finding {
    if now < EARLIEST {
        Finding::fault(CHECK, format!("it says {now:.0}, so no registry's or cluster's certificate is valid yet"), MEND)
    } else if is_synchronised {
        Finding::ok(CHECK, format!("{now:.0}, synchronised"))
    } else {
        Finding::warning(CHECK, format!("it says {now:.0}, and nothing keeps it right"), MEND)
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Status;
    use super::*;

    #[test]
    fn a_clock_that_was_never_set_is_a_fault() {
        let later = "2026-06-01T00:00:00Z".parse().unwrap();
        let found = [(Timestamp::UNIX_EPOCH, true), (later, false), (later, true)];
        assert_eq!(found.map(|(now, kept)| judge(now, kept).status), [Status::Fault, Status::Warning, Status::Ok]);
    }
}
