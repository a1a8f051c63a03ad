//! Reading a peer's frames and handing each to its protocol.

use ucr_transports::channel::Filled;
use ucr_transports::frame::Frame;

use super::{
    Handled, Violation, cancel, close, ending, fabric, fields, flush, heap, job_abort, mapped,
    origin, push, receive, rendezvous, scope_end, stream, target,
};
use crate::error::ErrorKind;
use crate::state::blame::Culprit;
use crate::state::credits::Cost;
use crate::state::hub::Hub;
use crate::state::id::{OpId, WorkerId};
use crate::state::kind::{self, Failure};
use crate::state::peer::Peer;
use crate::state::wire::Wire;

/// Other peers get their turn after this many frames: a whole ring.
const FRAMES_PER_TURN: usize = 128;
/// And after this many reads of a socket.
const READS_PER_TURN: usize = 8;

#[cold]
pub fn punish(peer: &mut Peer, Violation(what): Violation) {
    peer.fail(ErrorKind::Protocol, format_args!("the peer broke the protocol: {what}"));
}

/// Handles one frame from any lane. True if the caller should stop reading for now.
#[inline(always)]
pub fn handle(peer: &mut Peer, hub: &mut Hub, frame: Frame) -> bool {
    let handled = match frame.header.kind {
        kind::EAGER => receive::on_eager(peer, hub, frame),
        kind::DATA => stream::on_data(peer, &mut hub.ops, frame).map(|()| false),
        _ => handle_rest(peer, hub, &mut { frame }).map(|()| peer.fault.is_some()),
    };
    handled.unwrap_or_else(|violation| {
        punish(peer, violation);
        true
    })
}

#[inline(never)]
fn handle_rest(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) -> Handled {
    let (word, flags) = (frame.header.word, frame.header.flags);
    peer.busy = true;
    match frame.header.kind {
        kind::ANNOUNCE => receive::on_announce(peer, hub, frame)?,
        kind::CLEAR => push::on_clear(peer, &mut hub.ops, frame)?,
        kind::PUSH => push::on_push(peer, &mut hub.ops, frame)?,
        kind::PUSHED => rendezvous::on_pushed(peer, &mut hub.ops, frame)?,
        kind::FINISH => push::on_finish(peer, &mut hub.ops, frame)?,
        kind::WITHDRAW => cancel::on_withdraw(peer, hub, frame)?,
        kind::AWAITED => scope_end::on_awaited(peer, hub, frame)?,
        kind::FAILED => on_failed(peer, hub, OpId(word), flags),
        kind::CREDIT => {
            let [announcements] = fields(frame)?;
            peer.credits
                .available
                .add(Cost { bytes: word as usize, announcements: announcements as usize });
        }
        kind::RECEIPT => {
            flush::on_receipt(peer, &mut hub.ops, word);
            if flags & kind::ASK != 0 {
                flush::answer(peer);
            }
        }
        kind::REPLY => origin::on_reply(peer, &mut hub.ops, OpId(word), fields(frame)?),
        kind::BYE => close::on_bye(peer, hub, flags, word),
        kind::BLAME => {
            peer.blames = Some(Culprit { worker: WorkerId(word), died: flags & kind::DIED != 0 })
        }
        kind::JOB_ABORT => job_abort::on_frame(peer, word),
        kind::GRANT => origin::on_grant(peer, &mut hub.ops, frame, None)?,
        kind::MOVED => mapped::on_moved(peer, &mut hub.ops, frame, None)?,
        kind::OPEN | kind::PUT | kind::GET | kind::ATOMIC => target::on_request(peer, hub, frame)?,
        _ => return Err(Violation("a frame is of an unknown kind")),
    }
    Ok(())
}

fn on_failed(peer: &mut Peer, hub: &mut Hub, id: OpId, why: u8) {
    let error = match why {
        _ if why == Failure::Withdrawn as u8 => peer.error(
            ErrorKind::Cancelled,
            "the sender took the message back: it cancelled it, or panicked",
        ),
        _ if why == Failure::Denied as u8 => origin::denied(peer),
        _ => peer.error(ErrorKind::Rejected, "the peer dropped the message without receiving it"),
    };
    ending::fail_op(peer, hub, id, error);
}

/// Handles the frames in the peer's ring, and tells whether there were any.
#[inline(never)]
pub fn read_ring(peer: &mut Peer, hub: &mut Hub) -> bool {
    let mut count = 0;
    while let Some(link) = peer.wire.link() {
        // SAFETY: a link is dropped only when its peer retires, which no handler does.
        let frame = match unsafe { link.peek() } {
            Ok(Some(frame)) => frame,
            Ok(None) => break,
            Err(_) => {
                punish(peer, Violation("its shared ring holds junk"));
                return true;
            }
        };
        let len = frame.remaining();
        let stop = handle(peer, hub, frame);
        if let Some(link) = peer.wire.link() {
            link.release(len);
        }
        count += 1;
        if stop || count == FRAMES_PER_TURN {
            break;
        }
    }
    peer.wire.kick_if_asked();
    count > 0
}

/// Handles a frame from the socket beside a ring.
fn handle_aside(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) -> Handled {
    let word = frame.header.word;
    let mut file = || peer.wire.channel()?.take_file();
    match frame.header.kind {
        kind::KICK => {}
        kind::GRANT => {
            let file = file();
            origin::on_grant(peer, &mut hub.ops, frame, file)?;
        }
        kind::MOVED => {
            let file = (frame.header.flags & kind::WITH_FILE != 0).then(file).flatten();
            mapped::on_moved(peer, &mut hub.ops, frame, file)?;
        }
        kind::SHARE => {
            let (file, [size]) = (file(), fields(frame)?);
            heap::import(&mut peer.transfers, word, size, file.filter(|_| !peer.stranger));
        }
        kind::UNSHARE => peer.transfers.imported.retain(|(id, _)| *id != word),
        _ => return Err(Violation("a frame does not belong on the socket")),
    }
    Ok(())
}

/// Handles the frames that have been read from the socket. After a fault they are dropped.
fn handle_buffered(peer: &mut Peer, hub: &mut Hub) -> bool {
    let mut any = false;
    while let Some(channel) = peer.wire.channel() {
        if peer.fault.is_some() {
            channel.input = Default::default();
            break;
        }
        // SAFETY: no handler reads the socket, trims it or retires the peer.
        match unsafe { channel.input.next_frame() } {
            Ok(None) => break,
            Ok(Some(mut frame)) if matches!(peer.wire, Wire::Mm { .. }) => {
                handle_aside(peer, hub, &mut frame)
                    .unwrap_or_else(|violation| punish(peer, violation));
            }
            Ok(Some(mut frame)) if frame.header.kind == kind::FABRIC => {
                fabric::on_control(peer, hub, &mut frame)
            }
            Ok(Some(_)) if matches!(peer.wire, Wire::Verbs(..)) => {
                punish(peer, Violation("a frame does not belong on the socket"))
            }
            Ok(Some(frame)) => _ = handle(peer, hub, frame),
            Err(_) => punish(peer, Violation("a frame is too long")),
        }
        any = true;
    }
    any
}

/// Reads the peer's socket, and tells whether anything happened.
pub fn read_socket(peer: &mut Peer, hub: &mut Hub) -> bool {
    let mut any = handle_buffered(peer, hub);
    for _ in 0..READS_PER_TURN {
        let Some(channel) = peer.wire.channel() else { break };
        let open = channel.input.open().map(|(header, _)| header);
        let landing = open.and_then(|it| stream::landing(&mut hub.ops, OpId(it.word), peer.id));
        // SAFETY: `landing` is memory that a pending operation may write, and no frame exists.
        let cause = match unsafe { channel.fill(landing) } {
            Ok(Filled::Nothing) => break,
            Ok(Filled::Bytes { landed, more }) => {
                if let (Some(header), 1..) = (open, landed) {
                    peer.delivery.taken += stream::counted(header, landed);
                    stream::landed(peer, &mut hub.ops, OpId(header.word), landed);
                }
                handle_buffered(peer, hub);
                any = true;
                if more { continue } else { break }
            }
            Ok(Filled::End) => "the peer has exited or died without closing the endpoint".into(),
            Err(error) if channel.is_local() => format!("the peer has exited or died ({error})"),
            Err(error) => format!("the peer has died, or the link to it is cut ({error})"),
        };
        hang_up(peer, hub, &cause);
        return true;
    }
    any
}

/// The peer will write nothing more. What it left in the ring is still delivered.
pub fn hang_up(peer: &mut Peer, hub: &mut Hub, cause: &str) {
    empty_ring(peer, hub);
    fabric::catch_up(peer, hub);
    peer.gone = true;
    close::on_hangup(peer, cause);
}

/// Takes what the ring of a peer with a fault still holds, since a flush may have counted on that.
pub fn stop_reading(peer: &mut Peer, hub: &mut Hub) {
    let Some(link) = peer.wire.link() else { return };
    link.own_status().set_reading(false);
    if let Some(fault) = peer.fault.take_if(|it| it.kind() != ErrorKind::Protocol && !peer.aborted)
    {
        empty_ring(peer, hub);
        peer.fault = Some(fault);
    }
}

fn empty_ring(peer: &mut Peer, hub: &mut Hub) {
    // The bound holds off a peer that goes on writing: each turn takes at least one frame.
    for _ in 0..=FRAMES_PER_TURN {
        if peer.fault.is_some() || !read_ring(peer, hub) {
            break;
        }
    }
}
