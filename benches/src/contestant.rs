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
    /// Kafka Streams with exactly_once_v2, at its defaults
    Kafka,
    /// The same with its state in memory, a large cache, large batches and a commit each second
    KafkaTuned,
}

impl Kind {
    pub fn is_peer(self) -> bool {
        matches!(self, Self::Peer | Self::Tuned)
    }

    pub fn is_kafka(self) -> bool {
        matches!(self, Self::Kafka | Self::KafkaTuned)
    }

    /// Its package, if it is written in Rust.
    pub fn package(self) -> Option<&'static str> {
        match self {
            Self::Callboard => Some("bench-callboard"),
            Self::Peer | Self::Tuned => Some("bench-ruststream"),
            Self::Plain => Some("bench-plain"),
            Self::Kafka | Self::KafkaTuned => None,
        }
    }

    pub fn label(self, tuning: Tuning) -> String {
        match self {
            Self::Callboard => "Callboard".to_owned(),
            Self::Peer => "RustStream".to_owned(),
            Self::Tuned => format!("RustStream: {}", tuning::describe(tuning)),
            Self::Plain => "Plain loop".to_owned(),
            Self::Kafka => "Kafka Streams".to_owned(),
            Self::KafkaTuned => match tuning.threads {
                Some(count) => format!("Kafka Streams: tuned, {count} threads"),
                None => "Kafka Streams: tuned".to_owned(),
            },
        }
    }
}
