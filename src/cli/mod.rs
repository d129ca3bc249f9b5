//! The command line.

pub mod images;
