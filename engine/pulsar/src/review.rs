//! What can be learnt about a mount's topics without writing.

use callboard_core::broker::{CheckReport, Depth, Plan};
use futures_util::future::join_all;
use pulsar::proto::{self, ServerError};

use crate::{
    PulsarSubscription, SubscriptionType,
    client::PulsarConnection,
    connection::link::{Attachment, Role},
    consumer::needs_notes,
    dead_letters::letter_topics,
    protocol::{
        fault::{Fault, patiently},
        frame::command,
    },
    retention::{
        Content,
        policies::{self, Action},
    },
    source::{Topics, topic},
};

/// What the app does with a topic.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Source,
    Replies,
    Keeps(Content),
}

pub(crate) async fn mount(
    connection: &PulsarConnection,
    plan: &Plan,
    source: &PulsarSubscription,
    depth: Depth,
) -> CheckReport {
    let mut report = CheckReport::default();
    if plan.is_keyed && source.type_for(plan) == SubscriptionType::Shared {
        report.of(&plan.name).problems([
            "a Shared subscription spreads each key's messages over the replicas, so they keep their \
             order only while there is one; declare no type, or `Failover`"
                .to_owned(),
        ]);
    }
    let is_schedule = plan.source.get::<PulsarSubscription>().is_none();
    let named = match &source.topics {
        _ if is_schedule => &[],
        Topics::Named(topics) => &topics[..],
        Topics::Matching(_) => &[],
    };
    let letters = letter_topics(connection, plan, source)
        .await
        .unwrap_or_default();
    let retries = named
        .iter()
        .filter(|_| !plan.is_keyed && !plan.has_log)
        .map(|it| source.retry_topic(it));
    let mut topics = Vec::from_iter(
        letters
            .into_iter()
            .map(|it| (it, Use::Keeps(Content::Letters))),
    );
    topics.extend(retries.map(|it| (it, Use::Keeps(Content::Retries))));
    if connection.admin.is_none() {
        let example = format!("TOPIC{}", source.letter_suffix());
        let example = topics.first().map_or(&example, |(name, _)| name);
        let kept = match plan.has_log {
            true => "dead letters or the partitions' logs",
            false => "dead letters or waiting retries",
        };
        let text = format!(
            "without `PulsarBroker::admin_url` it is not known whether a message TTL or a backlog quota \
             that evicts removes {kept}. {} and {} show them, and {} ends the first",
            policies::command("get-message-ttl -ap", example),
            policies::command("get-backlog-quota -ap", example),
            policies::ttl_command(example),
        );
        match depth {
            // Start-up logs these as warnings.
            Depth::Start => report.of(&plan.name).problems([text]),
            Depth::Check => report.of(&plan.name).unchecked(text),
        }
    }
    topics.extend(
        (needs_notes(plan) && !plan.has_log)
            .then(|| (source.notes_topic(), Use::Keeps(Content::Notes))),
    );
    topics.extend(named.iter().map(|it| (it.clone(), Use::Source)));
    if depth == Depth::Check && named.is_empty() && !is_schedule {
        report.of(&plan.name).unchecked(
            "the permissions on the topics that the pattern matches, and on their retry topics",
        );
    }
    if let Some(name) = source.only_topic().ok().filter(|_| plan.has_log) {
        let log = format!("{name}{}", topic::LOG);
        let mut findings = report.of(&plan.name);
        match patiently(|| connection.lookup.would_make(&log)).await {
            Ok(true) if depth == Depth::Check => findings.unchecked(format!(
                "the permissions on the topics of its logs and channels, beside {name:?}"
            )),
            Ok(true) => {}
            Ok(false) => findings.problems([format!(
                "its logs and channels need topics beside {name:?}, and the broker makes none there"
            )]),
            Err(fault) => findings.problems([format!(
                "its logs and channels need topics beside {name:?}: {}",
                fault.text
            )]),
        }
    }
    let each = topics
        .iter()
        .map(|(name, usage)| review(connection, &plan.name, name, *usage, &source.name, depth));
    join_all(each)
        .await
        .into_iter()
        .for_each(|it| report.add(it));
    report
}

pub(crate) async fn replies(
    connection: &PulsarConnection,
    mount: &str,
    name: &str,
    depth: Depth,
) -> CheckReport {
    review(connection, mount, name, Use::Replies, "", depth).await
}

async fn review(
    connection: &PulsarConnection,
    mount: &str,
    name: &str,
    usage: Use,
    subscription: &str,
    depth: Depth,
) -> CheckReport {
    let mut report = CheckReport::default();
    let (mut findings, short) = (report.of(mount), topic::short(name));
    let purpose = match usage {
        Use::Source => "messages",
        Use::Replies => "replies",
        Use::Keeps(content) => content.name(),
    };
    if depth == Depth::Check {
        match try_topic(connection, name, usage, subscription).await {
            Ok(Some(true)) if matches!(usage, Use::Keeps(_)) => findings.unchecked(format!(
                "whether the broker lets the app make its subscription on {short:?}, unless that exists"
            )),
            Ok(Some(true)) => {}
            Ok(Some(false)) => findings.unchecked(format!(
                "the permissions on {short:?}, which does not exist and will be made for {purpose}"
            )),
            Ok(None) => findings.problems([format!(
                "the topic {short:?} does not exist, and the broker makes no topics there; make it, for {purpose}"
            )]),
            Err(fault) => findings.problems([format!("{short:?} cannot be used for {purpose}: {}", fault.text)]),
        }
    }
    if let Use::Keeps(content @ (Content::Letters | Content::Retries)) = usage {
        match policies::threats(connection, name, content, Action::Check).await {
            Ok(threats) => findings.problems(threats.into_iter().map(|it| it.text)),
            Err(fault) => findings.problems([fault.text]),
        }
    }
    report
}

/// Says whether the topic exists. `None` if it does not and would not be made.
async fn try_topic(
    connection: &PulsarConnection,
    name: &str,
    usage: Use,
    subscription: &str,
) -> Result<Option<bool>, Fault> {
    let lookup = &connection.lookup;
    let partitions = patiently(|| lookup.existing_partitions(name)).await?;
    let Some(partition) = partitions.first() else {
        return Ok(patiently(|| lookup.would_make(name))
            .await?
            .then_some(false));
    };
    if usage != Use::Replies {
        // It begins as the real name does, which is what `Prefix` authorisation goes by.
        let name = format!("{subscription}-callboard-check-{:08x}", fastrand::u32(..));
        match connection.try_name(partition, &name).await {
            Err(fault) if fault.code == Some(ServerError::AuthorizationError) => return Err(fault),
            _ => {}
        }
    }
    if usage != Use::Source {
        let link = lookup
            .pool
            .link(&patiently(|| lookup.owner(partition)).await?)
            .await?;
        let producer = Attachment::new(link, Role::Producer);
        let answer = producer.link.request(|request_id| {
            command!(Producer, producer: proto::CommandProducer {
                topic: partition.clone(),
                producer_id: producer.id,
                request_id,
                ..Default::default()
            })
        });
        match answer.await {
            // A real producer names its schema.
            Err(fault) if fault.code != Some(ServerError::IncompatibleSchema) => return Err(fault),
            _ => {}
        }
    }
    Ok(Some(true))
}
