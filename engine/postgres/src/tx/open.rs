//! A call's transaction, from `BEGIN` to its end. Each of the two takes one round trip.

use std::{
    collections::HashSet,
    sync::Arc,
    task::{self, Poll},
    time::{Duration, Instant},
};

use callboard_core::{
    Context, HandlerOutcome, Outcome, Transaction, Transactions, publish::Outgoing, untimed,
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, LocalBoxFuture},
};
use parking_lot::Mutex;
use sqlx::{Error, Executor};
use tokio::{sync::OwnedSemaphorePermit, time::sleep};

use crate::{
    Database,
    database::Shared,
    inbox,
    pool::{Pool, Session},
    row::{Fallback, Row},
    sql::{self, describe, has_code, is_outage, patiently},
};

/// Between tries while the database is away.
const PAUSE: Duration = Duration::from_millis(250);
/// After this, a commit that has had no answer is looked up.
const COMMITTING: Duration = Duration::from_secs(60);
/// A message whose calls lose their connection more often than this is itself the cause.
const EXCUSED_LOSSES: u32 = 10;

/// What a [`Tx`](crate::Tx) shares with its transaction. Each part is `None` once that has ended.
pub(super) struct Contents {
    pub(super) session: Arc<tokio::sync::Mutex<Option<Session>>>,
    pub(super) rows: Mutex<Option<Vec<Row>>>,
}

/// Dropping it closes its connection, which rolls it back.
pub(super) struct Open {
    pub(super) contents: Arc<Contents>,
    link: Link,
    /// The names of the inbox rows that it has added, of which there is at least one.
    added: Vec<String>,
    /// The handler's own statements would wait for ever on a dead link.
    silence: Mutex<Option<BoxFuture<'static, Error>>>,
}

/// The right to one of a subscription's connections.
struct Link {
    shared: Arc<Shared>,
    pool: Arc<Pool>,
    _permit: OwnedSemaphorePermit,
}

impl Link {
    /// Resolves once the relay finds that the database has stopped answering.
    fn silence(&self) -> impl Future<Output = Error> + Send + use<> {
        let mut silences = self.shared.silences.subscribe();
        async move {
            let _ = silences.changed().await;
            sql::silence()
        }
    }

    async fn unless_silent<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            result = work => result,
            error = self.silence() => Err(error),
        }
    }

    /// Closes a session within its transaction. The server may not hear of that.
    fn abandon(&self, session: Session) {
        self.shared.orphans.abandon(session.backend);
    }

    /// Does as [`inbox::claim`], and tries until that works: no failure here is a message's fault.
    async fn claim(&self, names: &[String]) -> (Session, HashSet<String>) {
        loop {
            let idle = self.pool.take_idle();
            let is_new = idle.is_none();
            let claimed = async {
                let mut session = match idle {
                    Some(session) => session,
                    None => Box::pin(self.pool.connect(&self.shared)).await?,
                };
                let added = self.unless_silent(inbox::claim(&mut session.connection, names));
                // Also where only this connection has gone silent.
                match patiently(added).await {
                    Ok(added) => Ok((session, added)),
                    Err(error) => {
                        self.abandon(session);
                        Err(error)
                    }
                }
            };
            match claimed.await {
                Ok(claimed) => return claimed,
                Err(error) if is_new => {
                    self.shared.status.lock().refusal = Some((describe(&error), Instant::now()));
                    sleep(PAUSE).await;
                }
                // It may only have been closed while it was idle.
                Err(_) => {}
            }
        }
    }

    /// Rolls back and keeps the session, if it still works.
    async fn roll_back(&self, mut session: Session) -> Result<(), Error> {
        let result = patiently(self.unless_silent(session.connection.execute("ROLLBACK"))).await;
        match result {
            Ok(_) => self.pool.put(session),
            Err(_) => self.abandon(session),
        }
        result.map(drop)
    }

    /// Finds out whether a commit that got no answer took effect, by its inbox rows. It takes
    /// all of them, since a repeat that waited for one may have committed that one since.
    async fn has_committed(&self, names: &[String]) -> bool {
        let (session, added) = self.claim(names).await;
        let _ = self.roll_back(session).await;
        self.shared.status.lock().resolved += 1;
        added.is_empty()
    }
}

impl Open {
    pub(super) async fn begin(
        database: &Database,
        ctx: &Context<'_>,
        transactions: &mut Transactions,
    ) -> Result<(), HandlerOutcome> {
        let (batch, pool) = (ctx.batch(), database.pool_of(ctx.subscription()));
        let names = Vec::from_iter(batch.iter().map(|it| inbox::name(&it.message)));
        let claiming = async {
            let link = Link {
                _permit: pool.permit().await,
                shared: database.shared.clone(),
                pool,
            };
            let claimed = link.claim(&names).await;
            (link, claimed)
        };
        // A Core message is still handled at shutdown, unless that takes the database's return.
        let given_up = async {
            ctx.stopping().await;
            while !database.shared.status.lock().is_refusing() {
                sleep(PAUSE).await;
            }
        };
        let (link, (session, mut added)) = tokio::select! {
            biased;
            claimed = untimed(claiming) => claimed,
            () = given_up => return Err(HandlerOutcome::unavailable("the database is away")),
        };

        let mut own = Vec::with_capacity(added.len());
        for (place, name) in names.into_iter().enumerate() {
            let position = batch[place].message.position;
            if added.remove(&name) {
                own.push(name);
            } else if position.id().is_some()
                && batch[..place]
                    .iter()
                    .any(|it| it.message.position == position)
            {
                // Acknowledging this delivery would acknowledge the one that is about to run.
                transactions.leave_out(place, Outcome::RetryAfter(PAUSE));
            } else {
                transactions.leave_out(place, Outcome::Ack);
            }
        }
        if own.is_empty() {
            let _ = untimed(link.roll_back(session)).await;
            return Ok(());
        }
        transactions.push(Self {
            contents: Arc::new(Contents {
                session: Arc::new(Some(session).into()),
                rows: Mutex::new(Some(Vec::new())),
            }),
            added: own,
            silence: Mutex::new(Some(link.silence().boxed())),
            link,
        });
        Ok(())
    }

    /// `None` if the handler has given its `Tx` to something that still uses it.
    fn take_session(&self) -> Option<Session> {
        self.contents.session.try_lock().ok()?.take()
    }

    fn lost(&self, error: &Error) -> HandlerOutcome {
        let error = describe(error);
        match self.link.pool.count_loss(&self.added[0]) {
            ..=EXCUSED_LOSSES => {
                HandlerOutcome::unavailable(format!("the database failed: {error}"))
            }
            _ => HandlerOutcome::fail(format!("its transaction keeps failing: {error}")),
        }
    }

    /// The statements that add the outgoing messages and commit, and whether there are any of those.
    fn ending(
        &self,
        ctx: &Context<'_>,
        reply: Option<Box<Outgoing>>,
    ) -> Result<(String, bool), HandlerOutcome> {
        let mut rows = self.contents.rows.lock().take().unwrap_or_default();
        if let Some(reply) = reply {
            let row = Row::new(
                &ctx.publisher(),
                *reply,
                Fallback::Input(ctx.batch()[0].key),
            );
            rows.push(row.map_err(|cause| format!("its reply was not published: {cause}"))?);
        }
        let mut sql = String::with_capacity(512);
        rows.iter().for_each(|it| it.push_statement(&mut sql));
        // After a failed statement `COMMIT` rolls back without an error. Any other gives one.
        sql.push_str(if rows.is_empty() {
            "SELECT;COMMIT"
        } else {
            "COMMIT"
        });
        Ok((sql, !rows.is_empty()))
    }

    async fn commit(
        &self,
        ctx: &Context<'_>,
        reply: Option<Box<Outgoing>>,
    ) -> Result<(), HandlerOutcome> {
        let mut session = self
            .take_session()
            .ok_or("the handler returned while its `Tx` was in use")?;
        let (link, (sql, has_rows)) = (&self.link, self.ending(ctx, reply)?);
        let committing = link.unless_silent(sql::run(&mut session.connection, sql));
        match sql::within(COMMITTING, committing).await {
            Ok(_) => link.pool.put(session),
            Err(error) if error.as_database_error().is_some() && !is_outage(&error) => {
                // The server has answered, so nothing was committed.
                return Err(match link.roll_back(session).await {
                    Err(_) => self.lost(&error),
                    Ok(()) if has_code(&error, &["25P02"]) => HandlerOutcome::fail(
                        "the handler acknowledged after one of its statements had failed; return \
                         that error, or run the statement within `tx.begin()`",
                    ),
                    Ok(()) => HandlerOutcome::fail(format!(
                        "its transaction did not commit: {}",
                        describe(&error)
                    )),
                });
            }
            Err(error) => {
                link.abandon(session);
                if !link.has_committed(&self.added).await {
                    return Err(self.lost(&error));
                }
            }
        }
        if has_rows {
            link.shared.committed.notify_one();
        }
        Ok(())
    }
}

impl Transaction for Open {
    fn commit<'a>(
        self: Box<Self>,
        ctx: &'a Context<'a>,
        reply: &'a mut Option<Box<Outgoing>>,
    ) -> LocalBoxFuture<'a, Result<(), HandlerOutcome>> {
        // A timeout now would only be a guess at how the commit ends.
        Box::pin(untimed(async move {
            Open::commit(&self, ctx, reply.take()).await
        }))
    }

    fn abort(self: Box<Self>) -> LocalBoxFuture<'static, Option<HandlerOutcome>> {
        Box::pin(untimed(async move {
            let session = self.take_session()?;
            if self.silence.lock().is_none() {
                self.link.abandon(session);
                return None;
            }
            let error = self.link.roll_back(session).await.err()?;
            Some(self.lost(&error))
        }))
    }

    fn poll_lost(&self, cx: &mut task::Context<'_>) -> Poll<HandlerOutcome> {
        let mut silence = self.silence.lock();
        if let Some(silence) = &mut *silence {
            let _ = task::ready!(silence.poll_unpin(cx));
        }
        *silence = None;
        Poll::Ready(HandlerOutcome::unavailable("the database does not answer"))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.contents.rows.lock().take();
        if let Some(session) = self.take_session() {
            self.link.abandon(session);
        }
    }
}
