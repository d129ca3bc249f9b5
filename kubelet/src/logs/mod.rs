//! Container logs: reading them, following them and rotating them.

mod files;
mod follow;
mod line;
mod reader;
mod rotate;
#[cfg(test)]
mod tests;

pub use follow::{Writer, read};
pub use line::Stream;
pub use reader::{Options, tail};
pub use rotate::rotate;
