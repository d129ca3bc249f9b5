//! CSI drivers, device plugins and DRA drivers.
