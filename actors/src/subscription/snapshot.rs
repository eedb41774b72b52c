//! A subscription's health at one moment.

use callboard_core::{broker::Concern, pace::Trend};

use super::Subscription;
use crate::health::{Counts, Status, SubscriptionHealth, advice, news, plain_cause};

pub(crate) fn snapshot(subscription: &Subscription) -> SubscriptionHealth {
    use Concern::{
        Breaker, Copies, DeadLetters, Flow, Lease, Log, Replies, Stall, Standstill, Target,
    };

    let monitor = &subscription.monitor;
    let (causes, backlog) = (monitor.causes(), monitor.backlog());
    let (is_stopping, pending_retries) = (
        subscription.is_stopping(),
        subscription.retries.lock().count(),
    );
    subscription.mailbox.with(|mailbox| {
        let (stats, gate, oldest_call) =
            (monitor.stats.lock(), &mailbox.gate, mailbox.oldest_call());
        let (queued, parked, running) = (mailbox.queued(), mailbox.parked(), mailbox.running());
        let is_stalled =
            !causes.is_served() || causes.has_any(&[Flow, Lease, Log, Stall, Target, Standstill]);
        SubscriptionHealth {
            name: subscription.name().to_owned(),
            source: subscription.source.to_string(),
            status: match () {
                () if is_stopping => Status::Stopping,
                () if gate.is_paused || causes.has_any(&[Breaker]) => Status::Paused,
                () if is_stalled => Status::Stalled,
                () if !causes.0.is_empty() => Status::Degraded,
                () if queued + parked + running > 0 => Status::Running,
                () => Status::Idle,
            },
            causes: causes.0.values().cloned().collect(),
            plain_causes: Vec::from_iter(causes.0.iter().map(|(it, text)| plain_cause(*it, text))),
            advice: (causes.0.keys().map(|it| advice(*it)))
                .chain(gate.is_paused.then_some("it is paused; resume it to go on"))
                .collect(),
            news: news(stats.trend, stats.is_standby()),
            partitions: stats.partitions.clone(),
            is_paused: gate.is_paused,
            is_ready: causes.is_served()
                && !causes.has_any(&[Copies, DeadLetters, Replies])
                && !is_stopping,
            is_live: !stats.needs_restart,
            backlog: backlog.map(|it| it.total),
            falling_behind: match stats.trend {
                Some(Trend::Behind { growth, .. }) => Some(growth),
                _ => None,
            },
            catches_up_in: match stats.trend {
                Some(Trend::CatchingUp(left)) => Some(left),
                _ => None,
            },
            queued,
            parked,
            running,
            oldest_message: oldest_call.as_ref().map(|(_, message)| message.label()),
            oldest_running: oldest_call.map(|(since, _)| since.elapsed()),
            unsettled: subscription.feed.unsettled(),
            workers: gate.workers(),
            mailbox: gate.max_queued,
            rate_limit: gate.rate(),
            pending_retries,
            pending_letters: subscription.letters.count(),
            counts: Counts {
                order_breaks: mailbox.order_breaks(),
                ..stats.counts
            },
            dead_letters: stats.dead_letters.clone(),
            disconnects: stats.disconnects.clone(),
            queue_time: mailbox.timings.queue,
            kinds: stats.kinds.clone(),
            handler_time: mailbox.timings.handler,
        }
    })
}
