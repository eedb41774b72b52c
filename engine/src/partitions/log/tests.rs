use std::collections::BTreeMap;

use proptest::{collection::vec, prelude::*};

use super::*;

const MAX_RECORD: usize = 4096;

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn restore(records: &[Bytes]) -> Result<Restored, BrokerError> {
    let mut restored = Restored::default();
    (records.iter()).try_for_each(|it| restored.add(it, &|_| true))?;
    restored.check().map(|()| restored)
}

fn contents(table: &Table) -> Model {
    (table.of_kind(b's').map(|it| (it.0.to_vec(), it.1.to_vec()))).collect()
}

/// A log, and a writer that trims it as soon as it may.
struct Log {
    records: Vec<Bytes>,
    committer: Committer,
    table: Table,
    compacted_from: usize,
    now: Instant,
}

impl Log {
    fn open(records: Vec<Bytes>) -> Self {
        let (committer, table) = Committer::new(restore(&records).unwrap(), 7, 4, MAX_RECORD);
        Self {
            records,
            committer,
            table,
            compacted_from: 0,
            now: Instant::now(),
        }
    }

    fn commit(&mut self) {
        self.now += COMPACT_EVERY;
        let commit = self.committer.commit(&mut self.table, self.now);
        if commit.begins_compaction {
            self.compacted_from = self.records.len();
        }
        self.records.extend(commit.records);
        if commit.ends_compaction {
            self.records.drain(..self.compacted_from);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xCA11),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_log_restores_its_last_whole_commit_and_stays_small(
        commits in vec((vec((0..200_u8, 0..6000_usize), 0..30), 0..12_u8), 40..120),
    ) {
        let (mut log, mut model) = (Log::open(Vec::new()), Model::new());
        for (changes, fault) in commits {
            let mut changed = model.clone();
            for (key, size) in changes {
                let (key, value) = (vec![b's', key], vec![size as u8; size]);
                match size % 5 {
                    0 => (log.table.remove(&key), changed.remove(&key)),
                    _ => (log.table.put(&key, &value), changed.insert(key, value)),
                };
            }
            if fault == 0 {
                // Its writer dies before the last record.
                let mut commit = log.committer.commit(&mut log.table, log.now);
                commit.records.pop_back();
                log.records.extend(commit.records);
                log = Log::open(log.records);
            } else {
                log.commit();
                model = changed;
            }
            if fault == 1 {
                log.records.extend(log.records.last().cloned());
            }
            prop_assert_eq!(&contents(&log.table), &model);
            let size: usize = log.records.iter().map(Bytes::len).sum();
            prop_assert!(size < 6 * 200 * 3000, "{size}");
        }
        prop_assert_eq!(contents(&restore(&log.records).unwrap().table), model);
    }
}

#[test]
fn any_record_that_is_missing_or_altered_is_found() {
    let mut log = Log::open(Vec::new());
    for key in 0..4 {
        log.table.put(&[b's', key], &[key; 5000]);
        log.commit();
    }
    let is_damage =
        |records: &[Bytes]| restore(records).is_err_and(|it| it.to_string().contains("damaged"));
    // Without its last commit's records a log is merely older.
    for place in 0..log.records.len() - 2 {
        let mut records = log.records.clone();
        let mut record = records.remove(place).to_vec();
        assert!(is_damage(&records), "without record {place}");
        record[20 + place] ^= 1;
        records.insert(place, record.into());
        assert!(is_damage(&records), "with record {place} altered");
    }
}
