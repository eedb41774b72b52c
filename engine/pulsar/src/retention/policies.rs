//! The policies that remove unacknowledged messages, which only the admin API shows.

use std::time::Duration;

use callboard_core::broker::Concern;
use serde_json::{Value, json};

use super::{Content, MADE_TOPIC};
use crate::{
    client::PulsarConnection,
    connection::admin::{Admin, paths},
    protocol::fault::{Fault, patiently},
    source::topic,
};

const NO_TTL: &str = "set-message-ttl -t 0";
const EVICTION: &str = "consumer_backlog_eviction";
/// A full topic then refuses what is new, which stays in its source.
const REFUSAL: &str = "producer_exception";

/// A policy that removes what a topic keeps.
pub(crate) struct Threat {
    /// It names the command that ends it.
    pub(crate) text: String,
    /// How long a message is safe from it.
    pub(crate) safe_for: Duration,
}

/// What is done about a policy on a topic that the engine made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Override,
    /// Nothing, and it is no threat either, since the running app overrides it.
    Check,
}

/// A policy with a harmful value. A limit on age counts before it has one, since the broker applies
/// a namespace's new value at once.
struct Harm {
    /// Whether someone has set it on this very topic. That is never overridden.
    is_deliberate: bool,
    /// The path and the body that override it.
    request: (String, Value),
    removal: Option<Removal>,
}

struct Removal {
    what: String,
    safe_for: Duration,
    command: String,
}

/// A `pulsar-admin` command about a topic, safe to paste into a shell.
pub(crate) fn command(action: &str, name: &str) -> String {
    let mut name = topic::full(name);
    if name.contains(|it: char| !it.is_ascii_alphanumeric() && !"-_./:=".contains(it)) {
        name = format!("'{}'", name.replace('\'', r"'\''"));
    }
    format!("`pulsar-admin topicPolicies {action} {name}`")
}

pub(crate) fn ttl_command(name: &str) -> String {
    command(NO_TTL, name)
}

/// The threats to a topic that remain. There are none without the admin API, or without the topic.
pub(crate) async fn threats(
    connection: &PulsarConnection,
    name: &str,
    content: Content,
    action: Action,
) -> Result<Vec<Threat>, Fault> {
    let Some(admin) = &connection.admin else {
        return Ok(Vec::new());
    };
    let short = topic::short(name);
    let asking = async {
        let partitions = patiently(|| connection.lookup.existing_partitions(name)).await?;
        let (whole, namespace) = paths(topic::split(name).0);
        let stats = match partitions.first() {
            Some(first) => admin.get(&format!("{}/stats", paths(first).0)).await?,
            None => Value::Null,
        };
        // This also shows whether the role may read policies at all.
        if !stats.is_object() && !admin.get(&namespace).await?.is_object() {
            let text = "admin_url does not know its namespace; give the broker's address, without `/admin/v2`";
            return Err(Fault::new(Concern::Subscription, text));
        }
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let subscriptions = || {
            stats["subscriptions"]
                .as_object()
                .into_iter()
                .flat_map(|it| it.values())
        };
        let is_ours = subscriptions().any(|it| it["subscriptionProperties"][MADE_TOPIC] == "true");
        let mut threats = Vec::new();
        for harm in harms(admin, &whole, &namespace, content).await? {
            let (policy, body) = &harm.request;
            let why = match action {
                _ if !is_ours => "the engine did not make that topic".to_owned(),
                _ if harm.is_deliberate => "it is that topic's own policy".to_owned(),
                Action::Check => continue,
                Action::Override => match admin.post(&format!("{whole}/{policy}"), body).await {
                    Ok(()) => continue,
                    Err(fault) => fault.text,
                },
            };
            threats.extend(harm.removal.map(|it| Threat {
                text: format!(
                    "{} removes {} from {short:?}, and is not overridden ({why}); run {}",
                    it.what,
                    content.name(),
                    command(&it.command, topic::split(name).0),
                ),
                safe_for: it.safe_for,
            }));
        }
        Ok(threats)
    };
    asking
        .await
        .map_err(|fault| fault.during(format_args!("read the policies of {short:?}")))
}

async fn harms(
    admin: &Admin,
    topic: &str,
    namespace: &str,
    content: Content,
) -> Result<Vec<Harm>, Fault> {
    // The topic's own value, the namespace's, and the one in force, which may be the broker's.
    let levels = async |policy: &str| {
        let paths = [
            format!("{topic}/{policy}"),
            format!("{namespace}/{policy}"),
            format!("{topic}/{policy}?applied=true"),
        ];
        futures_util::future::try_join_all(paths.iter().map(|it| admin.get(it))).await
    };
    let first = |levels: Vec<Value>| {
        let found = levels.into_iter().enumerate().find(|(_, it)| !it.is_null());
        found.map_or((Value::Null, false), |(level, value)| (value, level == 0))
    };
    let positive = |value: &Value| value.as_u64().filter(|it| *it > 0);
    let mut harms = Vec::new();

    let (ttl, is_deliberate) = first(levels("messageTTL").await?);
    let removal = positive(&ttl).map(|seconds| Removal {
        what: format!("a message TTL of {seconds} s"),
        safe_for: Duration::from_secs(seconds),
        command: NO_TTL.into(),
    });
    harms.push(Harm {
        is_deliberate,
        request: ("messageTTL?messageTTL=0".into(), Value::Null),
        removal,
    });

    // Only a broker that has replicated subscriptions switched off needs this.
    let (expiry, is_deliberate) = first(levels("subscriptionExpirationTime").await?);
    harms.extend(positive(&expiry).map(|_| Harm {
        is_deliberate,
        request: (
            "subscriptionExpirationTime?subscriptionExpirationTime=0".into(),
            Value::Null,
        ),
        removal: None,
    }));

    // Without delays, the copies would come back at once and wait in the process.
    if content == Content::Retries {
        let (delays, is_deliberate) = first(levels("delayedDelivery").await?);
        harms.extend((delays["active"] == false).then(|| Harm {
            is_deliberate,
            request: (
                "delayedDelivery".into(),
                json!({ "active": true, "tickTime": 1000 }),
            ),
            removal: None,
        }));
    }

    let quotas = levels("backlogQuotaMap").await?;
    for (kind, field) in [
        ("destination_storage", "limitSize"),
        ("message_age", "limitTime"),
    ] {
        let (quota, is_deliberate) = first(quotas.iter().map(|it| it[kind].clone()).collect());
        let (limit, evicts) = (positive(&quota[field]), quota["policy"] == EVICTION);
        // A limit on size stays. One on age would refuse all that is new for the sake of something old.
        let size = limit.filter(|_| field == "limitSize");
        if field == "limitSize" && !(size.is_some() && evicts) {
            continue;
        }
        let removal = limit.filter(|_| evicts).map(|limit| {
            let (what, safe_for, option) = match size {
                Some(_) => ("bytes", Duration::ZERO, format!("-l {limit}")),
                None => ("s", Duration::from_secs(limit), "--limitTime=-1".to_owned()),
            };
            Removal {
                what: format!("a backlog quota that evicts at {limit} {what}"),
                safe_for,
                command: format!("set-backlog-quota -t {kind} {option} -p {REFUSAL}"),
            }
        });
        let size = size.map_or(json!(-1), Value::from);
        harms.push(Harm {
            is_deliberate,
            request: (
                format!("backlogQuota?backlogQuotaType={kind}"),
                json!({ "limitSize": size, "limitTime": -1, "policy": REFUSAL }),
            ),
            removal,
        });
    }
    Ok(harms)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_topic_s_name_stays_one_word_of_a_command() {
        let command = super::command("stats", "it's; rm *");
        assert_eq!(
            command,
            r"`pulsar-admin topicPolicies stats 'persistent://public/default/it'\''s; rm *'`"
        );
    }
}
