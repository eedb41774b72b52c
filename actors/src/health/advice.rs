//! What health says beside its causes.

use callboard_core::{broker::Concern, pace::Trend};

/// What an operator can do about it.
pub(crate) fn advice(concern: Concern) -> &'static str {
    match concern {
        Concern::Connection => "check the broker and the network; it reconnects by itself",
        Concern::Subscription => {
            "check the stream, consumer or topic at the broker; it keeps trying"
        }
        Concern::Permission => "give the app's user that permission at the broker",
        Concern::Flow => "mend at the broker what the cause names; messages then flow again",
        Concern::Retention => "raise the stream's limits, or add workers or replicas",
        Concern::Interruption => {
            "check the network and the producers' headers, or move to JetStream, which keeps messages"
        }
        Concern::Stall => {
            "find what the call waits for; give a handler that blocks `threads(n)`, and a slow one a `timeout`"
        }
        Concern::Threads => {
            "find what blocks; `max_attempts` keeps one message from taking a thread with each retry"
        }
        Concern::Restarts => "look for a handler that stops its actix `System` or `Arbiter`",
        Concern::Failures => {
            "mend the cause, or set `max_attempts` so that the message becomes a dead letter"
        }
        Concern::Overflow => {
            "raise `workers` or `mailbox`, or move to JetStream, which holds a backlog"
        }
        Concern::DeadLetters => {
            "make room with `dead replay` or `dead purge`, or let the app write to the store; it keeps trying"
        }
        Concern::LetterRetention => "exempt the letters from the policy that the cause names",
        Concern::RetryTopic => "mend at the broker what the cause names; retries then wait there",
        Concern::Notes => "let the app make and write to its store for notes",
        Concern::Copies => {
            "check that the app may publish to the retry subject; the copies are kept"
        }
        Concern::StateFolder => {
            "make the state folder writable, or set CALLBOARD_STATE_DIR; move a damaged file out of it"
        }
        Concern::Breaker => "mend what the handler depends on; the breaker closes by itself",
        Concern::Target => "start the actor again, or restart the app",
        Concern::Replies => {
            "check that the reply's destination exists, and that the app may publish there"
        }
        Concern::BackPressure => {
            "see to the readers or the limits of the replies' topic; nothing is lost meanwhile"
        }
        Concern::KeyOrder => "remove what the cause names; order then holds again",
        Concern::Lease => {
            "check the broker, and that the app may use its channels; it keeps trying"
        }
        Concern::Log => "mend at the broker what the cause names; the partition then goes on",
        Concern::Outputs => {
            "check that the destination exists, and that the app may publish there; nothing is lost meanwhile"
        }
        Concern::Budget => "mend the cause of the crashes",
        Concern::Hung => "find what those calls wait for, and give the mount a shorter `timeout`",
        Concern::State => {
            "deploy a type that reads it, as with `#[serde(default)]`; `entity show` prints it"
        }
        Concern::HeldKey | Concern::WaitingKey => {
            "mend what that message waits for, or set `give_up_after` or `max_attempts`"
        }
        Concern::Standstill => {
            "find what the handler waits for or why it retries, or raise the limit that the cause names"
        }
        Concern::Behind => "raise the limit that the cause names, or add replicas",
    }
}

/// `cause` if it is made of the engine's words and numbers alone, and otherwise a fixed sentence.
pub(crate) fn plain_cause(concern: Concern, cause: &str) -> String {
    String::from(match concern {
        Concern::Overflow | Concern::Breaker | Concern::Standstill | Concern::Behind => cause,
        Concern::Connection => "the broker cannot be reached",
        Concern::Subscription => "the broker does not serve the subscription",
        Concern::Permission => "the broker denies a permission",
        Concern::Flow => "something at the broker holds messages up",
        Concern::Retention => "the broker has dropped messages that were not handled",
        Concern::Interruption => "a connection ended lately, and may have taken messages with it",
        Concern::Stall => "a call blocks its thread, or none has ended for a long time",
        Concern::Threads => "threads were replaced, and are still blocked",
        Concern::Restarts => "one of the engine's actors keeps dying",
        Concern::Failures => "a message keeps failing",
        Concern::DeadLetters => "dead letters cannot be stored",
        Concern::LetterRetention => "the broker removes dead letters",
        Concern::RetryTopic => "retries cannot wait at the broker",
        Concern::Notes => "notes on messages cannot be kept at the broker",
        Concern::Copies => "retry copies cannot be published",
        Concern::StateFolder => "pending retries cannot be saved",
        Concern::Target => "the actor that handles the messages has stopped",
        Concern::Replies => "replies cannot be published",
        Concern::BackPressure => "replies wait for their broker",
        Concern::KeyOrder => "the broker does not keep a key's messages on one replica",
        Concern::Lease => "the lease cannot be renewed, so no call starts",
        Concern::Log => "a partition's log cannot be read or written",
        Concern::Outputs => "what entities have committed cannot be published",
        Concern::Budget => "the crash budget is spent",
        Concern::Hung => "calls run far longer than usual",
        Concern::State => {
            "deploy a type that reads it, as with `#[serde(default)]`; `entity show` prints it"
        }
        Concern::HeldKey | Concern::WaitingKey => {
            "messages are parked behind one that has long been retried"
        }
    })
}

/// What is worth knowing and is no trouble.
pub(crate) fn news(trend: Option<Trend>, stands_by: bool) -> Option<String> {
    if stands_by {
        return Some("standing by, while another replica works".to_owned());
    }
    let Trend::CatchingUp(left) = trend? else {
        return None;
    };
    let seconds = left.as_secs();
    Some(format!(
        "catching up: the backlog should be gone in about {seconds} s"
    ))
}
