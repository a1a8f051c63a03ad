//! The last steps of a handshake: trying the local lanes, and opening the peer on the chosen ones.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use ucr_transports::channel::Channel;
use ucr_transports::mm::Link;
use ucr_transports::sys::socket;
use ucr_transports::verbs::Role;

use super::attempt::Prepared;
use super::local::Local;
use super::message::{Message, Profile, Trial};
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;
use crate::proto::fabric;
use crate::proto::opening::start;
use crate::select::{self, Lanes, Meeting, Side};
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::Token;
use crate::state::peer::Peer;
use crate::state::transfer::Cma;
use crate::state::verbs::{Member, Verbs};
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
    // Frames may have been read along with the handshake's last message.
    peer.readable = true;
    let allows = |lane| lanes.refusals.iter().all(|refusal| refusal.lane != lane);
    match link {
        Some(mut link) => {
            link.sleeper_pays = profile.barrier && local.has_barrier();
            let proved = local.beacon.as_ref().is_some_and(|beacon| beacon.proof == theirs.proof);
            let known = lanes.bulk.contains(&Lane::Cma);
            let (reads, writes) = (process.is_some(), trial.proof != 0);
            peer.transfers.cma =
                Cma { process, known, reads, writes, peer_writes: proved, ..Cma::default() };
            peer.same_user = socket::is_same_user(channel.socket());
            let pidfd = socket::peer_pidfd(channel.socket());
            if let Some(pidfd) = &pidfd {
                watched = watched.and(hub.poller.add(pidfd, Token::Exit(peer.id).encode(), false));
            }
            peer.wire = Wire::Mm { link, channel, pidfd };
            start(hub, peer, lanes, profile.limit);
        }
        None if allows(Lane::Rc) || allows(Lane::Ud) => {
            watched = watched.and(join_fabric(hub, peer, channel, lanes, profile.limit));
        }
        None => {
            peer.wire = Wire::Tcp(channel);
            start(hub, peer, lanes, profile.limit);
        }
    }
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

/// Has the fabric look for a verbs lane. The peer opens when one has passed its trial, or none can.
fn join_fabric(
    hub: &mut Hub,
    peer: &mut Peer,
    channel: Channel,
    lanes: Lanes,
    limit: Cost,
) -> io::Result<()> {
    let verbs =
        hub.verbs.get_or_insert_with(|| Verbs::new(select::verbs::settings(&hub.config))).clone();
    let role = Role {
        leads: peer.sessions.0 > peer.sessions.1,
        trusts: !peer.stranger,
        socket_carries: lanes.message.is_some(),
    };
    peer.wire = Wire::Verbs(channel, Member::new(verbs.clone(), peer.id, role, limit));
    (peer.lanes, hub.on_fabric) = (Lanes { refusals: lanes.refusals, ..Lanes::default() }, true);
    hub.attend(peer);
    fabric::take_events(peer, hub);
    if let (Some(descriptor), false) = (verbs.fabric().descriptor(), verbs.watched.get()) {
        hub.poller.add(descriptor, Token::Fabric.encode(), false)?;
        verbs.watched.set(true);
    }
    Ok(())
}
