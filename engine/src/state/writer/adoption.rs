//! Taking over the copies of instances that have ended.

use std::{
    fs, io, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use callboard_actors::Change;

use super::{Writer, suspect};
use crate::state::{
    file::{DAMAGED_EXTENSION, EXTENSION},
    orphan::{self, Label, Orphan, Result, Saved},
};

/// Time for an overdue copy to leave its old file first. One that kills the process would otherwise
/// be in two files at the next start.
const LEAST_WAIT: Duration = Duration::from_millis(100);

/// What must happen before a file is worth opening again.
pub(super) enum Until {
    /// This section has room.
    Room(u16),
    /// One of these turns out to be this app's.
    Recognised(Vec<Label>),
}

/// Copies that this instance has taken, and could not yet save or remove from their old file. That
/// stays locked meanwhile.
pub(super) struct HalfAdopted {
    path: PathBuf,
    file: Box<dyn Orphan>,
    section: u16,
    removals: Vec<Change>,
}

enum Owner {
    Section(u16),
    Stranger,
    NotYetKnown,
}

impl Writer {
    pub(super) fn search(&mut self) {
        if self.write_fault.is_some() {
            return;
        }
        self.finish_adopting();
        let mut passed_over = mem::take(&mut self.passed_over);
        passed_over.retain(|path, until| path.exists() && !self.has_come(until));
        self.passed_over = passed_over;
        let entries = self.folder.path().and_then(fs::read_dir);
        for path in entries.into_iter().flatten().flatten().map(|it| it.path()) {
            let has_extension = |extension| path.extension().is_some_and(|it| it == extension);
            if has_extension(DAMAGED_EXTENSION) {
                let fate = "was damaged while in use, so some pending retries were in memory only";
                self.note_damage(&path, fate);
            }
            if !has_extension(EXTENSION)
                || path.file_stem().is_some_and(|it| *it == *self.name)
                || self.write_fault.is_some()
                || self.passed_over.contains_key(&path)
            {
                continue;
            }
            if let Err(fault) = survive(|| self.adopt(&path)) {
                self.note_damage(
                    &path,
                    &format!("cannot be read, and is left there: {fault}"),
                );
                // What the system refused may work the next time.
                if !fault.is::<io::Error>() {
                    self.passed_over.insert(path, Until::Recognised(Vec::new()));
                }
            }
        }
    }

    fn has_come(&self, until: &Until) -> bool {
        match until {
            Until::Room(section) => self.sections[section].intake.adopt(Vec::new()),
            Until::Recognised(labels) => {
                (labels.iter()).any(|label| matches!(self.owner(label), Owner::Section(_)))
            }
        }
    }

    fn owner(&self, label: &Label) -> Owner {
        let mut sections = self.sections.iter();
        let section =
            sections.find(|(_, it)| *it.name == label.subscription && self.app == label.app);
        section.map_or(Owner::Stranger, |(&section, its)| {
            match its.broker.is(&label.broker) {
                Some(true) => Owner::Section(section),
                Some(false) => Owner::Stranger,
                None => Owner::NotYetKnown,
            }
        })
    }

    fn adopt(&mut self, path: &Path) -> Result<()> {
        let Some(mut file) = orphan::open(path)? else {
            return Ok(());
        };
        self.damage.remove(path);
        if file.is_damaged() {
            let fate = "is damaged, and a part of it cannot be read; it is left there";
            self.note_damage(path, fate);
        }
        let (mut strangers, mut is_sure) = (Vec::new(), true);
        for (its_section, label, count) in file.sections() {
            let section = match self.owner(&label) {
                Owner::Section(section) => section,
                other => {
                    is_sure &= matches!(other, Owner::Stranger);
                    strangers.push((label, count));
                    continue;
                }
            };
            let (suspect, mut place) = (suspect::find(&*file, its_section)?, 0);
            while let Some(copies) = file.read(its_section, &mut place)? {
                if copies.is_empty() {
                    continue;
                }
                let Some(removals) = self.take_over(section, copies, suspect) else {
                    // It is full or stopping. A later search, or the next instance, goes on.
                    self.passed_over
                        .insert(path.to_owned(), Until::Room(section));
                    return Ok(());
                };
                // Each copy is in this instance's file before it leaves the other.
                if self.write_fault.is_some()
                    || survive(|| file.remove(its_section, &removals)).is_err()
                {
                    self.half_adopted.push(HalfAdopted {
                        path: path.to_owned(),
                        file,
                        section: its_section,
                        removals,
                    });
                    return Ok(());
                }
            }
            let (subscription, address) = (&label.subscription, &label.broker.address);
            tracing::info!("adopted {count} pending retries of {subscription:?} on {address:?}");
        }
        if is_sure && !strangers.is_empty() {
            let strangers = strangers
                .iter()
                .map(|(label, count)| describe(label, *count));
            tracing::warn!(
                "{} holds pending retries for a subscription or broker that this app does not \
                 have, and they are left there: {}",
                path.display(),
                Vec::from_iter(strangers).join(", ")
            );
        }
        if is_sure && (file.is_damaged() || !strangers.is_empty()) {
            let labels = strangers.into_iter().map(|(label, _)| label).collect();
            (self.passed_over).insert(path.to_owned(), Until::Recognised(labels));
        }
        Ok(file.close()?)
    }

    /// Schedules copies and tries to save them. Returns what then removes them from their old file.
    fn take_over(
        &mut self,
        section: u16,
        copies: Vec<Saved>,
        suspect: Option<u64>,
    ) -> Option<Vec<Change>> {
        let removals = copies.iter().map(|it| Change::removal(it.id, &it.copy));
        let (removals, now) = (removals.collect(), SystemTime::now());
        let wait = |due: SystemTime| due.duration_since(now).unwrap_or_default().max(LEAST_WAIT);
        let copies = copies.into_iter().map(|it| match Some(it.id) == suspect {
            true => suspect::mark(&it.copy, wait(it.due)),
            false => (wait(it.due), it.copy),
        });
        self.sections[&section]
            .intake
            .adopt(copies.collect())
            .then(|| {
                self.take_all();
                self.save();
                removals
            })
    }

    pub(super) fn finish_adopting(&mut self) {
        if self.write_fault.is_some() {
            return;
        }
        for mut half in mem::take(&mut self.half_adopted) {
            if let Err(fault) = survive(|| half.file.remove(half.section, &half.removals)) {
                let fate = format!("cannot be written, so its retries may run twice: {fault}");
                self.note_damage(&half.path, &fate);
                self.half_adopted.push(half);
            }
        }
    }
}

fn describe(label: &Label, count: usize) -> String {
    let (subscription, address) = (&label.subscription, &label.broker.address);
    format!("{count} of {subscription:?} on {address:?}")
}

/// A damaged file of format 1 can make its database panic.
fn survive(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("the file is damaged".into()))
}
