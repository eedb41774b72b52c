//! One pass over a stream, through as many ordered consumers as it takes.

use std::{cell::Cell, mem::take, rc::Rc, time::Duration};

use callboard_core::{
    BrokerError,
    broker::{Batch, BrokerFuture, Delivery, Offset, Reader},
};
use futures_util::{StreamExt, stream, stream::LocalBoxStream};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Extent, Mark, Ordered, Standing};
use crate::{
    connection::{link::Link, wire},
    jetstream::unparsable,
};

/// How often the stream's leader is asked what the consumer cannot tell.
const REVIEW: Duration = Duration::from_secs(1);
/// The least time between two consumers.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct StreamReader {
    /// A stream, so that a call that is given up loses neither messages nor its progress.
    batches: LocalBoxStream<'static, Result<Batch, BrokerError>>,
    room: Rc<Cell<usize>>,
}

impl StreamReader {
    pub(super) fn start(
        ordered: Ordered,
        link: Rc<Link>,
        after: Mark,
        reads_all: bool,
    ) -> Box<Self> {
        let pass = Box::new(Pass {
            ordered,
            connection: link.connection(),
            link,
            wire: wire::Reader::default(),
            reads_all,
            reached: after,
            backlog: 0,
            has_news: false,
            has_ended: false,
            loss: None,
            gap: None,
            idle: Idle::No,
            open_at: Instant::now(),
            review_at: Instant::now(),
        });
        let room = Rc::new(Cell::new(0));
        let batches = stream::unfold((pass, room.clone()), async |(mut pass, room)| {
            Some((pass.next(&room).await, (pass, room)))
        });
        Box::new(Self {
            batches: batches.boxed_local(),
            room,
        })
    }
}

impl Reader for StreamReader {
    fn next(&mut self, room: usize) -> BrokerFuture<'_, Batch> {
        self.room.set(room);
        Box::pin(async { self.batches.next().await.expect("it never ends") })
    }
}

struct Pass {
    ordered: Ordered,
    link: Rc<Link>,
    /// The last connection that no message is suspected to have ended.
    connection: u64,
    wire: wire::Reader,
    reads_all: bool,
    reached: Mark,
    backlog: u64,
    /// Whether a batch is due even without messages.
    has_news: bool,
    has_ended: bool,
    /// The first and last sequence of what was removed unread, and not yet reported.
    loss: Option<(u64, u64)>,
    /// The first sequences since the last review that were passed over with a backlog.
    gap: Option<(u64, u64)>,
    idle: Idle,
    open_at: Instant,
    review_at: Instant,
}

/// What the last review found, if no message has come since.
#[derive(Clone, Copy)]
enum Idle {
    No,
    Unknown,
    /// No message through here is for this source.
    Through(Mark),
    /// The consumer owes one.
    Owed,
}

impl Pass {
    async fn next(&mut self, room: &Cell<usize>) -> Result<Batch, BrokerError> {
        let mut deliveries = Vec::new();
        while deliveries.is_empty() && !take(&mut self.has_news) && self.loss.is_none() {
            if !self.ordered.is_open() {
                deliveries.extend(self.open().await?);
            } else if self.review_at <= Instant::now() {
                // While messages come a slow answer is no trouble, and otherwise the consumer fails.
                let _ = timeout(REVIEW, self.review()).await;
                self.review_at = Instant::now() + REVIEW;
            } else {
                self.receive(room.get(), &mut deliveries).await?;
            }
        }
        let whose = match self.reads_all {
            true => "",
            false => "; any that were for this subscription are lost",
        };
        let loss = self.loss.take().map(|(first, last)| {
            let stream = &self.ordered.stream;
            format!(
                "stream {stream:?} removed messages from sequence {first} to {last} before they \
                 were read, at a limit or in a purge{whose}"
            )
        });
        Ok(Batch {
            deliveries,
            reached: self.reached.into(),
            backlog: self.backlog,
            loss,
        })
    }

    async fn receive(
        &mut self,
        room: usize,
        deliveries: &mut Vec<(Offset, Delivery)>,
    ) -> Result<(), BrokerError> {
        let received = self
            .ordered
            .receive(room, self.review_at, |message, arrival| {
                let (sequence, time) = (arrival.sequence, arrival.stored_at);
                let mark = Mark { sequence, time };
                let was_behind = std::mem::replace(&mut self.backlog, arrival.pending) > 0;
                // A server that is behind, or asked to start past its end, starts earlier.
                if mark <= self.reached {
                    self.has_news |= self.backlog == 0 && !self.has_ended;
                    return;
                }
                let expected = self.reached.sequence + 1;
                if sequence > expected && self.reads_all {
                    widen(&mut self.loss, expected, sequence - 1);
                } else if sequence > expected && (was_behind || self.backlog > 0) {
                    self.gap.get_or_insert((expected, sequence - 1));
                }
                if deliveries.is_empty() {
                    deliveries.reserve(room.min(arrival.pending as usize + 1).min(4096));
                }
                self.reached = mark;
                let message = self.wire.read(message, arrival.position);
                deliveries.push((mark.into(), Delivery::new(message, 0, 1)));
            });
        received.await?;
        if !deliveries.is_empty() {
            self.idle = Idle::No;
            self.wire.end_burst(&self.link.client);
        }
        self.has_ended |= self.backlog == 0;
        self.has_news &= deliveries.is_empty();
        Ok(())
    }

    /// Makes a consumer, unless the next message is one that would end its connection.
    async fn open(&mut self) -> Result<Option<(Offset, Delivery)>, BrokerError> {
        sleep_until(self.open_at).await;
        self.open_at = Instant::now() + PAUSE;
        let (api, stream) = (self.ordered.api.clone(), self.ordered.stream.clone());
        let extent = Extent::of(&api, &stream).await?;
        let mut start = match extent.standing(&api, &stream, self.reached).await? {
            Standing::Holds(start) => start,
            Standing::Ahead => {
                self.open_at = Instant::now() + REVIEW;
                self.at_end();
                return Ok(None);
            }
            Standing::Remade | Standing::Rewound(_) => {
                return Err(BrokerError::invalid(format!(
                    "stream {stream:?} was made again, or has lost its last messages"
                )));
            }
        };
        if start < extent.first {
            // Offset 0 is wherever the stream begins.
            if self.reached != Mark::default() {
                widen(&mut self.loss, start, extent.first - 1);
            }
            (start, self.reached) = (extent.first, extent.mark(extent.first - 1));
        }
        let connection = self.link.connection();
        if connection != self.connection
            && let Some(next) = self.ordered.first_from(start).await?
        {
            let (sequence, time) = (next.sequence, next.time);
            if let Some(delivery) = unparsable::examine(&api, &stream, next).await? {
                (self.reached, self.open_at) = (Mark { sequence, time }, Instant::now());
                self.backlog = extent.last.saturating_sub(sequence);
                return Ok(Some((self.reached.into(), delivery)));
            }
        }
        self.backlog = self.ordered.open(start).await?;
        (self.connection, self.idle) = (connection, Idle::No);
        self.review_at = Instant::now() + REVIEW;
        if self.backlog == 0 {
            self.at_end();
        }
        Ok(None)
    }

    fn at_end(&mut self) {
        self.backlog = 0;
        self.has_news |= !std::mem::replace(&mut self.has_ended, true);
    }

    /// Finds out whether a gap was a loss, and moves past other subjects' messages, so that their
    /// expiry does not look like one.
    async fn review(&mut self) -> Result<(), BrokerError> {
        let idle = std::mem::replace(&mut self.idle, Idle::Unknown);
        if matches!(idle, Idle::No) && self.gap.is_none() {
            return Ok(());
        }
        let extent = Extent::of(&self.ordered.api, &self.ordered.stream).await?;
        if let Some((first, last)) = self.gap.take().filter(|it| it.0 < extent.first) {
            widen(&mut self.loss, first, last.min(extent.first - 1));
        }
        if matches!(idle, Idle::No) || extent.last <= self.reached.sequence {
            return Ok(());
        }
        let next = self.reached.sequence + 1;
        match (self.ordered.first_from(next).await?, idle) {
            // Its server may be cut off from the stream's leader.
            (Some(_), Idle::Owed) => self.ordered.close(),
            (Some(_), _) => self.idle = Idle::Owed,
            // Asked twice, since for a moment a deposed leader answers too.
            (None, Idle::Through(mark)) if mark.sequence >= next => {
                if self.reads_all {
                    widen(&mut self.loss, next, mark.sequence);
                }
                (self.reached, self.has_news, self.backlog) = (mark, true, 0);
                self.idle = Idle::Through(extent.end());
            }
            (None, _) => self.idle = Idle::Through(extent.end()),
        }
        Ok(())
    }
}

fn widen(range: &mut Option<(u64, u64)>, first: u64, last: u64) {
    range.get_or_insert((first, last)).1 = last;
}
