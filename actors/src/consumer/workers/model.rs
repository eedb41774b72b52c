//! The signals, in every interleaving of two wakers and the task that they wake.

#[allow(
    clippy::duplicate_mod,
    reason = "the same code on the model checker's atomics"
)]
#[path = "signals.rs"]
mod signals;

use std::{
    sync::{Arc, atomic::Ordering::AcqRel},
    task::Wake,
};

use shuttle::{
    sync::atomic::{AtomicBool, AtomicU64},
    thread,
};

use self::signals::Signals;

#[derive(Default)]
struct Task(AtomicBool);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.swap(true, AcqRel);
    }
}

#[test]
fn a_task_that_looks_only_when_it_is_woken_sees_every_signal() {
    let model = || {
        let task = Arc::<Task>::default();
        let signals = Signals::new(task.clone().into());
        let wakers = [0, 1].map(|bit| signals.waker(bit));
        let threads = wakers.map(|waker| thread::spawn(|| waker.wake()));
        let poll = || {
            if task.0.swap(false, AcqRel) {
                signals.take()
            } else {
                0
            }
        };
        let seen = poll();
        threads.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(seen | poll(), 0b11);
    };
    shuttle::check_dfs(model, None);
}
