//! One attempt to have the broker store some numbers.

use std::time::Duration;

use async_nats::{Client, HeaderMap, Request, header::NATS_MESSAGE_ID};
use callboard_tests::Wire;
use fastrand::Rng;
use futures_util::{SinkExt, future::join_all};
use prost::Message as _;
use pulsar::{
    Payload,
    message::Message,
    proto::{BaseCommand, MessageMetadata, SingleMessageMetadata, base_command::Type},
};
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};

use crate::{journal, service::SUBJECT};

/// Short, since an election drops publishes without a word, and the id makes a repeat harmless.
const NATS_TIMEOUT: Duration = Duration::from_secs(1);
/// Long, since a killed broker closes the connection, and a repeat may be stored twice.
const PULSAR_TIMEOUT: Duration = Duration::from_secs(30);
const PRODUCER: &str = "soak";

pub enum Publisher {
    JetStream(Client),
    Pulsar {
        port: u16,
        wire: Option<Box<Wire>>,
        /// Picks the size of the producer batches.
        dice: Rng,
    },
}

impl Publisher {
    /// Removes from `numbers` those that the broker confirms. It is an error if any remain.
    pub async fn send(&mut self, numbers: &mut Vec<u64>) -> Result<(), String> {
        match self {
            Self::JetStream(client) => {
                let receipts = join_all(numbers.iter().map(|it| publish(client, *it))).await;
                let mut confirmed = receipts.iter().map(Result::is_ok);
                numbers.retain(|_| confirmed.next() != Some(true));
                receipts.into_iter().collect()
            }
            Self::Pulsar { port, wire, dice } => {
                let per_entry = [1, 5, 20, 100][dice.usize(..4)];
                let attempt = async {
                    // A connection that fails is not put back.
                    let mut open = match wire.take() {
                        Some(open) => open,
                        None => connect(*port).await?.into(),
                    };
                    produce(&mut open, numbers, per_entry).await?;
                    *wire = Some(open);
                    Ok(())
                };
                let attempt = timeout(PULSAR_TIMEOUT, attempt).await;
                attempt.map_err(|error| error.to_string())?
            }
        }
    }
}

async fn publish(client: &Client, number: u64) -> Result<(), String> {
    let mut headers = HeaderMap::new();
    headers.insert(NATS_MESSAGE_ID, number.to_string());
    let request = Request::new()
        .headers(headers)
        .payload(number.to_string().into())
        .timeout(Some(NATS_TIMEOUT));
    let receipt = client.send_request(SUBJECT, request).await;
    let receipt = receipt.map_err(|error| error.to_string())?;
    match serde_json::from_slice::<Value>(&receipt.payload) {
        Ok(receipt) if receipt["error"].is_null() && receipt["seq"].as_u64() > Some(0) => Ok(()),
        other => Err(format!("{other:?}")),
    }
}

async fn connect(port: u16) -> Result<Wire, String> {
    let socket = TcpStream::connect(("127.0.0.1", port)).await;
    let mut wire = Wire::new(socket.map_err(|error| error.to_string())?);
    wire.send(Type::Connect, |it| {
        it.connect.get_or_insert_default().protocol_version = Some(12);
    })
    .await;
    expect(&mut wire, Type::Connected).await?;
    // The broker takes charge of a topic only when it is looked up.
    wire.send(Type::Lookup, |it| {
        it.lookup_topic.get_or_insert_default().topic = SUBJECT.into();
    })
    .await;
    expect(&mut wire, Type::LookupResponse).await?;
    wire.send(Type::Producer, |it| {
        let producer = it.producer.get_or_insert_default();
        (producer.topic, producer.producer_name) = (SUBJECT.into(), Some(PRODUCER.into()));
    })
    .await;
    expect(&mut wire, Type::ProducerSuccess).await?;
    Ok(wire)
}

async fn produce(wire: &mut Wire, numbers: &mut Vec<u64>, per_entry: usize) -> Result<(), String> {
    for members in numbers.chunks(per_entry) {
        let fed = wire.0.feed(entry(members)).await;
        fed.map_err(|error| error.to_string())?;
    }
    wire.0.flush().await.map_err(|error| error.to_string())?;
    // Receipts come in the order of their entries.
    while !numbers.is_empty() {
        expect(wire, Type::SendReceipt).await?;
        numbers.drain(..per_entry.min(numbers.len()));
    }
    Ok(())
}

/// A producer batch, or a plain entry for a single number.
fn entry(members: &[u64]) -> Message {
    let metadata = MessageMetadata {
        producer_name: PRODUCER.into(),
        sequence_id: members[0],
        publish_time: journal::now().as_millis() as u64,
        num_messages_in_batch: (members.len() > 1).then_some(members.len() as i32),
        ..Default::default()
    };
    let mut data = Vec::new();
    for payload in members.iter().map(u64::to_string) {
        if members.len() > 1 {
            let single = SingleMessageMetadata {
                payload_size: payload.len() as i32,
                ..Default::default()
            };
            data.extend((single.encoded_len() as u32).to_be_bytes());
            data.extend(single.encode_to_vec());
        }
        data.extend(payload.bytes());
    }
    let mut command = BaseCommand::default();
    command.set_type(Type::Send);
    let send = command.send.get_or_insert_default();
    (send.sequence_id, send.num_messages) = (members[0], metadata.num_messages_in_batch);
    let payload = Some(Payload { metadata, data });
    Message { command, payload }
}

async fn expect(wire: &mut Wire, kind: Type) -> Result<(), String> {
    let command = wire.next().await.ok_or("the broker hung up")?.command;
    if command.r#type() == kind {
        return Ok(());
    }
    let (error, send_error) = (command.error, command.send_error);
    Err(format!("no {kind:?}: {error:?} {send_error:?}"))
}
