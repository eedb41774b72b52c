//! Which faults strike, and when.

use callboard_core::broker::{Delivery, Source};
use callboard_nats::subject;
use fastrand::Rng;
use parking_lot::Mutex;

use super::record::Record;
use crate::Message;

/// In seeded mode, a fault takes one in this many of its chances.
const ODDS: u32 = 10;
/// The same for the other calls to logs, channels and readers, where one in ten would end most leases.
const CALL_ODDS: u32 = 50;

/// Something that goes wrong with one message. See [`TestApp::inject`](super::TestApp::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The broker never hears that the message was handled, and delivers it again: JetStream after
    /// `ack_wait`, Pulsar at once. Core has no acknowledgements, and a keyed JetStream mount sends
    /// its own again, so neither is struck.
    LostAck,
    /// JetStream's lease is not renewed. If the message is unsettled when `ack_wait` runs out, it is
    /// delivered again, beside the first call.
    LostLease,
    /// The message is delivered twice in a row.
    Duplicate,
    /// The broker refuses a reply or a published message.
    RefusedPublish,
    /// A stream or a topic stores a reply or a published message, and the app gets an error.
    LostReceipt,
    /// A partition's commit never reaches its log, and fails after a second.
    LostCommit,
    /// A partition's commit is stored, and after a second fails all the same. It is then stored again.
    LostCommitReceipt,
}

pub(super) struct Faults {
    /// Each with the subjects that it waits for.
    armed: Mutex<Vec<(Fault, String)>>,
    dice: Option<Mutex<Rng>>,
    record: Record,
}

impl Faults {
    pub(super) fn new(seed: Option<u64>, record: Record) -> Self {
        Self {
            armed: Mutex::default(),
            dice: seed.map(|seed| Rng::with_seed(seed).into()),
            record,
        }
    }

    pub(super) fn arm(&self, fault: Fault, pattern: &str) {
        self.armed.lock().push((fault, pattern.to_owned()));
    }

    /// Whether the test has asked for `fault` on this message.
    pub(super) fn is_asked(&self, fault: Fault, message: &Message) -> bool {
        self.take(fault, |pattern| subject::covers(pattern, &message.subject))
            && self.note(fault, message)
    }

    fn take(&self, fault: Fault, fits: impl Fn(&str) -> bool) -> bool {
        let is_it = |(armed, pattern): &mut (Fault, String)| *armed == fault && fits(pattern);
        self.armed.lock().extract_if(.., is_it).next().is_some()
    }

    /// Whether the test or the seed has asked for it.
    pub(super) fn strikes(&self, fault: Fault, message: &Message) -> bool {
        self.is_asked(fault, message) || self.roll(ODDS) == Some(0) && self.note(fault, message)
    }

    /// Whether a delivery is made twice. Core never repeats a first delivery, so neither does
    /// seeded mode.
    pub(super) fn strikes_twice(&self, delivery: &Delivery, is_kept: bool) -> bool {
        match is_kept || delivery.attempt > 1 {
            true => self.strikes(Fault::Duplicate, &delivery.message),
            false => self.is_asked(Fault::Duplicate, &delivery.message),
        }
    }

    /// In seeded mode, a number below `sides`.
    pub(super) fn roll(&self, sides: u32) -> Option<u32> {
        Some(self.dice.as_ref()?.lock().u32(..sides))
    }

    /// Whether `fault` strikes a commit to `log`, which belongs to a mount on `source`.
    pub(super) fn strikes_commit(&self, fault: Fault, log: &str, source: Option<&Source>) -> bool {
        let fits = |pattern: &str| {
            let covers = |it: &&str| subject::covers(pattern, it);
            let is_read = |it: &Source| it.reads(pattern) || it.addresses().iter().any(covers);
            source.map_or(pattern == ">", is_read)
        };
        let strikes = self.take(fault, fits) || self.roll(ODDS) == Some(0);
        if strikes {
            self.record.note(format!("fault: {fault:?} on {log}"));
        }
        strikes
    }

    /// In seeded mode, whether some other call to a log, a channel or a reader fails.
    pub(super) fn is_unlucky(&self) -> bool {
        self.roll(CALL_ODDS) == Some(0)
    }

    fn note(&self, fault: Fault, message: &Message) -> bool {
        let label = message.label();
        self.record.note(format!("fault: {fault:?} on {label}"));
        true
    }
}
