//! What every contestant shares: the job, the messages, the handler's work and the measuring.
//!
//! A contestant reads its [`job`], starts consuming with [`handle`] or [`handle_retry`] as its
//! handler, and awaits [`measure`] or [`measure_backlogs`]. Then it shuts down and calls
//! [`report`], which fails unless each message was handled exactly once.

mod handler;
mod job;
mod measure;
mod order;
mod tally;
mod usage;

pub use handler::{handle, handle_retry};
pub use job::{Job, STREAM, Source, Tuning, job};
pub use measure::{Report, measure, measure_backlogs, report};
pub use order::{Body, Order, Orders};
pub use usage::Usage;
