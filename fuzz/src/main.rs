//! One libFuzzer program for all targets; `FUZZ_TARGET` picks one, and `run` drives it.
//!
//! The parsers are included by path, under the module names by which they find each other. `targets` has the checks.
#![no_main]
#![allow(dead_code, reason = "only the parsers of the included files are called")]

mod targets;

#[path = "../../images/src/digest.rs"]
mod digest;
#[path = "../../kubelet/src/config/duration.rs"]
mod duration;
#[path = "../../images/src/layer/entries.rs"]
mod entries;
#[path = "../../images/src/error.rs"]
mod error;
#[path = "../../runtime/src/streams/spdy/frame.rs"]
mod frame;
#[path = "../../runtime/src/streams/spdy/headers.rs"]
mod headers;
#[path = "../../images/src/limits.rs"]
mod limits;
#[path = "../../runtime/src/keeper/writer/format.rs"]
mod log_format;
#[path = "../../kubelet/src/logs/line.rs"]
mod log_line;
#[path = "../../images/src/manifest.rs"]
mod manifest;
#[path = "../../kubelet/src/credentials/pattern.rs"]
mod pattern;
#[path = "../../images/src/platform.rs"]
mod platform;
#[path = "../../base/src/quantity.rs"]
mod quantity;
#[path = "../../images/src/reference.rs"]
mod reference;
#[path = "../../images/src/layer/sparse.rs"]
mod sparse;
#[path = "../../base/src/yaml/mod.rs"]
pub mod yaml;
#[path = "../../runtime/src/streams"]
mod streams {
    pub mod channel;
}

// The few things that those files take from their parents and from heavy crates.
extern crate self as coracle_base;
extern crate self as coracle_images;
extern crate self as k8s_openapi;
use reference::Reference;
const PAX_XATTR_PREFIX: &str = "SCHILY.xattr.";

fn invalid(why: impl Into<String>) -> std::io::Error {
    std::io::Error::other(why.into())
}

mod apimachinery {
    pub mod pkg {
        pub mod api {
            pub mod resource {
                pub struct Quantity(pub String);
            }
        }
    }
}

static TARGET: std::sync::LazyLock<fn(&[u8])> =
    std::sync::LazyLock::new(|| targets::named(&std::env::var("FUZZ_TARGET").unwrap_or_default()));

libfuzzer_sys::fuzz_target!(|data: &[u8]| TARGET(data));
