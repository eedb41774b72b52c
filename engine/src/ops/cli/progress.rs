//! A line on standard error that says how far a replay is. It is drawn only on a terminal.

use std::{
    io::{IsTerminal, Write, stderr},
    time::Instant,
};

const BAR: usize = 30;
const LINE: usize = 79;

pub(super) struct ProgressLine {
    start: Instant,
}

impl ProgressLine {
    pub(super) fn new() -> Self {
        Self {
            start: Instant::now(),
        }
    }

    pub(super) fn show(&self, done: u64, total: Option<u64>, failed: u64) {
        let Some(total) = total.filter(|total| (1..=*total).contains(&done)) else {
            return draw(&format!("{done}  {failed} failed"));
        };
        let share = done as f64 / total as f64;
        let bar = "#".repeat((share * BAR as f64) as usize);
        let left = self.start.elapsed().as_secs_f64() * (1.0 / share - 1.0);
        draw(&format!(
            "{bar:-<BAR$} {done}/{total}  {left:.0} s left  {failed} failed"
        ));
    }

    pub(super) fn clear(&self) {
        draw("");
    }
}

/// Spaces erase the last line, since not every terminal knows escape codes.
fn draw(line: &str) {
    if stderr().is_terminal() {
        let _ = write!(stderr(), "\r{line:LINE$.LINE$}\r");
    }
}
