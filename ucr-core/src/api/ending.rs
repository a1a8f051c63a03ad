//! Making sure that messages have arrived, and ending a connection.

use std::time::Duration;

use super::endpoint::Endpoint;
use super::finish::Finish;
use super::request::Request;
use crate::error::{ErrorKind, Result};
use crate::proto::node::Milestone;

impl Endpoint {
    /// Blocks until every earlier operation has completed, and the peer's worker has every earlier
    /// message. After `Ok` this process may exit at once.
    ///
    /// Over a network that takes a round trip, so the peer has to progress. A slow peer is waited for.
    ///
    /// # Errors
    /// If the endpoint ends before that, or an earlier operation has failed and the program has not
    /// looked at its result. Such a failure fails one flush.
    pub fn flush(&self) -> Result<()> {
        self.iflush().wait().0
    }

    /// Starts a [`flush`](Self::flush).
    pub fn iflush(&self) -> Request<()> {
        Request::bare(&self.worker, Finish::NOTHING, || self.worker.enter()?.node.flush(self.id))
    }

    /// Finishes the earlier operations and ends the connection, for both sides and all handles.
    ///
    /// After `Ok` the peer's worker has every earlier message, and the peer can no longer write this
    /// worker's windows or buffers. Messages that have arrived can still be received. A later
    /// `connect` makes a new connection.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if the peer has not taken every message within
    /// `UCR_CLOSE_TIMEOUT`; [`flush`](Self::flush) first to wait without limit. Otherwise as for
    /// `flush`. It is closed either way.
    pub fn close(&self) -> Result<()> {
        self.iclose().wait().0
    }

    /// Starts a [`close`](Self::close).
    pub fn iclose(&self) -> Request<()> {
        Request::bare(&self.worker, Finish::NOTHING, || self.worker.enter()?.close(self.id))
    }

    /// Closes this endpoint alone: it [flushes](Self::flush), and gives the handle up. Other
    /// endpoints to the same peer go on working, on both sides, since they share the connection.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// let worker = ucr::Context::new()?.worker()?;
    /// let (one, other) = (worker.connect(worker.address())?, worker.connect(worker.address())?);
    /// one.leave().wait().0?;
    /// other.send(1, b"still there")?;
    /// # Ok::<(), ucr::Error>(())
    /// ```
    pub fn leave(self) -> Request<()> {
        self.iflush()
    }

    /// Ends with the endpoint: with `Ok` if either side closed it in order, else with its error.
    ///
    /// That says nothing of this side's last messages, which [`flush`](Self::flush) does.
    pub fn closed(&self) -> Request<()> {
        Request::bare(&self.worker, Finish::NOTHING, || {
            self.worker.enter()?.node.wait_for(self.id, Milestone::Ended)
        })
    }

    /// Ends the connection at once, without the peer's help, and frees all that is held for it.
    ///
    /// Its operations end as [`Closed`](ErrorKind::Closed), and its messages that no receive
    /// or handler has been given are dropped. The peer gets [`PeerLost`](ErrorKind::PeerLost).
    /// After `Ok` it can no longer write this worker's windows or buffers, even if it is stopped in
    /// the middle of a put. A peer that can connect again can use the keys that it has again.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// let worker = ucr::Context::new()?.worker()?;
    /// let peer = worker.connect(worker.address())?;
    /// let never_received = peer.isend(1, vec![0_u8; 1 << 20]);
    /// peer.abort()?;
    /// assert_eq!(never_received.wait().0.unwrap_err().kind(), ucr::ErrorKind::Closed);
    /// # Ok::<(), ucr::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Resource`](ErrorKind::Resource) if there is no memory to move a window that the peer
    /// has mapped. [`TimedOut`](ErrorKind::TimedOut) if the kernel has not finished a copy
    /// for the peer within `UCR_CLOSE_TIMEOUT`. The connection has ended either way, and another
    /// `abort` tries again.
    pub fn abort(&self) -> Result<()> {
        let timeout = self.worker.context().config().close_timeout;
        let deadline = self.worker.enter()?.now().saturating_add(timeout);
        loop {
            let result = self.worker.enter()?.abort(self.id);
            let copying = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut);
            if !copying || self.worker.enter()?.now() >= deadline {
                return result;
            }
            // The copy is one system call of the peer. If that dies in it, its socket tells.
            std::thread::sleep(Duration::from_micros(100));
            self.worker.take_over()?.poll(Duration::ZERO);
        }
    }

    /// Tells a rank that this one ends the job. The request is done when that rank has heard.
    pub(crate) fn abort_job(&self, code: u8) -> Result<Request<()>> {
        self.worker.enter()?.node.abort_job(self.id, code)?;
        Ok(self.closed())
    }

    /// Tells a network peer what has arrived here, and asks the same of it if that is not known. Returns
    /// a mark for all that has left so far.
    pub(crate) fn exchange_receipts(&self) -> u64 {
        self.worker.enter().map_or(0, |mut engine| engine.node.exchange_receipts(self.id))
    }

    /// Whether the peer would lose no message up to `mark` if this process exited now.
    pub(crate) fn has_arrived(&self, mark: u64) -> bool {
        let Ok(mut engine) = self.worker.enter() else { return true };
        let peer = engine.node.peer(self.id);
        peer.is_none_or(|peer| peer.wire().fault().is_some() || peer.has_arrived_up_to(mark))
    }
}
