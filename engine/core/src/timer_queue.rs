use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

/// The longest wait: ten years. Longer ones would overflow a clock, ours or a broker's.
pub const MAX_DELAY: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// `now + delay`, for any delay.
pub fn after(now: Instant, delay: Duration) -> Instant {
    now + delay.min(MAX_DELAY)
}

/// Resolves at `time`, and never without one.
pub async fn until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// Items that each fall due at some time. Items due together come out in the order they went in.
#[derive(Debug)]
pub struct TimerQueue<T> {
    /// Items that came in the order they fall due, as they do when all have one delay.
    line: VecDeque<(Place, T)>,
    /// A heap would miss the cache at each level, for each item that it gives up.
    others: BTreeMap<Place, T>,
    pushed: u64,
}

/// When an item falls due, and how many were pushed before it.
type Place = (Instant, u64);

impl<T> TimerQueue<T> {
    /// Adds an item.
    pub fn push(&mut self, due: Instant, item: T) {
        let place = (due, self.pushed);
        self.pushed += 1;
        match self.line.back().is_none_or(|(last, _)| *last < place) {
            true => self.line.push_back((place, item)),
            false => _ = self.others.insert(place, item),
        }
    }

    /// When the earliest item falls due.
    pub fn next_due(&self) -> Option<Instant> {
        // The line's last item falls due after all the others, so it is never empty before them.
        let (first, _) = self.line.front()?;
        let other = self.others.first_key_value();
        Some(other.map_or(first, |(other, _)| other.min(first)).0)
    }

    /// Resolves when the item that is now the earliest falls due, and never if there is none.
    pub fn until_due(&self) -> impl Future<Output = ()> + use<T> {
        until(self.next_due())
    }

    /// Drops the items that are not to be kept.
    pub fn retain(&mut self, mut is_kept: impl FnMut(&T) -> bool) {
        let mut all = std::mem::take(self);
        while let Some((due, item)) = all.pop() {
            if is_kept(&item) {
                self.push(due, item);
            }
        }
    }

    /// Takes the earliest item if it is due.
    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        if self.next_due()? > now {
            return None;
        }
        self.pop().map(|(_, item)| item)
    }

    /// Takes the earliest item, due or not.
    pub fn pop(&mut self) -> Option<(Instant, T)> {
        let (first, _) = self.line.front()?;
        let ((due, _), item) = match self.others.first_entry() {
            Some(other) if other.key() < first => other.remove_entry(),
            _ => self.line.pop_front()?,
        };
        // A burst must not hold its memory for good.
        if self.line.capacity() > 4096.max(self.line.len() * 16) {
            self.line.shrink_to_fit();
        }
        Some((due, item))
    }

    /// How many items wait.
    pub fn len(&self) -> usize {
        self.line.len() + self.others.len()
    }

    /// Whether none wait.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T> Default for TimerQueue<T> {
    fn default() -> Self {
        Self {
            line: VecDeque::new(),
            others: BTreeMap::new(),
            pushed: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn items_come_out_once_in_order_and_never_early(steps in vec((0..50_u64, 0..9_u64), 0..200)) {
            let mut now = Instant::now();
            let mut queue = TimerQueue::default();
            let mut model = Vec::new();
            for (item, (delay, pause)) in steps.into_iter().enumerate() {
                let due = after(now, Duration::from_millis(delay));
                queue.push(due, item);
                model.push((due, item));
                model.sort();
                now += Duration::from_millis(pause);
                let expected: Vec<_> = model.extract_if(.., |(due, _)| *due <= now).map(|(_, item)| item).collect();
                let fired: Vec<_> = std::iter::from_fn(|| queue.pop_due(now)).collect();
                prop_assert_eq!(fired, expected);
                prop_assert_eq!(queue.next_due(), model.first().map(|(due, _)| *due));
            }
        }
    }

    #[test]
    fn the_longest_delay_does_not_overflow() {
        let now = Instant::now();
        assert_eq!(after(now, Duration::MAX) - now, MAX_DELAY);
    }
}
