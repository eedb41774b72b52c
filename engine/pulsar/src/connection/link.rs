//! One connection to a broker: keep-alive, and matching answers to requests.

use std::{
    convert::Infallible,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::BytesMut;
use callboard_core::broker::Concern;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use pulsar::proto::{self, BaseCommand, MessageMetadata, base_command::Type};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Notify, mpsc, oneshot},
    task::AbortHandle,
    time::{sleep, timeout},
};

use super::{
    dial::{Dialer, Route},
    socket::{BUFFER, fresh_credentials, greet, read, write},
};
use crate::protocol::{
    fault::Fault,
    frame,
    frame::{Arrival, Frame, answer_in, command},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// These three are in seconds.
const PING_INTERVAL: u64 = 5;
const MAX_SILENCE: u64 = 15;
const MAX_ANSWER_TIME: u64 = 30;

/// Where a link puts the entries of each read. It reads no more while this is full, which is what
/// bounds memory. An empty list means that a consumer or the link itself has ended.
pub(crate) type Arrivals = mpsc::Sender<Vec<Incoming>>;
pub(crate) type Answer = Result<Box<BaseCommand>, Fault>;

/// What a broker sends to consumers, in its order.
pub(crate) enum Incoming {
    Entry(Arrival),
    /// This Failover consumer is not the active one, and has lost the entries that came before.
    StandBy(u64),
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
    attached: HashSet<u64>,
    /// The link's age in seconds.
    clock: u64,
    /// Since when a read has been waiting.
    silent_since: Option<u64>,
    end: Option<Fault>,
}

struct Request {
    answer: oneshot::Sender<Answer>,
    asked_at: u64,
    producer: Option<u64>,
}

/// A number that no other request, consumer, producer or sent message of this process has.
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
        self.shared.ask(id, None, answer, &make(id), None);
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

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Consumer,
    Producer,
}

/// A consumer or a producer on a link. Dropping it closes it.
pub(crate) struct Attachment {
    pub(crate) link: Arc<Link>,
    pub(crate) id: u64,
    role: Role,
}

impl Attachment {
    /// Make it before the broker is asked, so that one that answers too late is closed as well.
    pub(crate) fn new(link: Arc<Link>, role: Role) -> Self {
        let id = new_id();
        link.shared.state.lock().attached.insert(id);
        Self { link, id, role }
    }

    /// Why it has ended, if it has.
    pub(crate) fn end(&self) -> Option<Fault> {
        self.link.shared.state.lock().end_of(self.id)
    }

    /// Whether no receipt is awaited.
    pub(crate) fn is_idle(&self) -> bool {
        let state = self.link.shared.state.lock();
        (state.requests.values()).all(|request| request.producer != Some(self.id))
    }

    /// Numbers an entry, and sends it.
    pub(crate) fn publish(
        &self,
        metadata: &mut MessageMetadata,
        payload: &[u8],
        receipt: oneshot::Sender<Answer>,
    ) {
        metadata.sequence_id = new_id();
        let command = command!(Send, send: proto::CommandSend {
            producer_id: self.id,
            sequence_id: metadata.sequence_id,
            is_chunk: metadata.chunk_id.map(|_| true),
            ..Default::default()
        });
        let (id, entry) = (metadata.sequence_id, Some((&*metadata, payload)));
        (self.link.shared).ask(id, Some(self.id), receipt, &command, entry);
    }

    /// Closes it. The broker answers once it has acted on everything that was sent before.
    pub(crate) fn close(&self) -> Option<impl Future<Output = Answer> + use<>> {
        let (id, role) = (self.id, self.role);
        let was_attached = self.link.shared.state.lock().attached.remove(&id);
        let close = move |request_id| match role {
            Role::Consumer => command!(CloseConsumer, close_consumer: proto::CommandCloseConsumer {
                consumer_id: id,
                request_id,
            }),
            Role::Producer => command!(CloseProducer, close_producer: proto::CommandCloseProducer {
                producer_id: id,
                request_id,
            }),
        };
        was_attached.then(|| self.link.request(close))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.close();
    }
}

impl State {
    fn end_of(&self, attachment: u64) -> Option<Fault> {
        let closed = || (!self.attached.contains(&attachment)).then(closed_by_broker);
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
        frame::put(&mut self.state.lock().output, command, None);
        self.has_output.notify_one();
    }

    fn ask(
        &self,
        id: u64,
        producer: Option<u64>,
        answer: oneshot::Sender<Answer>,
        command: &impl prost::Message,
        entry: Option<(&MessageMetadata, &[u8])>,
    ) {
        let mut state = self.state.lock();
        if let Some(fault) = producer.map_or_else(|| state.end.clone(), |id| state.end_of(id)) {
            let _ = answer.send(Err(fault));
            return;
        }
        let request = Request {
            answer,
            asked_at: state.clock,
            producer,
        };
        state.requests.insert(id, request);
        frame::put(&mut state.output, command, entry);
        self.has_output.notify_one();
    }

    fn end(&self, fault: Fault) {
        let mut state = self.state.lock();
        state.fail(|| fault.clone(), |_| true);
        state.output = Vec::new();
        state.end = Some(fault);
    }

    async fn write(&self, mut socket: impl AsyncWrite + Unpin) -> Result<Infallible, Fault> {
        let mut output = Vec::new();
        loop {
            self.has_output.notified().await;
            mem::swap(&mut self.state.lock().output, &mut output);
            write(&mut socket, &output).await?;
            output.clear();
            output.shrink_to(BUFFER);
        }
    }

    async fn read(
        &self,
        mut socket: impl AsyncRead + Unpin,
        mut input: BytesMut,
        dialer: &Dialer,
        arrivals: Option<&Arrivals>,
    ) -> Result<Infallible, Fault> {
        loop {
            let (mut entries, mut has_news) = (Vec::new(), false);
            while let Some(frame) = frame::take(&mut input).map_err(Fault::connection)? {
                match frame {
                    Frame::Entry(entry) => entries.push(Incoming::Entry(entry)),
                    Frame::Command(command) if command.auth_challenge.is_some() => {
                        self.send(&fresh_credentials(dialer).await?);
                    }
                    Frame::Command(command) => match &command.active_consumer_change {
                        Some(change) if !change.is_active() => {
                            entries.push(Incoming::StandBy(change.consumer_id))
                        }
                        _ => has_news |= self.hear(command)?,
                    },
                }
            }
            if let Some(arrivals) = arrivals {
                if !entries.is_empty() {
                    let _ = arrivals.send(entries).await;
                }
                if has_news {
                    let _ = arrivals.try_send(Vec::new());
                }
            }
            self.listen(true);
            read(&mut socket, &mut input).await?;
            self.listen(false);
        }
    }

    fn listen(&self, is_listening: bool) {
        let mut state = self.state.lock();
        state.silent_since = is_listening.then_some(state.clock);
    }

    /// Acts on a command, and says whether it closed an attachment.
    fn hear(&self, command: Box<BaseCommand>) -> Result<bool, Fault> {
        if command.r#type() == Type::Ping {
            self.send(&command!(Pong, pong: proto::CommandPong {}));
            return Ok(false);
        }
        let mut state = self.state.lock();
        let consumer = command.close_consumer.map(|it| it.consumer_id);
        if let Some(id) = consumer.or(command.close_producer.map(|it| it.producer_id)) {
            state.attached.remove(&id);
            state.fail(closed_by_broker, |request| request.producer == Some(id));
            return Ok(true);
        }
        let Some((id, refusal)) = answer_in(&command) else {
            return Ok(false);
        };
        match (state.requests.remove(&id), refusal) {
            (Some(request), refusal) => _ = request.answer.send(refusal.map_or(Ok(command), Err)),
            // It is about the connection itself: the refreshed credentials were refused.
            (None, Some(fault)) if id == u64::MAX => return Err(fault),
            (None, _) => {}
        }
        Ok(false)
    }

    /// Counts its own seconds, so that a process that was suspended does not blame the broker.
    async fn watch(&self) -> Result<Infallible, Fault> {
        loop {
            sleep(Duration::from_secs(1)).await;
            let mut state = self.state.lock();
            state.clock += 1;
            let now = state.clock;
            if (state.silent_since).is_some_and(|since| now - since >= MAX_SILENCE) {
                return Err(Fault::connection(format!("silent for {MAX_SILENCE} s")));
            }
            state.fail(
                || Fault::connection(format!("no answer came in {MAX_ANSWER_TIME} s")),
                |request| now - request.asked_at >= MAX_ANSWER_TIME,
            );
            drop(state);
            // Also while reading is held up and the broker's pings go unseen: it takes any command
            // as a sign of life.
            if now.is_multiple_of(PING_INTERVAL) {
                self.send(&command!(Ping, ping: proto::CommandPing {}));
            }
        }
    }
}
