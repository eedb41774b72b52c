//! Finds the threads that are blocked and what blocks them, and decides when to replace one.

use std::{collections::HashMap, rc::Rc, thread::ThreadId, time::Duration};

use tokio::time::Instant;

use crate::{
    activity::Place,
    child::Child,
    lost::LostThread,
    threads::{Thread, Threads},
    watch::TICK,
};

/// A shorter block is not reported, and never costs a thread.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// How long other messages wait for a blocked thread, unless the timeout is shorter.
const REPLACE_AFTER: Duration = Duration::from_secs(5);
/// The same under `threads(n)` with no timeout.
const REPLACE_OWN_AFTER: Duration = Duration::from_secs(60);

/// A subscription's index and one of its seats.
type SeatId = (usize, usize);

pub(crate) struct BlockedThreads {
    blocks: HashMap<ThreadId, Block>,
    checked_at: Instant,
}

/// One stay of a thread in one place.
struct Block {
    /// `None` if it is in no consumer, and so in a task that a handler spawned.
    culprit: Option<(SeatId, Place)>,
    /// The culprit's message, remembered past its timeout.
    label: Option<String>,
    time: Duration,
}

impl BlockedThreads {
    pub(crate) fn new() -> Self {
        Self {
            blocks: HashMap::new(),
            checked_at: Instant::now(),
        }
    }

    pub(crate) fn check(&mut self, children: &mut [Child], threads: &mut Threads, now: Instant) {
        // If the whole process stood still, no thread is to blame for that time.
        let step = (now - std::mem::replace(&mut self.checked_at, now)).min(TICK * 2);
        let mut silent = HashMap::new();
        for child in children.iter_mut() {
            child.blocked = None;
            for consumer in child.consumers.values_mut() {
                if let (Some(silence), Some(thread)) = (consumer.silence(now), &consumer.thread) {
                    let (_, longest) =
                        (silent.entry(thread.id)).or_insert((thread.clone(), silence));
                    *longest = silence.max(*longest);
                }
            }
        }
        let mut earlier = std::mem::take(&mut self.blocks);
        for (id, (thread, silence)) in silent {
            let seats = seats_on(&thread, children);
            let culprit = find_culprit(&seats, children);
            let same = earlier.remove(&id).filter(|it| it.culprit == culprit);
            let mut block = same.unwrap_or(Block {
                culprit,
                label: None,
                time: Duration::ZERO,
            });
            block.time = (block.time + step).min(silence);
            let Some(owner) = block.owner(&seats, children) else {
                continue;
            };
            let is_due = block.advance(owner, &seats, children, step, now);
            if is_due && !children[owner].lost.is_full() {
                block.replace(thread, owner, &seats, children, threads, now);
                continue;
            }
            if is_due || (block.time >= BLOCKED_AFTER && !block.is_allowed(&children[owner])) {
                block.report(owner, &seats, children);
            }
            self.blocks.insert(id, block);
        }
    }
}

fn seats_on(thread: &Rc<Thread>, children: &[Child]) -> Vec<SeatId> {
    let children = children.iter().enumerate();
    let seats = children.flat_map(|(index, child)| {
        let consumers = child.consumers.iter();
        let here = consumers.filter(|(_, it)| !it.is_closed && it.is_on(thread));
        here.map(move |(seat, _)| (index, *seat))
    });
    seats.collect()
}

fn find_culprit(seats: &[SeatId], children: &[Child]) -> Option<(SeatId, Place)> {
    seats.iter().find_map(|&(index, seat)| {
        let child = &children[index];
        let isolated = || child.subscription.mailbox.lock().isolated_call(seat);
        let place = child.consumers[&seat].activity.place().or_else(isolated)?;
        Some(((index, seat), place))
    })
}

impl Block {
    /// The subscription that answers for it: the culprit's, or else the likeliest.
    fn owner(&self, seats: &[SeatId], children: &[Child]) -> Option<usize> {
        let has_calls = |(index, seat): &&SeatId| {
            let mailbox = children[*index].subscription.mailbox.lock();
            mailbox.seats.running(*seat) > 0
        };
        let known = self.culprit.as_ref().map(|(seat, _)| seat);
        let seat = known.or_else(|| seats.iter().find(has_calls).or(seats.first()));
        seat.map(|(index, _)| *index)
    }

    fn place_on(&self, seat: SeatId) -> Option<Place> {
        (self.culprit).and_then(|(at, place)| (at == seat).then_some(place))
    }

    /// On threads of its own a handler may block. Its key function holds up all of them.
    fn is_allowed(&self, owner: &Child) -> bool {
        owner.subscription.settings.threads.is_some()
            && !matches!(self.culprit, Some((_, Place::Key(_))))
    }

    /// Tells the calls on the thread that it was blocked for `step` more. Says whether it is time
    /// to replace it.
    fn advance(
        &mut self,
        owner: usize,
        seats: &[SeatId],
        children: &[Child],
        step: Duration,
        now: Instant,
    ) -> bool {
        let (mut calls_wait, mut queue_waits) = (false, false);
        for &(index, seat) in seats {
            let mut mailbox = children[index].subscription.mailbox.lock();
            calls_wait |= mailbox.note_block(seat, self.place_on((index, seat)), step) > 0;
            queue_waits |= mailbox.seats.is_active(seat) && mailbox.could_start(now);
        }
        let subscription = &children[owner].subscription;
        let label = (self.culprit)
            .and_then(|(_, place)| subscription.with_mailbox(|mailbox| mailbox.label(place)));
        let is_running = label.is_some();
        self.label = self.label.take().or(label);
        let has_timed_out = self.label.is_some() && !is_running;
        let limit = subscription.time_limit;
        let (patience, is_needed) = if self.is_allowed(&children[owner]) {
            let patience = limit.unwrap_or(REPLACE_OWN_AFTER);
            (patience, calls_wait || !is_running)
        } else {
            let is_key = matches!(self.culprit, Some((_, Place::Key(_))));
            let patience = limit.map_or(REPLACE_AFTER, |it| it.min(REPLACE_AFTER));
            (patience, calls_wait || queue_waits || is_key)
        };
        self.time >= BLOCKED_AFTER && (has_timed_out || (is_needed && self.time >= patience))
    }

    /// What blocks, as the end of a sentence.
    fn reason(&self) -> String {
        match (self.culprit, &self.label) {
            (Some((_, Place::Key(_))), Some(label)) => format!("while it finds the key of {label}"),
            (_, Some(label)) => format!("while it handles {label}"),
            (Some(_), None) => "after a call has ended".to_owned(),
            (None, None) => "by a task that a handler spawned".to_owned(),
        }
    }

    fn report(&self, owner: usize, seats: &[SeatId], children: &mut [Child]) {
        let seconds = self.time.as_secs();
        for &(index, _) in seats {
            let reason = match index != owner && self.culprit.is_some() {
                true => format!("by `{}`", children[owner].subscription.name),
                false => self.reason(),
            };
            children[index].blocked = Some(format!(
                "the handler's thread has been blocked for {seconds} s {reason}"
            ));
        }
    }

    /// Moves all but the culprit to other threads. That may still end its call in time.
    fn replace(
        self,
        thread: Rc<Thread>,
        owner: usize,
        seats: &[SeatId],
        children: &mut [Child],
        threads: &mut Threads,
        now: Instant,
    ) {
        let (subscription, reason) = (children[owner].subscription.clone(), self.reason());
        tracing::warn!(
            subscription = &*subscription.name,
            "a thread is blocked {reason}; its other calls start again on a new one"
        );
        threads.stop_sharing(&thread);
        for &(index, seat) in seats {
            let place = self.place_on((index, seat));
            let child = &mut children[index];
            // Before the calls start again, or they would wait for what their originals hold.
            child.subscription.job.leave_thread(thread.id);
            child.consumers[&seat].activity.set_replaced();
            let (successor, isolated) = child.subscription.with_mailbox(|mailbox| {
                let successor = mailbox.seats.replace(seat);
                if self.culprit.is_none() {
                    return (successor, mailbox.isolate(seat, now));
                }
                if let Some(key @ Place::Key(_)) = place {
                    mailbox.time_out_key(key, Duration::from_secs(self.time.as_secs()));
                }
                mailbox.requeue_held_up(seat, place);
                (successor, Vec::new())
            });
            child.replace_consumer(seat, successor.into_iter().chain(isolated), threads);
        }
        let seat = self.culprit.map(|((_, seat), _)| seat);
        (children[owner].lost).add(LostThread::new(thread, seat, reason, now - self.time));
    }
}
