//! Storing an owner's progress: first its note, then its acknowledgements, which the broker confirms.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout};

use super::{Done, PulsarFeed};
use crate::{
    client::stats,
    consumer::{
        owner::Stage,
        progress::ProgressNote,
        session::{PROGRESS_DELAY, send_acks},
    },
};

/// Every replica reads each note, so a large one is written less often.
const DELAY_PER_BYTE: Duration = Duration::from_micros(4);
/// A link that waits for memory reads no answer.
const CONFIRMATION: Duration = Duration::from_secs(2);

impl PulsarFeed {
    /// Begins the saves that are due.
    pub(super) fn save(&mut self, now: Instant, is_closing: bool) {
        if !self.rules.has_owner {
            return;
        }
        let mut due = Vec::new();
        for (number, reader) in &mut self.readers {
            let (is_saved, Some(owner)) = (reader.is_saved(), &mut reader.owner) else {
                continue;
            };
            // One that leaves does so as soon as its last call has ended.
            let is_leaving = self.is_stopping || owner.stage == Stage::Leaving;
            let is_last = is_closing || (is_leaving && !reader.session.has_deliveries_out());
            let delay = PROGRESS_DELAY.max(DELAY_PER_BYTE * owner.note_bytes as u32);
            if is_saved || owner.writes > 0 || (is_last && owner.is_confirming) {
                owner.save_due = None;
            } else if is_last || *owner.save_due.get_or_insert(now + delay) <= now {
                due.push((number, is_last));
            }
        }
        for (number, is_last) in due {
            self.begin_save(number, is_last);
        }
    }

    fn begin_save(&mut self, number: usize, is_last: bool) {
        let reader = &mut self.readers[number];
        reader.flush();
        let note = reader
            .session
            .progress
            .as_mut()
            .map(|it| it.begin_save(is_last));
        self.write_note(number, note.flatten());
    }

    /// A note that cannot be written holds nothing up. Health has the cause.
    pub(super) fn write_note(&mut self, number: usize, note: Option<Option<ProgressNote>>) {
        let reader = &mut self.readers[number];
        let (Some(owner), Some(notes)) = (&mut reader.owner, &self.notes) else {
            return;
        };
        (owner.writes, owner.save_due) = (owner.writes + 1, None);
        let written = note.map(|note| {
            owner.note_bytes = note.as_ref().map_or(0, ProgressNote::weight);
            notes.set_progress(&reader.topic, note)
        });
        self.tasks.push(Box::pin(async move {
            if let Some(written) = written {
                let _ = written.await;
            }
            Done::Saved(number)
        }));
    }

    pub(super) fn saved(&mut self, number: usize) {
        let reader = &mut self.readers[number];
        let Some(owner) = &mut reader.owner else {
            return;
        };
        owner.writes -= 1;
        let (Some(progress), Some(consumer)) = (&mut reader.session.progress, &reader.consumer)
        else {
            return;
        };
        let (mut acks, count) = progress.end_save();
        send_acks(consumer.id, &mut acks, |it| consumer.link.send(it));
        if !std::mem::replace(&mut owner.is_confirming, true) {
            let answer = timeout(CONFIRMATION, stats(consumer));
            self.tasks.push(Box::pin(answer.map(move |answer| {
                Done::Confirmed(number, answer.ok().flatten().map(|_| count))
            })));
        }
        reader.flush();
    }

    pub(super) fn confirmed(&mut self, number: usize, count: Option<usize>) {
        let reader = &mut self.readers[number];
        let Some(owner) = &mut reader.owner else {
            return;
        };
        (owner.is_confirming, owner.is_unanswered) = (false, count.is_none());
        if let (Some(progress), Some(count)) = (&mut reader.session.progress, count) {
            progress.confirm(count);
            // Until the note is written again, a reset would not show.
            if owner.writes == 0 && progress.is_unsaved() && !progress.holds_acks() {
                self.begin_save(number, false);
            }
        }
    }

    /// While closing.
    pub(super) async fn save_all(&mut self) {
        loop {
            self.save(Instant::now(), true);
            if self.readers.iter().all(|(_, it)| it.is_saved()) {
                return;
            }
            match self.tasks.next().await {
                Some(Done::Saved(number)) => self.saved(number),
                Some(Done::Confirmed(number, count)) => self.confirmed(number, count),
                Some(_) => {}
                None => return,
            }
        }
    }
}
