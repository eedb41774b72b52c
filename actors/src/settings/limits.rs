//! How large a setting may be, wherever it is given.

use std::time::Duration;

use callboard_core::pace::Rate;

const MAX_PERIOD_DAYS: u64 = 366;

/// The range of a setting that is a count: from 1 to its most.
#[derive(Clone, Copy)]
pub struct Limit {
    setting: &'static str,
    most: usize,
}

#[allow(missing_docs, reason = "each is named after its setting")]
impl Limit {
    pub const WORKERS: Self = Self::new("workers", 1_000_000);
    pub const THREADS: Self = Self::new("threads", 1024);
    pub const MAILBOX: Self = Self::new("mailbox", 100_000_000);
    pub const MAILBOX_BYTES: Self = Self::new("mailbox_bytes", usize::MAX);
    pub const RETRY_BYTES: Self = Self::new("retry_bytes", usize::MAX);
    pub const BATCH: Self = Self::new("batch", 1_000_000);
    pub const RATE: Self = Self::new("rate_limit", u32::MAX as usize);
    pub const BREAKER: Self = Self::new("circuit_breaker", 1_000_000);
    pub const MAX_ATTEMPTS: Self = Self::new("max_attempts", u32::MAX as usize);
    pub const MAX_FAILURES: Self = Self::new("max_failures", u32::MAX as usize);
}

impl Limit {
    const fn new(setting: &'static str, most: usize) -> Self {
        Self { setting, most }
    }

    /// Why `count` is refused, if it is.
    pub fn mistake(self, count: usize) -> Option<String> {
        match count {
            0 => Some(format!(
                "{}(0) lets nothing run; use 1 or more",
                self.setting
            )),
            _ => (count > self.most).then(|| self.too_many(&count.to_string())),
        }
    }

    /// Reads a count that a person wrote.
    pub fn parse(self, text: &str) -> Result<usize, String> {
        let digits = text.trim().strip_prefix('+').unwrap_or(text.trim());
        if digits.is_empty() || !digits.bytes().all(|it| it.is_ascii_digit()) {
            let most = self.most;
            return Err(format!(
                "{text:?} is no count for {}; write a whole number from 1 to {most}",
                self.setting
            ));
        }
        let count = digits.parse().map_err(|_| self.too_many(digits))?;
        self.mistake(count).map_or(Ok(count), Err)
    }

    fn too_many(self, count: &str) -> String {
        let Self { setting, most } = self;
        format!("{setting}({count}) is too many; use {most} at most")
    }

    /// Why `rate` is refused, if it is.
    pub fn rate_mistake(Rate { messages, per }: Rate) -> Option<String> {
        let is_a_period = !per.is_zero() && per <= Duration::from_hours(MAX_PERIOD_DAYS * 24);
        Self::RATE.mistake(messages as usize).or_else(|| {
            (!is_a_period).then(|| {
                format!(
                    "rate_limit({messages}, {per:?}) needs a period above zero, and of \
                     {MAX_PERIOD_DAYS} days at most"
                )
            })
        })
    }
}
