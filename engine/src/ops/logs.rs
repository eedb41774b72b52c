//! The logs of a `#[callboard::app]` service, on standard error.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, Write},
    panic,
};

use clap::ValueEnum;
use jiff::Timestamp;
use serde_json::json;
use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::{environment::text_of, mount::trace};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl LogFormat {
    pub(super) fn from_environment() -> Result<Self, String> {
        text_of("CALLBOARD_LOG_FORMAT").map_or(Ok(Self::Text), |text| {
            let mistake =
                |_| format!("CALLBOARD_LOG_FORMAT={text:?} is no format; write text or json");
            Self::from_str(text.trim(), true).map_err(mistake)
        })
    }

    /// Does nothing if there is a subscriber already.
    pub(super) fn install(self, filter: Targets) {
        let lines = fmt::layer().with_writer(io::stderr);
        let lines = match self {
            Self::Text => lines.boxed(),
            Self::Json => lines
                .json()
                .flatten_event(true)
                .with_span_list(false)
                .boxed(),
        };
        let _ = tracing_subscriber::registry()
            .with(lines)
            .with(filter)
            .try_init();
    }

    /// Not through `tracing`, whose subscriber may be missing, or filter it out.
    pub(super) fn error(self, text: &str) {
        let line = match self {
            Self::Text => format!("error: {text}"),
            Self::Json => {
                let timestamp = format!("{:.6}", Timestamp::now());
                json!({ "timestamp": timestamp, "level": "ERROR", "message": text, "target": "callboard" }).to_string()
            }
        };
        let _ = writeln!(io::stderr(), "{line}");
    }

    /// Keeps the panics that the engine does not catch from breaking the format.
    pub(super) fn report_panics(self) {
        if self == Self::Json {
            panic::set_hook(Box::new(move |panic| {
                let backtrace = Backtrace::capture();
                self.error(&match backtrace.status() {
                    BacktraceStatus::Captured => format!("{panic}\n{backtrace}"),
                    _ => panic.to_string(),
                });
            }));
        }
    }
}

pub(super) fn filter(is_service: bool) -> Result<Targets, String> {
    if let Some(filter) = text_of("RUST_LOG") {
        let mistake = |error| format!("RUST_LOG={filter:?} is no filter: {error}");
        return filter.parse().map_err(mistake);
    }
    let filter = Targets::new()
        .with_default(Level::INFO)
        .with_target(trace::TARGET, LevelFilter::OFF)
        // The client logs each reconnection attempt; the engine reports the outage once.
        .with_target("async_nats", Level::WARN);
    Ok(match is_service {
        true => filter,
        // A command reports for itself.
        false => filter
            .with_target("callboard", Level::WARN)
            .with_target("callboard_actors", LevelFilter::OFF),
    })
}
