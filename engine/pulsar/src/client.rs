//! What an app's consumers and producers share.

use std::sync::Arc;

use crate::{connection::lookup::Lookup, producer::Producer};

#[derive(Clone)]
pub(crate) struct PulsarConnection {
    pub(crate) lookup: Arc<Lookup>,
    pub(crate) producer: Producer,
    /// For replies and published messages.
    pub(crate) publisher: Producer,
    pub(crate) consumer_name: String,
}
