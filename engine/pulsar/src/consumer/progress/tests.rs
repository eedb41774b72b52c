use std::collections::BTreeMap;

use super::*;

fn id(entry: u64) -> EntryId {
    EntryId { ledger: 7, entry }
}

fn ack(entry: u64, ack_set: &[i64]) -> MessageIdData {
    MessageIdData {
        ack_set: ack_set.to_vec(),
        ..id(entry).into()
    }
}

/// Entry 0 is a batch whose second message waits, 1 and 2 are untouched, and 3 is finished.
fn passing_a_batch() -> Progress {
    let mut progress = Progress::new(None, 40);
    (0..5).for_each(|it| _ = progress.receive(id(it), &[]).unwrap());
    let mut acks = vec![ack(3, &[]), ack(0, &[2])];
    progress.filter(&mut acks);
    assert_eq!(acks, []);
    progress
}

#[test]
fn the_stored_form_is_fixed() {
    let json =
        r#"{"format":1,"version":41,"last":[7,3],"runs":[[7,0,0,[2]],[7,1,2,[]],[7,3,3,[0]]]}"#;
    let note = passing_a_batch().begin_save(false).flatten().unwrap();
    assert_eq!(note.to_json(), json.as_bytes());
    assert_eq!(ProgressNote::from_json(json.as_bytes()), Some(note));
    let later = json.replace(r#""format":1"#, r#""format":2"#);
    assert_eq!(ProgressNote::from_json(later.as_bytes()), None);
}

#[test]
fn an_entry_that_was_acknowledged_shows_a_reset() {
    let mut progress = passing_a_batch();
    progress.begin_save(false);
    let (acks, count) = progress.end_save();
    assert_eq!(acks, [ack(0, &[2]), ack(3, &[])]);
    progress.confirm(count);
    let mut next = Progress::new(progress.begin_save(false).unwrap(), 0);
    assert_eq!(next.receive(id(0), &[]), Ok(vec![2]));
    assert_eq!(next.receive(id(0), &[]), Err(Rewind::Repeat));
    assert_eq!(next.receive(id(3), &[]), Err(Rewind::Reset));
}

#[test]
fn a_full_note_holds_back_what_it_cannot_list() {
    let (mut progress, count) = (Progress::new(None, 0), 100_000);
    (0..count).for_each(|it| _ = progress.receive(id(it), &[]).unwrap());
    let mut acks = Vec::from_iter((0..count).map(|it| ack(it, &[2][..(it as usize + 1) % 2])));
    progress.filter(&mut acks);
    let note = progress.begin_save(false).flatten().unwrap();
    assert!(note.to_json().len() < 3 << 20 && note.last() < id(count - 1));
    let sent = progress.end_save().0;
    assert_eq!(sent.last().map(EntryId::from), Some(note.last()));
    assert!(progress.holds_acks());
    progress.begin_save(true);
    assert!(!progress.is_unsaved());
}

#[test]
fn the_chunks_of_a_message_are_held_together() {
    let mut progress = Progress::new(None, 0);
    (0..4).for_each(|it| _ = progress.receive(id(it), &[]).unwrap());
    progress.join([id(1), id(3)].into_iter());
    let mut acks = vec![ack(0, &[]), ack(2, &[2]), ack(1, &[]), ack(3, &[])];
    progress.filter(&mut acks);
    assert_eq!(acks, [ack(0, &[])]);
}

const ENTRIES: u64 = 24;
const MEMBERS: usize = 3;
const KEYS: usize = 5;

/// A broker, and one owner after another that is killed at any moment.
struct World {
    dice: fastrand::Rng,
    keys: Vec<[usize; MEMBERS]>,
    /// The `ack_set` of each entry that the broker has.
    backlog: BTreeMap<u64, AckSet>,
    keeps_batches: bool,
    stored: Option<ProgressNote>,
    /// For each key, the message that ran last.
    latest: [Option<(u64, usize)>; KEYS],
}

impl World {
    fn messages(&self, key: usize) -> impl Iterator<Item = (u64, usize)> {
        let all = (0..ENTRIES).flat_map(|entry| (0..MEMBERS).map(move |index| (entry, index)));
        all.filter(move |(entry, index)| self.keys[*entry as usize][*index] == key)
    }

    /// A key may begin again at an earlier message, but never leaves one out.
    fn run(&mut self, key: usize, message: (u64, usize)) {
        let next = self.messages(key).find(|it| Some(*it) > self.latest[key]);
        assert!(next.is_none_or(|it| message <= it), "{next:?} was left out");
        self.latest[key] = Some(message);
    }

    fn take(&mut self, ack: MessageIdData) {
        if ack.ack_set.is_empty() {
            self.backlog.remove(&ack.entry_id);
        } else if let Some(it) = self.backlog.get_mut(&ack.entry_id)
            && self.keeps_batches
        {
            *it = ack.ack_set;
        }
    }

    fn own(&mut self, steps: usize) {
        let mut progress = Progress::new(self.stored.clone(), 0);
        let mut unread = self.backlog.clone();
        let (mut open, mut acks) = (BTreeMap::<u64, i64>::new(), Vec::new());
        let (mut wire, mut write, mut count) = (VecDeque::new(), None, None);
        for _ in 0..steps {
            match self.dice.u8(..10) {
                0 => {
                    if let Some((entry, ack_set)) = unread.pop_first() {
                        let ack_set = progress.receive(id(entry), &ack_set).unwrap();
                        open.insert(entry, ack_set.first().copied().unwrap_or(7));
                        acks.extend(match ack_set[..] {
                            [] => None,
                            [0] => Some(ack(entry, &[])),
                            _ => Some(ack(entry, &ack_set)),
                        });
                    }
                }
                1..=5 => {
                    // The lower keys are the slower.
                    let key = self.dice.usize(..KEYS).max(self.dice.usize(..KEYS));
                    let is_open = |(entry, index): &(u64, usize)| {
                        open.get(entry).is_some_and(|it| it & (1 << index) != 0)
                    };
                    let next = self.messages(key).find(is_open);
                    if let Some((entry, index)) = next {
                        self.run(key, (entry, index));
                        let bits = open.get_mut(&entry).unwrap();
                        *bits &= !(1 << index);
                        acks.push(ack(entry, &[*bits][..usize::from(*bits != 0)]));
                    }
                }
                6 => {
                    progress.filter(&mut acks);
                    wire.push_back(mem::take(&mut acks));
                    if write.is_none() && progress.is_unsaved() {
                        write = Some(progress.begin_save(false));
                    }
                }
                7 => {
                    if let Some(note) = write.take() {
                        note.into_iter().for_each(|it| self.stored = it);
                        let saved = progress.end_save();
                        wire.push_back(saved.0);
                        count = Some(saved.1);
                    }
                }
                _ => match wire.pop_front() {
                    Some(acks) => acks.into_iter().for_each(|it| self.take(it)),
                    None => progress.confirm(count.take().unwrap_or(0)),
                },
            }
        }
    }
}

#[test]
fn repeats_are_in_order_whatever_the_broker_forgets_of_batches() {
    for seed in 0..500 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let mut world = World {
            keys: Vec::from_iter((0..ENTRIES).map(|_| [(); MEMBERS].map(|()| dice.usize(..KEYS)))),
            backlog: BTreeMap::from_iter((0..ENTRIES).map(|it| (it, AckSet::new()))),
            keeps_batches: dice.bool(),
            stored: None,
            latest: [None; KEYS],
            dice,
        };
        while !world.backlog.is_empty() {
            let steps = world.dice.usize(..200);
            world.own(steps);
            if world.dice.bool() {
                world.backlog.values_mut().for_each(Vec::clear);
            }
        }
        for key in 0..KEYS {
            assert_eq!(world.latest[key], world.messages(key).last(), "seed {seed}");
        }
    }
}
