//! How a mount finds a message's key.

use std::{num::NonZeroU64, sync::Arc};

use callboard_core::{Codec, Message, key_hash};

use crate::panics::catch;

type Write = dyn Fn(&Message, &Codec, &mut Vec<u8>) -> Result<bool, String> + Send + Sync;

/// A mount's key function.
#[derive(Clone)]
pub struct KeyOf {
    /// Appends the key's bytes and says whether there is a key, or why the message cannot be read.
    pub write: Arc<Write>,
    /// Whether it runs users' code, which must stay off the engine's thread.
    pub is_users: bool,
}

impl KeyOf {
    /// Replaces `bytes` by the message's key, and returns its hash.
    #[inline]
    pub fn find(
        &self,
        message: &Message,
        codec: &Codec,
        bytes: &mut Vec<u8>,
    ) -> Result<Option<NonZeroU64>, String> {
        bytes.clear();
        match catch(|| (self.write)(message, codec, bytes)) {
            Ok(Ok(has_key)) => Ok(has_key.then(|| key_hash(bytes))),
            Ok(Err(reason)) => Err(reason),
            Err(panic) => Err(format!("its key function panicked: {}", panic.text)),
        }
    }
}
