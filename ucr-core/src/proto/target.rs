//! One-sided operations at a window's owner. Every frame shows the key, and is checked against it.

use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, fence};

use ucr_transports::frame::{Frame, Header};

use super::{Handled, Violation, fields, rdma};
use crate::state::hub::Hub;
use crate::state::id::OpId;
use crate::state::kind::{self, Failure};
use crate::state::outbox::{Source, Stream, Words};
use crate::state::peer::Peer;
use crate::state::region::{Access, MAX_BLOCKS, Region, Update};
use crate::state::wire::Wire;

/// Handles `OPEN`, `PUT`, `GET` and `ATOMIC`.
pub fn on_request(peer: &mut Peer, hub: &mut Hub, frame: &mut Frame) -> Handled {
    let ([low, high], id) = (fields(frame)?, OpId(frame.header.word));
    let token = u128::from(low) | u128::from(high) << 64;
    let served = match (hub.windows.get(&token), frame.header.kind) {
        (None, _) => None,
        (Some(window), kind::OPEN) => {
            grant(peer, window, id);
            Some(())
        }
        (Some(window), kind::PUT) => put(peer, window, frame)?,
        (Some(window), kind::GET) => get(peer, window, token, frame)?,
        (Some(window), _) => atomic(peer, window, frame)?,
    };
    if served.is_none() {
        peer.refuse(id, Failure::Denied);
    }
    Ok(())
}

fn grant(peer: &mut Peer, window: &Region, id: OpId) {
    // Neither a mapping nor CMA can write without reading.
    let readable = window.access.contains(Access::READ);
    let attachable = readable && peer.transfers.cma.known;
    let [address, seal] = [window.start.expose_provenance(), window.seal.expose_provenance()]
        .map(|address| if attachable { address as u64 } else { 0 });
    let [address, seal] =
        rdma::expose_window(peer, window).map_or([address, seal], |memory| memory.to_words());
    let mut holders = window.holders.borrow_mut();
    let may_write = holders.entry(peer.id).or_default();
    let words = [window.len as u64, window.access.bits().into(), address, seal];
    if let (true, Some(file), Wire::Mm { channel, .. }) = (readable, &window.file, &mut peer.wire)
        && channel.send_file(
            Header::new(kind::GRANT, id.0),
            Words::new(words).bytes(),
            file.as_fd(),
        )
    {
        return *may_write = window.access.contains(Access::WRITE);
    }
    peer.control(kind::GRANT, 0, id.0, words);
}

fn put(peer: &mut Peer, window: &Region, frame: &mut Frame) -> Result<Option<()>, Violation> {
    let ([offset], len) = (fields(frame)?, frame.remaining());
    Ok(window.reach(Access::WRITE, offset, len).map(|target| {
        // Orders this put after earlier ones for peers that map the window and fence after reading.
        fence(Ordering::Release);
        // SAFETY: the range lies in a window that is not revoked, to which no reference exists.
        unsafe { frame.take_into(target, len) };
        peer.traffic().received += len as u64;
        if frame.header.flags & kind::LAST != 0 {
            peer.control(kind::REPLY, 0, frame.header.word, [0]);
        }
    }))
}

fn get(
    peer: &mut Peer,
    window: &Region,
    token: u128,
    frame: &mut Frame,
) -> Result<Option<()>, Violation> {
    while frame.remaining() > 0 {
        let [offset, len] = fields(frame)?;
        // Twice the origin's limit, since a failed batch's ranges linger while the next is asked for.
        if peer.outbox.streams.len() > 2 * MAX_BLOCKS + ucr_transports::mm::CLAIMS {
            return Err(Violation("it asked for too many ranges at once"));
        } else if window.reach(Access::READ, offset, len as usize).is_none() {
            return Ok(None);
        }
        let range = offset as usize..(offset + len) as usize;
        peer.outbox.streams.push_back(Stream {
            source: Source::Window(token),
            range,
            target: OpId(frame.header.word),
        });
    }
    Ok(Some(()))
}

fn atomic(peer: &mut Peer, window: &Region, frame: &mut Frame) -> Result<Option<()>, Violation> {
    let [offset, code, width, operand, expected] = fields(frame)?;
    let update = Update { code, width: width as usize, operand, expected };
    // SAFETY: the word lies in a window that is not revoked, to which no reference exists.
    let old = window
        .reach(Access::ATOMIC, offset, update.width)
        .and_then(|word| unsafe { update.apply(word) });
    Ok(old.map(|old| peer.control(kind::REPLY, 0, frame.header.word, [old])))
}
