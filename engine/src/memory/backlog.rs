//! The messages that wait in one queue, oldest first.

use std::collections::VecDeque;

use callboard_core::{
    Message,
    transport::{Delivery, Lot},
};

const LOT: usize = 512;

/// Kept in the form that a mailbox takes, so that a feed need not touch each message.
#[derive(Default)]
pub(super) struct Backlog {
    full: VecDeque<Lot>,
    in_full: usize,
    filling: Lot,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.in_full + self.filling.len()
    }

    pub(super) fn push(&mut self, message: Message) {
        self.filling.push_new(message);
        if self.filling.len() == LOT {
            self.close_lot();
        }
    }

    pub(super) fn put_back(&mut self, deliveries: Vec<Delivery>) {
        if !deliveries.is_empty() {
            self.in_full += deliveries.len();
            self.full.push_front(deliveries.into());
        }
    }

    /// Moves the first to `lots`: at most `room`, and more than half of that if it has them.
    pub(super) fn take(&mut self, room: usize, lots: &mut Vec<Lot>) {
        if self.in_full < room {
            self.close_lot();
        }
        let mut taken = 0;
        while let Some(lot) = self.full.pop_front_if(|it| it.len() <= room - taken) {
            taken += lot.len();
            lots.push(lot);
        }
        if let Some(lot) = self.full.front_mut().filter(|_| taken <= room / 2) {
            lots.push(lot.open(room - taken).into());
            taken = room;
        }
        self.in_full -= taken;
    }

    fn close_lot(&mut self) {
        if !self.filling.is_empty() {
            self.in_full += self.filling.len();
            self.full.push_back(self.filling.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_messages_in_order_and_never_more_than_there_is_room_for() {
        let (mut random, mut backlog) = (fastrand::Rng::with_seed(1), Backlog::default());
        let (mut numbers, mut next) = (0_u32.., 0);
        for _ in 0..200 {
            for number in numbers.by_ref().take(random.usize(..LOT * 2)) {
                let repeats = if random.u8(..4) == 0 { 300 } else { 1 };
                backlog.push(Message::new("a", number.to_be_bytes().repeat(repeats)));
            }
            let (room, waiting, mut lots) = (random.usize(..LOT * 3), backlog.len(), Vec::new());
            backlog.take(room, &mut lots);
            let mut taken = Vec::from_iter(lots.iter_mut().flat_map(|it| it.open(usize::MAX)));
            assert!((waiting.min(room.div_ceil(2))..=room).contains(&taken.len()));
            backlog
                .put_back(taken.split_off(random.usize(..=taken.len()).max(taken.len() * 9 / 10)));
            assert_eq!(backlog.len(), waiting - taken.len());
            for delivery in taken {
                assert_eq!(delivery.message.payload[..4], u32::to_be_bytes(next));
                next += 1;
            }
        }
    }
}
