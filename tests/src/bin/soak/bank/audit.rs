//! The bank as seen from outside: its progress, and whether its accounts are right in the end.

use std::time::Instant;

use callboard::prelude::*;
use callboard_tests::{PATIENCE, Topic, ms};
use serde_json::json;
use tempfile::TempDir;
use tokio::time::sleep;

use super::{ACCOUNT_COUNT, ACCOUNTS, Account, PARTITIONS, STREAM, Transfer, app};
use crate::{Result, broker::Broker};

/// Makes what the accounts read.
pub async fn prepare(broker: &Broker) {
    match broker {
        Broker::JetStream(server) => {
            server
                .create_stream(STREAM, json!({ "subjects": [ACCOUNTS] }))
                .await;
        }
        Broker::Pulsar(pulsar) => {
            Topic::on(pulsar, ACCOUNTS).admin("PUT", "/partitions", &PARTITIONS.to_string());
        }
    }
}

/// What the replicas' journals say. They have each call, whether or not it was committed.
#[derive(Default)]
pub struct Progress {
    /// The highest number that each account has been credited with.
    newest: [Option<u64>; ACCOUNT_COUNT as usize],
}

impl Progress {
    pub fn enter(&mut self, number: u64) {
        let newest = &mut self.newest[Transfer::of(number).to as usize];
        *newest = Some(number).max(*newest);
    }

    /// Each account has been credited with this number or a later one.
    pub fn reached(&self) -> Option<u64> {
        self.newest.into_iter().min().flatten()
    }
}

fn expected(transfers: u64) -> Vec<Account> {
    let mut accounts = vec![Account::default(); ACCOUNT_COUNT as usize];
    for number in 0..transfers {
        let Transfer { from, to, cents } = Transfer::of(number);
        accounts[from as usize].enter(number, -cents);
        accounts[to as usize].enter(number, cents);
    }
    accounts
}

async fn committed(bank: &RunningApp) -> Result<Vec<Account>> {
    let mut accounts = Vec::new();
    for key in 0..ACCOUNT_COUNT {
        accounts.push(bank.entity(ACCOUNTS, &key).await?.unwrap_or_default());
    }
    Ok(accounts)
}

fn compare(found: &[Account], due: &[Account]) -> Result<()> {
    let wrong = (0..due.len()).find(|it| found[*it] != due[*it]);
    let cents: i64 = found.iter().map(|it| it.cents).sum();
    wrong.map_or(Ok(()), |key| {
        let (found, due) = (&found[key], &due[key]);
        Err(
            format!("the bank is off by {cents} cents; account {key} is {found:?}, not {due:?}")
                .into(),
        )
    })
}

/// Starts the only replica, which must restore every account and finish what is under way.
pub async fn audit(broker: &Broker, transfers: u64) -> Result<String> {
    let (folder, (_proxies, url), due) = (TempDir::new()?, broker.proxies(), expected(transfers));
    let bank = app(broker.mode(), &url, folder.path())?.start().await?;
    let (mut changes, mut since, mut quiet_looks) = (0, Instant::now(), 0);
    // A repeat may come after the last change that is due.
    while quiet_looks < 5 && since.elapsed() < PATIENCE {
        sleep(ms(400)).await;
        let Ok(found) = committed(&bank).await else {
            continue;
        };
        let count = found.iter().map(|it| it.changes).sum();
        if count != changes {
            (changes, since, quiet_looks) = (count, Instant::now(), 0);
        }
        quiet_looks += u32::from(changes >= 2 * transfers);
    }
    let (found, health) = (committed(&bank).await, bank.health());
    bank.shutdown().await?;
    compare(&found?, &due).map_err(|error| format!("{error}. {health:?}"))?;
    Ok(format!(
        "{transfers} transfers each applied once, and the money is conserved"
    ))
}

#[test]
fn a_transfer_that_is_repeated_does_not_make_up_for_one_that_is_lost() {
    let (due, mut found) = (expected(100), expected(100));
    assert_eq!(due.iter().map(|it| it.cents).sum::<i64>(), 0);
    assert!(compare(&found, &due).is_ok());
    let mut other = found.clone();
    found[0].enter(1, 5);
    other[0].enter(2, 5);
    assert!(compare(&found, &other).is_err());
}
