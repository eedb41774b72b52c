//! Replicas on one channel, with seeded delays, losses, kills, freezes and outages.

use super::*;

const STEP: Duration = Duration::from_millis(50);

struct Replica {
    leases: Leases,
    heard: usize,
    /// It neither sends nor hears before then.
    thaws: Instant,
    /// A heartbeat on its way to the channel.
    sending: Option<Heartbeat>,
}

struct World {
    partitions: u32,
    start: Instant,
    now: Instant,
    channel: Vec<(Duration, Heartbeat)>,
    replicas: Vec<Replica>,
    added: usize,
    random: u64,
    is_lossy: bool,
    owners: BTreeMap<u32, String>,
    moves: usize,
}

impl World {
    fn new(partitions: u32, replicas: usize, seed: u64) -> Self {
        let now = Instant::now();
        let mut world = Self {
            partitions,
            start: now,
            now,
            channel: Vec::new(),
            replicas: Vec::new(),
            added: 0,
            random: seed,
            is_lossy: false,
            owners: BTreeMap::new(),
            moves: 0,
        };
        (0..replicas).for_each(|_| world.add());
        world
    }

    fn roll(&mut self, sides: usize) -> usize {
        self.random = crate::key_hash(&self.random.to_le_bytes()).get();
        self.random as usize % sides
    }

    fn add(&mut self) {
        self.added += 1;
        let name = format!("{:03}-{}", self.roll(1000), self.added);
        let oldest = (self.now - self.start).saturating_sub(Duration::from_secs(10));
        self.replicas.push(Replica {
            leases: Leases::new(&name, self.partitions, false, self.now),
            heard: self.channel.partition_point(|it| it.0 < oldest),
            thaws: self.now,
            sending: None,
        });
    }

    fn stop(&mut self, place: usize) {
        let farewell = self.replicas.remove(place).leases.farewell(self.now);
        self.channel.push((self.now - self.start, farewell));
    }

    fn run(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / STEP.as_millis() {
            self.now += STEP;
            (0..self.replicas.len()).for_each(|place| self.step(place));
            self.check();
        }
    }

    fn step(&mut self, place: usize) {
        let roll = if self.is_lossy { self.roll(12) } else { 11 };
        let (replica, now) = (&mut self.replicas[place], self.now);
        if replica.thaws > now {
            return;
        }
        if roll > 3 {
            (self.channel).extend(replica.sending.take().map(|it| (now - self.start, it)));
        } else if roll == 0 {
            replica.sending = None;
        }
        if roll % 3 != 0 {
            for (at, heartbeat) in &self.channel[replica.heard..] {
                replica.leases.hear(heartbeat.clone(), *at, now);
            }
            replica.heard = self.channel.len();
        }
        let leases = &mut replica.leases;
        let leaving = leases.own.iter().filter(|it| it.1.0 == Tenure::Leaving);
        (Vec::from_iter(leaving.map(|it| *it.0)).into_iter())
            .for_each(|it| leases.release(it, now));
        if replica.sending.is_none() && leases.next_heartbeat().is_some_and(|due| due <= now) {
            replica.sending = Some(leases.heartbeat(now));
        }
    }

    fn working(&self) -> impl Iterator<Item = &Leases> {
        let all = self.replicas.iter().map(|it| &it.leases);
        all.filter(|it| it.until().is_some_and(|until| until > self.now))
    }

    fn check(&mut self) {
        let mut owners = BTreeMap::new();
        for leases in self.working() {
            for partition in leases.held() {
                let other = owners.insert(partition, leases.replica.clone());
                assert_eq!(other, None, "two replicas may start calls for {partition}");
            }
        }
        for (partition, owner) in owners {
            let before = self.owners.insert(partition, owner.clone());
            self.moves += usize::from(before.is_some_and(|it| it != owner));
        }
    }

    #[track_caller]
    fn assert_even(&self, when: &str) {
        let counts = Vec::from_iter(self.working().map(|it| it.held().count()));
        assert_eq!(counts.len(), self.replicas.len(), "{when}");
        assert_eq!(
            counts.iter().sum::<usize>(),
            self.partitions as usize,
            "{when}: {counts:?}"
        );
        let spread = counts.iter().max().unwrap() - counts.iter().min().unwrap();
        assert!(spread <= 1, "{when}: {counts:?}");
    }
}

#[test]
fn no_two_replicas_work_on_one_partition_and_shares_end_even() {
    for seed in 0..2000 {
        let mut world = World::new([1, 2, 7, 16][seed % 4], 1 + seed % 3, seed as u64);
        world.is_lossy = true;
        for _ in 0..5 {
            let (victim, count) = (world.roll(world.replicas.len()), world.replicas.len());
            let time = STEP * world.roll(240) as u32;
            match world.roll(6) {
                0 if count > 1 => _ = world.replicas.remove(victim),
                1 if count > 1 => world.stop(victim),
                2 | 3 => world.replicas[victim].thaws = world.now + time,
                4 => (world.replicas.iter_mut()).for_each(|it| it.thaws = world.now + time),
                _ => world.add(),
            }
            let pause = STEP * world.roll(80) as u32;
            world.run(pause);
        }
        world.is_lossy = false;
        world.run(Duration::from_secs(22));
        world.assert_even(&format!("seed {seed}"));
    }
}

#[test]
fn fifty_replicas_share_1024_partitions_and_few_move() {
    let mut world = World::new(1024, 50, 1);
    // Replicas that start together ask for the same partitions at first.
    world.run(Duration::from_secs(6));
    world.assert_even("at the start");

    world.moves = 0;
    world.add();
    world.run(Duration::from_secs(1));
    world.assert_even("after a join");
    assert_eq!(world.moves, 1024 / 51);

    let share = world.replicas[7].leases.held().count();
    world.moves = 0;
    world.stop(7);
    world.run(Duration::from_secs(1));
    world.assert_even("after a clean stop");
    assert_eq!(world.moves, share);

    let share = world.replicas.remove(3).leases.held().count();
    world.moves = 0;
    world.run(Duration::from_secs(9));
    world.assert_even("after a kill");
    assert_eq!(world.moves, share);
}

#[test]
fn an_outage_moves_nothing() {
    let mut world = World::new(16, 3, 2);
    world.run(Duration::from_secs(2));
    world.moves = 0;
    for (place, replica) in world.replicas.iter_mut().enumerate() {
        replica.thaws = world.now + Duration::from_secs(60 + place as u64);
    }
    world.run(Duration::from_secs(65));
    world.assert_even("after it");
    assert_eq!(world.moves, 0);
}

#[test]
fn an_old_owner_that_sends_before_it_hears_takes_nothing_back() {
    let mut world = World::new(1, 1, 3);
    world.run(Duration::from_secs(2));
    let mut old = world.replicas.remove(0).leases;
    world.add();
    // The name that would lose a tie.
    world.replicas[0].leases.replica = "z".into();
    world.run(Duration::from_secs(10));
    for _ in 0..3 {
        (world.channel).push((world.now - world.start, old.heartbeat(world.now)));
        world.run(RENEW_EVERY);
        world.assert_even("while the old owner is deaf");
    }
}

impl Leases {
    fn held(&self) -> impl Iterator<Item = u32> {
        (0..self.partitions).filter(|it| self.tenure(*it) == Some(Tenure::Held))
    }
}
