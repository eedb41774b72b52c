use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What is known of a message's earlier attempts, beyond their number.
///
/// It is stored as JSON, in notes at the broker and in a header of Core's pending retries.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// How many ended in an error, `retry()`, a panic or a timeout.
    pub failures: u32,
    /// The latest error, on one line of at most [`MAX_ERROR_BYTES`](Self::MAX_ERROR_BYTES).
    pub last_error: String,
    /// When the first ended, in milliseconds since the Unix epoch, where the broker does not say
    /// when the message was published and its age matters.
    pub since: Option<u64>,
    /// How many runs the process has not survived, as far as they were noted.
    pub deaths: u32,
    /// Of those, the ones during which no other call ran.
    pub deaths_alone: u32,
    /// The attempts so far, where they are kept in a note since the broker does not count them.
    #[serde(skip_serializing_if = "is_zero")]
    pub attempts: u32,
    /// With `attempts`, when the next is due, in milliseconds since the Unix epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due: Option<u64>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl History {
    /// Every waiting retry holds one, so it is shorter than a letter's.
    pub const MAX_ERROR_BYTES: usize = 512;

    /// The time until [`due`](Self::due).
    pub fn wait_left(&self) -> Duration {
        Duration::from_millis(self.due.unwrap_or(0)).saturating_sub(crate::since_epoch())
    }

    /// The stored form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("numbers and text always have a JSON form")
    }

    /// `None` if `json` is something else.
    pub fn from_json(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }
}
