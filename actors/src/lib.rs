//! Callboard's actors: a supervisor, a consumer per subscription, and a timer per Core subject.
//!
//! Messages are never owned by an actor. They live in the subscription's mailbox and its queue of
//! pending copies, so an actor can die or be blocked and lose nothing.
//!
//! Each folder imports only those before it: `settings`, `health`, `mailbox`, `subscription`,
//! `consumer`, `timer`, `supervisor`.
//!
//! Applications import the `callboard` crate, which re-exports what they need from here.

mod consumer;
mod health;
mod mailbox;
mod messages;
pub mod panics;
mod producer;
mod settings;
mod subscription;
mod supervisor;
#[cfg(test)]
mod tests;
mod timer;

pub use self::{
    consumer::{ErasedHandler, Instance, erase, erase_kinds},
    health::{
        Counts, Event, EventKind, Events, Health, Histogram, KindHealth, Status, SubscriptionHealth,
    },
    messages::ChildId,
    producer::run_producer,
    settings::{KeyOf, Limit, Settings, Workers},
    subscription::{Change, CopyStore, Observer, ReplyRoute, TuneError, Tuner},
    supervisor::{
        Children, Config, Control, Mounted, Spec, StopError, Threads, spawn_system, supervise,
    },
};
