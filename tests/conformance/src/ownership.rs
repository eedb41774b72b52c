//! The tests of partitions and entities.

use futures_util::future::join_all;

use crate::{Site, entities, partitions};

/// Runs them side by side, since most wait for a lease to end, unless they would move each other's
/// clock.
pub async fn all<S: Site>() {
    let site = S::open().await;
    let tests = partitions::all(&site)
        .into_iter()
        .chain(entities::all(&site));
    if S::IS_SIMULATED {
        for test in tests {
            test.await;
        }
    } else {
        join_all(tests).await;
    }
}
