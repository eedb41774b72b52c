//! Which of users' code a consumer is in, for the supervisor to read while its thread is blocked.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use callboard_core::Message;

/// On a cache line of its own, since its consumer writes it at each poll of a call.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Activity {
    code: AtomicU64,
    is_replaced: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UserCode {
    /// The call with this serial number.
    Call(u64),
    /// The key function, with the message at this address.
    Key(usize),
}

impl UserCode {
    #[inline]
    pub(crate) fn key_of(message: &Arc<Message>) -> Self {
        Self::Key(Arc::as_ptr(message).addr())
    }
}

impl Activity {
    #[inline]
    pub(crate) fn enter(&self, code: UserCode) {
        // Serial numbers begin at one, and addresses are even.
        let code = match code {
            UserCode::Call(serial) => serial << 1,
            UserCode::Key(address) => address as u64 | 1,
        };
        self.code.store(code, Relaxed);
    }

    #[inline]
    pub(crate) fn leave(&self) {
        self.code.store(0, Relaxed);
    }

    pub(crate) fn code(&self) -> Option<UserCode> {
        match self.code.load(Relaxed) {
            0 => None,
            code if code & 1 == 0 => Some(UserCode::Call(code >> 1)),
            code => Some(UserCode::Key(code as usize - 1)),
        }
    }

    /// Tells the consumer that its calls may have been taken from it.
    pub(crate) fn set_replaced(&self) {
        self.is_replaced.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Relaxed)
    }
}
