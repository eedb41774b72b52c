//! A feed's pull requests, of which the server has one at a time.
//!
//! On a cluster, the status that ends a pull can overtake its messages, which wait until the
//! consumer's replicas have agreed. The next pull may leave meanwhile, for the room that they leave.

use std::time::Duration;

use async_nats::{Message, StatusCode};
use serde_json::json;
use tokio::time::Instant;

use super::consumer::Consumer;

/// Short, since an open pull keeps asking for what the handler's speed called for when it was sent.
pub(super) const EXPIRY: Duration = Duration::from_secs(10);
/// The server disconnects a client that falls 64 MiB behind, and long before that large messages
/// cost more in fresh memory than a pull does.
const MAX_BYTES: u64 = 4 << 20;
const HEARTBEAT: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(3);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(500);

pub(super) struct Pulls {
    inbox: String,
    sent: u64,
    open: Option<Open>,
    /// Messages that an ended pull was given, and that have not arrived.
    owed: usize,
    heard_at: Instant,
    not_before: Instant,
}

struct Open {
    /// How many messages it asked for.
    asked: usize,
    /// How many of them, and how many bytes, may still come.
    messages: usize,
    bytes: u64,
    /// Whether it has ended too, while the one before it still owes messages.
    has_ended: bool,
}

/// What a status message means for the feed.
pub(super) enum News {
    /// The consumer is there and serves pulls.
    Served,
    /// This pull is void, and the consumer may be gone.
    Doubt,
    /// The server will not serve the pull as it is.
    Refused(String),
    Stale,
}

impl Pulls {
    pub(super) fn new(inbox: String) -> Self {
        Self {
            inbox,
            sent: 0,
            open: None,
            owed: 0,
            heard_at: Instant::now(),
            not_before: Instant::now(),
        }
    }

    /// What to subscribe to. Each pull has its own reply subject, to tell stale answers by.
    pub(super) fn subscription(&self) -> String {
        format!("{}.*", self.inbox)
    }

    /// Goes on under another inbox, once nothing listens to this one.
    pub(super) fn move_to(&mut self, inbox: String) {
        self.inbox = inbox;
        self.abandon();
    }

    fn reply(&self) -> String {
        format!("{}.{}", self.inbox, self.sent)
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(super) fn may_open(&self) -> bool {
        self.open.is_none() && Instant::now() >= self.not_before
    }

    pub(super) fn owed(&self) -> usize {
        self.owed
    }

    /// The reply subject and body of a pull for up to `messages`, within the consumer's limits.
    pub(super) fn open(
        &mut self,
        messages: usize,
        expiry: Duration,
        consumer: &Consumer,
        max_payload: usize,
    ) -> (String, String) {
        let within = |field, wanted: u64| {
            consumer
                .limit(field)
                .map_or(wanted, |limit| limit.min(wanted))
        };
        let messages = within("max_batch", messages as u64);
        let bytes = within("max_bytes", MAX_BYTES.max(2 * max_payload as u64));
        let expires = within("max_expires", expiry.as_nanos() as u64);
        let heartbeat = (HEARTBEAT.as_nanos() as u64).min(expires / 2);
        self.sent += 1;
        self.open = Some(Open {
            asked: messages as usize,
            messages: messages as usize,
            bytes,
            has_ended: false,
        });
        self.heard_at = Instant::now();
        let body = json!({ "batch": messages, "max_bytes": bytes, "expires": expires, "idle_heartbeat": heartbeat });
        (self.reply(), body.to_string())
    }

    /// Counts arrived messages. A pull that is used up ends without a word from the server.
    pub(super) fn delivered(&mut self, messages: usize, bytes: u64) {
        self.heard_at = Instant::now();
        let late = self.owed.min(messages);
        self.owed -= late;
        self.open.take_if(|open| {
            open.messages = open.messages.saturating_sub(messages - late);
            // A burst is counted whole, so which of its bytes are late is a guess.
            open.bytes = open.bytes.saturating_sub(if late == 0 { bytes } else { 0 });
            open.messages == 0 || open.bytes == 0
        });
        self.move_up();
    }

    fn move_up(&mut self) {
        if let Some(open) = self
            .open
            .take_if(|it| it.has_ended && (self.owed == 0 || it.messages == 0))
        {
            self.owed += open.messages;
        }
    }

    pub(super) fn status(&mut self, message: &Message) -> News {
        let is_current = *message.subject == self.reply();
        let (Some(status), Some(open), true) = (message.status, &mut self.open, is_current) else {
            return News::Stale;
        };
        if status == StatusCode::IDLE_HEARTBEAT {
            // It says nothing of what is owed, which a new leader never sends.
            if self.owed == 0 {
                self.heard_at = Instant::now();
            }
            return News::Served;
        }
        let text = message.description.as_deref().unwrap_or_default();
        let unfilled = (message.headers.as_ref())
            .and_then(|it| it.get("Nats-Pending-Messages")?.as_str().parse().ok())
            .unwrap_or(open.asked);
        let is_served = match (status.as_u16(), text) {
            (404 | 408, _) | (409, "Batch Completed") => true,
            (409, "Message Size Exceeds MaxBytes") => unfilled < open.asked,
            _ => false,
        };
        if is_served {
            (open.messages, open.has_ended) = (open.messages.saturating_sub(unfilled), true);
            self.heard_at = Instant::now();
            self.move_up();
            return News::Served;
        }
        self.open = None;
        let news = match (status.as_u16(), text) {
            (503, _) | (409, "Consumer Deleted" | "Leadership Change" | "Server Shutdown") => {
                News::Doubt
            }
            (code, text) => News::Refused(format!("the server refuses to deliver: {code} {text}")),
        };
        self.not_before = Instant::now() + PAUSE_AFTER_REFUSAL;
        news
    }

    /// When the open pull counts as silent, or the next may be sent after a refusal.
    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.is_waiting() {
            true => Some(self.heard_at + SILENCE),
            false => Some(self.not_before).filter(|time| *time > Instant::now()),
        }
    }

    fn is_waiting(&self) -> bool {
        self.open.is_some() || self.owed > 0
    }

    /// Whether neither messages nor heartbeats come.
    pub(super) fn is_silent(&self) -> bool {
        self.is_waiting() && self.heard_at.elapsed() >= SILENCE
    }

    pub(super) fn abandon(&mut self) {
        (self.open, self.owed) = (None, 0);
    }
}
