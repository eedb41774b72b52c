//! Finished messages, whose allocations the next ones take over.
//!
//! Messages come and go in thousands, far more than the system allocator keeps at hand. The spares
//! belong to the thread, so that their bound holds however many subscriptions it serves.
//!
//! Measured on `core-1k`: without them, 6% less throughput and 19% more CPU.

use std::{cell::RefCell, sync::Arc};

use bytes::Bytes;

use crate::Message;

/// 2 MiB, or 6 MiB if all had headers.
const MOST: usize = 16 * 1024;

thread_local!(static SPARES: RefCell<Vec<Arc<Message>>> = const { RefCell::new(Vec::new()) });

/// A message as `fill` leaves it. That must set its subject and position, which are left over.
#[inline]
pub fn make(fill: impl FnOnce(&mut Message)) -> Arc<Message> {
    let mut message = SPARES.with_borrow_mut(Vec::pop).unwrap_or_else(blank);
    fill(Arc::make_mut(&mut message));
    message
}

/// Drops a message, and keeps its allocations unless someone still reads it.
#[inline]
pub fn keep(mut spare: Arc<Message>) {
    if SPARES.with_borrow(Vec::len) < MOST
        && let Some(message) = Arc::get_mut(&mut spare)
    {
        (message.payload, message.details) = (Bytes::new(), None);
        message.headers.clear();
        SPARES.with_borrow_mut(|spares| spares.push(spare));
    }
}

fn blank() -> Arc<Message> {
    Message::new(Arc::default(), Bytes::new()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_reused_empty_and_only_once_nobody_reads_it() {
        let payload = Bytes::from(vec![1; 8]);
        let first = make(|it| {
            it.payload = payload.clone();
            it.headers.append("Secret", "x");
            it.details_mut().reply = Some("inbox".into());
        });
        keep(first.clone());
        assert!(make(|_| {}).payload.is_empty());
        assert_eq!(first.payload, payload);

        let place = Arc::as_ptr(&first);
        keep(first);
        assert!(payload.is_unique(), "a spare holds no payload");
        let second = make(|_| {});
        assert_eq!(Arc::as_ptr(&second), place);
        assert_eq!(*second, Message::new("", ""));
    }
}
