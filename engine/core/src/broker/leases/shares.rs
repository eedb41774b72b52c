//! Even shares, reached by moving as few partitions as can be.

use std::cmp::Reverse;

use tokio::time::Instant;

use super::{Leases, Tenure};

impl Leases {
    /// Asks for free partitions up to its share, and starts to leave those beyond it. Replicas that
    /// have heard the same ask for different ones.
    pub(super) fn rebalance(&mut self, now: Instant) {
        let is_in_doubt = !self.has_joined() || self.until().is_some_and(|until| until <= now);
        if is_in_doubt && self.is_willing {
            return;
        }
        let (share, before_us) = self.share();
        let kept = self.own.values().filter(|it| it.0 != Tenure::Leaving);
        if kept.count() > share {
            let kept = self.own.iter_mut().filter(|it| it.1.0 != Tenure::Leaving);
            let mut unwanted = Vec::new();
            for (partition, (tenure, _)) in kept.skip(share) {
                match tenure {
                    Tenure::Asked => unwanted.push(*partition),
                    _ => *tenure = Tenure::Leaving,
                }
            }
            unwanted.into_iter().for_each(|it| self.release(it, now));
        } else if self.own.len() < share && self.other_count().is_none() {
            let is_listed = self.listed_by_peers();
            let free = (0..self.partitions)
                .filter(|it| !is_listed[*it as usize] && !self.own.contains_key(it));
            for partition in Vec::from_iter(free.skip(before_us).take(share - self.own.len())) {
                self.own.insert(partition, (Tenure::Asked, 0));
                self.next_heartbeat = Some(now);
            }
        }
    }

    /// How many it should have, and how many free ones go to other replicas first.
    fn share(&self) -> (usize, usize) {
        if !self.is_willing {
            return (0, 0);
        }
        let peers = self.peers.values().map(|it| &it.last);
        let peers = peers.filter(|it| it.is_willing && it.partitions == self.partitions);
        // One that lists what this replica has is about to lose it, as after a freeze.
        let is_theirs = |it: &u32| self.tenure(*it).is_none_or(|it| it == Tenure::Asked);
        let counts = peers.map(|it| (&*it.replica, it.listed().filter(is_theirs).count()));
        let mut replicas = Vec::from_iter(counts);
        replicas.push((&self.replica, self.own.len()));
        let all = self.partitions as usize;
        let (least, more) = (all / replicas.len(), all % replicas.len());
        // Those that have one more keep it. The order does not change while they give up others.
        replicas.sort_by_key(|(name, count)| (Reverse(*count > least), *name));
        let (mut share, mut before_us) = (0, 0);
        for (rank, (name, count)) in replicas.into_iter().enumerate() {
            let its = least + usize::from(rank < more);
            if name == self.replica {
                share = its;
            } else if *name < *self.replica {
                before_us += its.saturating_sub(count);
            }
        }
        (share, before_us)
    }
}
