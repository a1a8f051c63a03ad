//! One socket on its way through the handshake.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ucr_transports::channel::{Channel, Filled};
use ucr_transports::cma::Process;
use ucr_transports::mm::Segment;

use super::dial::Route;
use super::message::{Hello, Message, Profile, Trial, Unreadable, WIRE_VERSION};
use crate::error::ErrorKind;
use crate::proto::id::PeerId;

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
    Ready(Box<Prepared>),
}

pub struct Attempt {
    pub channel: Channel,
    pub awaiting: Awaiting,
    /// `None` until an accepted socket has proved whose it is.
    pub peer: Option<PeerId>,
    /// `None` if it was accepted.
    pub route: Option<Route>,
    /// When it last made a step.
    pub since: Duration,
}

/// Why an attempt ends without a connection.
pub struct Abandoned {
    pub why: String,
    /// Dialling again may help.
    pub retry: bool,
    /// No other route can do better, so the peer fails with this.
    pub fatal: Option<ErrorKind>,
}

impl Abandoned {
    pub fn because(why: impl Into<String>) -> Self {
        Self { why: why.into(), retry: false, fatal: None }
    }

    pub fn fatally(kind: ErrorKind, why: impl Into<String>) -> Self {
        Self { fatal: Some(kind), ..Self::because(why) }
    }
}

impl From<crate::error::Error> for Abandoned {
    fn from(error: crate::error::Error) -> Self {
        Self::because(error.to_string())
    }
}

impl Attempt {
    /// Whether a dialled TCP socket still waits for the other host's first answer.
    pub fn is_connecting(&self) -> bool {
        self.channel.has_backlog()
            && matches!(self.awaiting, Awaiting::Welcome(_) | Awaiting::Invite)
    }

    /// The next message, if one has come.
    pub fn receive(&mut self) -> Result<Option<Message>, Abandoned> {
        let junk = || Abandoned::because("what answered is not ucr");
        loop {
            // SAFETY: the frame is dropped before the channel is used again.
            let next = unsafe { self.channel.input.next_frame() };
            if let Some(mut frame) = next.map_err(|_| junk())? {
                return match Message::decode(frame.header, &frame.take_vec()) {
                    Ok(message) => Ok(Some(message)),
                    Err(Unreadable::Junk) => Err(junk()),
                    Err(Unreadable::Version(version)) => {
                        // Its header tells the other side this side's version.
                        super::listeners::say(&mut self.channel, &Message::Decline);
                        Err(Abandoned::because(format!(
                            "the peer speaks wire version {version}, and this side version {WIRE_VERSION}"
                        )))
                    }
                };
            }
            // SAFETY: there is no landing, and no frame.
            let (why, retry) = match unsafe { self.channel.fill(None) } {
                Ok(Filled::Bytes { .. }) => continue,
                Ok(Filled::Nothing) => return Ok(None),
                Ok(Filled::End) => ("the socket closed during the handshake".into(), true),
                Err(error) => (
                    error.to_string(),
                    matches!(
                        error.kind(),
                        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe
                    ),
                ),
            };
            return Err(Abandoned { why, retry, fatal: None });
        }
    }
}
