//! What one request costs among 5,000 and among 50,000. The two rates of each pair should be alike.

use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use ucr_core::{Context, Endpoint, Match, Received, Request};

/// Too long to leave at once.
static LONG: [u8; 65 << 10] = [0; _];

/// Two workers of this thread, on shared memory.
struct Pair {
    sender: Endpoint,
    receiver: Endpoint,
}

/// Prepares a pair for this many requests, and returns how long the part to be measured takes.
type Case = fn(&Pair, u64) -> Duration;

impl Pair {
    fn new(context: &Context) -> Self {
        let [one, other] = [(); 2].map(|()| context.worker().unwrap());
        let (sender, receiver) = (one.connect(other.address()), other.connect(one.address()));
        let pair = Self { sender: sender.unwrap(), receiver: receiver.unwrap() };
        pair.finish([pair.sender.connected(), pair.receiver.connected()]);
        pair
    }

    fn progress(&self) -> bool {
        self.sender.worker().progress().unwrap() | self.receiver.worker().progress().unwrap()
    }

    fn finish<T, B>(&self, requests: impl IntoIterator<Item = Request<T, B>>) {
        for request in requests {
            while !request.is_done() {
                self.progress();
            }
        }
    }

    fn post(&self, filters: impl Iterator<Item = Match>) -> Vec<Request<Received, Vec<u8>>> {
        filters.map(|filter| self.receiver.worker().irecv(filter, Vec::new())).collect()
    }

    /// Leaves messages with these tags with the receiver.
    fn deliver(&self, tags: impl Iterator<Item = u64>) {
        tags.for_each(|tag| drop(self.sender.isend(tag, "")));
        self.finish([self.sender.iflush()]);
        while self.progress() {}
    }

    /// Sends that wait for a receive, all announced.
    fn announce(&self, count: u64) -> Vec<Request<(), &'static str>> {
        let sends = (0..count).map(|_| self.sender.isend_sync(1, "")).collect();
        drop(self.sender.isend(u64::MAX, ""));
        self.finish(self.post([Match::tag(u64::MAX)].into_iter()));
        sends
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        _ = (self.sender.abort(), self.receiver.abort());
    }
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    let _kept = work();
    start.elapsed()
}

/// A filter for this tag whose mask no other has.
fn own_mask(tag: u64) -> Match {
    Match::masked(tag, !(tag << 32))
}

const CASES: [(&str, Case); 14] = [
    ("post", |pair, count| time(|| pair.post((0..count).map(Match::tag)))),
    ("match posted, newest first", |pair, count| {
        let _receives = pair.post((0..count).map(Match::tag));
        time(|| pair.deliver((0..count).rev()))
    }),
    ("match posted, a mask each", |pair, count| {
        let _receives = pair.post((0..count).map(own_mask));
        time(|| pair.deliver((0..count).rev()))
    }),
    ("match held, a mask each", |pair, count| {
        pair.deliver(0..count);
        time(|| pair.finish(pair.post((0..count).rev().map(own_mask))))
    }),
    ("match out of order, beside sends", |pair, count| {
        let _sends = pair.announce(count);
        time(|| {
            for _ in 0..count / 2 {
                let receives =
                    [2, 3].map(|tag| pair.sender.worker().irecv(Match::tag(tag), Vec::<u8>::new()));
                [3, 2].into_iter().for_each(|tag| drop(pair.receiver.isend(tag, "")));
                pair.finish(receives);
            }
        })
    }),
    ("cancel active messages, an id each", |pair, count| {
        let send = |id| pair.sender.isend_active(id as u16, b"", &LONG[..]);
        let sends: Vec<_> = (0..count).map(send).collect();
        pair.announce(0);
        time(|| {
            sends.iter().rev().for_each(Request::cancel);
            pair.finish(sends);
        })
    }),
    ("give back", |pair, count| {
        pair.deliver(0..2 * count);
        let receives = pair.post((0..count).map(|tag| Match::tag(2 * tag)));
        time(|| drop(receives))
    }),
    ("cancel receives", |pair, count| {
        let receives = pair.post((0..count).map(Match::tag));
        time(|| receives.iter().rev().skip(1).for_each(Request::cancel))
    }),
    ("cancel sends", |pair, count| {
        let sends = pair.announce(count);
        time(|| {
            sends.iter().rev().for_each(Request::cancel);
            pair.finish(sends);
        })
    }),
    ("flush", |pair, count| {
        time(|| {
            let flush = |_| (pair.sender.isend(1, ""), pair.sender.iflush()).1;
            pair.finish((0..count).map(flush).collect::<Vec<_>>());
        })
    }),
    ("end a scope", |pair, count| {
        let (worker, _receives) = (pair.receiver.worker(), pair.post((0..count).map(Match::tag)));
        let peer = worker.connect(worker.address()).unwrap();
        let _sinks = pair.post((0..count).map(|_| Match::tag(u64::MAX)));
        time(|| (0..count).for_each(|_| worker.scope(|it| drop(it.isend(&peer, u64::MAX, &LONG)))))
    }),
    ("close", |pair, count| {
        let _sends = pair.announce(count);
        let _receives = pair.post((0..count).map(|_| Match::tag(0).from(&pair.receiver)));
        time(|| pair.finish([pair.receiver.iclose(), pair.sender.closed()]))
    }),
    ("allocate", |pair, count| {
        let context = pair.sender.worker().context();
        time(|| (0..count).map(|_| context.alloc(5000).unwrap()).collect::<Vec<_>>())
    }),
    ("free", |pair, count| {
        let context = pair.sender.worker().context();
        let mut buffers: Vec<_> = (0..count).map(|_| context.alloc(5000).ok()).collect();
        // Every other one goes first, which leaves the most gaps.
        time(|| {
            buffers.iter_mut().step_by(2).for_each(|buffer| *buffer = None);
            buffers.clear();
        })
    }),
];

fn main() {
    let (mut criterion, context) =
        (Criterion::default().configure_from_args(), Context::new().unwrap());
    for (name, case) in CASES {
        let mut group = criterion.benchmark_group("scaling");
        group.sampling_mode(SamplingMode::Flat).sample_size(10);
        group.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
        for count in [5000, 50_000] {
            group.throughput(Throughput::Elements(count));
            group.bench_function(BenchmarkId::new(name, count), |bencher| {
                bencher
                    .iter_custom(|runs| (0..runs).map(|_| case(&Pair::new(&context), count)).sum());
            });
        }
    }
    criterion.final_summary();
}
