//! Which process this is.

use std::{fs, time::SystemTime};

use callboard_core::one_line;
use serde::{Deserialize, Serialize};

use crate::{environment::text_of, words::timestamp};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Replica {
    /// It changes with each start.
    pub(crate) id: String,
    pub(crate) host: Option<String>,
    pub(crate) pid: u32,
    pub(crate) version: String,
    pub(crate) since: String,
}

impl Replica {
    pub(crate) fn this(id: &str, version: &str) -> Self {
        let host = text_of("HOSTNAME").or_else(|| text_of("COMPUTERNAME"));
        let host = host.or_else(|| fs::read_to_string("/etc/hostname").ok());
        Self {
            id: id.to_owned(),
            host: (host.map(|it| one_line(it.trim(), 128))).filter(|it| !it.is_empty()),
            pid: std::process::id(),
            version: one_line(version, 128),
            since: timestamp(SystemTime::now()),
        }
    }
}
