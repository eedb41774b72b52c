//! What chunked messages need of a feed.
//!
//! On `Shared`, the broker sends a message's chunks to the consumer that got the first, even after
//! that has closed, until it has sent the last. Meanwhile it may send nothing else to any consumer.

use super::{Done, PulsarFeed};
use crate::{
    SubscriptionType,
    connection::{admin, link::Incoming},
    source::topic,
};

/// How many ticks a topic is quiet before each look at its statistics.
const QUIET_TICKS: u32 = 10;

/// Whether the broker has messages of a topic that it sends to nobody.
#[derive(Default)]
pub(crate) struct Stranded {
    quiet_ticks: u32,
    /// How many looks in a row have found some.
    findings: u32,
}

impl PulsarFeed {
    fn keeps_chunks_together(&self) -> bool {
        self.subscriber.kind == SubscriptionType::Shared
    }

    /// Keeps a permit open for each unfinished message, whether or not there is room. Says whether
    /// there is one.
    pub(super) fn ask_for_chunks(&mut self) -> bool {
        let (is_needed, mut is_awaited) = (self.keeps_chunks_together(), false);
        for (_, reader) in &mut self.readers {
            if is_needed && reader.session.expects_chunk() && reader.is_connected() {
                reader.session.grant(1);
                is_awaited = true;
            }
        }
        is_awaited
    }

    /// While unfinished messages take more than `max_bytes`, the one reader that may go on.
    pub(super) fn first_to_join(&self, max_bytes: usize) -> Option<usize> {
        let bytes = self
            .readers
            .iter()
            .map(|(number, it)| (it.session.chunks.bytes(), number));
        let is_full = self.sum(|it| it.session.chunks.bytes()) > max_bytes;
        is_full.then(|| bytes.max()).flatten().map(|it| it.1)
    }

    /// Empties the inbox of a feed that is stopping. Closing gives its entries back.
    pub(super) fn discard_inbox(&mut self) -> bool {
        while let Some(incoming) = self.inbox.pop_front() {
            if let Incoming::Entry(arrival) = incoming
                && self.keeps_chunks_together()
                && let Some(number) = self.by_consumer.get(&arrival.command.consumer_id)
            {
                // Only an owner is rewound.
                let _ = self.receive(*number, arrival);
                self.ready.clear();
            }
        }
        self.ask_for_chunks()
    }

    pub(super) async fn finish_chunks(&mut self) {
        while self.discard_inbox() {
            self.readers.iter_mut().for_each(|(_, it)| it.flush());
            match self.arrivals.recv().await {
                Some(arrivals) => self.inbox = arrivals.into(),
                None => return,
            }
        }
    }

    /// A kill between two chunks strands their message. Only the admin API tells that from messages
    /// which are delayed, or with other replicas.
    pub(super) fn look_for_stranded(&mut self) {
        let admin = self.subscriber.connection.admin.clone();
        let Some(admin) = admin.filter(|_| self.keeps_chunks_together()) else {
            return;
        };
        for (number, reader) in &mut self.readers {
            let is_quiet = reader.session.has_permits() && !reader.is_busy && !reader.is_blocked;
            if !is_quiet || !reader.has_backlog || reader.reads_copies() {
                reader.stranded = Stranded::default();
                continue;
            }
            reader.stranded.quiet_ticks += 1;
            if reader.stranded.quiet_ticks.is_multiple_of(QUIET_TICKS) {
                let path = format!(
                    "{}/stats?getPreciseBacklog=true",
                    admin::paths(&reader.topic).0
                );
                let (admin, name) = (admin.clone(), self.subscriber.source.name.clone());
                self.tasks.push(Box::pin(async move {
                    let stats = admin.get(&path).await.unwrap_or_default();
                    let count = |field| stats["subscriptions"][&name][field].as_u64();
                    let is_found = count("msgInReplay") > Some(0)
                        || (count("msgDelayed") == Some(0)
                            && count("msgBacklog") > count("unackedMessages"));
                    Done::LookedForStranded(number, is_found)
                }));
            }
        }
    }

    pub(super) fn looked_for_stranded(&mut self, number: usize, is_found: bool) {
        if let Some(reader) = self.readers.get_mut(number) {
            let findings = &mut reader.stranded.findings;
            *findings = if is_found { *findings + 1 } else { 0 };
        }
    }

    /// For health.
    pub(super) fn stranded(&self) -> Option<String> {
        let (_, reader) = self
            .readers
            .iter()
            .find(|(_, it)| it.stranded.findings > 1)?;
        Some(format!(
            "the broker has messages of {:?} that it sends to no consumer, as after a kill between \
             two chunks; unload the topic, and if they stay, skip the chunk that lacks its first",
            topic::short(&reader.topic)
        ))
    }
}
