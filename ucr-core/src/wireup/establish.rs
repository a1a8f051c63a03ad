//! The last steps of a handshake: trying the local lanes, and opening the peer on the chosen ones.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use ucr_transports::channel::Channel;
use ucr_transports::mm::Link;
use ucr_transports::sys::socket;

use super::attempt::Prepared;
use super::local::Local;
use super::message::{Message, Profile, Trial};
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;
use crate::select::{self, Lanes, Meeting, Side};
use crate::state::credits::{Cost, Credits};
use crate::state::hub::Hub;
use crate::state::id::Token;
use crate::state::peer::{Peer, Phase};
use crate::state::transfer::Cma;
use crate::state::wire::Wire;

fn prepare(
    local: &Local,
    channel: &Channel,
    profile: Profile,
    link: io::Result<Option<Link>>,
) -> Prepared {
    let (mut trial, process) = local.try_attach(channel.socket(), &profile);
    trial.segment_errno =
        link.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EPERM));
    Prepared { profile, trial, process, link: link.unwrap_or_default() }
}

/// The leader makes the segment, if the socket is local, and sends it with its trial.
pub fn commit(local: &Local, channel: &mut Channel, profile: Profile) -> Prepared {
    let segment =
        channel.is_local().then(|| Link::create(local.config.socket_dir.as_deref())).transpose();
    let (link, file) = match segment {
        Ok(Some((link, file))) => (Ok(Some(link)), Some(file)),
        other => (other.map(|_| None), None),
    };
    let mut prepared = prepare(local, channel, profile, link);
    let (header, body) = Message::Commit(prepared.trial).encode();
    if !file.is_some_and(|file| channel.send_file(header, &body, file.as_fd())) {
        if prepared.link.take().is_some() {
            prepared.trial.segment_errno = libc::ETOOMANYREFS;
        }
        super::doors::say(channel, &Message::Commit(prepared.trial));
    }
    prepared
}

/// The follower maps the leader's segment, and answers with its own trial.
pub fn follow(
    local: &Local,
    channel: &mut Channel,
    profile: Profile,
    leader: &Trial,
    stranger: bool,
) -> Prepared {
    let attach = |file: Option<OwnedFd>| {
        Link::attach(file.ok_or(rustix::io::Errno::MFILE)?.as_fd(), !stranger)
    };
    let link = (channel.is_local() && leader.segment_errno == 0)
        .then(|| attach(channel.take_file()))
        .transpose();
    let prepared = prepare(local, channel, profile, link);
    super::doors::say(channel, &Message::Ready(prepared.trial));
    prepared
}

/// Opens a peer on a socket that both sides have agreed on.
pub fn open(
    local: &Local,
    hub: &mut Hub,
    peer: &mut Peer,
    channel: Channel,
    ours: Prepared,
    theirs: Trial,
    segment_errno: i32,
) {
    let Prepared { profile, trial, process, link } = ours;
    let segment_errno =
        [segment_errno, profile.segment_errno].into_iter().find(|&errno| errno != 0);
    let meeting =
        if link.is_some() { Meeting::SharedMemory } else { Meeting::Network { segment_errno } };
    let here = Side { facts: &local.facts(), lanes: local.lanes, attach: trial.attach };
    let lanes = select::select(
        here,
        Side { facts: &profile.facts, lanes: profile.lanes, attach: theirs.attach },
        meeting,
    );
    if let Some(host) = &profile.facts.host_name {
        peer.name = format!("{} on {host}", peer.name);
    }
    peer.sessions.1 = profile.session;
    let mut watched = hub.poller.modify(channel.socket(), Token::Socket(peer.id).encode(), false);
    peer.wire = match link {
        Some(mut link) => {
            link.sleeper_pays = profile.barrier && local.has_barrier();
            let proved = local.beacon.as_ref().is_some_and(|beacon| beacon.proof == theirs.proof);
            let known = lanes.bulk.contains(&Lane::Cma);
            let (reads, writes) = (process.is_some(), trial.proof != 0);
            peer.transfers.cma =
                Cma { process, known, reads, writes, peer_writes: proved, warned: false };
            let pidfd = socket::peer_pidfd(channel.socket());
            if let Some(pidfd) = &pidfd {
                watched = watched.and(hub.poller.add(pidfd, Token::Exit(peer.id).encode(), false));
            }
            Wire::Mm { link, channel, pidfd }
        }
        None => Wire::Tcp(channel),
    };
    // Frames may have been read along with the handshake's last message.
    peer.readable = true;
    start(hub, peer, lanes, profile.limit);
    if let Err(error) = watched {
        peer.fail(ErrorKind::Resource, format_args!("its socket cannot be watched ({error})"));
    }
}

/// Opens the peer that is this worker itself.
pub fn open_looped(hub: &mut Hub, peer: &mut Peer) -> Result<()> {
    peer.wire = Wire::Looped(Link::looped().map_err(|error| Error::system("map memory", error))?);
    let lanes =
        Lanes { message: Some(Lane::Loopback), bulk: vec![Lane::Loopback], ..Lanes::default() };
    start(hub, peer, lanes, hub.limit());
    Ok(())
}

fn start(hub: &mut Hub, peer: &mut Peer, lanes: Lanes, peer_limit: Cost) {
    let sizes = peer.wire.sizes();
    peer.eager_below = hub.config.rndv_thresh.unwrap_or(sizes.eager + 1).min(sizes.most_eager + 1);
    peer.credits = Credits::new(hub.limit(), peer_limit);
    peer.lanes = lanes;
    peer.busy = true;
    hub.attend(peer);
    let Some(lane) = peer.lanes.message else {
        let causes: Vec<_> = peer.lanes.refusals.iter().map(ToString::to_string).collect();
        return peer.fail(
            ErrorKind::Unreachable,
            format_args!("no lane reaches it: {}", causes.join(" ")),
        );
    };
    peer.lane = lane;
    peer.lanes.split_at(peer.eager_below);
    tracing::info!("{}: {}", peer.name, peer.lanes);
    if peer.phase == Phase::Connecting {
        peer.phase = Phase::Open;
    }
    for id in std::mem::take(&mut peer.on_connect) {
        if hub.ops.pending(id).is_some() {
            hub.ops.complete(id, None);
        }
    }
}
