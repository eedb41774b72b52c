//! The actix messages that pass between folders.

use actix::Recipient;

/// Makes these types actix messages that have no answer.
macro_rules! one_way {
    ($($message:ty),*) => {
        $(impl actix::Message for $message {
            type Result = ();
        })*
    };
}
pub(crate) use one_way;

/// Begins a shutdown. With a failure, the app ends in an error.
pub(crate) struct Shutdown {
    pub(crate) failure: Option<String>,
}

/// Stops a consumer or a timer.
pub(crate) struct Stop;

/// Tells a timer that copies were added, and the earliest due time has moved.
pub(crate) struct Schedule;

pub(crate) struct Died(pub(crate) ChildId, pub(crate) Role);

/// Asks for one more consumer of a subscription, with this number.
pub(crate) struct AddConsumer(pub(crate) ChildId, pub(crate) usize);

one_way!(Shutdown, Stop, Schedule, Died, AddConsumer);

/// One of the supervisor's subscriptions. It is never used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChildId(pub(crate) u64);

/// One of a subscription's actors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// With its number.
    Consumer(usize),
    Timer,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Consumer(_) => "consumer",
            Self::Timer => "timer",
        }
    }
}

/// Held by an actor, so that its end reaches the supervisor however it comes. actix's own
/// supervisor does not notice a panic.
pub(crate) struct SupervisorLink {
    pub(crate) deaths: Recipient<Died>,
    pub(crate) additions: Recipient<AddConsumer>,
    pub(crate) id: ChildId,
    pub(crate) role: Role,
}

impl SupervisorLink {
    pub(crate) fn add_consumer(&self, number: usize) {
        self.additions.do_send(AddConsumer(self.id, number));
    }
}

impl Drop for SupervisorLink {
    fn drop(&mut self) {
        self.deaths.do_send(Died(self.id, self.role));
    }
}
