//! What the handlers talk to. A real shop would have a payment provider and a database here.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use callboard::FromRef;

#[derive(Clone, Default, FromRef)]
pub struct Shop {
    pub bank: Bank,
    pub archive: Archive,
}

/// In cents.
pub fn price(item: &str, quantity: u16) -> Option<u64> {
    let each = match item {
        "book" => 1250,
        "lamp" => 3999,
        _ => return None,
    };
    Some(each * u64::from(quantity))
}

#[derive(Clone, Default)]
pub struct Bank {
    pub is_closed: Arc<AtomicBool>,
    /// Each charge's idempotency key and amount.
    pub charges: Arc<Mutex<Vec<(u64, u64)>>>,
}

pub enum BankError {
    Declined,
    Closed,
}

impl Bank {
    /// A second charge with the same `key` succeeds and takes nothing.
    pub async fn charge(&self, key: u64, card: &str, cents: u64) -> Result<(), BankError> {
        tokio::time::sleep(Duration::from_millis(50)).await;
        if self.is_closed.load(Relaxed) {
            return Err(BankError::Closed);
        }
        if card == "expired" {
            return Err(BankError::Declined);
        }
        let mut charges = self.charges.lock().unwrap();
        if charges.iter().all(|(known, _)| *known != key) {
            charges.push((key, cents));
        }
        Ok(())
    }
}

/// Amounts by order.
#[derive(Clone, Default)]
pub struct Archive(pub Arc<Mutex<BTreeMap<u64, String>>>);

impl Archive {
    pub fn store(&self, rows: impl Iterator<Item = (u64, String)>) {
        self.0.lock().unwrap().extend(rows);
    }
}
