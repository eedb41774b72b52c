//! The handler's argument.

mod open;

use std::{
    any::TypeId,
    fmt,
    ops::{Deref, DerefMut},
    sync::{Arc, OnceLock},
};

use callboard_core::{
    Context, Encode, Extract, HandlerOutcome, Needs, Publisher, Transactions, publish::Destination,
};
use sqlx::PgConnection;
use tokio::sync::OwnedMutexGuard;

use self::open::{Contents, Open};
use crate::{Database, OutboxPublish, pool::Session};

const NO_DATABASE: &str = "it takes `Tx`, so the app needs `with_database`";

/// A handler's argument: the transaction that holds its message's inbox row and its outgoing messages.
///
/// It commits when the handler acknowledges, and rolls back otherwise. A message that has committed
/// before, on any replica, is acknowledged without a call.
///
/// It derefs to sqlx's connection, so a query runs on `&mut *tx`. A [`Handle`](callboard_core::Handle)
/// gets `&Tx`, and clones it for that. Only one clone may use the connection at a time.
pub struct Tx {
    contents: Arc<Contents>,
    publisher: Publisher,
    session: OnceLock<OwnedMutexGuard<Option<Session>>>,
}

impl Tx {
    /// Adds a message to the outbox, once it is awaited. It is published if the transaction commits.
    pub fn publish(
        &self,
        to: impl Into<Destination>,
        value: &(impl Encode + ?Sized),
    ) -> OutboxPublish<'_> {
        OutboxPublish::within(&self.publisher, &self.contents.rows, to.into(), value)
    }

    fn hold(&self) -> &Option<Session> {
        self.session.get_or_init(|| {
            let session = self.contents.session.clone().try_lock_owned();
            session.expect("another clone of this `Tx` is using its connection")
        })
    }
}

const ENDED: &str = "a `Tx` was used after its handler had returned";

impl Deref for Tx {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.hold().as_ref().expect(ENDED).connection
    }
}

impl DerefMut for Tx {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.hold();
        let session = self.session.get_mut().and_then(|it| it.as_mut());
        &mut session.expect(ENDED).connection
    }
}

impl Clone for Tx {
    fn clone(&self) -> Self {
        Self {
            contents: self.contents.clone(),
            publisher: self.publisher.clone(),
            session: OnceLock::new(),
        }
    }
}

impl fmt::Debug for Tx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}

impl<S> Extract<S> for Tx {
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        let open = ctx
            .transaction::<Open>()
            .ok_or("no transaction has begun for `Tx`")?;
        Ok(Self {
            contents: open.contents.clone(),
            publisher: ctx.publisher(),
            session: OnceLock::new(),
        })
    }

    async fn begin(
        ctx: &Context<'_, (), S>,
        transactions: &mut Transactions,
    ) -> Result<(), HandlerOutcome> {
        if transactions.get::<Open>().is_some() {
            return Ok(());
        }
        let database = ctx.task::<Database>().ok_or(NO_DATABASE)?;
        Box::pin(Open::begin(database, &ctx.without_state(), transactions)).await
    }

    fn declare(needs: &mut Needs) {
        needs.tasks.push((TypeId::of::<Database>(), NO_DATABASE));
        needs.has_inbox = true;
    }
}
