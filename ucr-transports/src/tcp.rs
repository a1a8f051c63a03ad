//! The tcp lane, and the socket that the other lanes keep beside them.

use std::cell::RefCell;
use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use crate::channel::{Channel, Filled};
use crate::frame::{Frame, Header, Sent};
use crate::lane::{Event, Fetched, Lane, Limits, Reason, Violation};
use crate::sys::poller::Poller;
use crate::sys::silence::{self, Silence};
use crate::sys::socket;

/// Frames over a stream socket.
pub struct SocketLane {
    pub(crate) channel: Channel,
    pub(crate) poller: Arc<Poller>,
    token: u64,
    /// The poller reports when the socket has room.
    watches_writes: bool,
    /// The socket is in the poller, as it always is while that watches for room.
    is_polled: bool,
    unwatched: Option<io::Error>,
    silence: RefCell<Silence>,
}

impl SocketLane {
    /// Takes over a socket that is in the poller, and has it reported as `token`.
    pub fn new(channel: Channel, poller: Arc<Poller>, token: u64) -> Self {
        let unwatched = poller.modify(channel.socket(), token, false).err();
        Self {
            channel,
            poller,
            token,
            watches_writes: false,
            is_polled: true,
            unwatched,
            silence: RefCell::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn is_watched(&self) -> bool {
        self.unwatched.is_none()
    }
}

impl Lane for SocketLane {
    fn limits(&self) -> Limits {
        Limits { eager: 64 << 10, whole: 64 << 10, divisible: 512 << 10, is_memory: false }
    }

    fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        self.channel.try_send(header, prefix, payload)
    }

    fn flush(&mut self) -> bool {
        self.channel.flush()
    }

    fn has_arrived(&mut self) -> bool {
        self.flush() && socket::is_acknowledged(self.channel.socket())
    }

    fn end_round(&mut self, refused: bool) {
        let wanted = refused || self.channel.has_backlog();
        if wanted {
            self.set_polled(true);
        }
        if std::mem::replace(&mut self.watches_writes, wanted) != wanted
            && let Err(error) = self.poller.modify(self.channel.socket(), self.token, wanted)
        {
            self.unwatched = Some(error);
        }
    }

    unsafe fn fetch(&mut self, landing: Option<*mut [u8]>) -> Fetched {
        // SAFETY: passed on to the caller.
        Fetched::End(match unsafe { self.channel.fill(landing) } {
            Ok(Filled::Nothing) => return Fetched::Nothing,
            Ok(Filled::Bytes { landed, more }) => return Fetched::Bytes { landed, more },
            Ok(Filled::End) => "the peer has exited or died without closing the endpoint".into(),
            Err(error) if self.channel.is_local() => {
                Reason::of("the peer has exited or died", &error)
            }
            Err(error) => Reason::of("the peer has died, or the link to it is cut", &error),
        })
    }

    fn unfinished(&self) -> Option<Header> {
        self.channel.input.open().map(|(header, _)| header)
    }

    unsafe fn peek(&mut self) -> Result<Option<Frame>, Violation> {
        // SAFETY: passed on to the caller.
        unsafe { self.channel.input.peek() }.map_err(|_| Violation("a frame is too long"))
    }

    fn release(&mut self, _: usize) {
        self.channel.input.release();
    }

    fn next_event(&mut self) -> Option<Event> {
        self.unwatched.take().map(Event::unwatched)
    }

    fn is_on_socket(&self) -> bool {
        true
    }

    fn set_polled(&mut self, is_polled: bool) {
        let is_polled = is_polled || self.watches_writes;
        match (std::mem::replace(&mut self.is_polled, is_polled), is_polled) {
            (true, false) => self.poller.remove(self.channel.socket()),
            (false, true) => {
                let added = self.poller.add(self.channel.socket(), self.token, false);
                self.unwatched = self.unwatched.take().or(added.err());
            }
            _ => {}
        }
    }

    fn stop(&mut self) {
        // Unlike closing, this reaches the peer even while a forked child holds the socket.
        _ = self.channel.socket().shutdown(Shutdown::Write);
    }

    fn is_silent(&self, period: Duration) -> bool {
        self.silence.borrow_mut().has_lasted(self.channel.socket(), period)
    }

    fn trim(&mut self) -> bool {
        self.channel.trim();
        true
    }
}

impl Drop for SocketLane {
    fn drop(&mut self) {
        self.poller.remove(self.channel.socket());
        if !self.channel.is_local() {
            silence::prepare_to_close(self.channel.socket());
        }
    }
}
