//! The consumer actor: it runs one subscription's workers and settles their outcomes.

use std::{
    num::NonZero,
    pin::Pin,
    rc::Rc,
    sync::{Arc, LazyLock},
    task::{self, Poll},
    time::Duration,
};

use actix::prelude::*;
use callboard_core::transport::Order;
use futures_util::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::oneshot,
    time::{Instant, Sleep, sleep, sleep_until},
};

use crate::{
    crew::Crew,
    guard::catch,
    mailbox::{Mailbox, Outcomes, Step},
    subscription::Subscription,
    supervisor::{Lifeline, Stop},
};

/// From this much CPU a message, a second thread gains more than sharing the mailbox costs.
const HEAVY: Duration = Duration::from_nanos(800);

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

pub(crate) struct Consumer {
    crew: Rc<Crew>,
    workers: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    /// Ends a turn whose calls all wait, so that its outcomes do not wait with them.
    linger: Option<Pin<Box<Sleep>>>,
    /// For when a batch, a rate limit, a breaker or a key has waited long enough.
    alarm: Option<Pin<Box<Sleep>>>,
    /// Lets the thread's timers and sockets in between turns.
    breather: Option<LocalBoxFuture<'static, ()>>,
    /// Time spent in calls in this turn. `None` while they could not be spread over threads anyway.
    busy: Option<Duration>,
    /// Last, so that the supervisor hears of a death once the workers are gone.
    lifeline: Lifeline,
}

/// The outcomes of a turn.
pub(crate) struct Settled(pub(crate) Outcomes);

/// Answered unless the consumer's thread is blocked.
pub(crate) struct Ping(pub(crate) oneshot::Sender<()>);

impl Consumer {
    pub(crate) fn new(subscription: Arc<Subscription>, seat: usize, lifeline: Lifeline) -> Self {
        Self {
            crew: Rc::new(Crew::new(subscription, seat)),
            workers: FuturesUnordered::new(),
            linger: None,
            alarm: None,
            breather: None,
            busy: None,
            lifeline,
        }
    }

    /// Polls the workers, and adds one whenever all of them wait and a message does too. Returns
    /// whether the mailbox ran dry.
    fn work(&mut self, cx: &mut task::Context<'_>) -> bool {
        let (subscription, seat) = (&self.crew.subscription, self.crew.seat);
        loop {
            while let Poll::Ready(Some(())) = self.workers.poll_next_unpin(cx) {}
            if self.crew.turn_is_over() {
                return false;
            }
            match subscription.with_mailbox(|mailbox| mailbox.next_step(seat, cx.waker())) {
                Step::Call(call) => self
                    .workers
                    .push(subscription.job.clone().worker(self.crew.clone(), call)),
                Step::Sort(messages) => {
                    // A key that panics is no key; the handler will meet the same message.
                    let key_of = |message| {
                        catch(|| subscription.settings.key.as_ref()?(message, &subscription.codec))
                            .ok()?
                    };
                    let keys = messages.iter().map(|message| key_of(message)).collect();
                    if subscription.with_mailbox(|mailbox| mailbox.sorted(&messages, keys)) {
                        subscription.order(Order::Recheck);
                    }
                    if subscription.is_stopping() {
                        subscription
                            .give_back(subscription.with_mailbox(Mailbox::take_behind_retries));
                    }
                }
                Step::Wait {
                    is_dry,
                    alarm,
                    has_overdue,
                } => {
                    if has_overdue {
                        subscription.order(Order::Recheck);
                    }
                    self.alarm.take_if(|set| Some(set.deadline()) != alarm);
                    let set = alarm.map(|time| {
                        self.alarm
                            .get_or_insert_with(|| Box::pin(sleep_until(time)))
                    });
                    if set.is_none_or(|set| set.as_mut().poll(cx).is_pending()) {
                        return is_dry;
                    }
                }
            }
        }
    }

    fn has_lingered(&mut self, cx: &mut task::Context<'_>) -> bool {
        let linger = self.crew.subscription.linger;
        self.crew.ended() > 0
            && self
                .linger
                .get_or_insert_with(|| Box::pin(sleep(linger)))
                .as_mut()
                .poll(cx)
                .is_ready()
    }

    fn end_turn(&mut self, is_dry: bool, ctx: &mut Context<Self>, cx: &mut task::Context<'_>) {
        let (subscription, seat) = (&self.crew.subscription, self.crew.seat);
        let is_heavy = self
            .busy
            .map(|busy| busy >= HEAVY * self.crew.ended() as u32);
        let is_saturated = self.crew.turn_is_over()
            && self
                .busy
                .is_some_and(|busy| busy >= self.crew.turn_time() * 3 / 4);
        let subscription = subscription.clone();
        let _in_order = subscription.settling.lock();
        let (outcomes, most_seats, new_seat) = subscription.with_mailbox(|mailbox| {
            let most_seats = if subscription.spreads {
                mailbox.gate.workers().min(*CORES)
            } else {
                1
            };
            let mut new_seat = None;
            if subscription.spreads
                && seat > 0
                && (is_dry || is_heavy == Some(false) || most_seats == 1)
            {
                mailbox.seats.rest(seat);
            } else if is_saturated && is_heavy == Some(true) && mailbox.queued() > 0 {
                new_seat = mailbox.seats.call_helper(most_seats);
            }
            (mailbox.take_outcomes(), most_seats, new_seat)
        });
        if let Some(seat) = new_seat {
            self.lifeline.recruit(seat);
        }
        // Called in place: a trip through the actor's own queue costs more than a small message.
        self.handle(Settled(outcomes), ctx);
        if self.crew.turn_is_over() {
            let breather = self.breather.insert(Box::pin(tokio::task::yield_now()));
            let _ = breather.as_mut().poll(cx);
        }
        self.linger = None;
        self.busy = (most_seats > 1).then_some(Duration::ZERO);
        self.crew.begin_turn();
    }
}

impl Actor for Consumer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Turns);
    }
}

/// The consumer's one future.
struct Turns;

impl ActorFuture<Consumer> for Turns {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        consumer: &mut Consumer,
        ctx: &mut Context<Consumer>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let began = consumer.busy.map(|_| Instant::now());
        let is_dry = consumer.work(cx);
        consumer.busy = consumer
            .busy
            .zip(began)
            .map(|(busy, began)| busy + began.elapsed());
        if is_dry || consumer.crew.turn_is_over() || consumer.has_lingered(cx) {
            consumer.end_turn(is_dry, ctx, cx);
        }
        Poll::Pending
    }
}

impl Message for Settled {
    type Result = ();
}

impl Handler<Settled> for Consumer {
    type Result = ();

    fn handle(&mut self, Settled(outcomes): Settled, _: &mut Context<Self>) {
        self.crew.subscription.settle(outcomes);
    }
}

impl Message for Ping {
    type Result = ();
}

impl Handler<Ping> for Consumer {
    type Result = ();

    fn handle(&mut self, Ping(answer): Ping, _: &mut Context<Self>) {
        let _ = answer.send(());
    }
}

impl Handler<Stop> for Consumer {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        self.workers.clear();
        ctx.stop();
    }
}
