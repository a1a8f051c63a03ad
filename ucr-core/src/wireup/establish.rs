//! The last steps of a handshake: sharing a segment, and trying the local lanes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use ucr_transports::channel::Channel;
use ucr_transports::mm::Segment;

use super::attempt::Prepared;
use super::local::Local;
use super::message::{Message, Profile, Trial};

fn prepare(
    local: &Local,
    channel: &Channel,
    profile: Profile,
    segment: io::Result<Option<Segment>>,
) -> Prepared {
    let (mut trial, process) = local.try_attach(channel.socket(), &profile);
    trial.segment_errno =
        segment.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EPERM));
    Prepared { profile, trial, process, segment: segment.unwrap_or_default() }
}

/// The leader makes the segment, if the socket is local, and sends it with its trial. If the kernel
/// refuses to pass it and the leader `may_wait`, nothing is sent.
pub fn commit(
    local: &Local,
    channel: &mut Channel,
    profile: &Profile,
    may_wait: bool,
) -> Option<Prepared> {
    let made = channel
        .is_local()
        .then(|| Segment::create(local.host.config.socket_dir.as_deref()))
        .transpose();
    let (segment, file) = match made {
        Ok(Some((segment, file))) => (Ok(Some(segment)), Some(file)),
        other => (other.map(|_| None), None),
    };
    let mut prepared = prepare(local, channel, profile.clone(), segment);
    let (header, body) = Message::Commit(prepared.trial).encode();
    let sent = file.map(|file| channel.send_file(header, &body, file.as_fd()));
    if may_wait && sent == Some(Err(Errno::TOOMANYREFS)) {
        return None;
    } else if sent != Some(Ok(())) {
        if prepared.segment.take().is_some() {
            prepared.trial.segment_errno = libc::ETOOMANYREFS;
        }
        super::listeners::say(channel, &Message::Commit(prepared.trial));
    }
    Some(prepared)
}

/// The follower maps the leader's segment, and answers with its own trial.
pub fn follow(
    local: &Local,
    channel: &mut Channel,
    profile: Profile,
    leader: &Trial,
    stranger: bool,
) -> Prepared {
    let attach =
        |file: Option<OwnedFd>| Segment::attach(file.ok_or(Errno::MFILE)?.as_fd(), !stranger);
    let segment = (channel.is_local() && leader.segment_errno == 0)
        .then(|| attach(channel.take_file()))
        .transpose();
    let prepared = prepare(local, channel, profile, segment);
    super::listeners::say(channel, &Message::Ready(prepared.trial));
    prepared
}
