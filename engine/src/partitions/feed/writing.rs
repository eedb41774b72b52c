//! Commits, and what follows them: outputs, answers and the hand-over of a partition.

use std::{pin::pin, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    BrokerError, ErrorKind,
    broker::{Concern, Offset},
    one_line,
    publish::{Outgoing, ProduceRequest, stopped},
};
use futures_util::future::join_all;
use tokio::{sync::oneshot, time::timeout};

use super::{Alarm, Event, Running, TICK, Task};
use crate::partitions::{
    entries,
    log::{Commit, Writer},
    progress::partition_of,
    requests::{Answer, answers_channel},
    shared::Shared,
};

/// How long a partition that leaves still sends its outputs. The next owner sends the rest.
const FLUSH: Duration = Duration::from_millis(400);

impl Running {
    pub(super) fn write(&mut self, alarm: &mut Alarm) {
        for number in 0..self.slots.len() as u32 {
            let has_backlog = self.lane_of(number as usize).share() > 16.0;
            let Some(owned) = self.slots[number as usize].owned() else {
                continue;
            };
            let (partition, shared) = (&mut owned.partition, &self.shared);
            let is_blocked = || shared.intake.is_blocked(&|it| partition_of(it) == number);
            let has_ended = partition.progress.is_leaving
                && (self.is_closing || (partition.progress.running() == 0 && !is_blocked()));
            if has_ended {
                partition.progress.suspects.close();
            }
            partition.refresh();
            if owned.writer.is_ok() && alarm.has_come(partition.commit_due(has_backlog, alarm.now))
            {
                let floor = owned.floor.take();
                owned.is_writing_notes = std::mem::take(&mut partition.is_urgent);
                let (commit, answers) = partition.commit(floor, alarm.now);
                (owned.writing_since, owned.answers) = (alarm.now, answers);
                super::lend(&mut owned.writer, |writer| {
                    self.tasks
                        .start(write(shared.clone(), number, writer, commit, floor))
                });
            }
            if owned.sending.is_none() && partition.outbox.can_send() && shared.has_lease() {
                let round = partition
                    .outbox
                    .round(partition.log_id(), |it| shared.place_of(it));
                let sending = send(shared.clone(), number, round, owned.failed_rounds);
                owned.sending = Some(self.tasks.start(sending));
            }
            if has_ended {
                let is_committed = owned.writer.is_ok() && !partition.has_changes();
                let until = *owned.flush_until.get_or_insert(alarm.now + FLUSH);
                if is_committed && (partition.outbox.is_empty() || alarm.has_come(Some(until))) {
                    self.release(number, alarm.now);
                }
            }
        }
    }

    pub(super) fn written(&mut self, number: u32, writer: Option<Writer>, floor: Option<Offset>) {
        let (Some(mut writer), Some(owned)) = (writer, self.slots[number as usize].owned()) else {
            let subscription = &*self.shared.setup.subscription;
            tracing::warn!(
                subscription,
                "the log of partition {number} was claimed by another writer, or its link was lost"
            );
            return self.reopen(number);
        };
        owned.partition.outbox.committed();
        owned.is_writing_notes = false;
        (owned.doubted_since).take_if(|since| *since <= owned.writing_since);
        let shared = self.shared.clone();
        if !owned.answers.is_empty() {
            self.tasks
                .detach(answer(shared.clone(), std::mem::take(&mut owned.answers)));
        }
        if let Some(floor) = floor {
            let source = shared.setup.layout.source.clone();
            owned.released = floor;
            // A later one makes up for a failure.
            self.tasks.detach(async move {
                let _ = source.release(number, floor + 1).await;
                Event::Nothing
            });
        }
        owned.writer = match writer.needs_trim() {
            false => Ok(writer),
            true => Err::<_, Task>(self.tasks.start(async move {
                let failure = writer
                    .trim()
                    .await
                    .err()
                    .filter(|it| it.kind() == ErrorKind::Denied);
                let cause =
                    failure.map(|it| format!("old records of a log cannot be removed: {it}"));
                shared.report(Concern::Permission, 0, cause);
                Event::Trimmed(number, writer)
            })),
        };
    }

    pub(super) fn sent(&mut self, number: u32, confirmed: Vec<u64>, failed_rounds: u32) {
        if let Some(owned) = self.slots[number as usize].owned() {
            (owned.sending, owned.failed_rounds) = (None, failed_rounds);
            confirmed
                .into_iter()
                .for_each(|it| owned.partition.outbox.confirm(it));
        }
    }
}

async fn write(
    shared: Rc<Shared>,
    number: u32,
    mut writer: Writer,
    mut commit: Commit,
    floor: Option<Offset>,
) -> Event {
    let mut failures = 0;
    loop {
        match writer.write(&mut commit).await {
            Ok(()) => break,
            Err(cause) if cause.kind() == ErrorKind::Busy => {
                return Event::Written(number, None, None);
            }
            Err(cause) => {
                let cause = cause.context(format!("partition {number} cannot commit"));
                shared
                    .failed(&mut failures, (Concern::Log, number), cause)
                    .await
            }
        }
    }
    if failures > 0 {
        shared.report(Concern::Log, number, None);
    }
    Event::Written(number, Some(writer), floor)
}

/// Whoever misses an answer asks again, or gives up.
async fn answer(shared: Rc<Shared>, answers: Vec<Answer>) -> Event {
    let (logs, channel) = (
        &shared.setup.layout.logs,
        answers_channel(&shared.setup.layout.name),
    );
    let sent = answers.into_iter().map(|answer| {
        let mut bytes = entries::encode(&answer);
        if bytes.len() > logs.max_record() {
            let result = Err(format!(
                "its answer has {} bytes, which is more than the broker takes",
                bytes.len()
            ));
            bytes = entries::encode(&Answer { result, ..answer });
        }
        logs.send(&channel, bytes.into())
    });
    join_all(sent).await;
    Event::Nothing
}

async fn send(
    shared: Rc<Shared>,
    number: u32,
    (numbers, round): (Vec<u64>, Vec<Outgoing>),
    mut failed_rounds: u32,
) -> Event {
    let subjects = Vec::from_iter(round.iter().map(|it| it.message.subject.clone()));
    let (mut confirmed, mut refusal) = (Vec::with_capacity(numbers.len()), None);
    let brokers = Vec::from_iter(round.iter().map(|it| it.broker));
    let (mut publishing, mut has_waited) = (pin!(publish(&shared, round)), false);
    let receipts = loop {
        if let Ok(receipts) = timeout(TICK, &mut publishing).await {
            break receipts;
        }
        let cause = brokers.iter().zip(&subjects).find_map(|(broker, to)| {
            let cause = shared.setup.router.hindrance(*broker, to)?;
            Some(format!(
                "entities' outputs to {:?} wait: {cause}",
                one_line(to, 256)
            ))
        });
        has_waited |= cause.is_some();
        cause
            .into_iter()
            .for_each(|it| shared.report(Concern::Outputs, number, Some(it)));
    };
    if has_waited {
        shared.report(Concern::Outputs, number, None);
    }
    for (place, receipt) in receipts {
        match receipt {
            Ok(()) => confirmed.push(numbers[place]),
            Err(cause) => refusal = Some((place, cause)),
        }
    }
    match refusal {
        None if std::mem::take(&mut failed_rounds) > 0 => {
            shared.report(Concern::Outputs, number, None)
        }
        None => {}
        // The others need not wait for it.
        Some(_) if !confirmed.is_empty() => {}
        Some((place, cause)) => {
            let to = one_line(&subjects[place], 256);
            let cause = cause.context(format!("an entity's output cannot be published to {to:?}"));
            shared
                .failed(&mut failed_rounds, (Concern::Outputs, number), cause)
                .await;
        }
    }
    Event::Sent(number, confirmed, failed_rounds)
}

/// What came of each message, by its place.
async fn publish(shared: &Shared, round: Vec<Outgoing>) -> Vec<(usize, Result<(), BrokerError>)> {
    // A bare subject that a stream stores is not sent until that stream has it.
    let mut bare = Vec::<(usize, Arc<str>)>::from_iter(
        (round.iter().filter(|it| !it.needs_stream))
            .map(|it| (it.broker, it.message.subject.clone())),
    );
    bare.sort_unstable();
    bare.dedup();
    let stored = join_all(
        bare.iter()
            .map(|it| (shared.setup.is_stored)(it.0, it.1.clone())),
    )
    .await;

    let (mut results, mut batches) = (Vec::new(), Vec::<(usize, Vec<usize>, Vec<Outgoing>)>::new());
    for (place, mut outgoing) in round.into_iter().enumerate() {
        let name = (outgoing.broker, &outgoing.message.subject);
        match bare
            .binary_search_by(|it| (it.0, &it.1).cmp(&name))
            .map(|it| &stored[it])
        {
            Ok(Err(cause)) => {
                results.push((place, Err(cause.clone())));
                continue;
            }
            Ok(Ok(is_stored)) => outgoing.needs_stream |= is_stored,
            Err(_) => {}
        }
        match batches.iter_mut().find(|it| it.0 == outgoing.broker) {
            Some((_, places, batch)) => (places.push(place), batch.push(outgoing)).0,
            None => batches.push((outgoing.broker, vec![place], vec![outgoing])),
        }
    }
    let sent = batches.into_iter().map(async |(broker, places, batch)| {
        let (confirm, confirmed) = oneshot::channel();
        let sent = shared
            .setup
            .router
            .send(broker, ProduceRequest::PublishAll(batch, confirm));
        let mut receipts = confirmed.await.unwrap_or_default().into_iter();
        let mut next = move || {
            receipts
                .next()
                .unwrap_or_else(|| sent.clone().and(Err(stopped())))
        };
        places
            .into_iter()
            .map(move |place| (place, next().map(drop)))
    });
    results.extend(join_all(sent).await.into_iter().flatten());
    results
}
