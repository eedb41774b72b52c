//! The thread that writes pending copies behind, and adopts those of instances that have ended.

mod adoption;
mod scrub;
mod suspect;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use callboard_actors::{Change, Control, CopyStore};
use callboard_core::transport::{Concern, Intake};
use tokio::sync::oneshot;

use self::{
    adoption::{HalfAdopted, Until},
    scrub::Scrub,
};
use super::{
    KnownBroker, StateFolder,
    file::CopyFile,
    letter,
    orphan::{Label, Orphan},
};
use crate::broker::Identity;

/// How long changes gather before they are written. A killed process loses this much, plus a write.
const GATHER: Duration = Duration::from_millis(40);
/// How often the folder is searched, and a failed write tried again. In a rolling deploy the old
/// instance ends after the new one has started.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// How many damaged files health names.
const NAMED: usize = 3;

enum Request {
    Record(usize, Vec<Change>),
    Flush(oneshot::Sender<()>),
    Close(oneshot::Sender<Result<(), String>>),
}

/// The writer before it starts.
pub(crate) struct CopyWriter {
    writer: Writer,
    lanes: Vec<(Arc<str>, Arc<KnownBroker>)>,
    requests: mpsc::Sender<Request>,
    hurry: mpsc::SyncSender<()>,
}

struct LaneStore {
    lane: usize,
    requests: mpsc::Sender<Request>,
    hurry: mpsc::SyncSender<()>,
}

impl CopyStore for LaneStore {
    fn record(&self, changes: Vec<Change>) {
        let _ = self.requests.send(Request::Record(self.lane, changes));
    }

    fn flush(&self, done: oneshot::Sender<()>) {
        let _ = self.requests.send(Request::Flush(done));
        let _ = self.hurry.try_send(());
    }
}

impl CopyWriter {
    pub(crate) fn new(identity: &Identity) -> Self {
        let ((requests, inbox), (hurry, hurried)) = (mpsc::channel(), mpsc::sync_channel(1));
        let writer = Writer {
            folder: identity.state.clone(),
            app: identity.app.clone(),
            instance: identity.instance.clone(),
            lanes: Vec::new(),
            inbox,
            hurried,
            file: None,
            flushes: Vec::new(),
            closing: None,
            passed_over: HashMap::new(),
            half_adopted: Vec::new(),
            scrub: Scrub::default(),
            write_fault: None,
            compaction_fault: None,
            damage: BTreeMap::new(),
            reported: None,
        };
        Self {
            writer,
            lanes: Vec::new(),
            requests,
            hurry,
        }
    }

    pub(crate) fn lane(&mut self, name: &Arc<str>, broker: Arc<KnownBroker>) -> Arc<dyn CopyStore> {
        self.lanes.push((name.clone(), broker));
        Arc::new(LaneStore {
            lane: self.lanes.len() - 1,
            requests: self.requests.clone(),
            hurry: self.hurry.clone(),
        })
    }

    /// A future that writes what is left and closes the file.
    pub(crate) fn closer(&self) -> impl Future<Output = Result<(), String>> + use<> {
        let requests = (!self.lanes.is_empty()).then(|| self.requests.clone());
        async move {
            let Some(requests) = requests else {
                return Ok(());
            };
            let (answer, answered) = oneshot::channel();
            let _ = requests.send(Request::Close(answer));
            answered
                .await
                .unwrap_or_else(|_| Err("the state folder's writer is gone".to_owned()))
        }
    }

    pub(crate) fn start(self, control: &Control) {
        let lanes = self.lanes.into_iter().filter_map(|(name, broker)| {
            Some(Lane {
                intake: control.intake(&name)?,
                name,
                broker,
                changes: Vec::new(),
            })
        });
        let mut writer = self.writer;
        writer.lanes = lanes.collect();
        let intakes: Vec<_> = writer.lanes.iter().map(|it| it.intake.clone()).collect();
        if intakes.is_empty() {
            return;
        }
        if let Err(error) = thread::Builder::new()
            .name("callboard-state".into())
            .spawn(|| writer.run())
        {
            let cause = format!("pending retries are in memory only: {error}");
            intakes
                .iter()
                .for_each(|intake| intake.report(Concern::StateFolder, Some(cause.clone())));
        }
    }
}

/// One subscription.
struct Lane {
    intake: Arc<dyn Intake>,
    name: Arc<str>,
    broker: Arc<KnownBroker>,
    /// What is not yet on disk.
    changes: Vec<Change>,
}

struct Writer {
    folder: StateFolder,
    app: String,
    instance: String,
    lanes: Vec<Lane>,
    inbox: mpsc::Receiver<Request>,
    /// Ends the gathering early. Waiting on `inbox` would wake the thread for each change.
    hurried: mpsc::Receiver<()>,
    file: Option<CopyFile>,
    flushes: Vec<oneshot::Sender<()>>,
    closing: Option<oneshot::Sender<Result<(), String>>>,
    passed_over: HashMap<PathBuf, Until>,
    half_adopted: Vec<HalfAdopted>,
    scrub: Scrub,
    write_fault: Option<String>,
    compaction_fault: Option<String>,
    /// What is wrong with each file, until it is gone.
    damage: BTreeMap<PathBuf, String>,
    reported: Option<String>,
}

impl Writer {
    fn run(mut self) {
        let mut next_search = Instant::now();
        while self.closing.is_none() {
            let is_search_due = Instant::now() >= next_search;
            if is_search_due {
                self.save();
                self.search();
                self.check_files();
                next_search = Instant::now() + SEARCH_INTERVAL;
            }
            let is_compacting =
                (is_search_due || self.compaction_fault.is_none()) && self.compact();
            self.report();
            let wait = match is_compacting {
                true => Duration::ZERO,
                false => next_search.saturating_duration_since(Instant::now()),
            };
            if let Ok(request) = self.inbox.recv_timeout(wait) {
                self.take(request);
                if self.closing.is_none() {
                    let _ = self.hurried.recv_timeout(GATHER);
                }
                self.take_all();
                if self.write_fault.is_none() {
                    self.save();
                }
                self.flushes.clear();
            }
        }
        let result = self.close();
        if let Some(closing) = self.closing.take() {
            // Every lock goes before the next instance can start.
            drop(self);
            let _ = closing.send(result);
        }
    }

    fn close(&mut self) -> Result<(), String> {
        self.save();
        self.finish_adopting();
        let is_deleted = |writer: &Self| writer.file.as_ref().is_some_and(CopyFile::is_deleted);
        while is_deleted(self) && self.compact() {}
        self.report();
        let changes = self.lanes.iter().flat_map(|lane| &lane.changes);
        let mut lost = changes
            .filter(|it| matches!(it, Change::Add { .. }))
            .count();
        if let Some(mut file) = self.file.take() {
            if file.is_deleted() {
                lost += file.lanes().iter().map(|(.., count)| count).sum::<usize>();
            }
            if let Err(error) = file.sign_off().and(Box::new(file).close()) {
                tracing::warn!("{}", self.folder.explain(error));
            }
        }
        match self.write_fault.as_ref().or(self.compaction_fault.as_ref()) {
            Some(fault) if lost > 0 => Err(format!("{lost} pending retries are lost: {fault}")),
            _ => Ok(()),
        }
    }

    fn take_all(&mut self) {
        while let Ok(request) = self.inbox.try_recv() {
            self.take(request);
        }
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Record(lane, changes) => self.lanes[lane].changes.extend(changes),
            Request::Flush(done) => self.flushes.push(done),
            Request::Close(answer) => self.closing = Some(answer),
        }
    }

    fn save(&mut self) {
        (self.lanes.iter_mut()).for_each(|lane| net(&mut lane.changes));
        self.write_fault = self.write().err().map(|error| self.folder.explain(error));
        if self.write_fault.is_some() {
            return self.flushes.clear();
        }
        (self.lanes.iter_mut()).for_each(|lane| lane.changes = Vec::new());
        let is_on_disk = !self.file.as_ref().is_some_and(CopyFile::is_deleted);
        for done in self.flushes.drain(..).filter(|_| is_on_disk) {
            let _ = done.send(());
        }
    }

    fn write(&mut self) -> std::io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None if self.lanes.iter().all(|lane| lane.changes.is_empty()) => return Ok(()),
            None => (self.file).insert(CopyFile::create(&self.folder, &self.instance)?),
        };
        let lanes = (0..).zip(&self.lanes).map(|(number, lane)| {
            let label = Label {
                app: self.app.clone(),
                subscription: lane.name.to_string(),
                broker: lane.broker.origin(),
            };
            (number, label, &*lane.changes)
        });
        file.write(&Vec::from_iter(lanes))
    }

    /// See [`CopyFile::compact`].
    fn compact(&mut self) -> bool {
        let step = self.file.as_mut().map_or(Ok(false), CopyFile::compact);
        self.compaction_fault = step.as_ref().err().map(|it| self.folder.explain(it));
        step.unwrap_or(false)
    }

    fn check_files(&mut self) {
        self.damage.retain(|path, _| path.exists());
        for (path, is_whole) in self.scrub.step(&self.folder) {
            match is_whole {
                true => _ = self.damage.remove(&path),
                false => self.note_damage(&path, letter::UNREADABLE),
            }
        }
    }

    fn note_damage(&mut self, path: &Path, fate: &str) {
        let cause = format!("{} {fate}", path.display());
        self.damage.insert(path.to_owned(), cause);
    }

    fn report(&mut self) {
        let write = self.write_fault.iter();
        let write = write.map(|fault| format!("pending retries are in memory only: {fault}"));
        let compaction = self.compaction_fault.iter();
        let compaction = compaction.map(|it| format!("pending retries cannot be rewritten: {it}"));
        let more = self.damage.len().saturating_sub(NAMED);
        let causes = (write.chain(compaction))
            .chain(self.damage.values().take(NAMED).cloned())
            .chain((more > 0).then(|| format!("{more} more files cannot be read")));
        let cause = Some(Vec::from_iter(causes).join("; ")).filter(|it| !it.is_empty());
        if self.reported != cause {
            for lane in &self.lanes {
                lane.intake.report(Concern::StateFolder, cause.clone());
            }
            self.reported = cause;
        }
    }
}

/// Drops each copy that came and went between two writes, which so never touches the disk.
fn net(changes: &mut Vec<Change>) {
    // Numbers only rise, so a removal of the first that was added or a later one has its twin here.
    let Some(first) = changes.iter().find_map(|change| match change {
        Change::Add { id, .. } => Some(*id),
        Change::Remove { .. } => None,
    }) else {
        return;
    };
    let gone = changes.iter().filter_map(|change| match change {
        Change::Remove { id, .. } if *id >= first => Some(*id),
        _ => None,
    });
    let gone: HashSet<_> = gone.collect();
    changes.retain(|(Change::Add { id, .. } | Change::Remove { id, .. })| !gone.contains(id));
}
