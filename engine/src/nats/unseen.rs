//! Reply destinations for which start-up saw no stream, although there may be one.
//!
//! A stream can be out of sight: beyond a leaf node, in another account, or behind a permission.
//! So such replies ask for a receipt, until a stream has given one or subscribers have taken them
//! in silence.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use tokio::time::Instant;

/// How long a stream has to show itself.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How often one batch asks again, in case a stream has come.
const ASK_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Unseen(RefCell<HashMap<String, Known>>);

#[derive(Clone, Copy)]
enum Known {
    Nothing { is_likely: bool },
    Stream,
    Subscribers { until: Instant },
}

/// What confirms a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Server,
    Stream,
    /// A stream if there is one. If nothing at all listens, and a stream is likely, that is away.
    Either {
        is_likely: bool,
    },
}

impl Unseen {
    /// `is_likely` unless the server has said that it has no such stream, and has no domain.
    pub(super) fn add(&self, subject: &str, is_likely: bool) {
        (self.0.borrow_mut()).insert(subject.to_owned(), Known::Nothing { is_likely });
    }

    /// For the next batch on `subject`.
    pub(super) fn need(&self, subject: &str) -> Need {
        match self.0.borrow_mut().get_mut(subject) {
            Some(Known::Stream) => Need::Stream,
            Some(&mut Known::Nothing { is_likely }) => Need::Either { is_likely },
            Some(Known::Subscribers { until }) if *until <= Instant::now() => {
                *until = Instant::now() + ASK_EVERY;
                Need::Either { is_likely: false }
            }
            _ => Need::Server,
        }
    }

    pub(super) fn learn(&self, subject: &str, is_stream: bool) {
        match self.0.borrow_mut().get_mut(subject) {
            None | Some(Known::Stream) => {}
            Some(known) if is_stream => *known = Known::Stream,
            Some(known) => {
                *known = Known::Subscribers {
                    until: Instant::now() + ASK_EVERY,
                }
            }
        }
    }
}
