//! Callboard's vocabulary, and the decisions that need no actor and no broker.
//!
//! Applications import the `callboard` crate, which re-exports what they need from here.

mod backoff;
mod budget;
mod codec;
mod context;
mod dedupe;
mod handle;
mod headers;
mod history;
mod letter;
mod message;
mod middleware;
mod outcome;
pub mod pace;
mod packed;
mod payload;
mod prefetch;
pub mod publish;
pub mod settle;
pub mod spares;
mod text;
mod timer_queue;
pub mod transport;
mod typed_headers;

pub use backoff::Backoff;
pub use budget::{CrashBudget, Escalation, Supervision};
pub use codec::Codec;
#[cfg(feature = "json")]
pub use codec::Format;
pub use context::{Context, Site};
pub use dedupe::{Dedupe, Handled};
pub use handle::{Answer, Extract, FromRef, Handle, Reply, State};
pub use headers::{Headers, MESSAGE_ID_HEADER, RETRY_COUNT_HEADER};
pub use history::History;
pub use letter::{Cause, DeadLetter};
pub use message::{Details, Message, Position};
pub use middleware::{Layers, Middleware, Next};
pub use outcome::{HandlerOutcome, IntoOutcome, Outcome};
pub use packed::{Packed, Packer};
#[cfg(feature = "protobuf")]
pub use payload::Proto;
pub use payload::{Encode, Input, Payload, Raw};
pub use publish::Publisher;
pub use text::one_line;
pub use timer_queue::{MAX_DELAY, TimerQueue, after, since_epoch};
pub use typed_headers::TypedHeaders;

/// The same cases on every run, so that a failure can be repeated.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xCA11),
        failure_persistence: None,
        ..Default::default()
    }
}
