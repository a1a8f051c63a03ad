//! The traffic of a trial. Every byte is checked, outside the timing, and every wait has a deadline.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use ucr::{Access, Endpoint, Key, Match, RecvBuffer, Request, SendBuffer, Window};

use super::messages::{Figures, Setup};
use crate::bench::{Payload, Stamp};
use crate::exit::{Code, Failure, Result};

const DATA: u64 = 1;
const WORD: u64 = 2;
const KEY: u64 = 3;

/// Sizes around each limit: inline data, a datagram, an rc packet, and the eager size.
const SIZES: [usize; 9] = [0, 1, 200, 1000, 4097, 9000, 65_535, 65_536, 65_537];
/// How long each figure is measured, unless the least number of rounds takes longer.
const MEASURE_FOR: Duration = Duration::from_millis(50);
const ROUND_TRIPS_PER_BATCH: usize = 16;
/// The most messages in flight.
const WINDOW: u64 = 16;

/// The end of an error that only says that nothing happened. The library words its own alike.
pub const LATE: &str = "the deadline passed";

/// Waits for a request. One that is late is dropped, and the library keeps its buffer.
pub fn finish<T, B>(request: Request<T, B>, deadline: Instant) -> Result<(T, B)> {
    let late = |_| Failure::new(Code::Failed, LATE);
    let (result, buffer) = request.wait_until(deadline).map_err(late)?;
    Ok((result?, buffer))
}

/// Both sides make the same calls in the same order.
pub struct Exercise<'a> {
    peer: &'a Endpoint,
    setup: &'a Setup,
    payload: &'a Payload,
    deadline: Instant,
    round: u64,
}

impl<'a> Exercise<'a> {
    pub fn new(
        peer: &'a Endpoint,
        setup: &'a Setup,
        payload: &'a Payload,
        deadline: Instant,
    ) -> Self {
        Self { peer, setup, payload, deadline, round: 0 }
    }

    /// Only the figures of the side that leads mean anything.
    pub fn run(mut self) -> Result<Figures> {
        let (worker, large) = (self.peer.worker(), self.setup.limits.size);
        let during = |step: &'static str| move |failure: Failure| failure.within(step);
        for size in SIZES.into_iter().chain([large - 3]) {
            self.swap(size).map_err(|it| it.within(format_args!("a message of {size} bytes")))?;
        }
        let own = worker.window(large, Access::all())?;
        self.put_and_get(&own, &[1, 9000, large]).map_err(during("put and get"))?;
        let exposed = worker.expose(vec![0_u8; large], Access::all())?;
        self.put_and_get(&exposed, &[1000, 70_001]).map_err(during("put and get"))?;

        let [median, p99] = self.round_trips().map_err(during("latency"))?;
        let heap = self.stream(|| Ok(vec![0_u8; large])).map_err(during("bandwidth"))?;
        let buf = self.setup.with_buf.then(|| self.stream(|| worker.context().alloc(large)));
        Ok(Figures {
            latency_us: median * 1e6 / 2.0,
            p99_us: p99 * 1e6 / 2.0,
            bandwidth_mb_s: heap,
            buf_bandwidth_mb_s: buf.transpose().map_err(during("bandwidth from a Buf"))?,
        })
    }

    /// The stamps of this side's next message, and of the partner's.
    fn stamps(&mut self) -> [Stamp; 2] {
        self.round += 1;
        [self.setup.rank, self.setup.partner].map(|sender| Stamp::new(sender, self.round))
    }

    fn pattern(&self, size: usize, stamp: Stamp) -> Vec<u8> {
        let mut bytes = vec![0; size];
        self.payload.produce([&mut bytes[..]], stamp);
        bytes
    }

    fn filter(&self, tag: u64) -> Match {
        Match::tag(tag).from(self.peer)
    }

    fn tell(&self, word: u64) -> Result<()> {
        Ok(self.peer.send_until(WORD, &[word], self.deadline)?)
    }

    fn hear(&self) -> Result<u64> {
        let mut word = [0];
        self.peer.worker().recv_until(self.filter(WORD), &mut word, self.deadline)?;
        Ok(word[0])
    }

    /// Returns once both sides have come this far.
    fn meet(&self) -> Result<()> {
        self.tell(0).and_then(|()| self.hear()).map(drop)
    }

    /// The leading side's `word`, on both sides.
    fn agree(&self, word: u64) -> Result<u64> {
        if self.setup.leads { self.tell(word).map(|()| word) } else { self.hear() }
    }

    /// Sends bytes while it receives the partner's. A receive with a deadline would not use RDMA.
    fn exchange(&self, tag: u64, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let incoming = self.peer.worker().irecv_vec(self.filter(tag));
        finish(self.peer.isend(tag, bytes), self.deadline)?;
        Ok(finish(incoming, self.deadline)?.1)
    }

    fn swap(&mut self, size: usize) -> Result<()> {
        let [own, theirs] = self.stamps();
        let arrived = self.exchange(DATA, self.pattern(size, own))?;
        self.payload.expect_len(arrived.len(), size);
        self.payload.consume([arrived], theirs);
        Ok(())
    }

    /// Each side gets from the other's window, and then puts into it.
    fn put_and_get<B>(&mut self, window: &Window<B>, sizes: &[usize]) -> Result<()> {
        let key = Key::from_bytes(&self.exchange(KEY, window.key().to_bytes())?)?;
        let (remote, ()) = finish(self.peer.iopen(&key), self.deadline)?;
        for &size in sizes {
            let [own, theirs] = self.stamps();
            window.write(0, &self.pattern(size, own))?;
            self.meet()?;
            let ((), mut bytes) = finish(remote.iget(0, vec![0_u8; size]), self.deadline)?;
            self.payload.expect_len(bytes.len(), size);
            self.payload.consume([&bytes], theirs);

            let [own, theirs] = self.stamps();
            finish(remote.iput(0, self.pattern(size, own)), self.deadline)?;
            finish(remote.iflush(), self.deadline)?;
            self.meet()?;
            window.read(0, &mut bytes)?;
            self.payload.consume([bytes], theirs);
        }
        Ok(())
    }

    /// The median and the 99th percentile of 8-byte round trips. The first batch only warms up.
    fn round_trips(&mut self) -> Result<[f64; 2]> {
        let (began, mut samples) = (Instant::now(), Vec::new());
        let batch = ROUND_TRIPS_PER_BATCH;
        while self.agree((samples.len() <= batch || began.elapsed() < MEASURE_FOR).into())? != 0 {
            // This one waits behind the agreement.
            self.round_trip()?;
            for _ in 0..batch {
                samples.push(self.round_trip()?);
            }
        }
        Ok(percentiles(samples.get_mut(batch..).unwrap_or_default(), [50, 99]))
    }

    fn round_trip(&mut self) -> Result<f64> {
        let ([own, theirs], mut ping, mut pong) = (self.stamps(), [0; 8], [0; 8]);
        self.payload.produce([&mut ping[..]], own);
        let (peer, filter, began) = (self.peer, self.filter(DATA), Instant::now());
        if self.setup.leads {
            peer.send_until(DATA, &ping, self.deadline)?;
        }
        peer.worker().recv_until(filter, &mut pong, self.deadline)?;
        let took = began.elapsed();
        if !self.setup.leads {
            peer.send_until(DATA, &ping, self.deadline)?;
        }
        self.payload.consume([pong], theirs);
        Ok(took.as_secs_f64())
    }

    /// The MB/s of the median window from the leading side. Windows start small, for the sake of
    /// slow links, and those that use a buffer for the first time count only if there is no other.
    fn stream<B>(&mut self, allocate: impl Fn() -> ucr::Result<B>) -> Result<f64>
    where
        B: SendBuffer + RecvBuffer + DerefMut<Target = [u8]>,
    {
        let (mut buffers, mut samples, mut spent) = (Vec::new(), Vec::new(), Duration::ZERO);
        loop {
            let wanted = match (spent < MEASURE_FOR, buffers.len() as u64) {
                (true, count) => (2 * count).clamp(1, WINDOW),
                (false, count) if samples.is_empty() => count,
                (false, _) => 0,
            };
            let count = self.agree(wanted)?.min(WINDOW) as usize;
            if count == 0 {
                let [median] = percentiles(&mut samples, [50]);
                return Ok(self.setup.limits.size as f64 / median.max(1e-9) / 1e6);
            }
            let warm = count == buffers.len();
            for _ in buffers.len()..count {
                buffers.push(allocate()?);
            }
            let took = self.window(&mut buffers)?;
            spent += took;
            samples.extend(warm.then_some(took.as_secs_f64() / count as f64));
        }
    }

    /// Moves every buffer once, and gives the time until the receiver had them all.
    fn window<B>(&mut self, buffers: &mut Vec<B>) -> Result<Duration>
    where
        B: SendBuffer + RecvBuffer + DerefMut<Target = [u8]>,
    {
        let ([own, theirs], peer) = (self.stamps(), self.peer);
        if self.setup.leads {
            self.payload.produce(buffers.iter_mut().map(|buffer| &mut **buffer), own);
            self.hear()?;
            let began = Instant::now();
            for sent in Vec::from_iter(buffers.drain(..).map(|it| peer.isend(DATA, it))) {
                buffers.push(finish(sent, self.deadline)?.1);
            }
            return self.hear().map(|_| began.elapsed());
        }
        let receive = |buffer| peer.worker().irecv(self.filter(DATA), buffer);
        let incoming = Vec::from_iter(buffers.drain(..).map(receive));
        self.tell(0)?;
        for request in incoming {
            let (received, buffer) = finish(request, self.deadline)?;
            self.payload.expect_len(received.len, self.setup.limits.size);
            buffers.push(buffer);
        }
        self.tell(0)?;
        // The leading side's clock runs until it has that word, which may need this side's progress.
        finish(peer.iflush(), self.deadline)?;
        self.payload.consume(buffers.iter().map(|buffer| &**buffer), theirs);
        Ok(Duration::ZERO)
    }
}

fn percentiles<const N: usize>(samples: &mut [f64], wanted: [usize; N]) -> [f64; N] {
    samples.sort_by(f64::total_cmp);
    wanted.map(|p| samples.get(samples.len() * p / 100).copied().unwrap_or(0.0))
}
