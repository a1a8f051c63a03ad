//! Further peers of a rank's worker. They are workers on the rank's own thread, so they need no CPU.

use ucr::{Context, Endpoint, Lane, Match, Worker};

use crate::bench::{lane, tags};
use crate::exit::Result;

/// Both ends of one connection.
struct Connection {
    to_peer: Endpoint,
    to_rank: Endpoint,
}

pub struct Peers {
    lane: Lane,
    connections: Vec<Connection>,
}

impl Peers {
    /// Connects `count` new workers to `worker` over `lane`, and exchanges a message with each.
    pub fn connect(worker: &Worker, lane: Lane, count: usize) -> Result<Self> {
        let mut peers = Self { lane, connections: Vec::new() };
        if count > 0 {
            let context = lane::context_for(lane, worker.context())?;
            (0..count).try_for_each(|_| peers.add(worker, &context)).map_err(|failure| {
                failure.within(format_args!("cannot add a peer on {}", lane.name()))
            })?;
        }
        peers.check()?;
        Ok(peers)
    }

    fn add(&mut self, worker: &Worker, context: &Context) -> Result<()> {
        let peer = context.worker()?;
        let to_rank = peer.connect(worker.address())?;
        let connected = to_rank.connected();
        progress_both(worker, &peer, || connected.is_done())?;
        connected.wait().0?;
        let connection = Connection { to_peer: worker.connect(peer.address())?, to_rank };
        connection.exchange()?;
        self.connections.push(connection);
        Ok(())
    }

    /// One message each way with every peer.
    pub fn exchange(&self) -> ucr::Result<()> {
        self.connections.iter().try_for_each(Connection::exchange)
    }

    /// Fails unless every peer is still connected, and over the lane that was asked for.
    pub fn check(&self) -> Result<()> {
        self.connections.iter().try_for_each(|both| lane::require(self.lane, &both.to_peer))
    }

    /// The bytes that the rank's worker has received from these peers over their lane.
    pub fn received(&self) -> u64 {
        self.connections.iter().map(|both| both.to_peer.lanes().traffic(self.lane).received).sum()
    }
}

impl Connection {
    fn exchange(&self) -> ucr::Result<()> {
        let ends = [&self.to_peer, &self.to_rank];
        let receives =
            ends.map(|end| end.worker().irecv(Match::tag(tags::EXCHANGE).from(end), vec![0_u64]));
        let sends = ends.map(|end| end.isend(tags::EXCHANGE, vec![0_u64]));
        progress_both(self.to_peer.worker(), self.to_rank.worker(), || {
            receives.iter().all(|request| request.is_done())
                && sends.iter().all(|request| request.is_done())
        })?;
        sends.into_iter().try_for_each(|request| request.wait().0)?;
        receives.into_iter().try_for_each(|request| request.wait().0.map(drop))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An orderly close would wait for the other end, which this same thread has to progress.
        _ = self.to_rank.abort();
        _ = self.to_peer.abort();
    }
}

/// A blocking call would progress only one of the two workers.
fn progress_both(one: &Worker, other: &Worker, done: impl Fn() -> bool) -> ucr::Result<()> {
    while !done() {
        one.progress()?;
        other.progress()?;
    }
    Ok(())
}
