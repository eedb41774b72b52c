//! The cursor, in every interleaving of a worker and a thread that cuts its run.

#[allow(
    clippy::duplicate_mod,
    reason = "the same code on the model checker's atomics"
)]
#[path = "cursor.rs"]
mod cursor;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use shuttle::{sync::atomic::AtomicUsize, thread};

use self::cursor::Cursor;

#[test]
fn a_cut_acknowledges_exactly_the_calls_that_the_worker_has_left() {
    let model = || {
        let (cursor, effects) = (Arc::new(Cursor::default()), Arc::new(AtomicUsize::new(0)));
        let worker = thread::spawn({
            let (cursor, effects) = (cursor.clone(), effects.clone());
            move || {
                let left = (0..3).take_while(|place| {
                    effects.store(place + 1, Relaxed);
                    cursor.advance(*place)
                });
                left.count()
            }
        });
        let acknowledged = cursor.cut();
        assert!(
            effects.load(Relaxed) >= acknowledged,
            "an ack overtook its call"
        );
        assert_eq!(worker.join().unwrap(), acknowledged);
    };
    shuttle::check_dfs(model, None);
}
