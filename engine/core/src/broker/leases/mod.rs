//! Which replica works on which partition. It is decided from the order of heartbeats on one
//! channel, without I/O, and serves liveness only: a log's claim is what stops an old owner.
//!
//! A replica lists a partition in its heartbeat, and has it if no other lists it when that
//! heartbeat comes back. It gives one up by no longer listing it.

mod membership;
mod shares;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub use self::membership::Membership;
use super::PartitionHealth;

const RENEW_EVERY: Duration = Duration::from_secs(1);
/// From sending a heartbeat that came back, how long its sender may start calls.
const LEASE: Duration = Duration::from_secs(5);
/// From a replica's last heartbeat, until the others take its partitions.
const SILENCE: Duration = Duration::from_secs(7);
/// After an outage, how long the others have to come back too.
const RETURN: Duration = Duration::from_secs(3);

/// What a replica says of itself. It is sent as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    replica: String,
    number: u64,
    partitions: u32,
    is_willing: bool,
    has_left: bool,
    /// It is alone on a local channel, and sends no more until that changes.
    is_resting: bool,
    /// Its lease had lapsed, so it starts no call for what it holds.
    is_in_doubt: bool,
    /// With the lag of each.
    holds: BTreeMap<u32, u64>,
    asks: Vec<u32>,
}

impl Heartbeat {
    fn listed(&self) -> impl Iterator<Item = u32> {
        self.holds.keys().chain(&self.asks).copied()
    }
}

/// How this replica has a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// Not yet.
    Asked,
    /// It should work on it.
    Held,
    /// It should finish its running calls, and [release](Leases::release) it.
    Leaving,
}

struct Peer {
    last: Heartbeat,
    at: Duration,
    expires: Instant,
}

/// One replica's view of who has which partition.
pub struct Leases {
    replica: String,
    partitions: u32,
    is_local: bool,
    /// Its local channel has been out of reach, and no heartbeat has come back since.
    was_cut: bool,
    is_willing: bool,
    has_new_owners: bool,
    /// With the lag of each.
    own: BTreeMap<u32, (Tenure, u64)>,
    peers: BTreeMap<String, Peer>,
    sent: u64,
    /// The heartbeats that have not come back, and when each was sent.
    unheard: VecDeque<(u64, Instant)>,
    /// When the latest that has come back was sent.
    renewed: Option<Instant>,
    /// `None` while it rests.
    next_heartbeat: Option<Instant>,
}

impl Leases {
    /// See [`LogStore::is_local`](super::LogStore::is_local) for `is_local`.
    pub fn new(replica: &str, partitions: u32, is_local: bool, now: Instant) -> Self {
        Self {
            replica: replica.to_owned(),
            partitions,
            is_local,
            was_cut: false,
            is_willing: true,
            has_new_owners: true,
            own: BTreeMap::new(),
            peers: BTreeMap::new(),
            sent: 0,
            unheard: VecDeque::new(),
            renewed: None,
            next_heartbeat: Some(now),
        }
    }

    /// How it has a partition, if at all.
    pub fn tenure(&self, partition: u32) -> Option<Tenure> {
        self.own.get(&partition).map(|it| it.0)
    }

    /// Whether it has heard all that came before its first heartbeat.
    pub fn has_joined(&self) -> bool {
        self.renewed.is_some()
    }

    /// When its lease is in doubt, so that no call may start. `None` while it needs none.
    pub fn until(&self) -> Option<Instant> {
        let renewed = self.renewed.filter(|_| !self.is_alone())?;
        Some(renewed + LEASE)
    }

    fn is_alone(&self) -> bool {
        self.is_local && !self.was_cut && self.peers.is_empty()
    }

    /// One that is alone begins a lease, as it would no longer hear of another.
    fn cut(&mut self, now: Instant) {
        self.was_cut = true;
        self.renewed = self.renewed.map(|_| now);
        self.next_heartbeat.get_or_insert(now + RENEW_EVERY);
    }

    /// Each partition that a replica holds, with that replica and its lag.
    fn owners(&self) -> impl Iterator<Item = (u32, &str, u64)> {
        let others = self.peers.iter().flat_map(|(name, peer)| {
            let holds = peer.last.holds.iter();
            holds.map(move |(partition, lag)| (*partition, &**name, *lag))
        });
        let own = self.own.iter().filter(|(_, it)| it.0 != Tenure::Asked);
        others.chain(own.map(|(partition, it)| (*partition, &*self.replica, it.1)))
    }

    /// Every partition, for health.
    pub fn health(&self) -> Vec<PartitionHealth> {
        let unowned = |partition| PartitionHealth {
            partition,
            owner: None,
            is_here: false,
            lag: 0,
        };
        let mut all = Vec::from_iter((0..self.partitions).map(unowned));
        for (partition, owner, lag) in self.owners() {
            if let Some(it) = all.get_mut(partition as usize) {
                (it.owner, it.is_here, it.lag) =
                    (Some(owner.to_owned()), owner == self.replica, lag);
            }
        }
        all
    }

    /// Whether a partition's owner may have changed since the last call.
    pub fn take_new_owners(&mut self) -> bool {
        std::mem::take(&mut self.has_new_owners)
    }

    /// Another count of partitions that a working replica has. This one then takes none.
    pub fn other_count(&self) -> Option<u32> {
        let mut peers = self.peers.values().map(|it| &it.last);
        let other = peers.find(|it| it.partitions != self.partitions && it.listed().count() > 0);
        other.map(|it| it.partitions)
    }

    /// The replicas that are heard from, this one included.
    pub fn replicas(&self) -> impl Iterator<Item = &str> {
        self.peers.keys().chain([&self.replica]).map(String::as_str)
    }

    /// Whether another replica would take what this one gives up.
    pub fn has_willing_peer(&self) -> bool {
        self.peers.values().any(|it| it.last.is_willing)
    }

    /// Says whether it wants partitions, which one that is paused or stopping does not. Returns
    /// whether that is news.
    pub fn set_willing(&mut self, is_willing: bool, now: Instant) -> bool {
        let is_news = std::mem::replace(&mut self.is_willing, is_willing) != is_willing;
        if is_news {
            self.next_heartbeat = Some(now);
            self.rebalance(now);
        }
        is_news
    }

    /// Notes a partition's lag, for the next heartbeat.
    pub fn set_lag(&mut self, partition: u32, lag: u64) {
        self.own.entry(partition).and_modify(|it| it.1 = lag);
    }

    /// Gives a partition up.
    pub fn release(&mut self, partition: u32, now: Instant) {
        if self.own.remove(&partition).is_some() {
            (self.next_heartbeat, self.has_new_owners) = (Some(now), true);
        }
    }

    /// When [`heartbeat`](Self::heartbeat) is next due.
    pub fn next_heartbeat(&self) -> Option<Instant> {
        self.next_heartbeat
    }

    /// What to send now.
    pub fn heartbeat(&mut self, now: Instant) -> Heartbeat {
        self.sent += 1;
        self.unheard.retain(|(_, sent)| *sent + LEASE > now);
        self.unheard.push_back((self.sent, now));
        self.next_heartbeat = Some(now + RENEW_EVERY);
        let own = || self.own.iter().map(|(partition, it)| (*partition, *it));
        let is_asked = |it: &(u32, (Tenure, u64))| it.1.0 == Tenure::Asked;
        Heartbeat {
            replica: self.replica.clone(),
            number: self.sent,
            partitions: self.partitions,
            is_willing: self.is_willing,
            has_left: false,
            is_in_doubt: self.until().is_some_and(|until| until <= now),
            is_resting: self.is_alone() && self.has_joined(),
            holds: (own().filter(|it| !is_asked(it)).map(|it| (it.0, it.1.1))).collect(),
            asks: own().filter(is_asked).map(|it| it.0).collect(),
        }
    }

    /// The last that it sends.
    pub fn farewell(&mut self, now: Instant) -> Heartbeat {
        self.own.clear();
        Heartbeat {
            has_left: true,
            ..self.heartbeat(now)
        }
    }

    /// Takes the channel's next heartbeat, which was sent `at`.
    pub fn hear(&mut self, heartbeat: Heartbeat, at: Duration, now: Instant) {
        let has_news = match heartbeat.replica == self.replica {
            true => self.hear_own(&heartbeat, at, now),
            false => self.hear_peer(heartbeat, at, now),
        };
        if has_news {
            self.rebalance(now);
        }
    }

    fn hear_peer(&mut self, heard: Heartbeat, at: Duration, now: Instant) -> bool {
        let before = self.peers.get(&heard.replica).map(|it| &it.last);
        if before.is_some_and(|it| it.number >= heard.number) {
            return false;
        }
        let has_news = before
            .is_none_or(|it| it.is_willing != heard.is_willing || !it.listed().eq(heard.listed()));
        self.has_new_owners |= before.is_none_or(|it| !it.holds.keys().eq(heard.holds.keys()));
        self.next_heartbeat.get_or_insert(now);
        if heard.has_left {
            return self.peers.remove(&heard.replica).is_some();
        }
        // What one in doubt still lists may be the resting one's by now.
        if self.is_local && !heard.is_in_doubt {
            let is_replaced = |it: &Heartbeat| it.listed().any(|it| heard.holds.contains_key(&it));
            (self.peers).retain(|_, it| !(it.last.is_resting && is_replaced(&it.last)));
        }
        // Two can hold one only if a clock or the channel has misbehaved, and that must not last.
        // One heartbeat proves nothing, since it may have been sent before its lease ended.
        if let Some(before) = self.peers.get(&heard.replica)
            && heard.replica < self.replica
            && !heard.is_in_doubt
            && heard.partitions == self.partitions
            && at >= before.at + RENEW_EVERY / 2
        {
            let is_theirs = |it| before.last.holds.contains_key(it) && heard.holds.contains_key(it);
            let theirs = Vec::from_iter(self.own.keys().filter(|it| is_theirs(it)).copied());
            theirs.into_iter().for_each(|it| self.release(it, now));
        }
        let (name, expires) = (heard.replica.clone(), now + SILENCE);
        let last = heard;
        self.peers.insert(name, Peer { last, at, expires });
        has_news
    }

    fn hear_own(&mut self, heard: &Heartbeat, at: Duration, now: Instant) -> bool {
        let Some(place) = self.unheard.iter().position(|it| it.0 == heard.number) else {
            return false;
        };
        let sent = self.unheard[place].1;
        self.unheard.drain(..=place);
        let was_in_doubt = self.until().is_some_and(|until| until <= now);
        let is_first = self.renewed.replace(sent).is_none();
        for peer in self.peers.values_mut() {
            if is_first && !peer.last.is_resting {
                peer.expires = now + SILENCE.saturating_sub(at.saturating_sub(peer.at));
            } else if was_in_doubt {
                peer.expires = peer.expires.max(now + RETURN);
            }
        }
        // By when it was sent, since only so far is the channel known to have been heard.
        let judged = if is_first { now } else { sent };
        let peers = self.peers.len();
        self.peers.retain(|_, peer| peer.expires > judged);
        self.has_new_owners |= self.peers.len() < peers;
        self.was_cut &= sent + RENEW_EVERY <= now;

        let is_taken = self.listed_by_peers();
        let is_new = |it: &u32| self.tenure(*it) == Some(Tenure::Asked);
        for partition in Vec::from_iter(heard.listed().filter(|it| was_in_doubt || is_new(it))) {
            if is_taken.get(partition as usize) == Some(&true) {
                self.release(partition, now);
            } else if let Some((tenure @ Tenure::Asked, _)) = self.own.get_mut(&partition) {
                (*tenure, self.next_heartbeat) = (Tenure::Held, Some(now));
                self.has_new_owners = true;
            }
        }
        if heard.is_resting && self.is_alone() && self.next_heartbeat.is_some_and(|it| it > now) {
            self.next_heartbeat = None;
        }
        true
    }

    fn listed_by_peers(&self) -> Vec<bool> {
        let mut is_listed = vec![false; self.partitions as usize];
        for partition in self.peers.values().flat_map(|it| it.last.listed()) {
            if let Some(it) = is_listed.get_mut(partition as usize) {
                *it = true;
            }
        }
        is_listed
    }
}
