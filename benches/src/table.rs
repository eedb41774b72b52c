//! The results, as Markdown.

use std::collections::BTreeSet;

use common::Task;

use crate::contestant::Kind;
use crate::metric::{Metric, TABLES, table_of};
use crate::race::{Entry, Race};

pub fn print(races: &[Race]) {
    for (table, metrics) in TABLES.iter().enumerate() {
        let belongs = |race: &&Race| table_of(&race.workload) == table;
        let races: Vec<_> = races.iter().filter(belongs).collect();
        medians(&races, metrics);
        let (with_log, others): (Vec<_>, _) =
            races.into_iter().partition(|it| it.workload.task.has_log());
        ratios(&others, metrics);
        rivals(&with_log, metrics);
    }
}

fn medians(races: &[&Race], metrics: &[Metric]) {
    let mut titles = Vec::from(["Workload", "Contestant", "Messages"].map(String::from));
    titles.extend(metrics.iter().map(|metric| metric.title.to_owned()));
    let mut rows = Vec::new();
    for race in races {
        for entry in &race.entries {
            let mut row = vec![
                race.workload.name.to_owned(),
                entry.kind.label(entry.job.tuning),
                entry.job.messages.to_string(),
            ];
            for metric in metrics {
                let median = metric.median(entry);
                let decimals = metric.decimals.max(usize::from(median < 100.0));
                let mut cell = format!("{median:.decimals$}");
                if entry.reports.len() > 1 {
                    cell += &format!(" ±{:.0}%", metric.spread(entry) * 50.0);
                }
                row.push(cell);
            }
            rows.push(row);
        }
    }
    markdown(&titles, &rows, 2);
}

fn ratios(races: &[&Race], metrics: &[Metric]) {
    let mut titles = vec!["Callboard against RustStream's default / best".to_owned()];
    titles.extend(metrics.iter().map(|metric| metric.advantage.to_owned()));
    let mut rows = Vec::new();
    for race in races {
        let ours = race
            .entries
            .iter()
            .find(|entry| entry.kind == Kind::Callboard);
        let peers = race.entries.iter().filter(|entry| entry.kind.is_peer());
        let (Some(ours), Some(_)) = (ours, peers.clone().next()) else {
            continue;
        };
        let find = |kind| peers.clone().find(|entry| entry.kind == kind);
        let mut row = vec![race.workload.name.to_owned()];
        for metric in metrics {
            let against = |peer| metric.ratio(ours, peer);
            let default = find(Kind::Peer).map(against);
            // The peer's best is chosen anew for each column, and may be its default.
            let best = find(Kind::Tuned).and_then(|_| peers.clone().map(against).reduce(f64::min));
            row.push(format!("{} / {}", times(default), times(best)));
        }
        rows.push(row);
    }
    markdown(&titles, &rows, 1);
}

/// Compares with each way of doing the work, at its best in each column.
fn rivals(races: &[&Race], metrics: &[Metric]) {
    let mut titles = Vec::from(["Callboard", "Against"].map(String::from));
    titles.extend(metrics.iter().map(|metric| metric.advantage.to_owned()));
    let mut rows = Vec::new();
    for race in races {
        let Some(ours) = race.entries.iter().find(|it| it.kind == Kind::Callboard) else {
            continue;
        };
        let way = |entry: &Entry| match entry.kind {
            Kind::Kafka => "Kafka Streams",
            Kind::KafkaTuned => "Kafka Streams, tuned",
            _ if entry.job.task == Task::Ledger => "RustStream with KV",
            _ if entry.job.tuning.ignores_keys => "RustStream with no keys",
            _ => "RustStream by key",
        };
        let others = race.entries.iter().filter(|it| it.kind != Kind::Callboard);
        for name in BTreeSet::from_iter(others.clone().map(way)) {
            let mut row = vec![race.workload.name.to_owned(), name.to_owned()];
            row.extend(metrics.iter().map(|metric| {
                let theirs = others.clone().filter(|it| way(it) == name);
                times(theirs.map(|it| metric.ratio(ours, it)).reduce(f64::min))
            }));
            rows.push(row);
        }
    }
    markdown(&titles, &rows, 2);
}

fn times(ratio: Option<f64>) -> String {
    ratio.map_or_else(|| "-".to_owned(), |ratio| format!("{ratio:.2}x"))
}

/// Prints a table whose first `text_columns` are aligned left, and the rest right.
fn markdown(titles: &[String], rows: &[Vec<String>], text_columns: usize) {
    if rows.is_empty() {
        return;
    }
    let rule = |column| {
        if column < text_columns {
            "|---"
        } else {
            "|--:"
        }
    };
    println!("\n| {} |", titles.join(" | "));
    println!("{}|", (0..titles.len()).map(rule).collect::<String>());
    for row in rows {
        println!("| {} |", row.join(" | "));
    }
}
