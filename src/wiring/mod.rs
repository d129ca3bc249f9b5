//! Where the parts of the node are built and joined.

mod storage;
