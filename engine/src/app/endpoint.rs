//! What start-up needs of the admin endpoint.
#![cfg_attr(not(feature = "admin"), allow(dead_code))]

use std::{any::Any, net::SocketAddr};

use tokio::sync::watch;

use super::running::View;
use crate::Problem;

pub(crate) trait Endpoint: Any + Send {
    /// What is wrong with its settings. It opens nothing.
    fn problem(&self) -> Option<Problem>;

    /// Takes the port, so that a busy one fails start-up before any message is taken. Until the app
    /// runs, the endpoint gives `cause` for not being ready.
    fn listen(&self, cause: watch::Receiver<String>) -> Result<Option<Listening>, Problem>;
}

/// An open port, and what starts to serve the app there. Dropping that closes the port.
pub(crate) type Listening = (AdminPort, Box<dyn FnOnce(View)>);

#[derive(Clone)]
pub(crate) struct AdminPort {
    pub(crate) address: SocketAddr,
    /// Its sender is dropped after the last socket.
    pub(crate) is_open: watch::Receiver<()>,
}

impl AdminPort {
    pub(super) async fn closed(&self) {
        let _ = self.is_open.clone().changed().await;
    }
}
