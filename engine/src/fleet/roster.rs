//! Which replicas there are, by what has been heard. It does no I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use super::{Replica, Report};

pub(super) const REPORT_EVERY: Duration = Duration::from_secs(2);
/// After three missed reports.
pub(crate) const SILENT_AFTER: Duration = Duration::from_secs(7);
const FORGET_AFTER: Duration = Duration::from_hours(1);
const MAX_REPLICAS: usize = 1024;
/// How many silent replicas a report names.
const MAX_SILENT: usize = 32;

#[derive(Default)]
pub(crate) struct Roster {
    peers: HashMap<String, Peer>,
    /// The ids of the latest that stopped cleanly.
    gone: VecDeque<String>,
}

pub(crate) struct Peer {
    pub(crate) replica: Replica,
    pub(crate) heard: Instant,
    /// `None` if it is known only from another's report.
    pub(crate) report: Option<Report>,
}

impl Roster {
    pub(crate) fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values()
    }

    /// Takes a report that was sent at `sent`. Returns the ids that its sender takes for silent,
    /// because it missed their goodbye.
    pub(super) fn hear(&mut self, mut report: Report, sent: Instant) -> Vec<String> {
        self.forget_old(sent);
        self.gone.retain(|id| *id != report.replica.id);
        let mut missed = Vec::new();
        for (replica, seconds) in std::mem::take(&mut report.silent)
            .into_iter()
            .take(MAX_SILENT)
        {
            let age = SILENT_AFTER.max(Duration::from_secs(seconds.into()));
            if self.gone.contains(&replica.id) {
                missed.push(replica.id);
            } else if let Some(heard) = sent.checked_sub(age).filter(|_| age < FORGET_AFTER)
                && !self.peers.contains_key(&replica.id)
            {
                self.add(replica, heard, None);
            }
        }
        self.add(report.replica.clone(), sent, Some(report));
        missed
    }

    pub(super) fn forget_old(&mut self, now: Instant) {
        self.peers.retain(|_, it| now - it.heard < FORGET_AFTER);
    }

    fn add(&mut self, replica: Replica, heard: Instant, report: Option<Report>) {
        let id = replica.id.clone();
        let peer = Peer {
            replica,
            heard,
            report,
        };
        self.peers.insert(id, peer);
        if self.peers.len() > MAX_REPLICAS {
            let oldest = self.peers().min_by_key(|it| it.heard);
            let oldest = oldest.map(|it| it.replica.id.clone());
            self.peers.remove(&oldest.unwrap_or_default());
        }
    }

    pub(super) fn remove(&mut self, id: &str) {
        if self.peers.remove(id).is_some() {
            self.gone.push_front(id.to_owned());
            self.gone.truncate(MAX_REPLICAS);
        }
    }

    /// The latest to fall silent, and for how many seconds.
    pub(super) fn silent(&self, now: Instant) -> Vec<(Replica, u32)> {
        let is_silent = |it: &&Peer| now - it.heard > SILENT_AFTER;
        let mut silent: Vec<_> = self.peers().filter(is_silent).collect();
        silent.sort_by_key(|it| now - it.heard);
        // Rounded up, so that passing it on never makes it younger.
        let entry = |it: &Peer| (it.replica.clone(), (now - it.heard).as_secs() as u32 + 1);
        silent.into_iter().take(MAX_SILENT).map(entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(id: &str, silent: Vec<(Replica, u32)>) -> Report {
        Report {
            replica: Replica::this(id, "1"),
            status: "healthy".into(),
            revision: 0,
            subscriptions: Vec::new(),
            troubled_tasks: Vec::new(),
            omitted: 0,
            silent,
        }
    }

    #[test]
    fn a_newcomer_learns_who_is_silent_until_that_is_forgotten() {
        let (mut old, mut new, start) = (Roster::default(), Roster::default(), Instant::now());
        old.hear(report("killed", vec![]), start);
        let later = start + Duration::from_secs(60);
        new.hear(report("old", old.silent(later)), later);
        let silent = new.silent(later);
        assert_eq!((&*silent[0].0.id, silent.len()), ("killed", 1));

        let later = start + FORGET_AFTER;
        new.hear(report("old", old.silent(later)), later);
        assert_eq!(new.peers().count(), 1);
    }

    #[test]
    fn a_missed_goodbye_is_noticed_and_brings_nobody_back() {
        let (mut roster, now) = (Roster::default(), Instant::now());
        roster.hear(report("stopped", vec![]), now);
        roster.remove("stopped");
        let silent = vec![(Replica::this("stopped", "1"), 9)];
        assert_eq!(roster.hear(report("cut off", silent), now), ["stopped"]);
        assert_eq!(roster.peers().count(), 1);
    }

    #[test]
    fn the_longest_silent_make_room() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        for id in 0..=MAX_REPLICAS as u64 {
            roster.hear(
                report(&id.to_string(), vec![]),
                start + Duration::from_millis(id),
            );
        }
        assert_eq!(roster.peers().count(), MAX_REPLICAS);
        assert!(roster.peers().all(|it| it.replica.id != "0"));
    }
}
