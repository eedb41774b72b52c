//! A message as it waits in the delay stream. docs/formats.md describes the format.

use std::{sync::Arc, time::Duration};

use callboard_core::{MAX_DELAY, MESSAGE_ID_HEADER, Message};

use crate::source::copies::{SUBJECT, escape, unstamp};

/// The last token of its subject.
pub(super) const FORMAT: &str = "1";
/// In milliseconds, from when the delay stream stored it.
const DELAY: &str = "x-callboard-delay";

/// Readies a message for the delay stream's `subject`.
pub(super) fn wrap(
    message: &mut Message,
    subject: &Arc<str>,
    delay: Duration,
    new_id: impl FnOnce() -> String,
) {
    let id = message.id().map_or_else(new_id, str::to_owned);
    let to = std::mem::replace(&mut message.subject, subject.clone());
    let headers = &mut message.headers;
    headers.insert(MESSAGE_ID_HEADER, id.clone());
    escape(headers, |_| true);
    // One id may rightly go to two streams.
    headers.insert(MESSAGE_ID_HEADER, format!("{to} {id}"));
    headers.insert(SUBJECT, &*to);
    headers.insert(DELAY, delay.as_nanos().div_ceil(1_000_000).to_string());
}

/// Undoes [`wrap`] and returns the delay, unless the message is in another format.
pub(super) fn unwrap(message: &mut Message) -> Option<Duration> {
    let is_known = message.subject.rsplit('.').next() == Some(FORMAT);
    message.headers.get_str(SUBJECT).filter(|_| is_known)?;
    let delay = message.headers.remove(DELAY)?.parse().ok()?;
    message.headers.remove(MESSAGE_ID_HEADER);
    unstamp(message);
    Some(Duration::from_millis(delay).min(MAX_DELAY))
}
