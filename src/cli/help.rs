//! Reads the command line, with help that fits a screen and no dangerous guess at a mistyped command.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgMatches, Command};

const ALL: &str = "help_all";
const KUBELET_FLAGS: &str = "Kubelet flags";
const COMMON_FLAGS: [(&str, &str); 6] = [
    ("config", "The kubelet's configuration file"),
    ("pod-manifest-path", "The folder of manifests to run"),
    ("kubeconfig", "How to reach a cluster; without it, the node stands alone"),
    ("hostname-override", "The node's name"),
    ("node-ip", "The node's address"),
    ("v", "How much to log, from 0 to 6"),
];

/// Exits after help, and after a wrong line.
pub fn parse(line: fn() -> Command) -> ArgMatches {
    let words = with_namespace_behind(std::env::args_os().collect());
    let matches = brief(line()).try_get_matches_from(words).unwrap_or_else(|error| exit(without_reset(error)));
    if matches.get_flag(ALL) {
        let _ = line().mut_args(|flag| flag.hide_short_help(false)).print_help();
        std::process::exit(0);
    }
    matches
}

/// kubectl also takes the namespace before the command.
fn with_namespace_behind(mut words: Vec<OsString>) -> Vec<OsString> {
    let length = match words.get(1).and_then(|word| word.to_str()) {
        Some("-n" | "--namespace") => 2,
        Some(word) if word.starts_with("--namespace=") => 1,
        _ => return words,
    };
    let command = if words.get(1 + length).is_some_and(|word| word == "rollout") { 2 } else { 1 };
    words.get_mut(1..=length + command).into_iter().for_each(|moved| moved.rotate_left(length));
    words
}

pub fn exit(error: clap::Error) -> ! {
    let is_join = std::env::args_os().any(|word| word == "join");
    if is_join { without_token(error) } else { error }.exit()
}

/// After a slip in quoting, the word that clap cannot place may hold the token.
fn without_token(mut error: clap::Error) -> clap::Error {
    let word = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_option = word.starts_with('-') && word.chars().all(|sign| sign.is_ascii_lowercase() || sign == '-');
    if error.kind() == ErrorKind::UnknownArgument && (!is_option || word.starts_with("--token")) {
        error.insert(ContextKind::InvalidArg, ContextValue::String("…".into()));
        let tip = "it is not shown, since it may hold the token; --token and the token are two words";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn brief(line: Command) -> Command {
    line.mut_args(|flag| {
        if flag.get_help_heading() != Some(KUBELET_FLAGS) {
            return flag;
        }
        match COMMON_FLAGS.iter().find(|(name, _)| flag.get_id() == name) {
            Some((_, help)) => flag.hide_short_help(false).help(help),
            None => flag.hide_short_help(false).hide(true),
        }
    })
}

/// `reset` deletes every pod, so nobody is to be led there by a slip.
fn without_reset(mut error: clap::Error) -> clap::Error {
    let Some(ContextValue::Strings(mut similar)) = error.get(ContextKind::SuggestedSubcommand).cloned() else {
        return error;
    };
    if similar.extract_if(.., |name| name == "reset").count() == 0 {
        return error;
    }
    error.remove(ContextKind::SuggestedSubcommand);
    let typed = error.get(ContextKind::InvalidSubcommand).map(ToString::to_string).unwrap_or_default();
    if "rsta".chars().all(|letter| typed.contains(letter)) {
        let tips = [
            "to restart a workload: coracle rollout restart KIND/NAME",
            "to restart the node: systemctl restart coracle",
        ];
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips.map(Into::into).into()));
    } else if !similar.is_empty() {
        error.insert(ContextKind::SuggestedSubcommand, ContextValue::Strings(similar));
    }
    error
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Line;

    #[test]
    fn no_slip_leads_to_reset() {
        for typed in ["restart", "restrat", "retsart", "rstart", "delet", "dleete", "deelte", "resetart"] {
            let error = brief(Line::command()).try_get_matches_from(["coracle", typed]).unwrap_err();
            let text = without_reset(error).to_string();
            assert!(!text.contains("'reset'"), "{text}");
        }
        for (typed, hint) in [("restart", "rollout restart"), ("retsart", "rollout restart"), ("delet", "'delete'")] {
            let error = brief(Line::command()).try_get_matches_from(["coracle", typed]).unwrap_err();
            assert!(without_reset(error).to_string().contains(hint), "{typed}");
        }
    }

    #[test]
    fn no_slip_in_quoting_shows_the_token() {
        let told = |word| {
            without_token(Line::command().try_get_matches_from(["coracle", "join", word]).unwrap_err()).to_string()
        };
        for word in ["--token abc.tulip", "--tokentulip", "--discovery-token abc.tulip", "--server a --token tulip"] {
            assert!(!told(word).contains("tulip"), "{}", told(word));
        }
        assert!(told("--node-nam").contains("'--node-nam'"));
    }

    #[test]
    fn the_namespace_may_come_before_the_command() {
        for (typed, read) in [
            ("c -n a exec web ls -n", "c exec -n a web ls -n"),
            ("c --namespace=a rollout undo x", "c rollout undo --namespace=a x"),
            ("c -n a", "c -n a"),
        ] {
            assert_eq!(with_namespace_behind(typed.split(' ').map(Into::into).collect()).join(" ".as_ref()), read);
        }
    }

    #[test]
    fn help_is_short_and_has_the_common_flags() {
        let help = brief(Line::command()).try_get_matches_from(["coracle", "--help"]).unwrap_err().to_string();
        assert!(help.lines().count() <= 60, "{help}");
        assert!(COMMON_FLAGS.iter().all(|(name, _)| help.contains(&format!("--{name} "))), "{help}");
    }
}
