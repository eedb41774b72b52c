//! What became of each number.

use std::fmt;

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Handled,
    DeadLettered,
}

#[derive(Default)]
pub struct Books {
    /// The first fate of each number.
    fates: Vec<Option<Fate>>,
    pub accounted: u64,
    pub duplicates: u64,
}

impl Books {
    /// Expects a fate for each number below `count`, and for no other.
    pub fn expect(&mut self, count: u64) {
        self.fates.resize(count as usize, None);
    }

    pub fn enter(&mut self, number: u64, fate: Fate) -> Result<(), String> {
        match self.fates.get_mut(number as usize) {
            None => return Err(format!("{number} was never sent")),
            Some(Some(_)) => self.duplicates += 1,
            Some(open) => {
                *open = Some(fate);
                self.accounted += 1;
            }
        }
        Ok(())
    }

    /// How many numbers have no fate, and are not among `letters`.
    pub fn open_but(&self, letters: &[u64]) -> u64 {
        self.with(None)
            .filter(|it| !letters.contains(&(*it as u64)))
            .count() as u64
    }

    pub fn balance(&self) -> Result<(), String> {
        let lost: Vec<_> = self.with(None).take(20).collect();
        match &lost[..] {
            [] => Ok(()),
            _ => Err(format!("messages were lost, starting with {lost:?}")),
        }
    }

    fn with(&self, fate: Option<Fate>) -> impl Iterator<Item = usize> {
        (0..self.fates.len()).filter(move |number| self.fates[*number] == fate)
    }
}

impl fmt::Display for Books {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} sent: {} handled, {} dead-lettered, {} lost, {} duplicates",
            self.fates.len(),
            self.with(Some(Fate::Handled)).count(),
            self.with(Some(Fate::DeadLettered)).count(),
            self.with(None).count(),
            self.duplicates,
        )
    }
}

#[test]
fn a_duplicate_does_not_make_up_for_a_loss() {
    let mut books = Books::default();
    books.expect(3);
    for (number, fate) in [
        (0, Fate::Handled),
        (0, Fate::Handled),
        (2, Fate::DeadLettered),
    ] {
        books.enter(number, fate).unwrap();
    }
    assert_eq!(
        books.to_string(),
        "3 sent: 1 handled, 1 dead-lettered, 1 lost, 1 duplicates"
    );
    assert!(books.balance().unwrap_err().ends_with("[1]"));
    assert!(books.enter(3, Fate::Handled).is_err());
}
