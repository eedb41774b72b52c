use callboard::prelude::*;

#[subscriber("orders")]
async fn count(_total: Entity<u64>, _cents: &u64) {}

#[subscriber("orders")]
async fn add(_cents: &u64, _total: &mut Entity<u64>) {}

fn main() {}
