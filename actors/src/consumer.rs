//! The consumer actor: it runs one subscription's workers and settles their outcomes.

use std::{
    num::NonZero,
    pin::{Pin, pin},
    rc::Rc,
    sync::{Arc, LazyLock},
    task::{self, Poll, Waker},
    time::Duration,
};

use actix::prelude::*;
use callboard_core::transport::Order;
use futures_util::future::LocalBoxFuture;
use tokio::{
    sync::oneshot,
    task::unconstrained,
    time::{Instant, Sleep, sleep, sleep_until},
};

use crate::{
    activity::{Activity, Place},
    crew::Crew,
    mailbox::{Mailbox, Outcomes, SeatKind, Step},
    panics::catch,
    subscription::Subscription,
    supervisor::{Lifeline, Stop},
    workers::{Signals, Workers},
};

/// From this much CPU for each visit to the mailbox, a second thread gains more than sharing it costs.
const HEAVY: Duration = Duration::from_micros(1);

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

pub(crate) struct Consumer {
    crew: Rc<Crew>,
    /// Made at the first poll, which tells the task's waker.
    shift: Option<Shift>,
    /// Last, so that the supervisor hears of a death once the workers are gone.
    lifeline: Lifeline,
}

struct Shift {
    crew: Rc<Crew>,
    workers: Workers,
    /// Raised by the mailbox and the timers, so that a wake for a worker need not look at them.
    news: Arc<Signals>,
    news_waker: Waker,
    /// Ends a turn whose calls all wait, so that its outcomes do not wait with them.
    linger: Option<Pin<Box<Sleep>>>,
    /// For when a batch, a rate limit, a breaker or a key has waited long enough.
    alarm: Option<Pin<Box<Sleep>>>,
    /// Lets the thread's timers and sockets in between turns.
    breather: Option<LocalBoxFuture<'static, ()>>,
    /// Time spent in calls in this turn. `None` while they could not be spread over threads anyway.
    busy: Option<Duration>,
    polls_to_skip: u8,
    /// Whether messages may be waiting in a run, which the end of a turn frees if it has stalled.
    has_runs: bool,
}

/// The outcomes of a turn.
pub(crate) struct Settled(pub(crate) Outcomes);

/// Answered unless the consumer's thread is blocked.
pub(crate) struct Ping(pub(crate) oneshot::Sender<()>);

/// Has the calls that were taken from it dropped.
pub(crate) struct Cancel;

impl Consumer {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        seat: usize,
        activity: Arc<Activity>,
        lifeline: Lifeline,
    ) -> Self {
        Self {
            crew: Rc::new(Crew::new(subscription, seat, activity)),
            shift: None,
            lifeline,
        }
    }
}

impl Shift {
    fn new(crew: Rc<Crew>, task: &Waker) -> Self {
        let news = Signals::new(task.clone());
        let news_waker = news.waker(0);
        news_waker.wake_by_ref();
        Self {
            crew,
            workers: Workers::new(task.clone()),
            news,
            news_waker,
            linger: None,
            alarm: None,
            breather: None,
            busy: None,
            polls_to_skip: 0,
            has_runs: false,
        }
    }

    /// Does what there is to do. If that ends the turn, says whether the mailbox ran dry.
    #[inline]
    fn work(&mut self) -> Option<bool> {
        let began = self.busy.map(|_| Instant::now());
        let has_news = self.news.take() != 0;
        let has_vacancy = self.workers.poll_woken();
        let mut is_dry = (has_news || has_vacancy) && self.hire();
        if self.resume_yielded() {
            is_dry = self.hire();
        }
        self.crew.activity.leave();
        self.crew.pass.end();
        self.busy = self
            .busy
            .zip(began)
            .map(|(busy, began)| busy + began.elapsed());
        (is_dry || self.crew.turn_is_over() || self.has_lingered()).then_some(is_dry)
    }

    /// tokio resumes a call that only yields after a system call, which costs more than a small
    /// message. With no other call to yield to, it is polled again at once, for the rest of the turn
    /// and as long as that ends calls. Says whether its worker ended.
    #[inline]
    fn resume_yielded(&mut self) -> bool {
        let Some(worker) = self.workers.lone() else {
            return false;
        };
        if self.polls_to_skip > 0 {
            self.polls_to_skip -= 1;
            return false;
        }
        while !self.crew.turn_is_over() {
            let ended = self.crew.ended();
            if self.workers.poll(worker) {
                return true;
            }
            if self.crew.ended() == ended {
                // It really waits, as this handler's calls probably all do.
                self.polls_to_skip = 64;
                break;
            }
        }
        false
    }

    /// Adds a worker whenever all of them wait and a message does too. Says whether the mailbox ran dry.
    fn hire(&mut self) -> bool {
        let (subscription, seat) = (&self.crew.subscription, self.crew.seat);
        let cx = &mut task::Context::from_waker(&self.news_waker);
        loop {
            if self.crew.turn_is_over() {
                return false;
            }
            match subscription.with_mailbox(|mailbox| mailbox.next_step(seat, cx.waker())) {
                Step::Call(call) => {
                    if self.workers.is_empty() && self.crew.ended() == 0 {
                        // The time that it was idle is no part of the turn.
                        self.crew.begin_turn();
                    }
                    self.has_runs |= call.has_more();
                    (self.workers).start(subscription.job.clone().worker(self.crew.clone(), call));
                }
                Step::Sort(messages) => {
                    // A key that panics is no key; the handler will meet the same message.
                    let key_of = |message| {
                        catch(|| subscription.settings.key.as_ref()?(message, &subscription.codec))
                            .ok()?
                    };
                    let activity = &self.crew.activity;
                    let mut keys = Vec::with_capacity(messages.len());
                    for message in messages.iter().take_while(|_| !activity.is_replaced()) {
                        activity.enter(Place::key_of(message));
                        keys.push(key_of(message));
                    }
                    activity.leave();
                    if subscription.with_mailbox(|mailbox| {
                        mailbox.seats.end_sorting(seat);
                        mailbox.sorted(&messages, keys)
                    }) {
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

    #[inline]
    fn has_lingered(&mut self) -> bool {
        match &self.linger {
            Some(linger) => linger.is_elapsed(),
            None if self.crew.ended() == 0 && !self.has_runs => false,
            None => {
                let linger = self
                    .linger
                    .insert(Box::pin(sleep(self.crew.subscription.linger)));
                pin!(unconstrained(linger))
                    .poll(&mut task::Context::from_waker(&self.news_waker))
                    .is_ready()
            }
        }
    }

    fn end_turn(&mut self, is_dry: bool, lifeline: &Lifeline) -> Settled {
        let (subscription, seat) = (&self.crew.subscription, self.crew.seat);
        let is_heavy = self
            .busy
            .map(|busy| busy >= HEAVY * self.crew.visits() as u32);
        let is_saturated = self.crew.turn_is_over()
            && self
                .busy
                .is_some_and(|busy| busy >= self.crew.turn_time() * 3 / 4);
        let (outcomes, most_seats, new_seat) = subscription.with_mailbox(|mailbox| {
            let most_seats = if subscription.spreads {
                mailbox.gate.workers().min(*CORES)
            } else {
                1
            };
            self.has_runs = mailbox.cut_runs_older_than(subscription.linger);
            let mut new_seat = None;
            if mailbox.seats.kind(seat) == SeatKind::Helper
                && (is_dry || is_heavy == Some(false) || most_seats == 1)
            {
                mailbox.seats.rest(seat);
            } else if is_saturated && is_heavy == Some(true) && mailbox.queued() > 0 {
                new_seat = mailbox.seats.call_helper(most_seats);
            }
            (mailbox.take_outcomes(), most_seats, new_seat)
        });
        if let Some(seat) = new_seat {
            lifeline.recruit(seat);
        }
        if self.crew.turn_is_over() {
            let breather = self.breather.insert(Box::pin(tokio::task::yield_now()));
            let _ = breather
                .as_mut()
                .poll(&mut task::Context::from_waker(&self.news_waker));
        }
        self.linger = None;
        self.busy = (most_seats > 1).then_some(Duration::ZERO);
        self.crew.begin_turn();
        // This sets the timer, if there are runs.
        self.has_lingered();
        Settled(outcomes)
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
        let shift = consumer
            .shift
            .get_or_insert_with(|| Shift::new(consumer.crew.clone(), cx.waker()));
        if let Some(is_dry) = shift.work() {
            let crew = shift.crew.clone();
            let _in_order = crew.subscription.settling.lock();
            let settled = shift.end_turn(is_dry, &consumer.lifeline);
            // Called in place: a trip through the actor's own queue costs more than a small message.
            consumer.handle(settled, ctx);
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
        let subscription = &self.crew.subscription;
        let has_outcomes = !outcomes.is_empty();
        subscription.settle(outcomes);
        if let Some(vigil) = subscription.vigil.as_ref().filter(|_| has_outcomes) {
            vigil.end();
        }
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

impl Message for Cancel {
    type Result = ();
}

impl Handler<Cancel> for Consumer {
    type Result = ();

    fn handle(&mut self, _: Cancel, _: &mut Context<Self>) {
        if let Some(shift) = &self.shift {
            shift.workers.wake_all();
        }
    }
}

impl Handler<Stop> for Consumer {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        self.shift = None;
        ctx.stop();
    }
}
