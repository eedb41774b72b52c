//! Messages that are made now, kept somewhere, and sent later, perhaps by another process.

use super::{Outgoing, Publish, PublishError, Publisher};

impl Publish {
    /// The message as it would be sent, once the middleware has seen it.
    pub fn prepare(self) -> Result<Outgoing, PublishError> {
        let Publisher { router, cause } = &self.publisher;
        let prepared = self.draft.and_then(|mut outgoing| {
            router.intercept(&mut outgoing.message, cause.as_deref())?;
            Ok(outgoing)
        });
        prepared.map_err(|cause| PublishError::new(&self.name, cause))
    }
}
