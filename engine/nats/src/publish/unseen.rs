//! Reply destinations for which start-up saw no stream, although there may be one.
//!
//! A stream can be out of sight: beyond a leaf node, in another account, or behind a permission.
//! So such replies ask for a receipt, until a stream has given one or subscribers have taken them
//! in silence.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use tokio::time::Instant;

/// How long a stream that is not likely has to show itself.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How often one batch asks again, in case a stream has come.
const ASK_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Unseen(RefCell<HashMap<String, Known>>);

struct Known {
    is_likely: bool,
    is_stream: bool,
    /// When to ask again, while subscribers take the messages in silence.
    ask_at: Option<Instant>,
}

/// What came of asking for a receipt.
pub(crate) enum Sign {
    Receipt,
    Silence,
    NoListener,
}

/// What confirms a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Server,
    Stream,
    /// A stream if there is one. If nothing at all listens, and a stream is likely, that is away.
    Either {
        is_likely: bool,
    },
}

impl Unseen {
    /// `is_likely` unless the server has said that it has no such stream, and has no domain.
    pub(crate) fn add(&self, subject: &str, is_likely: bool) {
        let known = Known {
            is_likely,
            is_stream: false,
            ask_at: None,
        };
        self.0.borrow_mut().insert(subject.to_owned(), known);
    }

    /// For the next batch on `subject`.
    pub(crate) fn need(&self, subject: &str) -> Need {
        match self.0.borrow_mut().get_mut(subject) {
            Some(known) if known.is_stream => Need::Stream,
            Some(known) if known.ask_at.is_none_or(|it| it <= Instant::now()) => {
                known.ask_at = known.ask_at.map(|_| Instant::now() + ASK_EVERY);
                Need::Either {
                    is_likely: known.is_likely,
                }
            }
            _ => Need::Server,
        }
    }

    pub(crate) fn learn(&self, subject: &str, sign: Sign) {
        if let Some(known) = self.0.borrow_mut().get_mut(subject) {
            match sign {
                Sign::Receipt => known.is_stream = true,
                Sign::Silence => {
                    let was_asking = known.ask_at.replace(Instant::now() + ASK_EVERY).is_none();
                    if was_asking && known.is_likely {
                        tracing::warn!(
                            "no stream confirms replies to {subject:?}, so they count as sent once the \
                             server has them; name the destination with `Destination::stream` or `subject`"
                        );
                    }
                }
                Sign::NoListener => known.ask_at = None,
            }
        }
    }
}
