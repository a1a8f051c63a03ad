//! The handshake's messages, to and from bytes.

use bytes::{Buf, BufMut, TryGetError};
use ucr_transports::frame::Header;

use super::network::gauge::End;
use crate::lane::LaneSet;
use crate::probe::Facts;
use crate::proto::credit::Cost;
use crate::proto::id::WorkerId;
use crate::select::Attach;

/// The version of everything that passes between two workers.
pub const WIRE_VERSION: u32 = 9;
const MAGIC: u32 = u32::from_le_bytes(*b"ucrW");

/// What each side tells the other once it is trusted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Tells a new connection from a late attempt of the current one.
    pub session: u64,
    pub lanes: LaneSet,
    /// What the other side may send at first.
    pub credit: Cost,
    /// The address and the cookie of its CMA beacon, or zeros.
    pub beacon: (u64, u64),
    /// It is registered for `membarrier`.
    pub barrier: bool,
    /// It has tried to call the other side, in vain.
    pub has_called_in_vain: bool,
    /// Why an earlier attempt on a unix socket got no segment, or 0.
    pub segment_errno: i32,
    pub facts: Facts,
}

/// What one side found when it tried the local lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trial {
    /// Why it has no segment, or 0.
    pub segment_errno: i32,
    pub attach: Attach,
    /// What it read from the other's beacon, if it can write there too; else 0.
    pub proof: u64,
}

/// Opens a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The worker that the dialer wants, or the ticket that it was given.
    pub target: u64,
    pub dialer: WorkerId,
    pub nonce: u128,
}

/// Lets a listener's client connect once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invitation {
    pub worker: WorkerId,
    pub ticket: u64,
    pub secret: u128,
    pub lanes: LaneSet,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Hello(Hello),
    Welcome {
        nonce: u128,
        mac: u128,
    },
    Confirm {
        mac: u128,
        profile: Profile,
    },
    Profile(Profile),
    Commit(Trial),
    Ready(Trial),
    /// A client asks a listener to be let in.
    Request,
    Invite(Invitation),
    Decline(Why),
    /// A dialer that has several sockets to choose from proves this one, and asks about its far end.
    /// From then on the acceptor returns the dialer's filler.
    Probe {
        mac: u128,
    },
    Probed(End),
}

/// Why the side that was dialled ends a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
    /// The client is rejected, the hello is for somebody else, or the version is another.
    Unwanted,
    /// Other callers need the place. The dialer may try again.
    NoRoom,
    /// The dialer's session has had its connection, on another socket.
    Late,
    /// The process has as many descriptors as this limit allows. Zero stands for the system's limit.
    NoDescriptor { limit: u64 },
}

/// Why bytes are not a message.
#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Junk,
    Version(u32),
}

impl From<TryGetError> for Unreadable {
    fn from(_: TryGetError) -> Self {
        Self::Junk
    }
}

impl Message {
    pub fn encode(&self) -> (Header, Vec<u8>) {
        let mut out = Vec::new();
        let kind = match self {
            Self::Hello(hello) => {
                out.put_u64_le(hello.target);
                out.put_u64_le(hello.dialer.0);
                out.put_u128_le(hello.nonce);
                128
            }
            Self::Welcome { nonce, mac } => {
                out.put_u128_le(*nonce);
                out.put_u128_le(*mac);
                129
            }
            Self::Confirm { mac, profile } => {
                out.put_u128_le(*mac);
                profile.encode(&mut out);
                130
            }
            Self::Profile(profile) => {
                profile.encode(&mut out);
                131
            }
            Self::Commit(trial) | Self::Ready(trial) => {
                trial.encode(&mut out);
                if matches!(self, Self::Commit(_)) { 132 } else { 133 }
            }
            Self::Request => 134,
            Self::Invite(invitation) => {
                out.put_u64_le(invitation.worker.0);
                out.put_u64_le(invitation.ticket);
                out.put_u128_le(invitation.secret);
                out.put_u32_le(invitation.lanes.0);
                135
            }
            Self::Decline(why) => {
                why.encode(&mut out);
                136
            }
            Self::Probe { mac } => {
                out.put_u128_le(*mac);
                137
            }
            Self::Probed(End { index, mbps, mtu }) => {
                [*index, mbps.unwrap_or(0), *mtu].into_iter().for_each(|it| out.put_u32_le(it));
                138
            }
        };
        (Header::new(kind, u64::from(MAGIC) | u64::from(WIRE_VERSION) << 32), out)
    }

    /// Bytes after the known fields are ignored, which leaves room for later ones.
    pub fn decode(header: Header, mut body: &[u8]) -> Result<Self, Unreadable> {
        match (header.word as u32, (header.word >> 32) as u32) {
            (MAGIC, WIRE_VERSION) => {}
            (MAGIC, version) => return Err(Unreadable::Version(version)),
            _ => return Err(Unreadable::Junk),
        }
        let body = &mut body;
        Ok(match header.kind {
            128 => Self::Hello(Hello {
                target: body.try_get_u64_le()?,
                dialer: WorkerId(body.try_get_u64_le()?),
                nonce: body.try_get_u128_le()?,
            }),
            129 => Self::Welcome { nonce: body.try_get_u128_le()?, mac: body.try_get_u128_le()? },
            130 => Self::Confirm { mac: body.try_get_u128_le()?, profile: Profile::decode(body)? },
            131 => Self::Profile(Profile::decode(body)?),
            132 => Self::Commit(Trial::decode(body)?),
            133 => Self::Ready(Trial::decode(body)?),
            134 => Self::Request,
            135 => Self::Invite(Invitation {
                worker: WorkerId(body.try_get_u64_le()?),
                ticket: body.try_get_u64_le()?,
                secret: body.try_get_u128_le()?,
                lanes: LaneSet(body.try_get_u32_le()?),
            }),
            136 => Self::Decline(Why::decode(body)?),
            137 => Self::Probe { mac: body.try_get_u128_le()? },
            138 => Self::Probed(End {
                index: body.try_get_u32_le()?,
                mbps: Some(body.try_get_u32_le()?).filter(|&mbps| mbps != 0),
                mtu: body.try_get_u32_le()?,
            }),
            _ => return Err(Unreadable::Junk),
        })
    }
}

impl Why {
    fn encode(self, out: &mut Vec<u8>) {
        match self {
            Self::Unwanted => {}
            Self::NoRoom => out.put_u8(1),
            Self::Late => out.put_u8(2),
            Self::NoDescriptor { limit } => {
                out.put_u8(3);
                out.put_u64_le(limit);
            }
        }
    }

    fn decode(body: &mut &[u8]) -> Result<Self, Unreadable> {
        Ok(match body.try_get_u8() {
            Ok(1) => Self::NoRoom,
            Ok(2) => Self::Late,
            Ok(3) => Self::NoDescriptor { limit: body.try_get_u64_le()? },
            _ => Self::Unwanted,
        })
    }
}

impl Profile {
    /// Of the facts, only those that can explain a refusal travel.
    fn encode(&self, out: &mut Vec<u8>) {
        let Self { session, credit, beacon, facts, .. } = self;
        for word in [*session, credit.bytes as u64, credit.announcements as u64, beacon.0, beacon.1]
        {
            out.put_u64_le(word);
        }
        out.put_u32_le(self.lanes.0);
        out.put_u8(u8::from(self.barrier) | u8::from(self.has_called_in_vain) << 1);
        out.put_i32_le(self.segment_errno);
        out.put_u128_le(facts.boot_id.unwrap_or(0));
        let small = [facts.ptrace_scope, facts.seccomp_mode, facts.dumpable.map(u8::from)]
            .map(|fact| fact.map(u64::from));
        for fact in [facts.uid.map(u64::from), facts.user_namespace, facts.network_namespace]
            .into_iter()
            .chain(small)
        {
            out.put_u64_le(fact.unwrap_or(u64::MAX));
        }
        let name = facts.host_name.as_deref().unwrap_or_default().as_bytes();
        out.put_u8(name.len().min(255) as u8);
        out.extend(name.iter().take(255));
    }

    fn decode(body: &mut &[u8]) -> Result<Self, Unreadable> {
        let mut word = || body.try_get_u64_le();
        let (session, credit) =
            (word()?, Cost { bytes: word()? as usize, announcements: word()? as usize });
        let beacon = (word()?, word()?);
        let (lanes, flags) = (LaneSet(body.try_get_u32_le()?), body.try_get_u8()?);
        let (barrier, has_called_in_vain) = (flags & 1 != 0, flags & 2 != 0);
        let (segment_errno, boot_id) =
            (body.try_get_i32_le()?, Some(body.try_get_u128_le()?).filter(|&id| id != 0));
        let mut fact = || body.try_get_u64_le().map(|value| (value != u64::MAX).then_some(value));
        let mut facts = Facts {
            boot_id,
            uid: fact()?.map(|uid| uid as u32),
            user_namespace: fact()?,
            network_namespace: fact()?,
            ptrace_scope: fact()?.map(|scope| scope as u8),
            seccomp_mode: fact()?.map(|mode| mode as u8),
            dumpable: fact()?.map(|dumpable| dumpable != 0),
            ..Facts::default()
        };
        let len = usize::from(body.try_get_u8()?);
        let name = body.get(..len).ok_or(Unreadable::Junk)?;
        // It ends up in logs, so it may hold no control characters.
        facts.host_name =
            (len > 0).then(|| String::from_utf8_lossy(name).replace(char::is_control, "?"));
        Ok(Self {
            session,
            lanes,
            credit,
            beacon,
            barrier,
            has_called_in_vain,
            segment_errno,
            facts,
        })
    }
}

impl Trial {
    fn encode(&self, out: &mut Vec<u8>) {
        out.put_i32_le(self.segment_errno);
        out.put_i32_le(match self.attach {
            Attach::Works => 0,
            Attach::Untried => -1,
            Attach::Invisible => -2,
            Attach::Fatal => -3,
            Attach::Failed(errno) => errno,
        });
        out.put_u64_le(self.proof);
    }

    fn decode(body: &mut &[u8]) -> Result<Self, Unreadable> {
        let segment_errno = body.try_get_i32_le()?;
        let attach = match body.try_get_i32_le()? {
            0 => Attach::Works,
            -2 => Attach::Invisible,
            -3 => Attach::Fatal,
            errno @ 1.. => Attach::Failed(errno),
            _ => Attach::Untried,
        };
        Ok(Self { segment_errno, attach, proof: body.try_get_u64_le()? })
    }
}
