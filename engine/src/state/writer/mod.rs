//! The thread that writes pending copies behind, and adopts those of instances that have ended.

mod adoption;
mod handle;
mod scrub;
mod suspect;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use callboard_actors::{Change, StopError};
use callboard_core::broker::{Concern, Intake};
use tokio::sync::oneshot;

pub(crate) use self::handle::{CopyWriter, SectionNumber};
use self::{
    adoption::{HalfAdopted, Until},
    scrub::Scrub,
};
use super::{
    KnownBroker, StateFolder,
    file::CopyFile,
    letter, orphan,
    orphan::{Label, Orphan, Saved},
};

/// How long changes gather before they are written. A killed process loses this much, plus a write.
const GATHER: Duration = Duration::from_millis(40);
/// How often the folder is searched, and a failed write tried again. In a rolling deploy the old
/// instance ends after the new one has started.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// How many damaged files health names.
const NAMED: usize = 3;

enum Request {
    Join(u16, Section),
    Record(u16, Vec<Change>),
    Flush(oneshot::Sender<()>),
    Leave(u16, Answer),
    Close(Answer),
}

type Answer = oneshot::Sender<Result<(), StopError>>;

/// One subscription.
struct Section {
    intake: Arc<dyn Intake>,
    name: Arc<str>,
    broker: Arc<dyn KnownBroker>,
    /// What is not yet on disk.
    changes: Vec<Change>,
}

impl Section {
    fn label(&self, app: &str) -> Label {
        Label {
            app: app.to_owned(),
            subscription: self.name.to_string(),
            broker: self.broker.origin(),
        }
    }
}

struct Writer {
    folder: StateFolder,
    app: String,
    /// Of its file.
    name: String,
    sections: BTreeMap<u16, Section>,
    leaving: Vec<(u16, Answer)>,
    inbox: mpsc::Receiver<Request>,
    /// Ends the gathering early. Waiting on `inbox` would wake the thread for each change.
    hurried: mpsc::Receiver<()>,
    file: Option<CopyFile>,
    flushes: Vec<oneshot::Sender<()>>,
    closing: Option<Answer>,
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
    fn new(
        folder: StateFolder,
        app: String,
        name: String,
        inbox: mpsc::Receiver<Request>,
        hurried: mpsc::Receiver<()>,
    ) -> Self {
        Self {
            folder,
            app,
            name,
            sections: BTreeMap::new(),
            leaving: Vec::new(),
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
        }
    }

    fn run(mut self) {
        self.take_all();
        let mut next_search = Instant::now();
        while self.closing.is_none() {
            self.let_leave();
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
            let wait = match is_compacting || !self.leaving.is_empty() || self.closing.is_some() {
                true => Duration::ZERO,
                false => next_search.saturating_duration_since(Instant::now()),
            };
            if let Ok(request) = self.inbox.recv_timeout(wait) {
                self.take(request);
                if self.closing.is_none() && self.leaving.is_empty() {
                    let _ = self.hurried.recv_timeout(GATHER);
                }
                self.take_all();
                if self.write_fault.is_none() {
                    self.save();
                }
                self.flushes.clear();
            }
        }
        self.let_leave();
        let result = self.close();
        if let Some(closing) = self.closing.take() {
            // Every lock goes before the next instance can start.
            drop(self);
            let _ = closing.send(result);
        }
    }

    fn close(&mut self) -> Result<(), StopError> {
        self.save();
        self.finish_adopting();
        let is_deleted = |writer: &Self| writer.file.as_ref().is_some_and(CopyFile::is_deleted);
        while is_deleted(self) && self.compact() {}
        self.report();
        let changes = self.sections.values().flat_map(|section| &section.changes);
        let mut lost = changes
            .filter(|it| matches!(it, Change::Add { .. }))
            .count();
        if let Some(mut file) = self.file.take() {
            if file.is_deleted() {
                lost += file
                    .sections()
                    .iter()
                    .map(|(.., count)| count)
                    .sum::<usize>();
            }
            if let Err(error) = file.sign_off().and(Box::new(file).close()) {
                tracing::warn!("{}", self.folder.explain(error));
            }
        }
        match self.write_fault.as_ref().or(self.compaction_fault.as_ref()) {
            Some(fault) if lost > 0 => Err(StopError(format!(
                "{lost} pending retries are lost: {fault}"
            ))),
            _ => Ok(()),
        }
    }

    /// Forgets the subscriptions that were unmounted.
    fn let_leave(&mut self) {
        for (number, answer) in std::mem::take(&mut self.leaving) {
            self.save();
            let section = self.sections.remove(&number);
            self.passed_over
                .retain(|_, until| !matches!(until, Until::Room(its) if *its == number));
            let moved = section.map_or(Ok(()), |section| self.move_out(number, section));
            let explain = |error| {
                format!(
                    "pending retries could not be saved: {}",
                    self.folder.explain(error)
                )
            };
            let _ = answer.send(moved.map_err(|error| StopError(explain(error))));
        }
    }

    /// Gives a subscription's copies a file of their own, which whoever mounts it next adopts.
    fn move_out(&mut self, number: u16, section: Section) -> orphan::Result<()> {
        let saved = self
            .file
            .as_ref()
            .is_some_and(|it| it.sections().iter().any(|(its, ..)| *its == number));
        if !saved && section.changes.is_empty() {
            return Ok(());
        }
        let name = format!("{}-{:08x}", self.name, fastrand::u32(..));
        let (mut other, label) = (
            CopyFile::create(&self.folder, &name)?,
            section.label(&self.app),
        );
        if let Some(own) = &mut self.file {
            let (mut place, mut removals) = (0, Vec::new());
            while let Some(copies) = own.read(number, &mut place)? {
                removals.extend(copies.iter().map(|it| Change::removal(it.id, &it.copy)));
                let adds = copies
                    .into_iter()
                    .map(|Saved { id, due, copy }| Change::Add { id, due, copy });
                other.write(&[(0, label.clone(), &Vec::from_iter(adds))])?;
            }
            own.remove(number, &removals)?;
        }
        // Those that a fault has kept out of the app's file.
        other.write(&[(0, label, &section.changes)])?;
        other.sign_off()?;
        Ok(Box::new(other).close()?)
    }

    fn take_all(&mut self) {
        while let Ok(request) = self.inbox.try_recv() {
            self.take(request);
        }
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Join(number, section) => {
                section
                    .intake
                    .report(Concern::StateFolder, self.reported.clone());
                self.sections.insert(number, section);
            }
            Request::Record(number, changes) => {
                if let Some(section) = self.sections.get_mut(&number) {
                    section.changes.extend(changes);
                }
            }
            Request::Leave(number, answer) => self.leaving.push((number, answer)),
            Request::Flush(done) => self.flushes.push(done),
            Request::Close(answer) => self.closing = Some(answer),
        }
    }

    fn save(&mut self) {
        (self.sections.values_mut()).for_each(|section| net(&mut section.changes));
        self.write_fault = self.write().err().map(|error| self.folder.explain(error));
        if self.write_fault.is_some() {
            return self.flushes.clear();
        }
        (self.sections.values_mut()).for_each(|section| section.changes = Vec::new());
        let is_on_disk = !self.file.as_ref().is_some_and(CopyFile::is_deleted);
        for done in self.flushes.drain(..).filter(|_| is_on_disk) {
            let _ = done.send(());
        }
    }

    fn write(&mut self) -> std::io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None if self
                .sections
                .values()
                .all(|section| section.changes.is_empty()) =>
            {
                return Ok(());
            }
            None => (self.file).insert(CopyFile::create(&self.folder, &self.name)?),
        };
        let sections = self
            .sections
            .iter()
            .map(|(number, section)| (*number, section.label(&self.app), &*section.changes));
        file.write(&Vec::from_iter(sections))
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
            for section in self.sections.values() {
                section.intake.report(Concern::StateFolder, cause.clone());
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
