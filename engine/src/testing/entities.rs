//! Reading and asking entities, while time passes.

use std::time::Duration;

use serde::de::DeserializeOwned;

use super::{Replica, TestApp};
use crate::{Error, Key, Payload, Publish};

impl TestApp {
    /// Does as [`RunningApp::entity`](crate::RunningApp::entity), letting time pass as far as that needs.
    pub async fn entity<T: DeserializeOwned>(
        &self,
        subscription: &str,
        key: impl Key,
    ) -> Result<Option<T>, Error> {
        self.first().entity(subscription, key).await
    }

    /// Does as [`RunningApp::ask`](crate::RunningApp::ask), letting time pass as far as that needs.
    pub async fn ask<R: Payload>(
        &self,
        subscription: &str,
        message: Publish,
        timeout: Duration,
    ) -> Result<R, Error> {
        self.run(self.running().ask(subscription, message, timeout))
            .await
    }
}

impl Replica<'_> {
    /// Does as [`TestApp::entity`], from this replica.
    pub async fn entity<T: DeserializeOwned>(
        self,
        subscription: &str,
        key: impl Key,
    ) -> Result<Option<T>, Error> {
        self.test
            .run(self.running().entity(subscription, key))
            .await
    }
}
