//! Callboard's actors: a supervisor, a consumer per subscription, and a timer per Core subject.
//!
//! Messages are never owned by an actor. They live in the subscription's mailbox and its queue of
//! pending copies, so an actor can die or be blocked and lose nothing.
//!
//! Applications import the `callboard` crate, which re-exports what they need from here.

mod activity;
mod blocking;
mod child;
mod consumer;
mod control;
mod crew;
mod deaths;
mod events;
mod guard;
mod handle;
mod health;
mod instance;
mod intake;
mod isolation;
mod job;
mod letters;
mod limits;
mod lost;
mod mailbox;
pub mod panics;
mod pending;
mod post;
mod progress;
mod replies;
mod sampler;
mod settings;
mod settler;
mod shutdown;
mod since;
mod standing;
mod subscription;
mod summary;
mod supervisor;
#[cfg(test)]
mod tests;
mod threads;
mod timer;
mod tuner;
mod vigil;
mod watch;
mod workers;

pub use control::Control;
pub use events::{Event, EventKind, Events};
pub use health::{Counts, Health, Status, SubscriptionHealth};
pub use instance::Instance;
pub use job::{Job, job};
pub use limits::Limit;
pub use mailbox::Histogram;
pub use pending::{Change, CopyStore};
pub use post::serve_post;
pub use replies::ReplyRoute;
pub use settings::{KeyOf, Settings, Workers};
pub use subscription::{Observer, Spec};
pub use supervisor::{Config, Mounted, supervise};
pub use threads::{Threads, spawn_system};
pub use tuner::{TuneError, Tuner};
