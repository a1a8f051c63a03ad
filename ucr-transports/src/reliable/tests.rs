//! Two ends on a simulated network, on virtual time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRng};

use super::*;
use crate::frame::{DIVISIBLE, Header};

type Frame = (Header, Vec<u8>);

#[derive(Clone, Debug)]
struct Network {
    lossy: bool,
    loss_percent: u32,
    duplicate_percent: u32,
    /// Packets overtake each other by up to this much.
    jitter_micros: u32,
    credits: u32,
    lends: bool,
    room: usize,
    /// Packets before the sequence numbers wrap.
    before_wrap: u32,
}

struct End {
    window: Window,
    outbound: Outbound,
    inbound: Inbound,
    reader: Reader,
    to_send: VecDeque<Frame>,
    received: Vec<Frame>,
}

struct Simulation {
    network: Network,
    random: TestRng,
    now: Instant,
    ends: [End; 2],
    /// Packets by arrival time and order of departure, with the end that they go to.
    wire: BTreeMap<(Instant, u64), (usize, Vec<u8>)>,
    packets: u64,
    most_on_wire: usize,
}

fn frames(lens: &[usize]) -> Vec<Frame> {
    let frame = |(n, &len): (usize, &usize)| {
        let kind = if n % 3 == 2 { DIVISIBLE } else { n as u8 };
        (Header::new(kind, n as u64), (0..len).map(|i| (i * 31 + n * 7) as u8).collect())
    };
    lens.iter().enumerate().map(frame).collect()
}

fn push(outbound: &mut Outbound, header: Header, payload: &[u8], room: usize) {
    outbound.push(header, [&[], payload], room, || Buffer::plain(vec![0; room + 300].into()));
}

impl End {
    fn read(&mut self) -> Result<(), Violation> {
        std::iter::from_fn(|| self.inbound.take()).for_each(|piece| self.reader.push(piece));
        while let Some((header, bytes)) = self.reader.peek()? {
            match self.received.last_mut() {
                Some((last, begun)) if *last == header && header.kind == DIVISIBLE => {
                    begun.extend(bytes)
                }
                _ => self.received.push((header, bytes.to_vec())),
            }
            let len = bytes.len();
            self.reader.release(len);
        }
        Ok(())
    }
}

fn window(network: &Network) -> Window {
    let token = u64::from(u32::MAX - network.before_wrap) << 32;
    let terms = Terms { token, credits: network.credits, lends: network.lends };
    Window::new(network.lossy, terms, terms)
}

impl Simulation {
    fn new(network: Network, random: TestRng, lens: [&[usize]; 2]) -> Self {
        let ends = lens.map(|lens| End {
            window: window(&network),
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            reader: Reader::default(),
            to_send: frames(lens).into(),
            received: Vec::new(),
        });
        let (now, wire) = (Instant::now(), BTreeMap::new());
        Self { network, random, now, ends, wire, packets: 0, most_on_wire: 0 }
    }

    fn transmit(&mut self, from: usize) {
        let (end, network) = (&mut self.ends[from], &self.network);
        loop {
            while let Some((header, payload)) =
                end.to_send.pop_front_if(|_| end.outbound.has_room())
            {
                push(&mut end.outbound, header, &payload, network.room);
            }
            let Some((packet, range)) = end.window.next(&mut end.outbound, network.room, self.now)
            else {
                break;
            };
            let mut bytes = packet.encode().to_vec();
            if let Some((buffer, range)) = end.outbound.locate(&range) {
                bytes.extend(buffer.read(range));
            }
            let mut happens = |percent| self.random.next_u32() % 100 < percent;
            let copies = u32::from(!happens(network.loss_percent))
                + u32::from(happens(network.duplicate_percent));
            for _ in 0..copies {
                let delay = 10 + self.random.next_u32() % (network.jitter_micros + 1);
                self.packets += 1;
                let arrival = (self.now + Duration::from_micros(delay.into()), self.packets);
                self.wire.insert(arrival, (1 - from, bytes.clone()));
            }
        }
        let on_wire = self.wire.values().filter(|(to, _)| *to != from).count();
        self.most_on_wire = self.most_on_wire.max(on_wire);
    }

    /// Goes on to the next arrival or timer. False once there is neither.
    fn step(&mut self) -> bool {
        self.transmit(0);
        self.transmit(1);
        let timers = self.ends.iter().filter_map(|end| end.window.deadline());
        let Some(next) = timers.chain(self.wire.keys().next().map(|key| key.0)).min() else {
            return false;
        };
        self.now = next;
        if let Some(entry) = self.wire.first_entry().filter(|entry| entry.key().0 <= next) {
            let (to, bytes) = entry.remove();
            let (packet, piece) = Packet::decode(&bytes).unwrap();
            let end = &mut self.ends[to];
            end.window.receive(&packet, &mut end.outbound, next).unwrap();
            if end.window.take_demand() {
                end.window.grant(self.network.credits.max(self.random.next_u32() % MAX_CREDITS));
            }
            end.inbound.accept(packet.position, Arrived::copy_of(piece)).unwrap();
            end.read().unwrap();
        }
        true
    }

    fn finish(&mut self, lens: [&[usize]; 2]) {
        assert!((0..1_000_000).any(|_| !self.step()), "the ends never fell silent");
        assert!(self.ends[1].received == frames(lens[0]));
        assert!(self.ends[0].received == frames(lens[1]));
    }

    /// Replaces the path, losing what was on it.
    fn fail_over(&mut self, network: Network) {
        self.wire.clear();
        for end in &mut self.ends {
            end.window = window(&network);
            end.outbound.rewind();
        }
        self.network = network;
    }
}

fn network(lossy: bool) -> impl Strategy<Value = Network> {
    let harm = u32::from(lossy);
    let sizes = (prop_oneof![1..=8_u32, 1..=MAX_CREDITS], 40..2000usize, 0..200u32);
    (0..=40 * harm, 0..=20 * harm, 0..=8000 * harm, sizes).prop_map(
        move |(loss_percent, duplicate_percent, jitter_micros, (credits, room, before_wrap))| {
            Network {
                lossy,
                loss_percent,
                duplicate_percent,
                jitter_micros,
                credits,
                lends: before_wrap % 2 == 0,
                room,
                before_wrap,
            }
        },
    )
}

fn lens() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![8 => 0..64usize, 2 => 0..9000usize], 0..80)
}

fn random() -> impl Strategy<Value = TestRng> {
    Just(()).prop_perturb(|(), random| random)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn frames_arrive_once_and_in_order_despite_loss_duplication_reordering_and_wrap_around(
        network in network(true), random in random(), there in lens(), back in lens(),
    ) {
        let mut simulation = Simulation::new(network, random, [&there, &back]);
        simulation.finish([&there, &back]);
        prop_assert!(simulation.ends.iter().all(|end| end.outbound.is_empty()));
    }

    #[test]
    fn a_lossless_path_never_needs_more_receives_than_were_posted(
        network in network(false), random in random(), there in lens(), back in lens(),
    ) {
        let network = Network { lends: false, ..network };
        let posted = (network.credits + spare_receives(network.credits)) as usize;
        let mut simulation = Simulation::new(network, random, [&there, &back]);
        for step in 0..200 {
            simulation.ends[step % 2].window.ask();
            simulation.step();
        }
        simulation.finish([&there, &back]);
        prop_assert!(simulation.most_on_wire <= posted);
    }

    #[test]
    fn only_an_indivisible_frame_that_is_longer_than_a_packet_is_put_together(
        network in network(false), random in random(), there in lens(),
    ) {
        let room = network.room;
        let there: Vec<_> = there.iter().map(|len| len % (room - Header::LEN + 1)).collect();
        let mut simulation = Simulation::new(network, random, [&there, &[]]);
        simulation.finish([&there, &[]]);
        prop_assert_eq!(simulation.ends[1].reader.take_copied(), 0);
    }

    #[test]
    fn the_credits_of_all_senders_together_fit_the_receives(
        steps in prop::collection::vec((0..300_usize, 0..8_u8), 0..2000),
    ) {
        let (mut shares, mut senders) = (Shares::new(4096, true), Vec::new());
        for (index, step) in steps {
            match (step, senders.get_mut(index)) {
                (0, Some(_)) => shares.leave(senders.swap_remove(index)),
                (1, Some(share)) => shares.sweep(share),
                (_, Some(share)) => shares.adjust(share, step > 3),
                (_, None) => senders.push(shares.join(MAX_CREDITS)),
            }
            prop_assert!(senders.iter().map(Share::credits).sum::<u32>() <= shares.receives());
        }
    }

    #[test]
    fn the_stream_survives_any_sequence_of_dying_paths(
        first in network(true), random in random(), there in lens(), back in lens(),
        paths in prop::collection::vec((0..60u32, any::<bool>().prop_flat_map(network)), 1..6),
    ) {
        let mut simulation = Simulation::new(first, random, [&there, &back]);
        for (steps, network) in paths {
            for _ in 0..steps {
                simulation.step();
            }
            simulation.fail_over(network);
        }
        simulation.finish([&there, &back]);
    }

    #[test]
    fn junk_is_refused_or_ignored_without_a_panic(
        network in network(true),
        junk in prop::collection::vec((0..80u32, 0..80u32, any::<(u32, u16, u16)>(), 0..99u64), 1..40),
    ) {
        let (mut window, now) = (window(&network), Instant::now());
        let (mut outbound, mut inbound, mut reader) = <(Outbound, Inbound, Reader)>::default();
        push(&mut outbound, Header::new(0, 0), &[0; 9000], network.room);
        let near = |number: u32| (u32::MAX - network.before_wrap - 8).wrapping_add(number);
        let most = if network.lends { MAX_CREDITS } else { network.credits };
        for (sequence, expected, (beyond, flags, credits), position) in junk {
            let sent = std::iter::from_fn(|| window.next(&mut outbound, network.room, now));
            prop_assert!(sent.take(300).count() <= most as usize + 1);
            let (sequence, expected) = (near(sequence), near(expected));
            let packet = Packet { token: 0, position, sequence, expected, beyond, flags, credits };
            let _ = window.receive(&packet, &mut outbound, now);
            let _ = inbound.accept(position, Arrived::copy_of(&packet.encode()));
            inbound.take().into_iter().for_each(|piece| reader.push(piece));
            if let Ok(Some(len)) = reader.peek().map(|it| it.map(|(_, bytes)| bytes.len())) {
                reader.release(len);
            }
        }
    }
}

#[test]
fn a_silent_peer_is_asked_about_once_a_second_for_ever() {
    let terms = Terms { token: 0, credits: 8, lends: false };
    let (mut window, mut outbound) = (Window::new(true, terms, terms), Outbound::default());
    push(&mut outbound, Header::new(0, 0), &[0; 5000], 100);
    let start = Instant::now();
    let (mut now, mut packets) = (start, 0);
    while now < start + Duration::from_secs(60) {
        packets += std::iter::from_fn(|| window.next(&mut outbound, 100, now)).count();
        now = window.deadline().unwrap();
    }
    assert!((60..80).contains(&packets), "{packets}");
}

#[test]
fn a_piece_far_ahead_and_an_oversized_frame_are_violations() {
    assert!(Inbound::default().accept(u64::MAX, Arrived::copy_of(&[1])).is_err());
    let mut reader = Reader::default();
    reader.push(Arrived::copy_of(&Header::new(0, 0).encode(1 << 20)));
    assert!(reader.peek().is_err());
}

#[test]
fn the_last_of_many_senders_gets_the_widest_window_once_the_first_go_quiet() {
    let mut shares = Shares::new(4096, true);
    let mut senders: Vec<_> = (0..200).map(|_| shares.join(MAX_CREDITS)).collect();
    senders[..100].iter_mut().for_each(|share| shares.adjust(share, true));
    for _ in 0..10 {
        senders.iter_mut().for_each(|share| shares.sweep(share));
    }
    shares.adjust(&mut senders[199], true);
    assert_eq!(senders[199].credits(), MAX_CREDITS);
}

#[test]
fn borrowed_credits_lapse_while_a_sender_is_idle() {
    let (terms, start) = (Terms { token: 0, credits: 4, lends: true }, Instant::now());
    for (idle, burst) in [(Duration::ZERO, 100), (Duration::from_secs(1), 4)] {
        let (mut window, mut outbound) = (Window::new(true, terms, terms), Outbound::default());
        window
            .receive(&Packet { credits: 100, ..Packet::default() }, &mut outbound, start)
            .unwrap();
        push(&mut outbound, Header::new(0, 0), &[0; 20_000], 100);
        let packets = std::iter::from_fn(|| window.next(&mut outbound, 100, start + idle));
        assert_eq!(packets.count(), burst);
    }
}
