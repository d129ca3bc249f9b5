//! What one image may ask of the node. docs/images.md states the same figures.

/// A manifest, an index or an image configuration.
pub const DOCUMENT_BYTES: u64 = 4 << 20;
/// The values in one of them. Each takes far more memory than the two bytes in which it can be written.
pub const DOCUMENT_VALUES: usize = 100_000;
/// Indexes that name further indexes.
pub const INDEX_DEPTH: usize = 4;
/// Overlayfs stacks 500 folders at most, and their names must fit in one page of mount options.
pub const LAYERS: usize = 400;
/// One layer's tar stream, after decompression.
pub const LAYER_BYTES: u64 = 64 << 30;
pub const LAYER_ENTRIES: u64 = 4_000_000;
/// The long name or the PAX records of one tar entry.
pub const ENTRY_HEADER_BYTES: u64 = 1 << 20;
pub const PATH_BYTES: usize = 4095;
pub const PATH_DEPTH: usize = 256;
/// The members of an image archive.
pub const ARCHIVE_MEMBERS: usize = 50_000;
/// registries.yaml, and each certificate file that it names.
pub const SETTINGS_BYTES: u64 = 1 << 20;
/// The configurations and manifests of all images of an archive, which are read before any is stored.
pub const ARCHIVE_DOCUMENT_BYTES: usize = 64 << 20;
/// Redirects of one request.
pub const REDIRECTS: usize = 10;
