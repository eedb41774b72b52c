//! Subscriptions that keep their own position in a log: partitions, entities and schedules.
//!
//! | Part | Job |
//! |---|---|
//! | `log`, `entries` | What is stored, and how |
//! | `progress`, `senders`, `outbox`, `store` | One partition's decisions, without I/O |
//! | `partition` | Those together: its inputs, their outcomes, and its next commit |
//! | `positions` | Where an export stands in the source, and where its import goes on |
//! | `scan` | Reading the source, and finding keys |
//! | `feed` | The loop that does the I/O for all the partitions that a replica holds |
//! | `client`, `requests` | Asking an entity's owner from any replica |

mod client;
pub(crate) mod entries;
mod feed;
#[cfg(test)]
mod fixture;
mod layout;
mod letters;
pub(crate) mod log;
mod outbox;
mod partition;
pub(crate) mod positions;
mod progress;
mod replays;
pub(crate) mod requests;
mod scan;
mod senders;
mod shared;
pub(crate) mod store;

pub(crate) use self::{
    client::Client,
    feed::PartitionFeed,
    layout::{Layout, MAX_KEY_BYTES},
    outbox::Unsent,
    progress::MAX_PARTITIONS,
    shared::{IsStored, Setup},
};
