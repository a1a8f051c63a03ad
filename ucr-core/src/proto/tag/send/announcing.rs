//! Telling the receiver of a message whose send waits for its receive.

use ucr_transports::bulk::Descriptions;

use super::{Outbound, SendMode, Sender, Step};
use crate::proto::connection::Connection;
use crate::proto::credit::{Afford, Cost};
use crate::proto::frames::{Announce, Encoded};
use crate::proto::id::OpId;
use crate::proto::ops::{Op, Ops};

impl Sender {
    /// Announces a new short send that is next, if its lane needs no round of sending.
    #[inline]
    pub fn announce_at_once(&mut self, conn: &mut Connection, ops: &mut Ops, id: OpId) -> bool {
        let is_next = self.queue.is_empty() && conn.wire.is_open() && conn.wire.limits().is_memory;
        let Some((send, op)) = self.find(&conn.wire, ops, id).filter(|_| is_next) else {
            return false;
        };
        let has_left = is_short(send, op) && announce(conn, send, op).is_some();
        if has_left {
            send.step = Step::Announced;
        }
        has_left
    }
}

/// Whether its payload is to go with its announcement, where it takes the descriptions' room.
#[inline(always)]
fn is_short(send: &Outbound, op: &Op) -> bool {
    send.mode == SendMode::Synchronous && op.info().len <= Descriptions::MOST_BYTES
}

/// Announces a send. `None` if it has to wait for room or for credit.
pub(super) fn announce(conn: &mut Connection, send: &mut Outbound, op: &mut Op) -> Option<()> {
    let (tag, len, has_payload) = (op.info().tag, op.info().len, send.step != Step::Lost);
    let helps = has_payload && op.memory().whole().is_some();
    let frame = Announce { tag, send: send.op, len, space: send.space, helps, is_carried: false };
    let is_carried = has_payload && is_short(send, op);
    if let Some(payload) = op.memory().as_slice().filter(|_| is_carried) {
        offer(conn, Announce { is_carried, ..frame }, &send.header, payload)?;
        conn.meter.frames().sent += len as u64;
        return Some(());
    }
    // Descriptions are made anew unless that is costly, since a withdrawal outdates them.
    let described = send.described.take().filter(|described| !described.1.is_empty());
    let (descriptions, exposures) = match described {
        _ if !has_payload => Default::default(),
        Some(described) => *described,
        None => conn.methods.describe(conn.wire.lane(), op.memory()),
    };
    let offered = offer(conn, frame, &send.header, descriptions.as_bytes());
    if !exposures.is_empty() {
        send.described = Some(Box::new((descriptions, exposures)));
    }
    offered
}

#[inline(always)]
fn offer(conn: &mut Connection, frame: Announce, header: &[u8], rest: &[u8]) -> Option<()> {
    let cost = Cost::announcement(rest.len() + header.len());
    (conn.credit.afford(&mut conn.wire, cost) == Afford::Yes).then_some(())?;
    conn.wire.offer_frame(Encoded::from(frame).followed_by(header), rest)?;
    conn.credit.spend(cost);
    Some(())
}
