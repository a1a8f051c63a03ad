//! The message lane to one peer. A new lane is a new variant here.

use std::os::fd::OwnedFd;

use ucr_transports::channel::Channel;
use ucr_transports::frame::{Header, Sent};
use ucr_transports::mm::Link;
use ucr_transports::sys::socket;

use super::kind;
use super::verbs::Member;

/// The fixed layout puts `link` in one place for both its variants, and the tag in a word.
#[repr(C, usize)]
pub enum Wire {
    /// Not yet connected, or no longer.
    Down,
    Looped(Link),
    /// The socket carries kicks and descriptors, and closes when the peer ends.
    Mm {
        link: Link,
        channel: Channel,
        pidfd: Option<OwnedFd>,
    },
    Tcp(Channel),
    /// rc or ud. The socket carries the fabric's own messages, and closes when the peer ends.
    Verbs(Channel, Box<Member>),
}

/// The sizes that suit a lane.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Messages up to this size leave without asking the receiver, unless a setting says otherwise.
    pub eager: usize,
    /// The most that any setting can make that.
    pub most_eager: usize,
    /// The payload of one `DATA` frame.
    pub data: usize,
}

impl Wire {
    pub fn sizes(&self) -> Sizes {
        match self {
            Self::Tcp(_) => Sizes { eager: 64 << 10, most_eager: 64 << 10, data: 512 << 10 },
            Self::Verbs(..) => Sizes { eager: 16 << 10, most_eager: 64 << 10, data: 64 << 10 },
            _ => Sizes { eager: 64 << 10, most_eager: 64 << 10, data: 64 << 10 },
        }
    }

    #[inline(always)]
    pub fn link(&mut self) -> Option<&mut Link> {
        match self {
            Self::Mm { link, .. } | Self::Looped(link) => Some(link),
            _ => None,
        }
    }

    #[inline]
    pub fn channel(&mut self) -> Option<&mut Channel> {
        match self {
            Self::Mm { channel, .. } | Self::Tcp(channel) | Self::Verbs(channel, _) => {
                Some(channel)
            }
            _ => None,
        }
    }

    #[inline]
    pub fn member(&mut self) -> Option<&mut Member> {
        match self {
            Self::Verbs(_, member) => Some(member),
            _ => None,
        }
    }

    /// Keeps only the socket. No device touches memory for this peer afterwards.
    pub fn leave_fabric(&mut self) {
        *self = match std::mem::replace(self, Self::Down) {
            Self::Verbs(channel, _) => Self::Tcp(channel),
            other => other,
        };
    }

    /// Whether messages are expected on a TCP socket.
    pub fn is_on_socket(&self) -> bool {
        matches!(self, Self::Tcp(_)) || matches!(self, Self::Verbs(_, member) if !member.has_link)
    }

    /// Offers a frame whose payload is `prefix` and then `payload`.
    pub fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        let taken = match self {
            Self::Down => false,
            Self::Looped(link) | Self::Mm { link, .. } => link.try_send(header, prefix, payload),
            Self::Tcp(channel) => return channel.try_send(header, prefix, payload),
            Self::Verbs(channel, member) => {
                return member.try_send(channel, header, prefix, payload);
            }
        };
        self.kick_if_asked();
        if taken { Sent::Gone } else { Sent::Full }
    }

    /// Moves buffered frames on, and tells whether none is left.
    pub fn flush(&mut self) -> bool {
        match self {
            Self::Verbs(channel, member) => member.flush(channel),
            _ => self.channel().is_none_or(Channel::flush),
        }
    }

    /// Like [`Self::flush`], and no frame needs this side's queue pairs any more.
    pub fn deliver(&mut self) -> bool {
        self.flush() && self.member().is_none_or(|member| member.fabric().flush(member.index))
    }

    /// Whether the peer's host has every frame, so that this process's exit would lose none.
    pub fn has_arrived(&mut self) -> bool {
        self.link().is_some()
            || self.deliver()
                && self.channel().is_none_or(|channel| socket::is_acknowledged(channel.socket()))
    }

    /// Whether every frame is in memory that the peer's worker is sure to read.
    pub fn is_with_reader(&self) -> bool {
        match self {
            Self::Looped(_) => true,
            Self::Mm { link, channel, pidfd } => {
                link.peer_status().is_reading()
                    && socket::is_peer_there(channel.socket(), pidfd.as_ref())
            }
            _ => false,
        }
    }

    /// Whether shared memory shows that the peer has taken the connection down.
    pub fn has_ended_there(&mut self) -> bool {
        self.link().is_some_and(|link| link.peer_status().withdrawals() == u64::MAX)
    }

    /// Wakes the peer if the link has found it asleep.
    #[inline(always)]
    pub fn kick_if_asked(&mut self) {
        if let Self::Mm { link, channel, .. } = self
            && link.kick
        {
            kick(link, channel);
        }
    }
}

#[cold]
pub fn kick(link: &mut Link, channel: &mut Channel) {
    link.kick = false;
    // A socket too full to take the kick is readable already.
    if channel.flush() {
        channel.send(Header::new(kind::KICK, 0), &[], &[]);
    }
}
