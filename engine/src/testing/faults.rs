//! Which faults strike, and when.

use std::time::Duration;

use callboard_core::{BrokerError, after, broker::Delivery};
use callboard_nats::subject;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::record::Record;
use crate::Message;

/// In seeded mode, a fault takes one in this many of its chances.
const ODDS: u32 = 10;

/// Something that goes wrong with one message. See [`TestApp::inject`](super::TestApp::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The broker never hears that the message was handled, and delivers it again: JetStream after
    /// `ack_wait`, Pulsar at once. Core has no acknowledgements.
    LostAck,
    /// JetStream's lease is not renewed. If the message is unsettled when `ack_wait` runs out, it is
    /// delivered again, beside the first call.
    LostLease,
    /// The message is delivered twice in a row.
    Duplicate,
    /// The broker refuses a reply or a published message.
    RefusedPublish,
}

#[derive(Clone, Copy)]
pub(super) struct Outage {
    pub(super) until: Instant,
    /// Seeded mode loses no message, so its outages leave Core's subscriptions alone.
    pub(super) spares_core: bool,
}

pub(super) struct Faults {
    /// Each with the subjects that it waits for.
    armed: Mutex<Vec<(Fault, String)>>,
    dice: Option<Mutex<Rng>>,
    pub(super) outage: watch::Sender<Option<Outage>>,
    record: Record,
}

impl Faults {
    pub(super) const OUTAGE: &str = "the test has cut the connection";

    pub(super) fn new(seed: Option<u64>, record: Record) -> Self {
        Self {
            armed: Mutex::default(),
            dice: seed.map(|seed| Rng::with_seed(seed).into()),
            outage: watch::Sender::new(None),
            record,
        }
    }

    pub(super) fn arm(&self, fault: Fault, pattern: &str) {
        self.armed.lock().push((fault, pattern.to_owned()));
    }

    /// Whether the test has asked for `fault` on this message.
    pub(super) fn is_asked(&self, fault: Fault, message: &Message) -> bool {
        let mut armed = self.armed.lock();
        let fits = |(armed, pattern): &mut (Fault, String)| {
            *armed == fault && subject::covers(pattern, &message.subject)
        };
        let is_asked = armed.extract_if(.., fits).next().is_some();
        is_asked && self.note(fault, message)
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

    /// It never cuts short an outage that is going on.
    pub(super) fn disconnect(&self, time: Duration, spares_core: bool) {
        self.record
            .note(format!("fault: disconnected for {time:?}"));
        let mut outage = Outage {
            until: after(Instant::now(), time),
            spares_core,
        };
        if let Some(earlier) = self.outage() {
            outage.until = outage.until.max(earlier.until);
            outage.spares_core &= earlier.spares_core;
        }
        self.outage.send_replace(Some(outage));
    }

    /// The outage that is going on.
    pub(super) fn outage(&self) -> Option<Outage> {
        self.outage.borrow().filter(|it| Instant::now() < it.until)
    }

    pub(super) fn check_connection(&self) -> Result<(), BrokerError> {
        self.outage()
            .map_or(Ok(()), |_| Err(BrokerError::unavailable(Self::OUTAGE)))
    }

    fn note(&self, fault: Fault, message: &Message) -> bool {
        let label = message.label();
        self.record.note(format!("fault: {fault:?} on {label}"));
        true
    }
}
