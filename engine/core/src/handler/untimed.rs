//! Waits that are not a call's own doing.

use std::{cell::Cell, future::poll_fn, pin::pin};

thread_local!(static WAS_UNTIMED: Cell<bool> = const { Cell::new(false) });

/// Awaits `future` outside the call's time limit, which starts afresh after it.
///
/// It is for what an argument waits for before a handler can run, such as a connection.
pub async fn untimed<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    poll_fn(|cx| {
        WAS_UNTIMED.set(true);
        future.as_mut().poll(cx)
    })
    .await
}

/// Whether this thread has polled an [`untimed`] future since it was last asked.
#[doc(hidden)]
#[inline]
pub fn was_untimed() -> bool {
    WAS_UNTIMED.replace(false)
}
