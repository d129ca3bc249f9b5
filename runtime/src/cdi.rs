//! Container Device Interface specs.
