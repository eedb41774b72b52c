//! Tells a feed which of its messages became dead letters, and why.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use callboard_core::{
    DeadLetter, Message, Position,
    broker::{BrokerFuture, DeadLetterStore, LetterCursor, Lock},
};
use foldhash::HashMap;

/// Stands in front of a subscription's store. Messages are known by their address, while they are out.
pub(super) struct Letters {
    store: Rc<dyn DeadLetterStore>,
    errors: RefCell<HashMap<*const Message, String>>,
}

const REPLAY_MARK: [u8; 16] = [0xff; 16];

/// The position of a letter while it is replayed. Its reply's id is made from that.
pub(super) fn replay_position(token: u128) -> Position {
    let mut position = [0; 32];
    position[..16].copy_from_slice(&REPLAY_MARK);
    position[16..].copy_from_slice(&token.to_be_bytes());
    Position::Opaque(position)
}

/// Such a message is in its store already, and stays there if it fails again.
pub(super) fn is_replayed(message: &Message) -> bool {
    matches!(message.position, Position::Opaque(it) if it.starts_with(&REPLAY_MARK))
}

impl Letters {
    pub(super) fn new(store: Rc<dyn DeadLetterStore>) -> Self {
        let errors = RefCell::default();
        Self { store, errors }
    }

    /// The error of a message that was terminated, unless its handler dropped it.
    pub(super) fn take_error(&self, message: &Arc<Message>) -> Option<String> {
        self.errors.borrow_mut().remove(&Arc::as_ptr(message))
    }
}

impl DeadLetterStore for Letters {
    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        Box::pin(async {
            if !is_replayed(&letter.message) {
                self.store.store(letter).await?;
            }
            let error = format!("{}: {}", letter.cause, letter.error);
            (self.errors.borrow_mut()).insert(Arc::as_ptr(&letter.message), error);
            Ok(())
        })
    }

    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        self.store.read()
    }

    fn lock(&self) -> BrokerFuture<'_, Option<Lock>> {
        self.store.lock()
    }
}
