//! The time of day, which a test can make virtual on its own thread.

use std::{
    cell::Cell,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::time::Instant;

thread_local! {
    /// An instant of this thread's paused runtime, and the time of day that it stands for.
    static ORIGIN: Cell<Option<(Instant, SystemTime)>> = const { Cell::new(None) };
}

/// The time of day: the system's, unless this thread [has a virtual one](set_virtual_time).
pub fn now() -> SystemTime {
    match ORIGIN.get() {
        Some((instant, time)) => time + instant.elapsed(),
        None => SystemTime::now(),
    }
}

/// [`now`], as the time since the Unix epoch.
pub fn since_epoch() -> Duration {
    now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Makes it `time` on this thread, from where it follows the paused clock of the thread's
/// single-threaded runtime until that is dropped.
pub fn set_virtual_time(time: SystemTime) {
    struct Reset;

    impl Drop for Reset {
        fn drop(&mut self) {
            ORIGIN.set(None);
        }
    }

    ORIGIN.set(Some((Instant::now(), time)));
    // The runtime drops its tasks, and the thread may then run another test.
    let reset = Reset;
    tokio::spawn(async move {
        let _reset = reset;
        std::future::pending::<()>().await
    });
}
