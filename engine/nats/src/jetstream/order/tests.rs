use callboard_core::{Message, Position};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// The owner of a consumer that has delivered nothing, and the time.
fn owner() -> (Order, Instant) {
    let (mut order, mut now) = (Order::new(false), Instant::now());
    order.take_over(now);
    assert_eq!(
        released(look(&mut order, &mut now, Look::default())).len(),
        0
    );
    (order, now)
}

/// A second later, with no pull open.
fn look(order: &mut Order, now: &mut Instant, look: Look) -> Option<Step> {
    order.take_stray_pull();
    (order.is_still, *now) = (true, *now + SECOND);
    let look = Look {
        is_fetching: true,
        is_settled: true,
        ..look
    };
    order.look(look, *now)
}

fn state(pending: u64, leased: usize, deliveries: u64, delivered: u64) -> Look {
    Look {
        pending,
        leased,
        deliveries,
        delivered,
        ..Look::default()
    }
}

/// Says whether it goes on at once.
fn arrive(order: &mut Order, consumer_sequence: u64, sequence: u64) -> bool {
    let mut message = Message::new("jobs", "");
    message.position = Position::Stream {
        sequence,
        stored_at: 0,
        consumer_sequence,
        pending: 0,
    };
    order.count(consumer_sequence, sequence);
    order.admit(Delivery::new(message, 0, 1)).is_some()
}

fn released(step: Option<Step>) -> Vec<u64> {
    let Some(Step::Release(held)) = step else {
        panic!("nothing is released")
    };
    held.iter()
        .map(|it| place(it.0.message.position).0)
        .collect()
}

/// Looks until it recalls.
fn recalled(order: &mut Order, now: &mut Instant, state: Look) -> Vec<u64> {
    match (0..5).find_map(|_| look(order, now, state)) {
        Some(Step::Recall(sequences)) => sequences,
        _ => panic!("nothing is recalled"),
    }
}

#[test]
fn a_gap_is_filled_even_if_a_dropped_message_makes_the_count_add_up() {
    let (mut order, mut now) = owner();
    assert!(arrive(&mut order, 1, 1) && !arrive(&mut order, 3, 3));
    assert_eq!(recalled(&mut order, &mut now, state(2, 2, 3, 3)), [2, 3]);
    assert_eq!(order.next_pull(), Some(1));
    assert!(!arrive(&mut order, 4, 2));
    assert_eq!((order.next_pull(), order.next_pull()), (Some(1), Some(0)));
    assert_eq!(
        released(look(&mut order, &mut now, state(2, 3, 4, 3))),
        [2, 3]
    );
    assert!(arrive(&mut order, 5, 4) && order.breaks == 0);
}

#[test]
fn a_new_owner_tries_noted_messages_first_and_a_long_range_in_rounds() {
    let (mut order, mut now) = owner();
    order.take_over(now);
    let state = state(2, 0, 1_000_000, 1_000_000);
    assert!(matches!(
        look(&mut order, &mut now, state),
        Some(Step::List)
    ));
    order.listed(Some([500_000].into()));
    let [first, second] = [(); 2].map(|()| recalled(&mut order, &mut now, state));
    assert!([1, 500_000, 1_000_000].iter().all(|it| first.contains(it)));
    assert!(first.len() < 70_000 && first.binary_search(&second[0]).is_err());
}

#[test]
fn nothing_is_recalled_from_a_rival_and_order_returns_when_it_has_gone() {
    let (mut order, mut now) = owner();
    assert!(!arrive(&mut order, 2, 2));
    let shared = Look {
        other_pulls: 1,
        ..state(2, 1, 2, 2)
    };
    assert_eq!(
        released((0..20).find_map(|_| look(&mut order, &mut now, shared))),
        [2]
    );
    assert!(order.has_rival() && order.breaks == 1);
    let step = (0..20).find_map(|_| look(&mut order, &mut now, state(0, 0, 2, 2)));
    assert!(released(step).is_empty() && !order.has_rival());
}

#[test]
fn a_retry_that_falls_due_after_the_recall_keeps_its_key() {
    let (mut order, mut now) = owner();
    assert!(arrive(&mut order, 1, 1) && !arrive(&mut order, 3, 2));
    order.wait((1, 0), now + SECOND * 100);
    assert_eq!(recalled(&mut order, &mut now, state(2, 1, 3, 2)), [2]);
    assert_eq!((order.next_pull(), order.next_pull()), (Some(1), Some(0)));
    now += SECOND * 100;
    // The count adds up without it, as when the stream has dropped a message that is held.
    assert_eq!(released(look(&mut order, &mut now, state(2, 2, 3, 2))), [2]);
    assert!(order.awaits((1, 0)) && order.breaks == 0);
}

#[test]
fn what_is_held_ahead_of_a_server_that_lost_its_state_must_come_again() {
    let (mut order, mut now) = owner();
    assert!(arrive(&mut order, 1, 1) && !arrive(&mut order, 3, 3));
    let behind = Look {
        backlog: 2,
        ..state(0, 0, 1, 1)
    };
    let step = (0..3).find_map(|_| look(&mut order, &mut now, behind));
    assert!(matches!(step, Some(Step::SendBack(it)) if it.len() == 1));
    assert!(released(look(&mut order, &mut now, behind)).is_empty() && order.awaits((3, 0)));
    assert!(arrive(&mut order, 2, 2) && arrive(&mut order, 3, 3) && order.breaks == 0);
}
