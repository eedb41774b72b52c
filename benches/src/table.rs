//! The results, as Markdown. Each workload's rows are printed when it has finished.

use common::Task;

use crate::contestant::Kind;
use crate::metric::{self, Metric};
use crate::race::{Entry, Race};
use crate::workload::Workload;

/// In the order that they are printed.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Table {
    /// Callboard's partitions, and RustStream with keys and without.
    Partitions,
    /// A row for each contestant, with these of the [`metric::COLUMNS`].
    Contestants(usize),
    /// Callboard alone.
    Alone,
    /// Callboard, RustStream and the plain loop.
    Beside,
}

/// Each with its title.
type Cells = Vec<(String, String)>;

impl Table {
    pub fn of(workload: &Workload, lists_contestants: bool) -> Self {
        let columns = metric::columns_of(workload);
        match workload.task {
            _ if lists_contestants || columns > 0 => Self::Contestants(columns),
            _ if !workload.is_run_by(Kind::Tuned) => Self::Alone,
            Task::Ledger => Self::Contestants(columns),
            Task::Partitions => Self::Partitions,
            _ => Self::Beside,
        }
    }

    /// Prints the titles too, unless it is the `last` table that was printed.
    pub fn print(self, race: &Race, last: &mut Option<Self>) {
        let text_columns = 1 + usize::from(matches!(self, Self::Contestants(_)));
        for cells in self.rows(race) {
            let (titles, row): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
            if last.replace(self) != Some(self) {
                let numbers = titles.len() - text_columns;
                println!("\n| {} |", titles.join(" | "));
                println!("{}{}|", "|---".repeat(text_columns), "|--:".repeat(numbers));
            }
            println!("| {} |", row.join(" | "));
        }
    }

    fn rows(self, race: &Race) -> Vec<Cells> {
        let metrics = &metric::COLUMNS[metric::columns_of(race.workload)];
        let [rate, cpu, _] = metrics;
        let find = |kind| race.entries.iter().find(|it| it.kind == kind);
        let (ours, peers) = (
            find(Kind::Callboard),
            race.entries.iter().filter(|it| it.kind.is_peer()),
        );
        let lead = |metric: &Metric, other: Option<&Entry>| {
            let ratio = ours.zip(other).map(|(ours, it)| metric.ratio(ours, it));
            ratio.map_or_else(String::new, |it| format!("{it:.2}x"))
        };
        let figures = |entry: Option<&Entry>| {
            let cell = |(place, it): (_, &Metric)| (it.title.into(), cell(it, entry, place == 0));
            metrics.iter().enumerate().map(cell).collect::<Cells>()
        };
        let mut row = vec![("Workload".into(), format!("`{}`", race.workload.name))];
        if let Self::Contestants(_) = self {
            let row = |entry: &Entry| {
                let label = ("Contestant".into(), entry.kind.label(entry.job.tuning));
                let other = Some(entry).filter(|it| it.kind != Kind::Callboard);
                let leads = [rate, cpu].map(|it| (it.advantage.into(), lead(it, other)));
                [&row, &[label][..], &figures(Some(entry)), &leads].concat()
            };
            return race.entries.iter().map(row).collect();
        }
        row.extend(figures(ours));
        let mut add = |title: &str, cell| row.push((title.into(), cell));
        if self == Self::Partitions {
            for (way, ignores_keys) in [("by key", false), ("with no keys", true)] {
                let same_way = |it: &&Entry| it.job.tuning.ignores_keys == ignores_keys;
                let best = rate.best(peers.clone().filter(same_way));
                add(&format!("RustStream {way}"), cell(rate, best, true));
                add("Ratio", lead(rate, best));
            }
        } else if self == Self::Beside {
            let (default, plain) = (find(Kind::Peer), find(Kind::Plain));
            add("RustStream's thousand/s", cell(rate, default, true));
            add("Plain loop's thousand/s", cell(rate, plain, true));
            for metric in [rate, cpu] {
                // The best is chosen anew for each column, and may be the default.
                let best = find(Kind::Tuned).and_then(|_| metric.best(peers.clone()));
                let leads = [default, best].map(|it| lead(metric, it));
                let leads = Vec::from_iter(leads.into_iter().filter(|it| !it.is_empty()));
                add(metric.advantage, leads.join(" / "));
            }
        }
        vec![row]
    }
}

fn cell(metric: &Metric, entry: Option<&Entry>, with_spread: bool) -> String {
    let Some(entry) = entry else {
        return String::new();
    };
    let median = metric.median(entry);
    let decimals = usize::from(median < 100.0);
    match with_spread && entry.reports.len() > 1 {
        true => format!("{median:.decimals$} ±{:.0}%", metric.spread(entry) * 50.0),
        false => format!("{median:.decimals$}"),
    }
}
