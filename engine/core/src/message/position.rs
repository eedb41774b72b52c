use std::{
    fmt,
    hash::{Hash, Hasher},
    time::Duration,
};

/// A message's place at the broker. Every delivery of one message has an equal one.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Position {
    /// The broker does not keep it.
    #[default]
    Nowhere,
    /// In a JetStream stream.
    Stream {
        /// The stream sequence.
        sequence: u64,
        /// When it was stored, in nanoseconds since the Unix epoch.
        stored_at: u64,
        /// How many deliveries the consumer had made, this one included.
        consumer_sequence: u64,
        /// How many messages the consumer had yet to deliver.
        pending: u64,
    },
    /// In a Pulsar topic.
    Entry {
        /// The ledger.
        ledger: u64,
        /// The entry within the ledger.
        entry: u64,
        /// The partition, or -1.
        partition: i32,
        /// The place within a producer batch, or -1.
        index: i32,
        /// When the producer sent it, in milliseconds since the Unix epoch.
        published_at: u64,
    },
    /// At any other broker, in that broker's own terms.
    Opaque([u8; 32]),
}

impl PartialEq for Position {
    fn eq(&self, other: &Self) -> bool {
        self.place() == other.place()
    }
}

impl Eq for Position {}

impl Hash for Position {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let (numbers, bytes) = self.place();
        numbers.hash(state);
        bytes.inspect(|bytes| bytes.hash(state));
    }
}

/// The variant, and the fields that every delivery of a message shares.
type Place<'a> = ((u8, u64, u64, i32, i32), Option<&'a [u8; 32]>);

impl Position {
    fn place(&self) -> Place<'_> {
        match *self {
            Self::Nowhere => ((0, 0, 0, 0, 0), None),
            Self::Stream {
                sequence,
                stored_at,
                ..
            } => ((1, sequence, stored_at, 0, 0), None),
            Self::Entry {
                ledger,
                entry,
                partition,
                index,
                ..
            } => ((2, ledger, entry, partition, index), None),
            Self::Opaque(ref bytes) => ((3, 0, 0, 0, 0), Some(bytes)),
        }
    }

    /// When the message was published, as time since the Unix epoch, if the position says.
    pub fn published_at(&self) -> Option<Duration> {
        match *self {
            Self::Stream { stored_at, .. } => Some(Duration::from_nanos(stored_at)),
            Self::Entry { published_at, .. } => Some(Duration::from_millis(published_at)),
            Self::Nowhere | Self::Opaque(_) => None,
        }
    }

    /// Reads what a Pulsar position displays as, which leaves out its time.
    pub fn parse_entry(text: &str) -> Option<Self> {
        let mut parts = text.split(':');
        Some(Self::Entry {
            ledger: parts.next()?.parse().ok()?,
            entry: parts.next()?.parse().ok()?,
            partition: parts.next()?.parse().ok()?,
            index: parts.next().map_or(Ok(-1), str::parse).ok()?,
            published_at: 0,
        })
    }

    /// Text that no other message of the same source has, if the broker keeps it.
    pub fn id(&self) -> Option<String> {
        match self {
            Self::Nowhere => None,
            // The time tells a stream from a later one of the same name.
            Self::Stream {
                sequence,
                stored_at,
                ..
            } => Some(format!("{sequence}-{stored_at}")),
            Self::Entry { .. } | Self::Opaque(_) => Some(self.to_string()),
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Nowhere => f.write_str("none"),
            Self::Opaque(bytes) => {
                let length = bytes.iter().rposition(|it| *it != 0).map_or(1, |it| it + 1);
                bytes[..length]
                    .iter()
                    .try_for_each(|it| write!(f, "{it:02x}"))
            }
            Self::Stream { sequence, .. } => write!(f, "{sequence}"),
            Self::Entry {
                ledger,
                entry,
                partition,
                index,
                ..
            } => {
                write!(f, "{ledger}:{entry}:{partition}")?;
                if index >= 0 {
                    write!(f, ":{index}")?;
                }
                Ok(())
            }
        }
    }
}
