//! CRI's image service, over the image store.
