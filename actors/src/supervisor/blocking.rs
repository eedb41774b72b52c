//! Finds the threads that are blocked and what blocks them, and decides when to replace one.

use std::{collections::HashMap, rc::Rc, thread::ThreadId, time::Duration};

use tokio::time::Instant;

use super::{
    child::Child,
    lost::LostThread,
    threads::{Thread, Threads},
    watchdog::TICK,
};
use crate::mailbox::UserCode;

/// A shorter block is not reported, and never costs a thread.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// How long other messages wait for a blocked thread, unless the timeout is shorter.
const REPLACE_AFTER: Duration = Duration::from_secs(5);
/// The same under `threads(n)` with no timeout.
const REPLACE_OWN_AFTER: Duration = Duration::from_secs(60);

/// A subscription's index and the number of one of its consumers.
type ConsumerRef = (usize, usize);

pub(super) struct BlockedThreads {
    blocks: HashMap<ThreadId, Block>,
    checked_at: Instant,
}

/// A time for which a thread is blocked by the same code.
struct Block {
    /// `None` if it is in no consumer, and so in a task that a handler spawned.
    culprit: Option<(ConsumerRef, UserCode)>,
    /// The culprit's message, remembered past its timeout.
    label: Option<String>,
    time: Duration,
}

impl BlockedThreads {
    pub(super) fn new() -> Self {
        Self {
            blocks: HashMap::new(),
            checked_at: Instant::now(),
        }
    }

    pub(super) fn check(&mut self, children: &mut [Child], threads: &mut Threads, now: Instant) {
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
            let consumers = consumers_on(&thread, children);
            let culprit = find_culprit(&consumers, children);
            let same = earlier.remove(&id).filter(|it| it.culprit == culprit);
            let mut block = same.unwrap_or(Block {
                culprit,
                label: None,
                time: Duration::ZERO,
            });
            block.time = (block.time + step).min(silence);
            let Some(owner) = block.owner(&consumers, children) else {
                continue;
            };
            let is_due = block.advance(owner, &consumers, children, step, now);
            if is_due && !children[owner].lost.is_full() {
                block.replace(thread, owner, &consumers, children, threads, now);
                continue;
            }
            if is_due || (block.time >= BLOCKED_AFTER && !block.is_allowed(&children[owner])) {
                block.report(owner, &consumers, children);
            }
            self.blocks.insert(id, block);
        }
    }
}

fn consumers_on(thread: &Rc<Thread>, children: &[Child]) -> Vec<ConsumerRef> {
    let children = children.iter().enumerate();
    let consumers = children.flat_map(|(index, child)| {
        let consumers = child.consumers.iter();
        let here = consumers.filter(|(_, it)| !it.is_closed && it.is_on(thread));
        here.map(move |(consumer, _)| (index, *consumer))
    });
    consumers.collect()
}

fn find_culprit(consumers: &[ConsumerRef], children: &[Child]) -> Option<(ConsumerRef, UserCode)> {
    consumers.iter().find_map(|&(index, consumer)| {
        let child = &children[index];
        let (mailbox, known) = (
            &child.subscription.mailbox,
            child.consumers[&consumer].activity.code(),
        );
        let code = known.or_else(|| mailbox.with(|it| it.dedicated_call(consumer)))?;
        Some(((index, consumer), code))
    })
}

impl Block {
    /// The subscription that answers for it: the culprit's, or else the likeliest.
    fn owner(&self, consumers: &[ConsumerRef], children: &[Child]) -> Option<usize> {
        let has_calls = |(index, consumer): &&ConsumerRef| {
            let mailbox = &children[*index].subscription.mailbox;
            mailbox.with(|it| it.consumers.running(*consumer) > 0)
        };
        let known = self.culprit.as_ref().map(|(consumer, _)| consumer);
        let consumer = known.or_else(|| consumers.iter().find(has_calls).or(consumers.first()));
        consumer.map(|(index, _)| *index)
    }

    fn code_on(&self, consumer: ConsumerRef) -> Option<UserCode> {
        (self.culprit).and_then(|(at, code)| (at == consumer).then_some(code))
    }

    /// On threads of its own a handler may block. Its key function holds up all of them.
    fn is_allowed(&self, owner: &Child) -> bool {
        owner.subscription.settings.threads.is_some()
            && !matches!(self.culprit, Some((_, UserCode::Key(_))))
    }

    /// Tells the calls on the thread that it was blocked for `step` more. Says whether it is time
    /// to replace it.
    fn advance(
        &mut self,
        owner: usize,
        consumers: &[ConsumerRef],
        children: &[Child],
        step: Duration,
        now: Instant,
    ) -> bool {
        let (mut calls_wait, mut queue_waits) = (false, false);
        for &(index, consumer) in consumers {
            children[index].subscription.mailbox.with(|mailbox| {
                calls_wait |=
                    mailbox.note_block(consumer, self.code_on((index, consumer)), step) > 0;
                queue_waits |= mailbox.consumers.is_active(consumer) && mailbox.could_start(now);
            });
        }
        let subscription = &children[owner].subscription;
        let label = (self.culprit)
            .and_then(|(_, code)| subscription.mailbox.with(|mailbox| mailbox.label(code)));
        let is_running = label.is_some();
        self.label = self.label.take().or(label);
        let has_timed_out = self.label.is_some() && !is_running;
        let limit = subscription.time_limit();
        let (patience, is_needed) = if self.is_allowed(&children[owner]) {
            let patience = limit.unwrap_or(REPLACE_OWN_AFTER);
            (patience, calls_wait || !is_running)
        } else {
            let is_key = matches!(self.culprit, Some((_, UserCode::Key(_))));
            let patience = limit.map_or(REPLACE_AFTER, |it| it.min(REPLACE_AFTER));
            (patience, calls_wait || queue_waits || is_key)
        };
        self.time >= BLOCKED_AFTER && (has_timed_out || (is_needed && self.time >= patience))
    }

    /// What blocks, as the end of a sentence.
    fn reason(&self) -> String {
        match (self.culprit, &self.label) {
            (Some((_, UserCode::Key(_))), Some(label)) => {
                format!("while it finds the key of {label}")
            }
            (_, Some(label)) => format!("while it handles {label}"),
            (Some(_), None) => "after a call has ended".to_owned(),
            (None, None) => "by a task that a handler spawned".to_owned(),
        }
    }

    fn report(&self, owner: usize, consumers: &[ConsumerRef], children: &mut [Child]) {
        let seconds = self.time.as_secs();
        for &(index, _) in consumers {
            let reason = match index != owner && self.culprit.is_some() {
                true => format!("by `{}`", children[owner].subscription.info.name),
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
        consumers: &[ConsumerRef],
        children: &mut [Child],
        threads: &mut Threads,
        now: Instant,
    ) {
        let (subscription, reason) = (children[owner].subscription.clone(), self.reason());
        tracing::warn!(
            subscription = subscription.name(),
            "a thread is blocked {reason}; its other calls start again on a new one"
        );
        threads.stop_sharing(&thread);
        for &(index, consumer) in consumers {
            let code = self.code_on((index, consumer));
            let child = &mut children[index];
            // Before the calls start again, or they would wait for what their originals hold.
            child.handler.leave_thread(thread.id);
            child.consumers[&consumer].activity.set_replaced();
            let (successor, dedicated) = child.subscription.mailbox.with(|mailbox| {
                let successor = mailbox.consumers.replace(consumer);
                if self.culprit.is_none() {
                    return (successor, mailbox.dedicate(consumer, now));
                }
                if let Some(key @ UserCode::Key(_)) = code {
                    mailbox.time_out_key(key, Duration::from_secs(self.time.as_secs()));
                }
                mailbox.requeue_held_up(consumer, code);
                (successor, Vec::new())
            });
            child.replace_consumer(consumer, successor.into_iter().chain(dedicated), threads);
        }
        let consumer = self.culprit.map(|((_, consumer), _)| consumer);
        (children[owner].lost).add(LostThread::new(thread, consumer, reason, now - self.time));
    }
}
