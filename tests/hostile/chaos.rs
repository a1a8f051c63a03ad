//! Mixed traffic with wildcards and cancels, while ranks are killed, stopped and stripped of cma.
//!
//! `UCR_TEST_SEED` picks the first seed. It fixes every choice, though not the timing.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use ucr::{Endpoint, ErrorKind, Match, Received, Request};
use ucr_testkit::{CMA_CALLS, Rank, Ranks, Verdict, check, deny, pattern};

use crate::support::Member;

const RANKS: usize = 5;
/// The last rank has no messages of its own: it stops, continues and kills the others.
const CONDUCTOR: usize = RANKS;
const WINDOW: usize = 256;
const CLASS_MASK: u64 = 3;

/// A tag holds a sequence number, the sender and a class. It also decides the length and the bytes.
fn length(tag: u64) -> usize {
    let mut random = Rng::with_seed(tag);
    match random.u32(..1000) {
        0 => random.usize(..2 << 20),
        1..15 => random.usize(..200_000),
        15..100 => random.usize(..20_000),
        _ => random.usize(..300),
    }
}

/// A count and a checksum of tags, for comparing what was sent with what arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Tally(u64, u64);

impl Tally {
    fn add(&mut self, tag: u64) {
        *self = Self(self.0 + 1, self.1.wrapping_add(Rng::with_seed(tag).u64(..)));
    }
}

struct Sending {
    to: usize,
    tag: u64,
    cancelled: bool,
    request: Request<(), Vec<u8>>,
}

/// A receive, and the rank that it names, if any.
type Posted = (Option<usize>, Request<Received, Vec<u8>>);

struct Player<'r> {
    member: Member<'r>,
    peers: Vec<Endpoint>,
    victim: usize,
    random: Rng,
    sequence: u64,
    sends: Vec<Sending>,
    /// In the order of posting, which is the order in which they must see each sender's messages.
    receives: VecDeque<Posted>,
    latest: HashMap<u64, u64>,
    sent: [Tally; RANKS],
    arrived: [Tally; RANKS],
}

impl Player<'_> {
    fn send(&mut self) {
        let to = self.random.usize(..RANKS);
        self.sequence += 1;
        let tag = self.sequence << 8
            | (self.member.rank.index() as u64) << 2
            | self.random.u64(..=CLASS_MASK);
        let (peer, bytes) = (&self.peers[to], pattern(tag, length(tag)));
        let request = if self.random.u8(..50) == 0 {
            peer.isend_sync(tag, bytes)
        } else {
            peer.isend(tag, bytes)
        };
        self.sends.push(Sending { to, tag, cancelled: false, request });
    }

    fn reap_sends(&mut self) {
        if let Some(send) = self.sends.get_mut(self.random.usize(..8 * WINDOW)) {
            send.request.cancel();
            send.cancelled = true;
        }
        for send in self.sends.extract_if(.., |send| send.request.is_done()) {
            match send.request.wait().0 {
                Ok(()) => self.sent[send.to].add(send.tag),
                Err(error) if error.kind() == ErrorKind::Cancelled => assert!(send.cancelled),
                Err(error) => assert_eq!(send.to, self.victim, "{error}"),
            }
        }
    }

    fn post(&mut self) {
        let class = Match::masked(self.random.u64(..), CLASS_MASK);
        let wanted = if self.random.bool() { class } else { Match::any() };
        let from = self.random.bool().then(|| self.random.usize(..RANKS));
        let wanted = from.map_or(wanted, |from| wanted.from(&self.peers[from]));
        self.receives.push_back((from, self.member.worker.irecv_vec(wanted)));
    }

    fn reap_receives(&mut self, stalled: bool) {
        // The oldest receives may be waiting for a kind of message that never comes.
        let (first, count) = if stalled { (0, 32) } else { (self.random.usize(..WINDOW), 1) };
        self.receives.iter().skip(first).take(count).for_each(|(_, receive)| receive.cancel());
        while let Some((from, receive)) =
            self.receives.pop_front_if(|(_, receive)| receive.is_done())
        {
            match receive.wait() {
                (Ok(received), bytes) => self.accept(from, received, &bytes),
                (Err(error), _) if error.kind() == ErrorKind::Cancelled => {}
                (Err(error), _) => {
                    assert!(from.is_none_or(|from| from == self.victim), "{error}");
                    assert!(self.peers[self.victim].status().is_err(), "{error}");
                }
            }
        }
    }

    fn accept(
        &mut self,
        from: Option<usize>,
        Received { tag, len, source, .. }: Received,
        bytes: &[u8],
    ) {
        let sender = usize::from(tag as u8 >> 2);
        assert_eq!((source, from.unwrap_or(sender)), (self.peers[sender].id(), sender));
        assert_eq!((len, bytes.len()), (length(tag), len));
        check(tag, bytes);
        let earlier = self.latest.insert(tag & 0xFF, tag);
        assert!(earlier < Some(tag), "{tag:#x} came after {earlier:x?}");
        self.arrived[sender].add(tag);
    }

    fn step(&mut self, sending: bool) {
        for _ in 0..self.random.usize(..64) {
            (sending && self.sends.len() < WINDOW).then(|| self.send());
            (self.receives.len() < WINDOW).then(|| self.post());
        }
        let busy = (0..16).take_while(|_| self.member.worker.progress().unwrap()).count() > 0;
        self.reap_sends();
        self.reap_receives(!busy || self.receives.len() == WINDOW);
        if !busy {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Sends until `quota` messages have gone to ranks that survive, and checks that all arrive.
fn play(member: Member, seed: u64, victim: usize, quota: u64) {
    let (rank, index) = (member.rank, member.rank.index());
    let peers =
        member.addresses[..RANKS].iter().map(|to| member.worker.connect(to).unwrap()).collect();
    let mut random = Rng::with_seed(seed << 8 | index as u64);
    let mut loses_cma_at = random.bool().then(|| random.u64(..quota));
    let (sends, receives, latest, sent, arrived) = Default::default();
    let mut player = Player {
        member,
        peers,
        victim,
        random,
        sequence: 0,
        sends,
        receives,
        latest,
        sent,
        arrived,
    };
    let survivors = || (0..RANKS).filter(move |&rank| rank != victim);
    let (mut milestones, mut total) = (0, 0);
    while total < quota || index == victim || !player.sends.is_empty() {
        player.step(total < quota || index == victim);
        total = survivors().map(|to| player.sent[to].0).sum();
        if loses_cma_at.take_if(|at| total >= *at).is_some() {
            deny(CMA_CALLS, Verdict::Errno(libc::EPERM));
        }
        while milestones < (total * MILESTONES / quota).min(MILESTONES) {
            milestones += 1;
            rank.tell(CONDUCTOR, &[]);
        }
    }
    for to in survivors() {
        rank.tell(to, [player.sent[to].0, player.sent[to].1].map(u64::to_ne_bytes).as_flattened());
    }
    for from in survivors() {
        let note = rank.hear_while(from, || player.step(false));
        let [count, sum] = [0, 1].map(|word| u64::from_ne_bytes(note.as_chunks().0[word]));
        while player.arrived[from].0 < count {
            player.step(false);
        }
        assert_eq!(player.arrived[from], Tally(count, sum), "from rank {from}");
    }
    let delivered: u64 = survivors().map(|from| player.arrived[from].0).sum();
    rank.tell(CONDUCTOR, &delivered.to_ne_bytes());
    let before = player.arrived;
    rank.hear_while(CONDUCTOR, || player.step(false));
    assert!(survivors().all(|from| player.arrived[from] == before[from]), "a message came twice");
    // Every survivor leaves at once, with receives still posted.
    std::process::exit(0);
}

/// How often a rank tells the conductor that it has got further.
const MILESTONES: u64 = 16;

fn conduct(rank: &Rank, mut random: Rng, victim: usize) {
    let survivors: Vec<_> = (0..RANKS).filter(|&rank| rank != victim).collect();
    let fatal = random.u64(..MILESTONES - 2);
    for milestone in 0..MILESTONES {
        rank.hear(survivors[0]);
        let sleeper = random.usize(..RANKS);
        rank.stop(sleeper);
        (milestone == fatal).then(|| rank.kill(victim));
        std::thread::sleep(Duration::from_millis(random.u64(..20)));
        rank.resume(sleeper);
    }
    let report = |&from: &usize| {
        std::iter::repeat_with(|| rank.hear(from)).find_map(|note| note.try_into().ok())
    };
    let delivered: u64 = survivors.iter().filter_map(report).map(u64::from_ne_bytes).sum();
    println!("{delivered} messages delivered between survivors");
    survivors.iter().for_each(|&to| rank.tell(to, &[]));
}

/// Each round delivers at least `4 * quota` messages.
fn run(rounds: u64, quota: u64) {
    let first = std::env::var("UCR_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    for seed in first..first + rounds {
        let mut random = Rng::with_seed(seed);
        let victim = random.usize(..RANKS);
        let ranks = Ranks::new(RANKS + 1)
            .env("UCR_CMA_PTRACER", "y")
            .env("UCR_TEST_SEED", &first.to_string());
        let ranks = ranks.env("UCR_ADAPTIVE", ["y", "n"][seed as usize % 2]);
        let ranks = ranks.env("UCR_EAGER_LIMIT", ["256k", "16M"][random.usize(..2)]);
        let ranks = ranks.env_of(random.usize(..RANKS), "UCR_TLS", "self,tcp");
        let ranks = ranks
            .confine(random.usize(..RANKS), "container")
            .confine(random.usize(..RANKS), "seccomp-kill");
        ranks.deadline(Duration::from_secs(120 + quota / 500)).run(|rank| {
            println!("seed {seed}");
            let member = Member::join(rank);
            match rank.index() {
                CONDUCTOR => conduct(rank, random, victim),
                _ => play(member, seed, victim, quota),
            }
        });
    }
}

#[test]
fn every_message_arrives_once_intact_and_in_order_or_fails() {
    run(4, 5000);
}

#[test]
#[ignore = "the long mode: ten million messages take minutes"]
fn long() {
    run(25, 100_000);
}
