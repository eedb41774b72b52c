//! A place in a stream that shows when the stream is no longer the one that it was taken from.
//!
//! A stream's `created` cannot tell that alone: it moves when a server restarts or a backup is
//! restored, and stays when a stream in memory is emptied.

use callboard_core::{BrokerError, broker::Offset};
use serde_json::Value;

use crate::connection::{api::Api, stored::Stored};

/// Times that are closer than this, in nanoseconds, are of one message.
const TOLERANCE: u64 = 1000;

/// Everything through `sequence`, all of which was stored by `time`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mark {
    pub(crate) sequence: u64,
    /// In nanoseconds since the Unix epoch.
    pub(crate) time: u64,
}

impl From<Offset> for Mark {
    fn from(offset: Offset) -> Self {
        Self {
            sequence: (offset >> 64) as u64,
            time: offset as u64,
        }
    }
}

impl From<Mark> for Offset {
    fn from(mark: Mark) -> Self {
        Self::from(mark.sequence) << 64 | Self::from(mark.time)
    }
}

/// What has become of a [`Mark`].
pub(crate) enum Standing {
    /// It holds, and reading goes on at this sequence.
    Holds(u64),
    /// The stream ends before it, and has nothing newer. A leader that is behind looks the same.
    Ahead,
    /// All that the stream has is newer, under sequences that were used before.
    Remade,
    /// The stream has lost its end after this mark, and has used those sequences again.
    Rewound(Mark),
}

/// What a stream holds, as its leader describes it.
pub(crate) struct Extent {
    pub(super) first: u64,
    pub(super) last: u64,
    is_empty: bool,
    first_time: u64,
    last_time: u64,
    created: u64,
    now: u64,
}

pub(crate) fn time_of(text: &Value) -> u64 {
    let time = text
        .as_str()
        .and_then(|it| it.parse::<jiff::Timestamp>().ok());
    time.and_then(|it| it.as_nanosecond().try_into().ok())
        .unwrap_or(0)
}

impl Extent {
    pub(crate) async fn of(api: &Api, stream: &str) -> Result<Self, BrokerError> {
        api.patiently(async || Self::ask(api, stream).await).await
    }

    async fn ask(api: &Api, stream: &str) -> Result<Self, BrokerError> {
        let explain = |error: BrokerError| error.context(format!("cannot read stream {stream}"));
        let info = api.stream(stream).await.map_err(|it| explain(it.into()))?;
        let info = info.ok_or_else(|| {
            BrokerError::refused(format!(
                "stream {stream:?} has been deleted; create it again"
            ))
        })?;
        // Without a leader any replica answers, however far behind it is.
        if info["cluster"]["replicas"].is_array() && !info["cluster"]["leader"].is_string() {
            return Err(explain(BrokerError::unavailable("it has no leader")));
        }
        let (state, number) = (&info["state"], |it: &Value| it.as_u64().unwrap_or(0));
        Ok(Self {
            first: number(&state["first_seq"]).max(1),
            last: number(&state["last_seq"]),
            is_empty: number(&state["messages"]) == 0,
            first_time: time_of(&state["first_ts"]),
            last_time: time_of(&state["last_ts"]),
            created: time_of(&info["created"]),
            now: time_of(&info["ts"]),
        })
    }

    pub(crate) fn end(&self) -> Mark {
        self.mark(self.last)
    }

    pub(super) fn mark(&self, sequence: u64) -> Mark {
        let time = match sequence <= self.last {
            true => self.now.max(self.last_time),
            false => u64::MAX,
        };
        Mark { sequence, time }
    }

    /// Only a message that is newer than `mark`, and not after it, counts against it. So no answer
    /// leads to a message that was read already.
    pub(crate) async fn standing(
        &self,
        api: &Api,
        stream: &str,
        mark: Mark,
    ) -> Result<Standing, BrokerError> {
        let holds = Standing::Holds(mark.sequence + 1);
        if mark.sequence < self.first || mark.time == u64::MAX {
            return Ok(holds);
        }
        let is_newer = |time: u64| time > mark.time.saturating_add(TOLERANCE);
        if self.last < mark.sequence {
            if !is_newer(if self.is_empty {
                self.created
            } else {
                self.last_time
            }) {
                return Ok(Standing::Ahead);
            }
        } else {
            let found = Stored::get(api, stream, ">", mark.sequence).await?;
            match found.filter(|it| it.sequence == mark.sequence) {
                Some(it) if is_newer(it.time) => {}
                // The offset just before a message's own.
                Some(it) if it.time > mark.time => return Ok(Standing::Holds(mark.sequence)),
                None if is_newer(self.first_time) && is_newer(self.created) => {}
                _ => return Ok(holds),
            }
        }
        if self.is_empty || is_newer(self.first_time) {
            return Ok(Standing::Remade);
        }
        let sequence = self.last_before(api, stream, mark.time + 1).await?;
        Ok(Standing::Rewound(Mark { sequence, ..mark }))
    }

    /// The sequence after which the messages are from `time` on.
    pub(super) async fn last_before(
        &self,
        api: &Api,
        stream: &str,
        time: u64,
    ) -> Result<u64, BrokerError> {
        let (mut low, mut high) = (self.first - 1, self.last);
        while low < high {
            let middle = low + (high - low).div_ceil(2);
            match Stored::get(api, stream, ">", middle).await? {
                Some(found) if found.time < time => low = found.sequence,
                _ => high = middle - 1,
            }
        }
        Ok(low)
    }
}
