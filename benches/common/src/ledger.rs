//! The ledger's state, and what its balances must be at the end.

use serde::{Deserialize, Serialize};

use crate::{Job, Order, job};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Account {
    pub cents: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    note: String,
}

impl Account {
    /// Reads one as Callboard stores it.
    pub fn from_message_pack(bytes: &[u8]) -> Option<Self> {
        rmp_serde::from_slice(bytes).ok()
    }

    /// An order's id is its amount, so that no missed one makes up for a repeated one.
    #[inline]
    pub fn book(&mut self, order: &Order) {
        self.cents += order.id as u64;
        if self.note.len() < job().sharing.state_bytes {
            self.note = "n".repeat(job().sharing.state_bytes);
        }
    }
}

/// Says what is wrong, unless `balances` has the right one for each key that was used, and no other.
pub fn check_balances(
    job: &Job,
    balances: impl IntoIterator<Item = (usize, u64)>,
) -> Result<(), String> {
    let keys = job.keys.ok_or("the job has no keys")?;
    let (mut expected, mut found) = (vec![0; keys.count], vec![0; keys.count]);
    for number in 0..job.messages {
        expected[keys.of(number)] += Order::numbered(number).id as u64;
    }
    for (key, cents) in balances {
        *found.get_mut(key).ok_or("an unknown key has a balance")? += cents;
    }
    match expected.iter().zip(&found).filter(|(a, b)| a != b).count() {
        0 => Ok(()),
        wrong => Err(format!("{wrong} of {} balances are wrong", keys.count)),
    }
}
