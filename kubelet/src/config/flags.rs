//! The kubelet's command line, built from the table of settings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::table::FIELDS;

/// The kubelet flags that were given, each with its values in order.
#[derive(Clone, Debug, Default)]
pub struct Flags(BTreeMap<&'static str, Vec<String>>);

impl Flags {
    pub(super) fn uses(&self, flag: &str) -> Option<&[String]> {
        self.0.get(flag).map(Vec::as_slice)
    }

    pub fn path(&self, flag: &str) -> Option<PathBuf> {
        self.uses(flag)?.last().filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// These flags, with `flag` set to `value`.
    pub fn with(mut self, flag: &'static str, value: impl Into<String>) -> Self {
        self.0.insert(flag, vec![value.into()]);
        self
    }

    /// These flags, with one more use of `flag`.
    pub fn and(mut self, flag: &'static str, value: String) -> Self {
        self.0.entry(flag).or_default().push(value);
        self
    }

    pub fn without(mut self, flag: &str) -> Self {
        self.0.remove(flag);
        self
    }

    /// The command line that gives these flags.
    pub fn to_arguments(&self) -> Vec<String> {
        self.0.iter().flat_map(|(flag, uses)| uses.iter().map(move |value| format!("--{flag}={value}"))).collect()
    }
}

impl FromIterator<(&'static str, Vec<String>)> for Flags {
    fn from_iter<T: IntoIterator<Item = (&'static str, Vec<String>)>>(flags: T) -> Self {
        Self(flags.into_iter().collect())
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for field in FIELDS.iter().filter(|field| !field.flag.is_empty()) {
            if let Some(uses) = matches.get_many::<String>(field.flag) {
                self.0.insert(field.flag, uses.cloned().collect());
            }
        }
        Ok(())
    }
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(FIELDS.iter().filter(|field| !field.flag.is_empty()).map(|field| {
            let help = match (field.path, field.default()) {
                ("", serde_json::Value::Null) => field.about.trim().to_owned(),
                ("", default) => format!("{} Default {default}", field.about.trim()),
                (path, _) => format!("Sets {path}"),
            };
            let mut arg = Arg::new(field.flag).long(field.flag).value_name("VALUE").action(ArgAction::Append);
            arg = arg.help(help).help_heading("Kubelet flags").hide(!field.ignored.is_empty()).hide_short_help(true);
            if field.flag.contains('-') {
                arg = arg.alias(field.flag.replace('-', "_"));
            }
            match field.flag {
                "v" => arg.short('v'),
                _ if field.switch => arg.num_args(0..=1).require_equals(true).default_missing_value("true"),
                _ => arg.allow_hyphen_values(true),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_that_names_no_field_says_what_it_is_for() {
        let bare =
            FIELDS.iter().filter(|field| field.path.is_empty() && field.ignored.is_empty() && field.about.is_empty());
        assert_eq!(bare.map(|field| field.flag).collect::<Vec<_>>(), [""; 0]);
    }
}
