//! Counting what a stream has dropped ahead of a consumer, from one look at them to the next.

use serde_json::Value;

use super::consumer::Consumer;

/// A stream and a consumer at one time.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) first: u64,
    pub(super) delivered: u64,
    pub(super) deliveries: u64,
    backlog: u64,
    unacknowledged: u64,
    ack_floor: u64,
}

impl Sample {
    pub(super) fn of(stream: &Value, consumer: &Consumer) -> Option<Self> {
        Some(Self {
            first: stream["state"]["first_seq"].as_u64()?.max(1),
            delivered: consumer.delivered(),
            deliveries: consumer.deliveries(),
            unacknowledged: consumer.unacknowledged(),
            backlog: consumer.backlog(),
            ack_floor: consumer.ack_floor,
        })
    }

    /// How many of the consumer's messages the stream has dropped undelivered since `then`, at least.
    fn dropped_since(&self, then: &Self, reads_all: bool) -> u64 {
        if self.first <= then.first {
            return 0;
        }
        let deliveries = self.deliveries.saturating_sub(then.deliveries);
        // A delivery leaves the backlog at once, and is counted only once the replicas have agreed.
        let uncounted = self.unacknowledged;
        let vanished = then
            .backlog
            .saturating_sub(deliveries + uncounted + self.backlog);
        let passed =
            (self.first - 1).saturating_sub(then.delivered.max(then.first - 1) + deliveries);
        vanished.max(if reads_all { passed } else { 0 })
    }

    /// It holds for a consumer that reads every subject.
    fn oldest_unfinished(&self) -> Option<u64> {
        Some(self.ack_floor + 1).filter(|it| self.unacknowledged > 0 && *it >= self.first)
    }

    /// Whether the stream is dropping messages ahead of a consumer that stays behind. With a filter,
    /// the server does not say whose they were.
    pub(super) fn is_overtaken_since(&self, then: &Self) -> bool {
        self.first > then.first.max(self.delivered + 1)
            && self.deliveries > then.deliveries
            && self.backlog.min(then.backlog) > 0
    }
}

#[derive(Default)]
pub(super) struct Samples {
    pub(super) last: Option<Sample>,
    /// The one before that, unless a drop was found between them.
    earlier: Option<Sample>,
    /// The oldest unfinished message as of the last two samples, where the one before each had it too.
    lingering: [Option<u64>; 2],
    /// Such a message that the stream has dropped since.
    pub(super) dropped_unfinished: Option<u64>,
}

impl Samples {
    pub(super) fn starting_at(last: Option<Sample>) -> Self {
        Self {
            last,
            ..Self::default()
        }
    }

    /// Stops following the messages that this replica has, since it learns what becomes of those.
    pub(super) fn forget_own(&mut self, is_here: impl Fn(&u64) -> bool) {
        for sequence in self
            .lingering
            .iter_mut()
            .chain([&mut self.dropped_unfinished])
        {
            sequence.take_if(|it| is_here(it));
        }
    }

    /// Says how many more messages are known to be dropped. The stream and the consumer are asked
    /// apart, so the sample before may have shown a drop in only one of them.
    pub(super) fn add(&mut self, now: Option<Sample>, reads_all: bool) -> u64 {
        let counts =
            [self.earlier, self.last].map(|then| Some(now?.dropped_since(&then?, reads_all)));
        let count = counts.into_iter().flatten().max().unwrap_or(0);
        let first = now.map_or(0, |it| it.first);
        let dropped = self
            .lingering
            .each_mut()
            .map(|it| it.take_if(|it| *it < first));
        self.dropped_unfinished = dropped.into_iter().flatten().next();
        let oldest = now.and_then(|it| it.oldest_unfinished());
        let lingering =
            oldest.filter(|_| oldest == self.last.and_then(|it| it.oldest_unfinished()));
        self.lingering = [self.lingering[1], lingering];
        (self.earlier, self.last) = (self.last.filter(|_| count == 0), now);
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_between_the_two_halves_of_a_sample_counts_once() {
        for torn in [(1, 0), (51, 45)] {
            let mut samples = Samples::default();
            let counts = [(1, 45), torn, (51, 0), (51, 0)].map(|(first, backlog)| {
                let sample = Sample {
                    first,
                    delivered: 5,
                    deliveries: 5,
                    backlog,
                    unacknowledged: 0,
                    ack_floor: 5,
                };
                samples.add(Some(sample), false)
            });
            assert_eq!(counts, [0, 0, 45, 0]);
        }
    }
}
