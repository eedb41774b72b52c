//! The first half of start-up: connect, and find every mistake without changing anything.

use std::{collections::HashSet, rc::Rc};

use callboard_core::{
    Layers,
    publish::{Address, Parcel, Post},
};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::{
    Broker, Problem,
    broker::{Connection, Identity},
    mistakes,
    mount::Plan,
    mounts::{Bind, Roster},
    source::Kind,
    trace,
};

/// How many subscriptions are checked or opened at once on one broker.
pub(crate) const AT_ONCE: usize = 32;

/// One broker's share of the app.
pub(crate) struct Side {
    pub(crate) connection: Box<dyn Connection>,
    pub(crate) plans: Vec<Plan>,
    pub(crate) binds: Vec<Bind>,
    pub(crate) parcels: Option<mpsc::UnboundedReceiver<Parcel>>,
}

pub(crate) async fn survey(
    brokers: Vec<(Broker, Roster)>,
    layers: &Layers,
    identity: &Rc<Identity>,
) -> Result<(Vec<Side>, Vec<Post>), Vec<Problem>> {
    let mut problems = Vec::new();
    if identity.app.trim().is_empty() {
        problems.push(Problem::general(
            "the app has no name; give one to `AppInfo::new`",
        ));
    }
    if brokers.is_empty() {
        problems.push(Problem::general(
            "the app has no broker; add one with `with_broker`",
        ));
    }
    let (mut posts, mut transports, mut all_plans, mut rest) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (Broker(transport), roster) in brokers {
        let family = transport.family();
        let (parcels, inbox) = mpsc::unbounded_channel();
        let codec = roster.defaults.plan.settings.codec.unwrap_or_default();
        let mut plans: Vec<_> = roster.mounts.into_iter().map(|mount| mount.plan).collect();
        for settings in plans.iter_mut().map(|plan| &mut plan.settings) {
            settings.layers = trace::layers(family)
                .around(layers)
                .around(&settings.layers);
            // What was included before the defaults were set keeps the format that it had.
            settings.codec.get_or_insert_default();
        }
        mistakes::resolve(&mut plans, family, &identity.app, &identity.instance);
        for plan in &plans {
            let mistakes = mistakes::of(plan, family).into_iter();
            problems.extend(mistakes.map(|text| Problem::of(&plan.name, text)));
        }
        transports.push(transport);
        posts.push(Post {
            name: roster.broker_name,
            family,
            codec,
            parcels,
        });
        all_plans.push(plans);
        rest.push((roster.binds, inbox));
    }
    problems.extend(mistakes::clashes(all_plans.iter().map(|plans| &plans[..])));

    let mut connections = Vec::new();
    for transport in transports {
        // No broker's coming would let the app start.
        if !problems.is_empty() {
            identity.wait.end();
        }
        let address = transport.address();
        let connection = transport.connect(identity.clone()).await;
        let failure = |cause| {
            problems.push(Problem::general(format!(
                "cannot connect to {address}: {cause}"
            )))
        };
        connections.push(connection.map_err(failure).ok());
    }

    let to_be_streamed: Vec<_> = all_plans.iter().map(|it| streamed_by(it)).collect();
    for (broker, plans) in all_plans.iter_mut().enumerate() {
        let mistakes = stream::iter(plans).map(async |plan| {
            let mut mistakes = Vec::new();
            // Only names that have passed the checks are ever sent to a broker.
            if let Some(connection) = &connections[broker]
                && plan.source.mistakes().is_empty()
            {
                mistakes.extend(connection.check(plan).await);
            }
            mistakes.extend(
                route_replies(plan, broker, &posts, &connections, &to_be_streamed)
                    .await
                    .err(),
            );
            let name = plan.name.clone();
            stream::iter(mistakes).map(move |text| Problem::of(&name, text))
        });
        problems.extend(
            mistakes
                .buffered(AT_ONCE)
                .flatten()
                .collect::<Vec<_>>()
                .await,
        );
    }
    if !problems.is_empty() {
        return Err(problems);
    }
    identity.wait.renew();
    let sides = connections.into_iter().flatten().zip(all_plans).zip(rest);
    let sides = sides.map(|((connection, plans), (binds, inbox))| Side {
        connection,
        plans,
        binds,
        parcels: Some(inbox),
    });
    Ok((sides.collect(), posts))
}

/// The sources whose streams the app makes if they are missing, which it does after the survey.
fn streamed_by(plans: &[Plan]) -> Vec<Kind> {
    let sources = plans.iter().filter_map(|plan| match &plan.source {
        Kind::JetStream(source) => Some(source),
        _ => None,
    });
    let makers = sources.clone().filter(|source| source.creates.is_some());
    let made: HashSet<_> = makers.map(|source| &source.stream).collect();
    let sources = sources.filter(|source| made.contains(&source.stream));
    sources.cloned().map(Kind::JetStream).collect()
}

async fn route_replies(
    plan: &mut Plan,
    home: usize,
    posts: &[Post],
    connections: &[Option<Box<dyn Connection>>],
    to_be_streamed: &[Vec<Kind>],
) -> Result<(), String> {
    let Some(destination) = &plan.reply_to else {
        return Ok(());
    };
    let explain = |fault| format!("reply_to({:?}): {fault}", destination.to_string());
    let mut address = Address::find(destination, posts, home).map_err(explain)?;
    if address.broker == home && plan.source.reads(&address.name) {
        return Err(explain(
            "this subscription would read its own replies; choose a destination outside its source"
                .into(),
        ));
    }
    if let Some(connection) = &connections[address.broker] {
        let is_streamed = connection
            .is_streamed(&address.name)
            .await
            .map_err(explain)?;
        let mut sources = to_be_streamed[address.broker].iter();
        let will_be = sources.any(|source| source.reads(&address.name));
        match if will_be { Some(true) } else { is_streamed } {
            Some(false) if address.needs_stream => {
                return Err(explain("no stream stores that subject; create one".into()));
            }
            // The safer kind of confirmation is used wherever it can be had.
            Some(true) if destination.is_bare() => address.needs_stream = true,
            _ if destination.is_bare() => {
                connection.listen_for_stream(&address.name, is_streamed.is_none());
            }
            _ => {}
        }
    }
    plan.reply_address = Some(address);
    Ok(())
}
