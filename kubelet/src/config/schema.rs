//! Turns the table of settings into the `Config` struct and a description of each setting.

use serde_json::Value;

/// One setting: a field of KubeletConfiguration, a flag, or both.
pub struct Field {
    /// The dotted path in KubeletConfiguration; empty for a flag that has no field.
    pub path: &'static str,
    /// The flag without its dashes; empty for a field that has no flag.
    pub flag: &'static str,
    /// Its comment in the table, which is the help of a flag that has no field.
    pub about: &'static str,
    /// As JSON; a negative number is in parentheses.
    pub default: &'static str,
    pub switch: bool,
    pub from_flag: fn(&[String]) -> Result<Value, String>,
    pub check: fn(&Value) -> Result<(), String>,
    /// Why the setting has no effect; empty if it is honoured.
    pub ignored: &'static str,
}

impl Field {
    pub fn default(&self) -> Value {
        serde_json::from_str(self.default.trim_matches(['(', ')'])).unwrap_or_default()
    }

    /// The name by which messages call it.
    pub fn name(&self) -> String {
        match (self.path, self.flag) {
            ("", flag) => format!("--{flag}"),
            (path, "") => path.to_owned(),
            (path, flag) => format!("{path} (--{flag})"),
        }
    }
}

macro_rules! field {
    ($type:ty, $path:literal, $flag:literal, $default:tt, $about:expr, $ignored:literal) => {
        Field {
            path: $path,
            flag: $flag,
            about: $about,
            default: stringify!($default),
            switch: <$type>::SWITCH,
            from_flag: <$type>::from_flag,
            check: |value| <$type>::read(value).map(drop),
            ignored: $ignored,
        }
    };
}

/// Each line gives a type, then the path, the flag and the default.
macro_rules! settings {
    (
        honoured {
            $($(#[doc = $doc:literal])* $(#[allow $lint:tt])?
            $name:ident: $type:ty = $path:literal, $flag:literal, $default:tt;)*
        }
        ignored { $($why:literal { $($other:ty = $other_path:literal, $other_flag:literal, $other_default:tt;)* })* }
    ) => {
        /// The node's configuration, with defaults, drop-ins and flags applied.
        #[derive(Clone, Debug)]
        pub struct Config {
            $($(#[doc = $doc])* $(#[allow $lint])? pub $name: $type,)*
            /// The value of each of `FIELDS`.
            pub(super) values: Vec<Value>,
        }

        pub static FIELDS: &[Field] = &[
            $(field!($type, $path, $flag, $default, concat!($($doc),*), ""),)*
            $($(field!($other, $other_path, $other_flag, $other_default, "", $why),)*)*
        ];

        impl Config {
            pub(super) fn from_values(values: Vec<Value>) -> Result<Self, String> {
                let mut each = values.iter();
                Ok(Self { $($name: Setting::read(each.next().unwrap_or(&Value::Null))?,)* values })
            }
        }
    };
}

pub(super) use {field, settings};
