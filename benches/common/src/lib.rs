//! What every contestant shares: the job, the messages, the handler's work and the measuring.
//!
//! A contestant reads its [`job()`], starts consuming with [`handle`] or a variant as its handler,
//! and awaits [`measure()`] or a variant. Then it shuts down and calls [`report`], which fails
//! unless each message was handled exactly once.

mod handler;
mod job;
mod keys;
mod ledger;
mod measure;
mod order;
mod tally;
mod usage;

pub use handler::{answer, count_layer_call, handle, handle_all, handle_retry};
pub use job::{BATCH, Job, KEEPER, REPLICAS, REPLIES, Sharing, Source, Task, Tuning, Work, job};
pub use keys::{Keys, Spread};
pub use ledger::{Account, check_balances};
pub use measure::{
    Report, measure, measure_backlogs, measure_idling, measure_publishing, measure_test,
    note_peak_memory, note_start_up, report, usage_so_far,
};
pub use order::{Body, Order, Orders, ProtoOrder};
pub use usage::{Usage, peak_memory_of};
