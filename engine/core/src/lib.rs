//! Callboard's vocabulary, and the decisions that need no actor and no broker.
//!
//! Applications import the `callboard` crate, which re-exports what they need from here. A broker's
//! crate implements the contract in [`broker`].
//!
//! Each folder imports only those before it: `message`, `settle`, `pace`, `publish`, `broker`,
//! `task`, `handler`.

pub mod broker;
mod clock;
mod error;
mod handler;
mod message;
pub mod pace;
pub mod publish;
pub mod settle;
pub mod spares;
mod task;
mod text;
mod timer_queue;

#[cfg(feature = "avro")]
pub use self::message::Avro;
#[cfg(feature = "json")]
pub use self::message::Format;
#[cfg(feature = "protobuf")]
pub use self::message::Proto;
pub use self::{
    clock::{now, set_virtual_time, since_epoch},
    error::{BrokerError, ErrorKind},
    handler::{
        Answer, Context, Dedupe, Envelope, Extract, FromRef, Handle, Handled, HandlerOutcome,
        IntoOutcome, Layers, Middleware, Needs, Next, Path, Reply, Response, State, StateCheck,
        SubscriptionInfo, Transaction, Transactions, TypedHeaders, untimed, was_untimed,
    },
    message::{
        Cause, Codec, DeadLetter, Details, Encode, Headers, History, Input, Key, KeyValue,
        MESSAGE_ID_HEADER, Message, Packed, Payload, Position, RETRY_COUNT_HEADER, Raw, Schema,
        SchemaKind, key_hash,
    },
    publish::Publisher,
    settle::{Backoff, CrashBudget, Escalation, Outcome, Supervision},
    task::{Metric, Supervised, Task, TaskHealth, Tasks},
    text::one_line,
    timer_queue::{MAX_DELAY, TimerQueue, after, until},
};

/// The same cases on every run, so that a failure can be repeated.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xCA11),
        failure_persistence: None,
        ..Default::default()
    }
}
