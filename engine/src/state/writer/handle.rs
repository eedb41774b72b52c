//! The engine's end of the writer, whose thread lives while any subscription saves copies.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    sync::{Arc, mpsc},
    thread,
};

use callboard_actors::{Change, CopyStore, StopError};
use callboard_core::broker::{AppInstance, Concern, Intake, KnownBroker};
use tokio::sync::oneshot;

use super::{Answer, Request, Section, Writer};
use crate::state::StateFolder;

/// A subscription's number is used again after it has left. The ids of its copies must not be.
const IDS_EACH: u64 = 1 << 40;

pub(crate) struct CopyWriter {
    folder: StateFolder,
    app: String,
    instance: String,
    running: RefCell<Option<Running>>,
    writers_made: Cell<u64>,
}

struct Running {
    channel: Channel,
    /// Until its thread starts.
    writer: Option<Writer>,
    numbers: BTreeSet<u16>,
    left: u64,
}

#[derive(Clone)]
struct Channel {
    requests: mpsc::Sender<Request>,
    hurry: mpsc::SyncSender<()>,
}

/// A subscription's number in the writer's file.
pub(crate) struct SectionNumber(u16);

impl CopyWriter {
    pub(crate) fn new(folder: StateFolder, instance: &AppInstance) -> Self {
        Self {
            folder,
            app: instance.app.clone(),
            instance: instance.id.clone(),
            running: RefCell::default(),
            writers_made: Cell::new(0),
        }
    }

    /// Where a subscription saves its copies, and what [releases](Self::release) that.
    pub(crate) fn store(
        &self,
        name: &Arc<str>,
        broker: Option<Arc<dyn KnownBroker>>,
    ) -> (Arc<dyn CopyStore>, Option<SectionNumber>) {
        let Some(broker) = broker else {
            return (Arc::new(LeftToBroker), None);
        };
        let mut running = self.running.borrow_mut();
        let running = running.get_or_insert_with(|| self.new_writer());
        let next = running
            .numbers
            .last()
            .map_or(Some(0), |last| last.checked_add(1));
        let number = next.or_else(|| (0..u16::MAX).find(|it| !running.numbers.contains(it)));
        let number = number.expect("an app has fewer than 65,536 Core subscriptions");
        running.numbers.insert(number);
        let store = InFolder {
            number,
            first_id: running.left.wrapping_mul(IDS_EACH),
            name: name.clone(),
            broker,
            channel: running.channel.clone(),
        };
        (Arc::new(store), Some(SectionNumber(number)))
    }

    fn new_writer(&self) -> Running {
        let ((requests, inbox), (hurry, hurried)) = (mpsc::channel(), mpsc::sync_channel(1));
        let name = match self.writers_made.replace(self.writers_made.get() + 1) {
            0 => self.instance.clone(),
            count => format!("{}-{count}", self.instance),
        };
        Running {
            channel: Channel { requests, hurry },
            writer: Some(Writer::new(
                self.folder.clone(),
                self.app.clone(),
                name,
                inbox,
                hurried,
            )),
            numbers: BTreeSet::new(),
            left: 0,
        }
    }

    /// Call it once the stores are attached, so that its first search knows whose copies are whose.
    pub(crate) fn start(&self) {
        let Some(mut writer) = self
            .running
            .borrow_mut()
            .as_mut()
            .and_then(|it| it.writer.take())
        else {
            return;
        };
        writer.take_all();
        let intakes: Vec<_> = writer
            .sections
            .values()
            .map(|it| it.intake.clone())
            .collect();
        let thread = thread::Builder::new().name("callboard-state".into());
        if let Err(error) = thread.spawn(|| writer.run()) {
            let cause = format!("pending retries are in memory only: {error}");
            (intakes.iter()).for_each(|it| it.report(Concern::StateFolder, Some(cause.clone())));
        }
    }

    /// Leaves the copies of a subscription that has stopped for whoever mounts it next.
    pub(crate) async fn release(
        &self,
        SectionNumber(number): SectionNumber,
    ) -> Result<(), StopError> {
        let channel = self.running.borrow().as_ref().map(|it| it.channel.clone());
        let Some(channel) = channel else {
            return Ok(());
        };
        let left = channel.ask(|answer| Request::Leave(number, answer)).await;
        let is_last = self.running.borrow_mut().as_mut().is_some_and(|running| {
            running.left += 1;
            // Copies that could not be moved are still under this number, which no other may get.
            if left.is_ok() {
                running.numbers.remove(&number);
            }
            running.numbers.is_empty()
        });
        if is_last {
            left.and(self.close().await)
        } else {
            left
        }
    }

    /// Writes what is left, and closes the file.
    pub(crate) async fn close(&self) -> Result<(), StopError> {
        match self.running.take().filter(|it| it.writer.is_none()) {
            Some(running) => running.channel.ask(Request::Close).await,
            None => Ok(()),
        }
    }
}

impl Channel {
    fn send_now(&self, request: Request) {
        let _ = self.requests.send(request);
        let _ = self.hurry.try_send(());
    }

    async fn ask(&self, request: impl FnOnce(Answer) -> Request) -> Result<(), StopError> {
        let (answer, answered) = oneshot::channel();
        self.send_now(request(answer));
        let gone = |_| Err(StopError("the state folder's writer is gone".to_owned()));
        answered.await.unwrap_or_else(gone)
    }
}

struct InFolder {
    number: u16,
    first_id: u64,
    name: Arc<str>,
    broker: Arc<dyn KnownBroker>,
    channel: Channel,
}

impl CopyStore for InFolder {
    fn attach(&self, intake: Arc<dyn Intake>) {
        let section = Section {
            intake,
            name: self.name.clone(),
            broker: self.broker.clone(),
            changes: Vec::new(),
        };
        let _ = self
            .channel
            .requests
            .send(Request::Join(self.number, section));
    }

    fn record(&self, mut changes: Vec<Change>) {
        for Change::Add { id, .. } | Change::Remove { id, .. } in &mut changes {
            *id += self.first_id;
        }
        let _ = self
            .channel
            .requests
            .send(Request::Record(self.number, changes));
    }

    fn flush(&self, done: oneshot::Sender<()>) {
        self.channel.send_now(Request::Flush(done));
    }
}

/// For a broker that takes the copies of a subscription as that stops.
struct LeftToBroker;

impl CopyStore for LeftToBroker {
    fn record(&self, _: Vec<Change>) {}

    fn flush(&self, done: oneshot::Sender<()>) {
        let _ = done.send(());
    }
}
