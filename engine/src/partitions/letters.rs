//! Tells a feed which of its messages became dead letters, and why.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use callboard_core::{
    DeadLetter, Message,
    broker::{BrokerFuture, DeadLetterStore, LetterCursor, Lock},
};
use foldhash::HashMap;

/// Stands in front of a subscription's store. Messages are known by their address, while they are out.
pub(super) struct Letters {
    store: Rc<dyn DeadLetterStore>,
    errors: RefCell<HashMap<*const Message, String>>,
}

/// The position of a letter that is replayed. It stays in its store if it fails again.
pub(super) const REPLAYED: callboard_core::Position = callboard_core::Position::Opaque([0xff; 32]);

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
            if letter.message.position != REPLAYED {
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
