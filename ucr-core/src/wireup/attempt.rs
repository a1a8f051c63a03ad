//! One socket on its way through the handshake.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ucr_transports::channel::{Channel, Filled};
use ucr_transports::cma::Process;
use ucr_transports::frame::DIVISIBLE;
use ucr_transports::mm::Segment;
use ucr_transports::sys::silence::Silence;

use super::message::{Hello, Message, Profile, Trial, Unreadable, WIRE_VERSION, Why};
use super::network::gauge::Gauge;
use super::route::Route;
use crate::error::ErrorKind;
use crate::proto::id::PeerId;

/// Several times the longest message, and all that a stranger can make this side buffer.
const LONGEST_MESSAGE: usize = 2048;

/// What this side has found out and set up for a proved socket.
pub struct Prepared {
    pub profile: Profile,
    pub trial: Trial,
    pub process: Option<Process>,
    pub segment: Option<Segment>,
}

/// What an attempt is waiting for.
pub enum Awaiting {
    /// A client's request at the listener with this listener.
    Request {
        listener: usize,
        from: SocketAddr,
    },
    Invite,
    /// Nothing: an invited client keeps its TCP socket in reserve while it tries a unix socket.
    Turn,
    Hello,
    Welcome(Hello),
    /// The dialer's choice among its sockets. It holds its proof back until then.
    Choice {
        mac: u128,
    },
    Confirm {
        hello: Hello,
        mac: u128,
    },
    Profile,
    /// Both sides are proved, and the leader has to choose.
    Commit {
        profile: Box<Profile>,
        leads: bool,
    },
    /// The follower's trial. A listener's client that follows waits for the leader's once more, so
    /// that the server has the last word, and can still have it make way.
    Ready(Box<Prepared>),
}

/// Where an attempt's socket has come from.
#[derive(Clone, Copy)]
pub enum Origin {
    Dialled(Route),
    Accepted { listener: usize },
}

pub struct Attempt {
    pub channel: Channel,
    pub awaiting: Awaiting,
    /// `None` until an accepted socket has proved whose it is.
    pub peer: Option<PeerId>,
    pub origin: Origin,
    /// How many steps it has made, and when the last.
    pub steps: u8,
    pub since: Duration,
    /// When to ask the kernel about the other end, if that stays silent.
    pub next_look: Duration,
    pub silence: Silence,
    /// Set once the socket has been probed.
    pub gauge: Option<Box<Gauge>>,
    /// The poller reports when the socket has room.
    pub watches_writes: bool,
}

/// Why an attempt ends without a connection.
pub struct Abandoned {
    pub why: String,
    pub then: Then,
    /// What the system call returned, if one has failed on this side.
    pub errno: Option<i32>,
}

/// What the end of an attempt means for its peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Then {
    /// The other routes are left to try.
    TryOthers,
    /// The same, and if none works, the peer fails with this cause.
    Blame(ErrorKind),
    /// No further route is tried. Unless an attempt that is under way works, it fails with this cause.
    Stop(ErrorKind),
    /// It fails at once.
    Fail(ErrorKind),
    /// Whatever answered has hung up, so the route is worth a few more tries.
    Retry,
    /// The peer itself has hung up, since it had chosen another socket or closed its endpoint.
    Redial,
    /// The other side has asked to be dialled again.
    ComeBack,
    /// The listener to which this side has come back no longer knows its ticket.
    AskAnew,
    /// A side has run short of what handshakes give back as they end, so that waiting may help.
    Outwait,
}

impl Abandoned {
    pub fn new(then: Then, why: impl Into<String>) -> Self {
        Self { why: why.into(), then, errno: None }
    }

    /// A system call has failed on this side.
    pub fn after(error: &io::Error, then: Then, why: impl Into<String>) -> Self {
        Self { errno: error.raw_os_error(), ..Self::new(then, why) }
    }

    pub fn because(why: impl Into<String>) -> Self {
        Self::new(Then::TryOthers, why)
    }
}

impl From<crate::error::Error> for Abandoned {
    fn from(error: crate::error::Error) -> Self {
        Self {
            errno: error.raw_os_error(),
            ..Self::new(Then::Blame(error.kind()), error.to_string())
        }
    }
}

impl Attempt {
    pub fn route(&self) -> Option<Route> {
        match self.origin {
            Origin::Dialled(route) => Some(route),
            Origin::Accepted { .. } => None,
        }
    }

    /// Whether the other side has shown that it has the secret.
    pub fn is_proved(&self) -> bool {
        matches!(self.awaiting, Awaiting::Profile | Awaiting::Commit { .. } | Awaiting::Ready(_))
    }

    /// Whether the other host's kernel has taken the connection.
    pub fn is_connected(&self) -> bool {
        self.channel.socket().peer_addr().is_ok()
    }

    /// Whether it is a TCP connection, whose end the kernel will report.
    pub fn is_on_network(&self) -> bool {
        !self.channel.is_local() && self.is_connected()
    }

    /// Whether a client's request has left for a listener, which has not answered yet.
    pub fn has_requested(&self) -> bool {
        matches!(self.awaiting, Awaiting::Invite) && !self.channel.has_backlog()
    }

    /// The next message, if one has come.
    pub fn receive(&mut self) -> Result<Option<Message>, Abandoned> {
        let junk = || Abandoned::because("what answered is not ucr");
        loop {
            // SAFETY: the frame is dropped before the channel is used again.
            let next = unsafe { self.channel.input.next_frame() };
            if let Some(mut frame) = next.map_err(|_| junk())? {
                if let Some(gauge) = self.gauge.as_mut().filter(|_| frame.header.kind == DIVISIBLE)
                {
                    gauge.count(frame.remaining()).then_some(()).ok_or_else(junk)?;
                    continue;
                }
                return match Message::decode(frame.header, &frame.take_vec()) {
                    Ok(message) => Ok(Some(message)),
                    Err(Unreadable::Junk) => Err(junk()),
                    Err(Unreadable::Version(version)) => {
                        // Its header tells the other side this side's version.
                        super::listeners::say(&mut self.channel, &Message::Decline(Why::Unwanted));
                        Err(Abandoned::because(format!(
                            "the peer speaks wire version {version}, and this side version {WIRE_VERSION}"
                        )))
                    }
                };
            }
            if self.channel.input.buffered() > LONGEST_MESSAGE {
                return Err(junk());
            }
            let hung_up = if self.is_proved() { Then::Redial } else { Then::Retry };
            // SAFETY: there is no landing, and no frame.
            return Err(match unsafe { self.channel.fill(None) } {
                Ok(Filled::Bytes { .. }) => continue,
                Ok(Filled::Nothing) => return Ok(None),
                Ok(Filled::End) => {
                    Abandoned::new(hung_up, "the socket closed during the handshake")
                }
                Err(error) => match error.kind() {
                    io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => {
                        Abandoned::after(&error, hung_up, error.to_string())
                    }
                    _ => Abandoned::after(&error, Then::TryOthers, error.to_string()),
                },
            });
        }
    }
}
