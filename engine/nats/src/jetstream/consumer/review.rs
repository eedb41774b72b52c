//! What can be learnt of a JetStream source without writing, besides what start-up refuses.

use callboard_core::{
    BrokerError,
    broker::{Depth, Findings, Plan},
};
use serde_json::{Value, json};

use super::{Consumer, config, filters};
use crate::{
    JetStreamSubject,
    connection::{
        account::Account,
        api::{Api, limit},
    },
    jetstream::retention,
    source::Start,
    subject,
};

pub(crate) async fn review(
    api: &Api,
    source: &JetStreamSubject,
    siblings: &[Plan],
    depth: Depth,
    findings: &mut Findings<'_>,
) -> Result<(), BrokerError> {
    let name = &source.stream;
    let Some(stream) = config::stream(api, source).await? else {
        if depth == Depth::Start {
            return Ok(());
        }
        let subjects = config::subjects_read(name, siblings);
        let settings = source.creates.clone().unwrap_or_default();
        let refusal = Account::of(api)
            .await
            .refuses_stream(name, &subjects, &settings)
            .await;
        findings.problems(refusal.map(|it| format!("stream {name:?} cannot be made: {it}")));
        findings.unchecked(format!("whether the servers have room for stream {name:?}"));
        let consumer = Consumer::new(api.clone(), source, Value::Null);
        permissions(&consumer, source, true, findings).await;
        return Ok(());
    };
    if stream.is_null() {
        findings.unchecked(format!(
            "the subjects, retention and limits of stream {name:?}, which this user may not see"
        ));
    }
    let mut consumer = Consumer::new(api.clone(), source, stream);
    if let Some(info) = config::durable(api, source).await? {
        consumer.learn(info);
    }
    findings.problems(risks(&consumer));
    if depth == Depth::Start {
        return Ok(());
    }

    let needs_change = if consumer.info.is_null() {
        findings.problems(refusal(&consumer, source).await);
        true
    } else {
        findings.problems(consumer.pause());
        findings.problems(retention::overtaken_before(&consumer));
        config::update(api, &consumer.stream_info, &consumer.info, source)
            .await?
            .is_some()
    };
    permissions(&consumer, source, needs_change, findings).await;
    Ok(())
}

async fn permissions(
    consumer: &Consumer,
    source: &JetStreamSubject,
    needs_change: bool,
    findings: &mut Findings<'_>,
) {
    let (api, name) = (&consumer.api, &consumer.stream);
    if !api.link.is_own {
        return;
    }
    if needs_change {
        let mut config = json!({});
        filters::set(&mut config, &source.subjects);
        let refusal = api.permits(&consumer.create_operation(&config)).await.err();
        findings
            .problems(refusal.map(|it| format!("its consumer cannot be made or changed: {it}")));
    }
    findings.problems(consumer.rehearse(&consumer.ack_prefix()).await.err());
    if let Err(cause) = api.permits(&format!("STREAM.MSG.GET.{name}")).await {
        findings.unchecked(format!(
            "a message that the client cannot parse could not be found: {cause}"
        ));
    }
}

/// Settings with which it runs, and may lose or hold up messages.
fn risks(consumer: &Consumer) -> Vec<String> {
    let (name, stream) = (&consumer.name, &consumer.stream);
    let (config, streams) = (consumer.config(), &consumer.stream_info["config"]);
    let life = limit(config, "inactive_threshold")
        .or(limit(&streams["consumer_limits"], "inactive_threshold"));
    let life = life.filter(|_| consumer.is_durable && streams["retention"] == "interest");
    let replicas =
        limit(config, "num_replicas").filter(|it| Some(*it) < limit(streams, "num_replicas"));
    let risks = [
        (!config["backoff"].is_null()).then(|| {
            format!("consumer {name:?} has a backoff of its own, which the server adds to each retry's delay")
        }),
        life.map(|life| {
            let life = std::time::Duration::from_nanos(life);
            format!(
                "the server deletes durable {name:?} after {life:?} without a reader, and interest \
                 stream {stream:?} then drops its messages; remove inactive_threshold"
            )
        }),
        replicas.map(|replicas| {
            format!(
                "consumer {name:?} has {replicas} replicas, fewer than its stream; run \
                 `nats consumer edit {stream} {name} --replicas {}`",
                streams["num_replicas"]
            )
        }),
        (!consumer.is_durable && streams["retention"] == "workqueue").then(|| {
            format!(
                "work queue {stream:?} allows one consumer, so a second replica, or a start after \
                 a crash, is refused; name it with `.durable(..)`"
            )
        }),
    ];
    risks.into_iter().flatten().collect()
}

/// Why the server would not make the consumer.
async fn refusal(consumer: &Consumer, source: &JetStreamSubject) -> Option<String> {
    let (api, name, stream) = (&consumer.api, &consumer.stream, &consumer.stream_info);
    let account = Account::of(api).await;
    let limits = [
        limit(&stream["config"], "max_consumers"),
        account.limit("max_consumers"),
    ];
    let count = stream["state"]["consumer_count"].as_u64();
    if let Some(most) = limits.into_iter().flatten().find(|it| count >= Some(*it)) {
        return Some(format!(
            "stream {name:?} has all the {most} consumers that it may have"
        ));
    }
    let limits = [
        limit(&stream["config"]["consumer_limits"], "max_ack_pending"),
        account.limit("max_ack_pending"),
    ];
    let declared = source.max_ack_pending.map(u64::from);
    if let Some(most) = limits.into_iter().flatten().find(|it| declared > Some(*it)) {
        return Some(format!(
            "the server allows a max_ack_pending of {most} at most"
        ));
    }
    if stream["config"]["retention"] != "workqueue" {
        return None;
    }
    if !matches!(source.start, Start::Earliest | Start::Sequence(1)) {
        return Some(format!(
            "work queue {name:?} is read from its start; remove `start_at_..`"
        ));
    }
    let others = api
        .call(&format!("CONSUMER.LIST.{name}"), &Value::Null)
        .await
        .ok()?;
    let overlaps = |other: &&Value| {
        let its = filters::of(&other["config"]);
        its.iter()
            .any(|it| source.subjects.iter().any(|own| subject::overlap(it, own)))
    };
    let rival = &others["consumers"].as_array()?.iter().find(overlaps)?["name"];
    Some(format!(
        "work queue {name:?} allows one consumer of a subject, and has {rival}; share it with `.durable({rival})`"
    ))
}
