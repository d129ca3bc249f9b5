//! What the configuration decides about new sandboxes and containers.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use crate::cgroups::Driver;
use crate::error::invalid_request;
use crate::launch::Handler;
use crate::locked;

/// The handler names that mean the built-in runtime.
pub const BUILT_IN: [&str; 2] = ["", "runc"];

pub struct Settings {
    pub handlers: BTreeMap<String, Handler>,
    driver: Mutex<Driver>,
}

impl Settings {
    pub fn new(driver: Driver, handlers: BTreeMap<String, Handler>) -> Self {
        Self { handlers, driver: Mutex::new(driver.usable()) }
    }

    pub fn driver(&self) -> Driver {
        *locked(&self.driver)
    }

    pub fn set_driver(&self, driver: Driver) {
        let driver = driver.usable();
        *locked(&self.driver) = driver;
    }

    /// `None` is the built-in runtime.
    pub fn handler(&self, name: &str) -> io::Result<Option<Handler>> {
        match self.handlers.get(name) {
            None if !BUILT_IN.contains(&name) => {
                Err(invalid_request(format!("no runtime handler {name:?} is configured")))
            }
            configured => Ok(configured.cloned()),
        }
    }
}
