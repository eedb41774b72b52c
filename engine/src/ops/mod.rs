//! Operating an app: its command line, settings, metrics and admin endpoint.

#[cfg(feature = "admin")]
mod admin;
#[cfg(feature = "asyncapi")]
mod asyncapi;
#[cfg(feature = "macros")]
mod cli;
#[cfg(any(feature = "admin", feature = "macros"))]
mod entities;
#[cfg(feature = "macros")]
pub(crate) mod entry;
#[cfg(any(feature = "admin", feature = "macros"))]
mod fleet;
#[cfg(any(feature = "admin", feature = "settings"))]
mod human;
#[cfg(feature = "macros")]
mod logs;
mod metrics;
#[cfg(any(feature = "admin", feature = "macros"))]
mod requests;
#[cfg(feature = "settings")]
mod settings;
