//! Who competes.

use clap::ValueEnum;
use common::Tuning;

use crate::tuning;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    Callboard,
    /// RustStream at its defaults
    Peer,
    /// RustStream with each tuning that the workload lists
    Tuned,
    /// A bare client loop
    Plain,
}

impl Kind {
    pub fn is_peer(self) -> bool {
        matches!(self, Self::Peer | Self::Tuned)
    }

    pub fn package(self) -> &'static str {
        match self {
            Self::Callboard => "bench-callboard",
            Self::Peer | Self::Tuned => "bench-ruststream",
            Self::Plain => "bench-plain",
        }
    }

    pub fn label(self, tuning: Tuning) -> String {
        match self {
            Self::Callboard => "Callboard".to_owned(),
            Self::Peer => "RustStream".to_owned(),
            Self::Tuned => format!("RustStream: {}", tuning::describe(tuning)),
            Self::Plain => "Plain loop".to_owned(),
        }
    }
}
