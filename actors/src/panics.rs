//! Catches users' panics, and logs them within a limit instead of having the panic hook print each.
//!
//! Only a hook learns where a panic began. Ours notes that while [`catch`] runs on its thread, and
//! passes every other panic to the hook that was there before.

use std::{
    any::Any,
    backtrace::Backtrace,
    cell::{Cell, RefCell},
    env, mem,
    panic::{self, AssertUnwindSafe, PanicHookInfo, catch_unwind},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use callboard_core::{broker::Delivery, one_line};
use parking_lot::Mutex;
use tracing::subscriber::NoSubscriber;

use crate::health::{LINES_PER_INTERVAL, LOG_INTERVAL, Monitor};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Outside,
    Catching,
    /// The hook has added to `NOTED`.
    Noted,
}

thread_local! {
    static SCOPE: Cell<Scope> = const { Cell::new(Scope::Outside) };
    static NOTED: RefCell<Vec<Panic>> = const { RefCell::new(Vec::new()) };
    static IS_TEST: Cell<bool> = const { Cell::new(false) };
}

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
static WANTS_BACKTRACES: LazyLock<bool> =
    LazyLock::new(|| env::var_os("RUST_BACKTRACE").is_some_and(|it| !it.is_empty() && it != "0"));

/// A panic that was caught. If no subscription logs it as a failure, dropping it logs it.
pub struct Panic {
    pub(crate) text: String,
    /// `None` if the hook did not see it.
    place: Option<String>,
    backtrace: Option<Backtrace>,
    is_logged: bool,
}

/// Calls `f`, and catches its panic. To pass that on, give it to `resume_unwind`.
#[inline(always)]
pub fn catch<T>(f: impl FnOnce() -> T) -> Result<T, Box<Panic>> {
    let outer = SCOPE.replace(Scope::Catching);
    let result = catch_unwind(AssertUnwindSafe(f));
    let scope = SCOPE.replace(outer);
    if scope == Scope::Noted && result.is_ok() {
        log_noted();
    }
    result.map_err(caught)
}

/// Logs the panics that `f` has caught by itself.
#[cold]
fn log_noted() {
    drop(NOTED.try_with(RefCell::take));
}

#[cold]
fn caught(payload: Box<dyn Any + Send>) -> Box<Panic> {
    let mut noted = NOTED.try_with(RefCell::take).unwrap_or_default();
    payload.downcast().unwrap_or_else(|payload| {
        let text = panic_text(payload);
        // The host may have replaced the hook.
        install_hook();
        let own = noted.pop_if(|it| it.text == text);
        Box::new(own.unwrap_or_else(|| Panic::new(text)))
    })
}

#[cold]
pub(crate) fn panic_text(payload: Box<dyn Any + Send>) -> String {
    let text = text_of(&*payload);
    // The value that was thrown may itself panic when dropped.
    let outer = SCOPE.replace(Scope::Catching);
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        mem::forget(second);
    }
    SCOPE.set(outer);
    log_noted();
    text
}

fn text_of(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or("(not text)").to_owned()
}

/// Has this thread's caught panics printed too, since in a test one may be a failed assertion.
pub fn print_panics() {
    IS_TEST.set(true);
}

/// Puts our hook in front of the current one, unless it is in place.
pub fn install_hook() {
    /// Dropped when a later hook replaces ours and does not call it.
    struct Installed;

    impl Drop for Installed {
        fn drop(&mut self) {
            IS_INSTALLED.store(false, Relaxed);
        }
    }

    if cfg!(panic = "abort") || thread::panicking() || IS_INSTALLED.swap(true, Relaxed) {
        return;
    }
    let (earlier, installed) = (panic::take_hook(), Installed);
    panic::set_hook(Box::new(move |info| {
        let _ = &installed;
        if SCOPE.get() == Scope::Outside {
            return earlier(info);
        }
        // `can_unwind` is not stable, and the reason for an abort must not be lost.
        let aborts = format!("{info:?}").contains("can_unwind: false");
        if aborts {
            let _ = NOTED.try_with(|noted| noted.borrow().iter().for_each(|it| it.print("")));
        }
        if aborts || !note(info) || IS_TEST.get() {
            earlier(info);
        }
    }));
}

/// Says whether it could.
fn note(info: &PanicHookInfo<'_>) -> bool {
    SCOPE.set(Scope::Noted);
    let noted = NOTED.try_with(|noted| {
        let mut panic = Panic::new(text_of(info.payload()));
        panic.place = info.location().map(ToString::to_string);
        panic.backtrace = WANTS_BACKTRACES.then(Backtrace::force_capture);
        let mut noted = noted.borrow_mut();
        // A call may catch any number by itself, and a hook must not log.
        if noted.len() > LINES_PER_INTERVAL as usize {
            noted.remove(0).is_logged = true;
        }
        noted.push(panic);
    });
    noted.is_ok()
}

impl Panic {
    fn new(text: String) -> Self {
        Self {
            text,
            place: None,
            backtrace: None,
            is_logged: false,
        }
    }

    /// Logs it as one that belongs to no message. All such share one limit.
    pub fn log(&mut self) {
        static LINES: Mutex<Option<(Instant, u64)>> = Mutex::new(None);
        if mem::replace(&mut self.is_logged, true) {
            return;
        }
        let mut guard = LINES.lock();
        let ended = guard.take_if(|(since, _)| since.elapsed() >= LOG_INTERVAL);
        let (_, lines) = guard.get_or_insert_with(|| (Instant::now(), 0));
        *lines += 1;
        let may_log = *lines <= LINES_PER_INTERVAL;
        drop(guard);
        if let Some(more @ 1..) = ended.map(|(_, it)| it.saturating_sub(LINES_PER_INTERVAL)) {
            tracing::warn!("{more} more panics were caught in {LOG_INTERVAL:?}");
        }
        if may_log {
            self.write(None, None, "a panic was caught: ");
        }
    }

    /// Logs it as the panic of a call for `deliveries`.
    #[cold]
    pub(crate) fn log_call<'a>(
        &mut self,
        monitor: &Monitor,
        deliveries: impl IntoIterator<Item = &'a Delivery>,
    ) {
        let mut deliveries = deliveries.into_iter();
        let Some(first) = deliveries.next() else {
            return;
        };
        self.is_logged = true;
        if !monitor.may_log() {
            return;
        }
        let (attempt, lead) = match 1 + deliveries.count() {
            1 => (
                Some(first.attempt),
                format!("{} failed: the handler panicked: ", first.message.label()),
            ),
            size => (
                None,
                format!("a batch of {size} panicked, so each runs again alone: "),
            ),
        };
        self.write(Some(&monitor.name), attempt, &lead);
    }

    fn write(&self, subscription: Option<&str>, attempt: Option<u32>, lead: &str) {
        tracing::warn!(
            subscription,
            attempt,
            place = self.place,
            backtrace = self.backtrace.as_ref().map(tracing::field::display),
            "{lead}{}",
            one_line(&self.text, 512)
        );
        // A program that sets up no logging still expects to see its panics.
        if !IS_TEST.get() && tracing::dispatcher::get_default(|it| it.is::<NoSubscriber>()) {
            let _ = catch_unwind(AssertUnwindSafe(|| self.print(lead)));
        }
    }

    fn print(&self, lead: &str) {
        let place = self.place.as_deref().unwrap_or("an unknown place");
        eprintln!("{lead}{} (at {place})", one_line(&self.text, 512));
        self.backtrace.iter().for_each(|it| eprintln!("{it}"));
    }
}

impl Drop for Panic {
    fn drop(&mut self) {
        self.log();
    }
}
