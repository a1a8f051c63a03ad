//! Doing an operation within its call, through a mapping or a bulk method that needs no device.

use smallvec::SmallVec;
use ucr_transports::bulk::{Direction, Moved, Piece};

use super::Ranges;
use crate::error::Result;
use crate::proto::connection::Connection;
use crate::proto::id::OpId;
use crate::proto::memory::Memory;
use crate::proto::methods::{MethodId, Order};
use crate::proto::rma::access::Action;
use crate::proto::rma::opened::Grant;

pub(super) fn direction(action: Action) -> Option<Direction> {
    match action {
        Action::Put | Action::PostedPut => Some(Direction::Write),
        Action::Get => Some(Direction::Read),
        Action::Atomic(_) => None,
    }
}

pub(super) fn pieces<'a>(
    ranges: &'a Ranges,
    memory: &'a Memory,
) -> impl Iterator<Item = Piece> + 'a {
    ranges.iter().scan(0, |moved, &(offset, len)| {
        *moved += len;
        Some(Piece { local: memory.run(*moved - len, len).cast(), remote: offset as u64, len })
    })
}

/// Does an operation within the call, and returns an atomic's old value. If it cannot, the error
/// names the bulk method that has tried.
pub(super) fn directly(
    conn: &mut Connection,
    grant: &Grant,
    action: Action,
    ranges: &Ranges,
    memory: &Memory,
) -> Result<Result<u64>, Option<MethodId>> {
    if grant.is_mapped() {
        // A long access would allocate the pages of a revoked window anew before it found out.
        grant.let_go_if_revoked(&mut conn.wire);
        let pieces = pieces(ranges, memory).map(|it| (it.remote as usize, it.local, it.len));
        // SAFETY: the ranges have been checked against the grant, and the memory has a run for each.
        return unsafe { grant.access_mapped(conn, action, pieces, || memory.wipe(usize::MAX)) }
            .ok_or(None);
    }
    let (direction, remote) = (direction(action).ok_or(None)?, &grant.descriptions());
    let wanted = (direction, grant.len());
    let method = conn
        .methods
        .choose(conn.wire.lane(), remote, wanted, |it| !it.is_asynchronous)
        .ok_or(None)?;
    let all: SmallVec<[_; 1]> = pieces(ranges, memory).collect();
    let mut pieces = &all[..];
    while !pieces.is_empty() {
        let order = Order { op: OpId(0), direction, remote, pieces, is_one_allocation: true };
        // SAFETY: the pieces are the operation's memory, and this method is done when it returns.
        let Moved::Done(mut len @ 1..) =
            (unsafe { conn.methods.transfer(conn.wire.lane(), method, order) })
        else {
            if direction == Direction::Read {
                // The owner may have put the memory of a revoked window to another use.
                memory.wipe(usize::MAX);
            }
            return Err(Some(method));
        };
        while let Some(rest) = pieces.first().and_then(|piece| len.checked_sub(piece.len)) {
            (len, pieces) = (rest, &pieces[1..]);
        }
    }
    method.count(&mut conn.meter, direction == Direction::Write, memory.len());
    Ok(Ok(0))
}
