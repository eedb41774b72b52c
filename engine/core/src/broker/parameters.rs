//! Named tokens in a source's subjects, as in `tenants.{tenant}.orders`.

use crate::one_line;

/// A source's subjects as the user wrote them, from which [`Path`](crate::Path) is read.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    subjects: Vec<String>,
}

impl Parameters {
    /// Remembers `subject`, and returns it with `*` in place of each parameter.
    pub fn add(&mut self, subject: String) -> String {
        let tokens = subject.split('.').map(|it| name(it).map_or(it, |_| "*"));
        let pattern = Vec::from_iter(tokens).join(".");
        self.subjects.push(subject);
        pattern
    }

    /// What is wrong with how they are written.
    pub fn mistakes(&self) -> impl Iterator<Item = String> {
        self.subjects.iter().filter_map(|subject| {
            let names = names(subject);
            let mut tokens = subject.split('.');
            let fault = if tokens.any(|it| it.contains(['{', '}']) && name(it).is_none()) {
                "has a stray brace; a parameter is a whole token, as in `tenants.{tenant}.orders`"
            } else if (1..names.len()).any(|it| names[..it].contains(&names[it])) {
                "has one parameter twice; rename one"
            } else {
                return None;
            };
            Some(format!("the subject {:?} {fault}", one_line(subject, 120)))
        })
    }

    /// Each subject, with the names of its parameters.
    pub fn declared(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        self.subjects.iter().map(|it| (&**it, names(it)))
    }

    /// The name and the token of each parameter, by the first subject that `concrete` matches.
    pub fn read<'a>(
        &'a self,
        concrete: &'a str,
    ) -> Option<impl Iterator<Item = (&'a str, &'a str)>> {
        let subject = self.subjects.iter().find(|it| matches(it, concrete))?;
        let pairs = subject.split('.').zip(concrete.split('.'));
        Some(pairs.filter_map(|(declared, token)| Some((name(declared)?, token))))
    }
}

fn name(token: &str) -> Option<&str> {
    let name = token.strip_prefix('{')?.strip_suffix('}')?;
    (!name.is_empty() && !name.contains(['{', '}'])).then_some(name)
}

fn names(subject: &str) -> Vec<&str> {
    subject.split('.').filter_map(name).collect()
}

fn matches(subject: &str, concrete: &str) -> bool {
    let mut tokens = concrete.split('.');
    let mut fits = |declared: &str| {
        (tokens.next())
            .is_some_and(|it| [it, "*", ">"].contains(&declared) || name(declared).is_some())
    };
    subject.split('.').all(&mut fits)
        && (tokens.next().is_none() || subject.rsplit('.').next() == Some(">"))
}
