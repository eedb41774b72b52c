//! The ledger with its state kept by hand, in a JetStream KV bucket.

use anyhow::{Error, Result};
use async_nats::jetstream::{self, kv};
use common::{Account, Order, job};
use futures_util::{StreamExt, TryStreamExt, stream};
use ruststream::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Book(kv::Store);

#[derive(Default, Deserialize, Serialize)]
struct Stored {
    account: Account,
    /// The id of the last order in it, so that one that is delivered again counts once.
    last: usize,
}

impl Book {
    pub async fn open() -> Result<Self> {
        let config = kv::Config {
            bucket: job().subscription.clone(),
            ..kv::Config::default()
        };
        let context = jetstream::new(async_nats::connect(&job().url).await?);
        Ok(Self(context.create_key_value(config).await?))
    }

    /// A key's state and its revision.
    async fn read(&self, key: &str) -> Result<(Stored, u64)> {
        Ok(match self.0.entry(key).await? {
            Some(entry) => (serde_json::from_slice(&entry.value)?, entry.revision),
            None => (Stored::default(), 0),
        })
    }

    async fn book(&self, order: &Order) -> Result<()> {
        let key = job().key(order.number()).unwrap_or_default();
        let (mut stored, revision) = self.read(&key).await?;
        if stored.last < order.id {
            stored.account.book(order);
            stored.last = order.id;
            self.0
                .update(key, serde_json::to_vec(&stored)?.into(), revision)
                .await?;
        }
        Ok(())
    }

    pub async fn check(&self) -> Result<()> {
        let keys = stream::iter(0..job().keys.map_or(0, |it| it.count));
        let balance = async |key: usize| {
            anyhow::Ok((key, self.read(&key.to_string()).await?.0.account.cents))
        };
        let balances: Vec<_> = keys.map(balance).buffered(256).try_collect().await?;
        common::check_balances(job(), balances).map_err(Error::msg)
    }
}

impl Handle<Order> for Book {
    async fn handle(
        &self,
        order: &Order,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        common::handle(order).await;
        self.book(order).await.map_err(|_| HandlerOutcome::retry())
    }
}
