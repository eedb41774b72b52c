use std::time::{Duration, UNIX_EPOCH};

use callboard_core::{Headers, Message, Packed, broker::Origin};
use tempfile::TempDir;

use super::*;
use crate::state::orphan;

/// It must never be made again. `jobs` has added 0, 1 and 2 and removed 1, and `mail` has added 3.
const FORMAT_2: &[u8] = include_bytes!("../fixtures/format-2.copies");

fn label(subscription: &str) -> Label {
    Label {
        app: "test".to_owned(),
        subscription: subscription.to_owned(),
        broker: Origin {
            address: "nats://a:4222".to_owned(),
            servers: vec!["NA".to_owned()],
        },
    }
}

fn copy(payload: impl Into<bytes::Bytes>) -> Packed {
    let mut message =
        Message::new("jobs", payload).with_headers(Headers::from_iter([("Tag", "é")]));
    message.details_mut().reply = Some("answers".to_owned());
    Packed::new(&message, 1)
}

fn add(id: u64, copy: Packed) -> Change {
    let due = UNIX_EPOCH + Duration::from_secs(id);
    Change::Add { id, due, copy }
}

fn create(root: &TempDir) -> CopyFile {
    CopyFile::create(&StateFolder(Some(root.path().to_owned())), "a").unwrap()
}

fn write(file: &mut CopyFile, changes: &[Change]) -> io::Result<()> {
    file.write(&[(0, label("jobs"), changes)])
}

fn contents(file: &dyn Orphan) -> Vec<(Label, Saved)> {
    let mut all = Vec::new();
    for (section, label, _) in file.sections() {
        let mut place = 0;
        while let Some(copies) = file.read(section, &mut place).unwrap() {
            all.extend(copies.into_iter().map(|copy| (label.clone(), copy)));
        }
    }
    all
}

/// What an instance would find in a file of these bytes, and whether it would report damage.
fn found_in(bytes: &[u8]) -> (Vec<(Label, Saved)>, bool) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let file = orphan::open(file.path()).unwrap().unwrap();
    (contents(&*file), file.is_damaged())
}

fn ids_in(bytes: &[u8]) -> (Vec<u64>, bool) {
    let (found, is_damaged) = found_in(bytes);
    (found.iter().map(|(_, it)| it.id).collect(), is_damaged)
}

fn in_fixture(id: u64) -> (Label, Saved) {
    let copy = copy(format!("payload {id}"));
    let saved = Saved::new(id, id * 1000 + 1, copy.as_bytes()).unwrap();
    (label(if id == 3 { "mail" } else { "jobs" }), saved)
}

#[test]
fn format_2_opens_whole() {
    assert_eq!(
        found_in(FORMAT_2),
        ([0, 2, 3].map(in_fixture).into(), false)
    );
}

#[test]
fn any_flipped_byte_is_noticed_and_costs_one_record_at_most() {
    let padding = |at: &usize| *at < FIRST_RECORD as usize && at % 4096 > 40 && at % 512 < 511;
    for at in (0..FORMAT_2.len()).filter(|at| !padding(at)) {
        let mut bytes = FORMAT_2.to_vec();
        bytes[at] ^= 1 << (at % 8);
        let (found, is_damaged) = found_in(&bytes);
        assert!(is_damaged, "byte {at}");
        assert!(
            found.iter().all(|it| *it == in_fixture(it.1.id)),
            "byte {at}"
        );
        let is_wrong = |id: &u64| found.iter().any(|it| it.1.id == *id) == (*id == 1);
        assert!((0..4).filter(is_wrong).count() <= 1, "byte {at}");
    }
}

#[test]
fn a_file_that_was_cut_short_is_damaged_and_a_write_that_was_is_not() {
    let root = TempDir::new().unwrap();
    let mut file = create(&root);
    write(&mut file, &[add(0, copy("old"))]).unwrap();
    let before = fs::read(&file.path).unwrap();
    write(
        &mut file,
        &[Change::removal(0, &copy("old")), add(1, copy("new"))],
    )
    .unwrap();
    let after = fs::read(&file.path).unwrap();
    for end in before.len()..after.len() {
        assert!(ids_in(&after[..end]).1, "cut at {end}");
        let (ids, is_damaged) = ids_in(&[&before, &after[before.len()..end]].concat());
        assert!(!ids.is_empty() && !is_damaged, "killed at {end}");
    }
}

#[test]
fn a_payload_does_not_pass_for_records() {
    let root = TempDir::new().unwrap();
    let mut file = create(&root);
    write(&mut file, &[add(7, copy(FORMAT_2)), add(8, copy("x"))]).unwrap();
    let mut bytes = fs::read(&file.path).unwrap();
    bytes[FIRST_RECORD as usize + 1000] ^= 1;
    assert_eq!(ids_in(&bytes), (vec![8], true));
}

#[test]
fn a_failed_write_keeps_the_lock_and_can_be_made_again() {
    let root = TempDir::new().unwrap();
    let mut file = create(&root);
    write(&mut file, &[add(0, copy("x"))]).unwrap();
    let read_only = File::open(&file.path).unwrap();
    let writable = std::mem::replace(&mut file.file, read_only);
    write(&mut file, &[add(1, copy("x"))]).unwrap_err();
    assert!(orphan::open(&file.path).unwrap().is_none());

    file.file = writable;
    write(&mut file, &[add(1, copy("x"))]).unwrap();
    assert_eq!(ids_in(&fs::read(&file.path).unwrap()), (vec![0, 1], false));
}

#[test]
fn it_holds_exactly_what_waits_and_little_else_whatever_order_copies_leave_in() {
    let (root, mut random) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
    let (mut file, mut model, mut ids) = (create(&root), BTreeMap::new(), 0..);
    let mut steps_between_writes = 0;
    for round in 0..60 {
        // The first few stay at the front of the log to the end.
        let leaves = |id: &u64, _: &mut _| *id > 3 && random.u8(..4) == 0;
        let gone = model.extract_if(.., leaves);
        let mut changes = Vec::from_iter(gone.map(|(id, copy)| Change::removal(id, &copy)));
        for id in ids.by_ref().take(20) {
            let size = if id == 2 {
                1_500_000
            } else {
                random.usize(..40_000)
            };
            model.insert(id, copy(vec![id as u8; size]));
            changes.push(add(id, model[&id].clone()));
        }
        write(&mut file, &changes).unwrap();
        steps_between_writes += usize::from(file.compact().unwrap());

        assert!(orphan::open(&file.path).unwrap().is_none());
        let bytes = fs::read(&file.path).unwrap();
        let (found, is_damaged) = found_in(&bytes);
        assert!(found.iter().map(|(_, it)| (&it.id, &it.copy)).eq(&model));
        assert!(!is_damaged && bytes.len() < 16 << 20, "round {round}");
    }
    assert!(steps_between_writes > 2);
}

#[test]
fn damage_that_compaction_finds_is_kept() {
    let root = TempDir::new().unwrap();
    let (mut file, large) = (create(&root), copy(vec![0; 5 << 20]));
    let adds = [add(0, copy("x")), add(1, large.clone()), add(2, copy("y"))];
    write(&mut file, &adds).unwrap();
    write(&mut file, &[Change::removal(1, &large)]).unwrap();
    let mut bytes = fs::read(&file.path).unwrap();
    bytes[1 << 20] ^= 1;
    fs::write(&file.path, &bytes).unwrap();
    while file.compact().unwrap() {}

    assert_eq!(ids_in(&fs::read(&file.path).unwrap()), (vec![0, 2], false));
    let mut paths = root.path().read_dir().unwrap().map(|it| it.unwrap().path());
    let kept = paths.find(|it| it.extension().unwrap() == DAMAGED_EXTENSION);
    assert!(fs::read(kept.unwrap()).unwrap() == bytes);
}
