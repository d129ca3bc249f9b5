//! A pod's life on the node.

mod table;

pub use table::{Ending, Endings, Entry, Pods};
