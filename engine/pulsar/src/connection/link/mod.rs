//! One connection to a broker: keep-alive, and matching answers to requests.

mod attachment;
mod task;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::BytesMut;
use callboard_core::broker::Concern;
use foldhash::HashMap;
use parking_lot::Mutex;
use pulsar::proto::BaseCommand;
use tokio::{
    sync::{Notify, mpsc, oneshot},
    task::AbortHandle,
    time::timeout,
};

pub(crate) use self::attachment::{Attachment, Role};
use super::{
    dial::{Dialer, Route},
    schemas::TopicSchemas,
    socket::greet,
};
use crate::protocol::{
    entry::EntryId,
    fault::Fault,
    frame::{self, Arrival},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a link puts the entries of each read. It reads no more while this is full, which is what
/// bounds memory. An empty list means that a consumer or the link itself has ended.
pub(crate) type Arrivals = mpsc::Sender<Vec<Incoming>>;
pub(crate) type Answer = Result<Box<BaseCommand>, Fault>;
/// An entry's sequence id, and where the broker has stored it.
pub(crate) type SendResult = (u64, Result<EntryId, Fault>);

/// What a broker sends to consumers, in its order.
pub(crate) enum Incoming {
    Entry(Arrival),
    /// Whether this Failover consumer is the active one. If not, it has lost the entries that came before.
    Active(u64, bool),
}

/// Dropping it closes the connection.
pub(crate) struct Link {
    shared: Arc<Shared>,
    task: AbortHandle,
    pub(crate) route: Route,
    pub(crate) max_message_bytes: usize,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_output: Notify,
}

#[derive(Default)]
struct State {
    output: Vec<u8>,
    requests: HashMap<u64, Request>,
    /// The consumers and producers that neither side has closed.
    attached: HashMap<u64, Attached>,
    /// Whether the broker may stop reading it, to hold producers back.
    may_be_throttled: bool,
    /// The link's age in seconds.
    clock: u64,
    /// Since when a read has been waiting.
    silent_since: Option<u64>,
    end: Option<Fault>,
}

struct Request {
    answer: oneshot::Sender<Answer>,
    asked_at: u64,
}

#[derive(Default)]
struct Attached {
    /// For a consumer's entries.
    schemas: Option<Arc<TopicSchemas>>,
    /// Of a producer's.
    results: Option<mpsc::UnboundedSender<SendResult>>,
}

/// A number that no other request, consumer or producer of this process has.
pub(crate) fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Link {
    pub(crate) async fn connect(
        dialer: Arc<Dialer>,
        route: Route,
        arrivals: Option<Arrivals>,
    ) -> Result<Self, Fault> {
        let mut input = BytesMut::new();
        let (socket, connected) = timeout(CONNECT_TIMEOUT, greet(&dialer, &route, &mut input))
            .await
            .unwrap_or_else(|_| Err(Fault::connection("it did not answer")))
            .map_err(|fault| fault.during(format_args!("reach {}", route.host)))?;
        let shared = Arc::<Shared>::default();
        let (running, host) = (shared.clone(), route.host.clone());
        let task = tokio::spawn(async move {
            let (reader, writer) = tokio::io::split(socket);
            let Err(mut fault) = tokio::select! {
                biased;
                end = running.write(writer) => end,
                end = running.read(reader, input, &dialer, arrivals.as_ref()) => end,
                end = running.watch() => end,
            };
            fault.text = format!("the connection to {host} is lost: {}", fault.text);
            running.end(fault);
            if let Some(arrivals) = arrivals {
                let _ = arrivals.try_send(Vec::new());
            }
        });
        let limit = connected.max_message_size.and_then(|it| it.try_into().ok());
        Ok(Self {
            shared,
            task: task.abort_handle(),
            route,
            max_message_bytes: limit.filter(|limit| *limit > 0).unwrap_or(5 << 20),
        })
    }

    /// Has it bear the silence of a broker that throttles it.
    pub(super) fn expect_throttling(&self) {
        self.shared.state.lock().may_be_throttled = true;
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.shared.state.lock().end.is_none()
    }

    pub(crate) fn send(&self, command: &BaseCommand) {
        self.shared.send(command);
    }

    /// Sends the command that `make` makes of a request id. The future only waits for the answer.
    pub(crate) fn request<C: prost::Message, F: FnOnce(u64) -> C>(
        &self,
        make: F,
    ) -> impl Future<Output = Answer> + use<C, F> {
        let (id, (answer, answered)) = (new_id(), oneshot::channel());
        self.shared.ask(id, answer, &make(id));
        async { answered.await.unwrap_or_else(|_| Err(abandoned())) }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// What is said of an answer that will never come, since the connection was dropped.
pub(crate) fn abandoned() -> Fault {
    Fault::connection("the connection was closed")
}

impl State {
    fn end_of(&self, attachment: u64) -> Option<Fault> {
        let closed = || (!self.attached.contains_key(&attachment)).then(closed_by_broker);
        self.end.clone().or_else(closed)
    }

    fn fail(&mut self, fault: impl Fn() -> Fault, is_affected: impl Fn(&Request) -> bool) {
        for (_, request) in self.requests.extract_if(|_, request| is_affected(request)) {
            let _ = request.answer.send(Err(fault()));
        }
    }
}

fn closed_by_broker() -> Fault {
    Fault::new(
        Concern::Subscription,
        "the broker let go of it, as when a topic is moved or deleted, or a subscription is",
    )
}

impl Shared {
    fn send(&self, command: &BaseCommand) {
        frame::put(&mut self.state.lock().output, command);
        self.has_output.notify_one();
    }

    fn ask(&self, id: u64, answer: oneshot::Sender<Answer>, command: &impl prost::Message) {
        let mut state = self.state.lock();
        if let Some(fault) = &state.end {
            let _ = answer.send(Err(fault.clone()));
            return;
        }
        let asked_at = state.clock;
        state.requests.insert(id, Request { answer, asked_at });
        frame::put(&mut state.output, command);
        self.has_output.notify_one();
    }

    fn end(&self, fault: Fault) {
        let mut state = self.state.lock();
        state.fail(|| fault.clone(), |_| true);
        state.attached.clear();
        state.output = Vec::new();
        state.end = Some(fault);
    }
}
