//! What can be learnt without writing about an app's letters, retries and replies on NATS.

use callboard_core::{
    BrokerError,
    broker::{AT_ONCE, CheckReport, Depth, Findings, Plan},
    publish::Address,
};
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::Value;

use super::NatsConnection;
use crate::{
    JetStreamSubject,
    connection::{
        account::Account,
        api::{Api, limit},
        link::Link,
        streams,
        streams::REPLICAS,
    },
    dead_letters::stream::{letters_of, loses_letters},
    jetstream,
    source::{Core, copies::Route},
};

impl NatsConnection {
    pub(crate) async fn review_mounts(&self, plans: &[Plan], depth: Depth) -> CheckReport {
        let mut report = CheckReport::default();
        if plans.is_empty() {
            return report;
        }
        let fault = self
            .review_letter_stream(plans, depth, &mut report.general())
            .await;
        if depth == Depth::Check {
            self.review_logs(plans, &mut report.general()).await;
        }
        let reviews = stream::iter(plans).map(async |plan| {
            let mut report = CheckReport::default();
            let findings = &mut report.of(&plan.name);
            if let Some(source) = plan.source.get().filter(|_| !plan.has_log) {
                let reviewed =
                    jetstream::review(&self.sources, source, plans, depth, findings).await;
                reviewed.unwrap_or_else(|cause| findings.unchecked(cause));
            }
            if let Some(source) = plan
                .source
                .get()
                .filter(|_| plan.has_log && depth == Depth::Check)
            {
                findings.problems(
                    jetstream::seek::review(&self.sources, source, plans)
                        .await
                        .err(),
                );
            }
            self.review_letters(plan, fault.as_deref(), depth, findings)
                .await;
            findings.problems(loses_order(plan, plans));
            if let Some(route) = Route::of(plan, plans, "").filter(|_| depth == Depth::Check) {
                self.review_core(&route, findings).await;
            }
            report
        });
        let mut reviews = reviews.buffered(AT_ONCE);
        while let Some(more) = reviews.next().await {
            report.add(more);
        }
        report
            .general()
            .unchecked("the limits on the account's connections and subscriptions");
        if !self.api.link.is_own {
            report
                .general()
                .unchecked("permissions, which the host's client does not report");
        }
        report
    }

    /// Start-up finds the same by using them.
    async fn review_logs(&self, plans: &[Plan], findings: &mut Findings<'_>) {
        let has_logs = plans.iter().any(|it| it.has_log);
        let has_lease = |it: &Plan| it.is_keyed && it.source.durable().is_some();
        if !has_logs && !plans.iter().any(has_lease) {
            return;
        }
        for subject in self.logs.review(has_logs).await {
            let fault = match subject {
                Ok(subject) => denial(&self.api.link, &subject, Depth::Check).await,
                Err(fault) => Some(fault.to_string()),
            };
            findings.problems(fault.map(|it| format!("replicas cannot agree on who works: {it}")));
        }
    }

    /// Returns why the default stream can take no letter, if it cannot.
    async fn review_letter_stream(
        &self,
        plans: &[Plan],
        depth: Depth,
        findings: &mut Findings<'_>,
    ) -> Option<String> {
        let (stream, api) = (&self.letters.stream, &self.api);
        let name = &stream.name;
        let fault = match api.stream(name).await {
            Ok(Some(info)) => {
                findings.problems(self.too_few_replicas(&info["config"], plans).await);
                if info["config"]["storage"] == "memory" {
                    findings.unchecked(format!("whether letters are replayed before a restart empties stream {name}, which is in memory"));
                }
                let fault = stream.fault(&info["config"]).or(streams::refuses(&info));
                fault.map(|fault| format!("it {fault}"))
            }
            Ok(None) if depth == Depth::Check => {
                findings.unchecked(format!(
                    "whether the servers have room for stream {name}, which is made at first need"
                ));
                let account = Account::of(api).await;
                let refusal = account
                    .refuses_stream(name, &[&stream.subjects()], &stream.settings)
                    .await;
                refusal.map(|it| format!("it cannot be made: {it}"))
            }
            Ok(None) => None,
            Err(error) if error.is_absent() => Some(error.to_string()),
            Err(error) => {
                findings.unchecked(format!(
                    "whether stream {name} exists and can keep letters: {error}"
                ));
                None
            }
        };
        fault.map(|fault| format!("stream {name}: {fault}"))
    }

    async fn too_few_replicas(&self, config: &Value, plans: &[Plan]) -> Option<String> {
        let (stream, has) = (&self.letters.stream, config["num_replicas"].as_u64()?);
        let wanted = match stream.settings.replicas {
            Some(replicas) => replicas.into(),
            None if has >= REPLICAS.into() => return None,
            None => self.servers(plans).await.min(REPLICAS.into()),
        };
        (has < wanted).then(|| {
            format!(
                "stream {name} keeps its dead letters on {has} of the {wanted} servers that it should; \
                 run `nats stream edit {name} --replicas {wanted}`",
                name = stream.name
            )
        })
    }

    /// How many servers the cluster has at least, or is taken to have if it does not say.
    async fn servers(&self, plans: &[Plan]) -> u64 {
        let server = self.api.link.client.server_info();
        let mut count = match server.connect_urls.len() {
            0 if server.cluster.is_some() && server.domain.is_none() => REPLICAS.into(),
            advertised => advertised as u64,
        };
        let source = plans
            .iter()
            .find_map(|it| it.source.get::<JetStreamSubject>());
        let source = source.filter(|_| !self.sources.is_imported());
        if let Some(source) = source
            && let Ok(Some(info)) = self.api.stream(&source.stream).await
        {
            count = count.max(info["config"]["num_replicas"].as_u64().unwrap_or(1));
        }
        count
    }

    /// `fault` is the default stream's.
    async fn review_letters(
        &self,
        plan: &Plan,
        fault: Option<&str>,
        depth: Depth,
        findings: &mut Findings<'_>,
    ) {
        let (link, is_core) = (&self.api.link, plan.source.get::<Core>().is_some());
        if let Some(subject) = &plan.dead_letter {
            let denial = denial(link, subject, depth).await;
            findings.problems(denial.map(|it| format!("dead_letter({subject:?}): {it}")));
            match self.api.stream_for(subject).await {
                Ok(Some((name, info))) if loses_letters(&info["config"]).is_none() => {
                    let refusal = streams::refuses(&info);
                    findings.problems(
                        refusal
                            .map(|it| format!("stream {name:?} takes no dead letter, as it {it}")),
                    );
                    if limit(&info["config"], "max_age").is_some() {
                        findings.unchecked(format!(
                            "whether letters are replayed within the max_age of stream {name:?}"
                        ));
                    }
                    return;
                }
                Ok(_) => {}
                Err(error) => findings.unchecked(format!(
                    "whether a stream keeps letters on {subject:?}: {error}"
                )),
            }
        }
        let subject = self.letters.stream.subject(&letters_of(&plan.name));
        let fault = match fault {
            Some(fault) => Some(fault.to_owned()),
            None => denial(link, &subject, depth).await,
        };
        let Some(mut fault) = fault else {
            return;
        };
        if is_core {
            let folder = (depth == Depth::Check).then(|| self.instance.state.check().err());
            let Some(no_folder) = folder.flatten() else {
                return;
            };
            fault = format!("{fault}; {no_folder}");
        }
        findings.problems(Some(format!("no dead letter can be stored: {fault}")));
    }

    async fn review_core(&self, route: &Route, findings: &mut Findings<'_>) {
        let link = &self.api.link;
        for subject in [Some(&*route.source.subject), route.extra_subject()]
            .into_iter()
            .flatten()
        {
            // Outside the queue group, whose messages it would take.
            let subscribe = link.client.subscribe(subject.to_owned());
            let subscribe = subscribe.map(|it| it.map_err(BrokerError::unavailable));
            match (link.confirmed(&[subject], None, subscribe).await, &route.source.group) {
                (Ok(_), _) => {}
                (Err(cause), None) => findings.problems(Some(cause)),
                (Err(_), Some(group)) => findings.unchecked(format!(
                    "whether it may read {subject:?} in queue group {group:?}; outside the group it may not"
                )),
            }
        }
        let denial = denial(link, &route.destination, Depth::Check).await;
        let folder = self
            .instance
            .keeps_copies
            .then(|| self.instance.state.check().err())
            .flatten();
        findings.problems(denial.map(|it| format!("no retry can be published: {it}")));
        findings.problems(folder.map(|it| format!("no retry can be saved: {it}")));
    }
}

pub(crate) async fn reply(api: &Api, address: &Address, depth: Depth, findings: &mut Findings<'_>) {
    let subject = &*address.name;
    let fault = match api.stream_for(subject).await {
        Ok(Some((name, info))) => streams::refuses(&info).map(|it| format!("stream {name:?} {it}")),
        Ok(None) if !api.is_one_of_several() => None,
        _ => {
            findings.unchecked(format!(
                "whether a stream stores the replies on {subject:?}; none can be seen from here, \
                 so a reply that nothing hears is retried. `Destination::subject` or `::stream` settles it"
            ));
            None
        }
    };
    let fault = denial(&api.link, subject, depth).await.or(fault);
    findings.problems(fault.map(|it| format!("no reply can be published to {subject:?}: {it}")));
}

/// Why this user may not publish to `subject`. The server looks at that permission first, and then
/// refuses a reply subject that is reserved for itself, so nobody gets the message. It logs each
/// refusal, which is why start-up does not ask.
async fn denial(link: &Link, subject: &str, depth: Depth) -> Option<String> {
    if depth != Depth::Check || !link.is_own {
        return None;
    }
    let reserved = "$JS.ACK.callboard.check";
    let send = link
        .client
        .publish_with_reply(subject.to_owned(), reserved, "".into());
    let send = send.map(|it| it.map_err(BrokerError::unavailable));
    link.confirmed(&[subject], None, send)
        .await
        .err()
        .map(|it| it.to_string())
}

/// Why a keyed Core mount cannot keep its order, if it cannot.
fn loses_order(plan: &Plan, plans: &[Plan]) -> Vec<String> {
    let Some(route) = Route::of(plan, plans, "").filter(|_| plan.is_keyed) else {
        return Vec::new();
    };
    let group = route.source.group().map(|group| {
        format!(
            "queue group {group:?} spreads each key's messages over the replicas, so they keep their \
             order only while there is one; read a JetStream stream for order across replicas"
        )
    });
    let retries = route.retry_handler.map(|other| {
        format!("`{other}` runs its retries, so a key goes on without them; give `out_retry` a subject that no other mount reads")
    });
    group.into_iter().chain(retries).collect()
}
