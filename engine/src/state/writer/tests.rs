use std::time::SystemTime;

use callboard_core::{
    Message, Packed,
    broker::{Deliveries, Demand, Origin},
};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::*;

/// A subscription that adopts copies unless it is full, and counts those that it is offered.
#[derive(Default)]
struct Adopter {
    is_full: Mutex<bool>,
    offered: Mutex<usize>,
}

impl Intake for Adopter {
    fn deliver(&self, _: Deliveries) {}

    fn demand(&self) -> Demand {
        unreachable!("the writer fetches nothing")
    }

    fn report(&self, _: Concern, _: Option<String>) {}

    fn adopt(&self, copies: Vec<(Duration, Packed)>) -> bool {
        *self.offered.lock() += copies.len();
        !*self.is_full.lock()
    }
}

struct OneBroker;

impl KnownBroker for OneBroker {
    fn origin(&self) -> Origin {
        Origin {
            address: "nats://a:4222".to_owned(),
            servers: Vec::new(),
        }
    }

    fn is(&self, origin: &Origin) -> Option<bool> {
        Some(*origin == self.origin())
    }
}

fn writer(root: &TempDir, instance: &str, intake: Arc<Adopter>, changes: Vec<Change>) -> Writer {
    let folder = StateFolder(Some(root.path().to_owned()));
    let (inbox, hurried) = (mpsc::channel().1, mpsc::channel().1);
    let mut writer = Writer::new(
        folder,
        "test".to_owned(),
        instance.to_owned(),
        inbox,
        hurried,
    );
    let section = Section {
        intake,
        name: "jobs".into(),
        broker: Arc::new(OneBroker),
        changes,
    };
    writer.sections.insert(0, section);
    writer
}

fn copy() -> Packed {
    Packed::new(&Message::new("a", "x"), 1)
}

fn add(id: u64) -> Change {
    let (due, copy) = (SystemTime::UNIX_EPOCH, copy());
    Change::Add { id, due, copy }
}

#[test]
fn a_copy_that_came_and_went_leaves_no_change() {
    let remove = |id| Change::removal(id, &copy());
    let mut changes = vec![remove(1), add(7), add(8), remove(7), remove(2)];
    net(&mut changes);
    assert_eq!(changes, [remove(1), add(8), remove(2)]);
}

#[test]
fn a_file_that_cannot_be_rewritten_is_not_left_to_a_replica() {
    let (root, replica) = (TempDir::new().unwrap(), Arc::<Adopter>::default());
    let mut owner = writer(&root, "owner", Arc::default(), vec![add(0)]);
    owner.save();
    let large = Packed::new(&Message::new("a", vec![0; 5 << 20]), 1);
    let (due, removal) = (SystemTime::UNIX_EPOCH, Change::removal(1, &large));
    for change in [
        Change::Add {
            id: 1,
            due,
            copy: large,
        },
        removal,
    ] {
        owner.sections.get_mut(&0).unwrap().changes = vec![change];
        owner.save();
    }
    // A folder in the draft's place stops even root.
    std::fs::create_dir(root.path().join("owner.draft")).unwrap();
    owner.compact();
    assert!(owner.compaction_fault.is_some());

    let mut other = writer(&root, "replica", replica.clone(), Vec::new());
    other.search();
    assert_eq!(*replica.offered.lock(), 0);
    drop(owner);
    other.search();
    assert_eq!(*replica.offered.lock(), 1);
}

#[test]
fn an_orphan_is_not_read_again_until_there_is_room_for_it() {
    let (root, replica) = (TempDir::new().unwrap(), Arc::<Adopter>::default());
    writer(&root, "dead", Arc::default(), vec![add(0)]).save();
    let mut other = writer(&root, "replica", replica.clone(), Vec::new());
    *replica.is_full.lock() = true;
    (0..3).for_each(|_| other.search());
    assert_eq!(*replica.offered.lock(), 1);

    *replica.is_full.lock() = false;
    other.search();
    assert_eq!(*replica.offered.lock(), 2);
    assert!(!root.path().join("dead.copies").exists());
}
