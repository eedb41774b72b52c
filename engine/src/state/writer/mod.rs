//! The thread that writes pending copies behind, and adopts those of instances that have ended.

use std::{
    collections::{HashMap, HashSet},
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant, SystemTime},
};

use callboard_actors::{Change, Control, CopyStore};
use callboard_core::{
    Packed,
    transport::{Concern, Intake},
};
use tokio::sync::oneshot;

use super::{
    StateFolder,
    file::{self, CopyFile, EXTENSION},
};
use crate::broker::Identity;

/// How long changes gather before they are written. A killed process loses this much, plus a write.
const GATHER: Duration = Duration::from_millis(40);
/// How often the folder is searched, and a failed write tried again. In a rolling deploy the old
/// instance ends after the new one has started.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

enum Request {
    Record(usize, Vec<Change>),
    Close(oneshot::Sender<Result<(), String>>),
}

/// The writer before it starts.
pub(crate) struct CopyWriter {
    folder: StateFolder,
    app: String,
    instance: String,
    /// Each subscription's name, and its table's.
    lanes: Vec<(Arc<str>, String)>,
    requests: mpsc::Sender<Request>,
    inbox: mpsc::Receiver<Request>,
}

struct LaneStore(usize, mpsc::Sender<Request>);

impl CopyStore for LaneStore {
    fn record(&self, changes: Vec<Change>) {
        let _ = self.1.send(Request::Record(self.0, changes));
    }
}

impl CopyWriter {
    pub(crate) fn new(identity: &Identity) -> Self {
        let (requests, inbox) = mpsc::channel();
        let (app, instance) = (identity.app.clone(), identity.instance.clone());
        Self {
            folder: identity.state.clone(),
            app,
            instance,
            lanes: Vec::new(),
            requests,
            inbox,
        }
    }

    pub(crate) fn lane(&mut self, subscription: &Arc<str>, address: &str) -> Arc<dyn CopyStore> {
        self.lanes.push((
            subscription.clone(),
            format!("{}\n{address}\n{subscription}", self.app),
        ));
        Arc::new(LaneStore(self.lanes.len() - 1, self.requests.clone()))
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
        let lanes = self.lanes.into_iter();
        let lanes = lanes.filter_map(|(name, table)| {
            Some(Lane {
                intake: control.intake(&name)?,
                table,
                changes: Vec::new(),
            })
        });
        let lanes: Vec<_> = lanes.collect();
        let intakes: Vec<_> = lanes.iter().map(|lane| lane.intake.clone()).collect();
        if lanes.is_empty() {
            return;
        }
        let writer = Writer::new(self.folder, self.instance, lanes, self.inbox);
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

struct Lane {
    intake: Arc<dyn Intake>,
    table: String,
    /// What is not yet on disk.
    changes: Vec<Change>,
}

struct Writer {
    folder: StateFolder,
    instance: String,
    lanes: Vec<Lane>,
    inbox: mpsc::Receiver<Request>,
    file: Option<CopyFile>,
    closing: Option<oneshot::Sender<Result<(), String>>>,
    /// Files that hold nothing more for this instance, or nothing until that lane has room.
    passed_over: HashMap<PathBuf, Option<usize>>,
    /// Copies that this instance has taken and cannot save yet. Their file stays locked meanwhile.
    half_adopted: Option<(CopyFile, usize, Vec<Change>)>,
    write_fault: Option<String>,
    read_fault: Option<(PathBuf, String)>,
}

impl Writer {
    fn new(
        folder: StateFolder,
        instance: String,
        lanes: Vec<Lane>,
        inbox: mpsc::Receiver<Request>,
    ) -> Self {
        Self {
            folder,
            instance,
            lanes,
            inbox,
            file: None,
            closing: None,
            passed_over: HashMap::new(),
            half_adopted: None,
            write_fault: None,
            read_fault: None,
        }
    }

    fn run(mut self) {
        let mut next_search = Instant::now();
        while self.closing.is_none() {
            if Instant::now() >= next_search {
                self.save();
                self.search();
                next_search = Instant::now() + SEARCH_INTERVAL;
            }
            if let Ok(request) = self
                .inbox
                .recv_timeout(next_search.saturating_duration_since(Instant::now()))
            {
                self.take(request);
                if self.closing.is_none() {
                    thread::sleep(GATHER);
                }
                self.take_all();
                if self.write_fault.is_none() {
                    self.save();
                }
            }
        }
        self.save();
        self.finish_adopting();
        let unsaved = self
            .lanes
            .iter()
            .flat_map(|lane| &lane.changes)
            .filter(|change| matches!(change, Change::Add { .. }))
            .count();
        if let Some(Err(error)) = self.file.take().map(CopyFile::close) {
            tracing::warn!("{}", self.folder.explain(error));
        }
        let fault = self.write_fault.filter(|_| unsaved > 0);
        let result = fault.map_or(Ok(()), |fault| {
            Err(format!("{unsaved} pending retries are lost: {fault}"))
        });
        if let Some(closing) = self.closing {
            let _ = closing.send(result);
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
            Request::Close(answer) => self.closing = Some(answer),
        }
    }

    fn save(&mut self) {
        (self.lanes.iter_mut()).for_each(|lane| net(&mut lane.changes));
        if self.lanes.iter().all(|lane| lane.changes.is_empty()) {
            if self.write_fault.take().is_some() {
                self.report();
            }
            return;
        }
        let written = survive(|| {
            let file = self
                .file
                .take()
                .map_or_else(|| CopyFile::own(&self.folder, &self.instance), Ok)?;
            let lanes = self.lanes.iter().map(|lane| (&*lane.table, &*lane.changes));
            self.file = Some(file.write(lanes)?);
            self.lanes
                .iter_mut()
                .for_each(|lane| lane.changes = Vec::new());
            Ok(())
        });
        if written.is_err() {
            // While it is closed, another instance would take it for an orphan.
            let _ = survive(|| {
                self.file = Some(CopyFile::own(&self.folder, &self.instance)?);
                Ok(())
            });
        }
        let fault = written.err().map(|error| self.folder.explain(error));
        if std::mem::replace(&mut self.write_fault, fault) != self.write_fault {
            self.report();
        }
    }

    fn report(&self) {
        let write = self
            .write_fault
            .as_ref()
            .map(|fault| format!("pending retries are in memory only: {fault}"));
        let read = self.read_fault.as_ref().map(|(path, fault)| {
            format!(
                "the saved retries in {} cannot be read, and are left there: {fault}",
                path.display()
            )
        });
        let cause = write.or(read);
        self.lanes
            .iter()
            .for_each(|lane| lane.intake.report(Concern::StateFolder, cause.clone()));
    }

    fn search(&mut self) {
        if self
            .read_fault
            .take_if(|(path, _)| !path.exists())
            .is_some()
        {
            self.report();
        }
        if self.write_fault.is_some() {
            return;
        }
        self.finish_adopting();
        let has_room = |lane: usize| self.lanes[lane].intake.adopt(Vec::new());
        (self.passed_over).retain(|_, lane| !lane.is_some_and(has_room));
        let entries = self
            .folder
            .path()
            .and_then(fs::read_dir)
            .into_iter()
            .flatten()
            .flatten();
        for path in entries.map(|entry| entry.path()) {
            let is_own = path.file_stem().is_some_and(|stem| *stem == *self.instance);
            if is_own
                || self.write_fault.is_some()
                || path.extension().is_none_or(|it| it != EXTENSION)
                || self.passed_over.contains_key(&path)
            {
                continue;
            }
            if let Err(fault) = survive(|| self.adopt(&path)) {
                self.passed_over.insert(path.clone(), None);
                self.read_fault = Some((path, fault.to_string()));
                self.report();
            }
        }
    }

    fn adopt(&mut self, path: &Path) -> file::Result<()> {
        let Some(mut file) = CopyFile::open(path)? else {
            return Ok(());
        };
        let mut strangers = Vec::new();
        for (table, count) in file.lanes() {
            let Some(lane) = self.lanes.iter().position(|lane| lane.table == table) else {
                strangers.push(format!("{count} of {}", describe(&table)));
                continue;
            };
            while let Some(copies) = Some(file.read(&table)?).filter(|it| !it.is_empty()) {
                let Some(removals) = self.take_over(lane, copies) else {
                    // It is full or stopping. A later search, or the next instance, goes on.
                    self.passed_over.insert(path.to_owned(), Some(lane));
                    return Ok(());
                };
                // Each copy is in this instance's file before it leaves the other.
                if self.write_fault.is_some() {
                    self.half_adopted = Some((file, lane, removals));
                    return Ok(());
                }
                file = file.write([(&*table, &*removals)])?;
            }
            tracing::info!("adopted {count} pending retries of {}", describe(&table));
        }
        if !strangers.is_empty() {
            self.passed_over.insert(path.to_owned(), None);
            tracing::warn!(
                "{} holds pending retries for a subscription or broker address that this app does \
                 not have, and they are left there: {}",
                path.display(),
                strangers.join(", ")
            );
        }
        file.close()
    }

    /// Schedules copies and tries to save them. Returns what then removes them from their old file.
    fn take_over(
        &mut self,
        lane: usize,
        copies: Vec<(u64, SystemTime, Packed)>,
    ) -> Option<Vec<Change>> {
        let removals = copies
            .iter()
            .map(|(id, _, copy)| Change::removal(*id, copy))
            .collect();
        let now = SystemTime::now();
        let copies = copies
            .into_iter()
            .map(|(_, due, copy)| (due.duration_since(now).unwrap_or_default(), copy));
        self.lanes[lane].intake.adopt(copies.collect()).then(|| {
            self.take_all();
            self.save();
            removals
        })
    }

    fn finish_adopting(&mut self) {
        if let Some((file, lane, removals)) =
            self.half_adopted.take_if(|_| self.write_fault.is_none())
            && let Err(error) = survive(|| {
                file.write([(&*self.lanes[lane].table, &*removals)])
                    .map(drop)
            })
        {
            tracing::warn!(
                "some adopted retries may run twice: {}",
                self.folder.explain(error)
            );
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

fn describe(table: &str) -> String {
    let mut lines = table.rsplit('\n');
    let (subscription, address) = (
        lines.next().unwrap_or_default(),
        lines.next().unwrap_or_default(),
    );
    format!("{subscription:?} on {address:?}")
}

/// A damaged file can make the database panic.
fn survive(work: impl FnOnce() -> file::Result<()>) -> file::Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("the file is damaged".into()))
}

#[cfg(test)]
mod tests;
