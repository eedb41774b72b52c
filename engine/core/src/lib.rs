//! Callboard's vocabulary, and the decisions that need no actor and no broker.
//!
//! Applications import the `callboard` crate, which re-exports what they need from here.

mod backoff;
mod budget;
mod context;
mod handle;
mod headers;
mod letter;
mod message;
mod outcome;
mod packed;
mod payload;
mod prefetch;
pub mod settle;
mod text;
mod timer_queue;
pub mod transport;

pub use backoff::Backoff;
pub use budget::{CrashBudget, Escalation, Supervision};
pub use context::Context;
pub use handle::{Extract, FromRef, Handle, State};
pub use headers::{Headers, RETRY_COUNT_HEADER};
pub use letter::{Cause, DeadLetter};
pub use message::{Details, Message, Position};
pub use outcome::{HandlerOutcome, IntoOutcome, Outcome};
pub use packed::Packed;
pub use payload::{Payload, Raw};
pub use text::one_line;
pub use timer_queue::{MAX_DELAY, TimerQueue, after};

/// The same cases on every run, so that a failure can be repeated.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xCA11),
        failure_persistence: None,
        ..Default::default()
    }
}
