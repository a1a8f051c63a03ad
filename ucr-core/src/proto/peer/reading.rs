//! The one path by which a peer's frames reach its protocols.

use ucr_transports::frame::Frame;
use ucr_transports::hint::unlikely;
use ucr_transports::lane::{Event, Fetched, Reason, Violation};

use super::{Common, Culprit, Peer};
use crate::error::ErrorKind;
use crate::proto::close::Goodbye;
use crate::proto::frames::{Data, Eager, Failed, Failure, Handled, Parsed};
use crate::proto::id::OpId;
use crate::proto::ops::{Ops, Received, Stage};
use crate::proto::rma::opened;
use crate::proto::rma::windows::Reachable;
use crate::proto::tag::inbox::{Newcomer, Source, Taken};
use crate::proto::tag::spanning;
use crate::select::Unmapped;

/// Other peers get their turn after frames of this many bytes, where each counts [`FRAME_BYTES`] more.
const BYTES_PER_TURN: usize = 1 << 20;
/// This lets a turn take a whole ring of small frames.
const FRAME_BYTES: usize = BYTES_PER_TURN / 128;
/// And after this many reads of a socket.
const FETCHES_PER_TURN: usize = 8;
/// Enough turns to empty a lane one frame at a time. A peer that goes on writing gets no more.
const LAST_TURNS: usize = 256;
/// A newcomer reads only a lane that needs no call. The simulation has none, and must reach it too.
const NEWCOMERS_INLINE: bool = !cfg!(test);

impl Peer {
    /// Handles the next frame in its lane, and returns its length. Every frame comes this way.
    ///
    /// With a `newcomer`, a frame that is not a message for a receive is left where it is.
    /// With `AT_ONCE`, so is one that may be for an older receive, which keeps that code out of line.
    #[inline(always)]
    fn read_frame<const INLINE: bool, const AT_ONCE: bool>(
        &mut self,
        common: &mut Common,
        newcomer: Option<Newcomer>,
    ) -> (Taken, usize) {
        // SAFETY: the frame ends before the release, and no handler fetches, trims or stops the lane.
        let frame = match unsafe { self.conn.wire.lane().peek::<INLINE>() } {
            Ok(Some(frame)) if !unlikely(self.conn.wire.fault().is_some()) => frame,
            Ok(_) => return (Taken::No, 0),
            Err(violation) => return self.give_up_reading(violation),
        };
        let len = frame.remaining();
        let taken = match Eager::of(frame.header) {
            Some(eager) => common.inbox.on_eager::<AT_ONCE>(
                &mut self.conn,
                &mut common.ops,
                (eager, frame),
                newcomer,
            ),
            None if unlikely(newcomer.is_some()) => Ok(Taken::No),
            None => self.handle(common, frame.moved()).map(|()| Taken::Yes),
        };
        match taken {
            Ok(left @ (Taken::No | Taken::NotAtOnce)) => (left, 0),
            Ok(taken) => {
                self.conn.wire.lane().release::<INLINE>(len);
                (taken, len)
            }
            Err(violation) => self.give_up_reading(violation),
        }
    }

    #[inline(always)]
    fn give_up_reading(&mut self, violation: Violation) -> (Taken, usize) {
        self.conn.wire.fail_for(violation);
        (Taken::No, 0)
    }

    /// Handles the frames in its lane, as far as is fair to others.
    #[inline(always)]
    pub(in crate::proto) fn read_frames(&mut self, common: &mut Common) {
        match self.conn.wire.lane().reads_inline() {
            true => self.read_share::<true>(common),
            false => self.read_share::<false>(common),
        }
    }

    #[inline(never)]
    fn read_share<const INLINE: bool>(&mut self, common: &mut Common) {
        let mut share = BYTES_PER_TURN;
        loop {
            share = match self.read_frame::<INLINE, false>(common, None) {
                (Taken::No, _) => return,
                (Taken::ByLastReceive, _) => 0,
                // The frame came on the reply line, so the peer probably waits for an answer.
                _ if INLINE && self.conn.wire.lane().has_read_last_answer() => 0,
                (_, len) => share.saturating_sub(len + FRAME_BYTES),
            };
            // What has been fetched from the system is bounded already, and nothing would recall it.
            if share == 0 && (INLINE || self.conn.wire.limits().is_memory) {
                return;
            }
        }
    }

    /// Handles messages for as long as they have receives, up to the one for the `newcomer`.
    #[inline(always)]
    pub(in crate::proto) fn read_for(
        &mut self,
        common: &mut Common,
        newcomer: Newcomer,
    ) -> Option<Received> {
        match self.read_frame::<NEWCOMERS_INLINE, true>(common, Some(newcomer)).0 {
            Taken::ByNewcomer(received) => Some(received),
            Taken::No => None,
            _ => self.catch_up(common, newcomer.copied()).map(|it| it.copied()),
        }
    }

    /// The rest of [`Self::read_for`]. It ends, since each further frame uses up a receive.
    #[inline(never)]
    fn catch_up(&mut self, common: &mut Common, newcomer: Newcomer) -> Option<Received> {
        self.conn.wire.lane().expect_frames();
        loop {
            match self.read_frame::<NEWCOMERS_INLINE, false>(common, Some(newcomer)).0 {
                Taken::ByNewcomer(received) => return Some(received),
                Taken::No => return None,
                _ => {}
            }
        }
    }

    /// Hands a frame that is not a whole message to its protocol.
    #[inline(never)]
    fn handle(&mut self, common: &mut Common, mut frame: Frame) -> Handled {
        let Self { conn, sender, receiver, origin, spanning, target, .. } = self;
        let Common { ops, inbox, windows, worker, .. } = common;
        let (parsed, windows) = (Parsed::of(&mut frame)?, Reachable(windows, *worker));
        // These note their own work, since a large message waits for every needless turn.
        if !matches!(
            parsed,
            Parsed::Data(_)
                | Parsed::Announce(_)
                | Parsed::Copied(_)
                | Parsed::Fetch(_)
                | Parsed::Written(_)
        ) {
            conn.wire.note_work();
        }
        match parsed {
            Parsed::Data(Data::OfMessage(id)) => {
                conn.delivery.count_taken(frame.remaining());
                receiver.on_data(conn, ops, id, frame)?;
            }
            Parsed::Data(Data::OfGet(id)) => origin.on_data(conn, ops, id, frame)?,
            Parsed::Data(Data::Unasked) => {
                spanning.on_data(Source { conn, receiver }, inbox, ops, frame)?
            }
            Parsed::Begin(it) => {
                spanning.on_begin(Source { conn, receiver }, inbox, ops, (it, frame))?
            }
            Parsed::Cut(it) => spanning.on_cut(Source { conn, receiver }, inbox, ops, it),
            Parsed::Announce(it) => inbox.on_announce(Source { conn, receiver }, ops, it, frame)?,
            Parsed::Invite(it) => sender.on_invite(&mut conn.wire, ops, it)?,
            Parsed::Written(it) => receiver.on_written(conn, ops, it)?,
            Parsed::Copied(it) => sender.on_copied(conn, ops, it),
            Parsed::Fetch(it) => sender.on_fetch(conn, ops, it, receiver.is_idle())?,
            Parsed::Withdraw(it) => inbox.on_withdraw(conn, ops, it),
            Parsed::Rewind(it) => sender.on_rewind(&mut conn.wire, ops, it),
            Parsed::Awaited(it) => inbox.on_awaited(conn, it),
            Parsed::Failed(it) => self.on_failed(ops, it),

            Parsed::Credit(it) => conn.credit.on_credit(it),
            Parsed::CreditWanted(it) => {
                let need = inbox.need_for(conn.wire.id());
                conn.credit.on_wanted(&mut conn.wire, inbox.budget(), it, need);
            }
            Parsed::CreditRecall(it) => {
                conn.credit.on_recall(&mut conn.wire, it, sender.has_queued())
            }
            Parsed::CreditReturn(it) => conn.credit.on_return(inbox.budget(), it)?,

            Parsed::Receipt(it) => conn.delivery.on_receipt(&mut conn.wire, ops, it),
            Parsed::Bye(it) => {
                let goodbye = self.closing.on_bye(conn, ops, it);
                self.on_goodbye(common, goodbye);
            }
            Parsed::Blame(it) => {
                self.job.blames = Some(Culprit { worker: it.culprit, died: it.died })
            }
            Parsed::JobAbort(it) => {
                // Ending the connection also tells the peer that it has been heard.
                self.job.aborts = true;
                self.closing.note_gone();
                let cause = format_args!("it has aborted the job with code {}", it.exit_code);
                conn.wire.fail(ErrorKind::PeerLost, cause);
            }

            Parsed::Open(it) => target.admission().on_open(conn, windows, it)?,
            Parsed::Opened(it) => origin.grants().on_opened(conn, ops, it, frame)?,
            Parsed::Relocated(it) => origin.grants().on_relocated(&mut conn.wire, ops, it),
            Parsed::Put(it) => target.on_put(conn, windows, it, frame),
            Parsed::Get(it) => target.on_get(&mut conn.wire, windows, it, frame)?,
            Parsed::Update(it) => target.on_update(conn, windows, it),
            Parsed::Reply(it) => origin.on_reply(conn, ops, it),
            Parsed::CountPuts(it) => target.on_count_puts(&mut conn.wire, it),
            Parsed::PutsCounted(it) => origin.on_puts_counted(conn, it),
        }
        Ok(())
    }

    fn on_failed(&mut self, ops: &mut Ops, Failed { op: id, why }: Failed) {
        let conn = &mut self.conn;
        let error = match why {
            Failure::Withdrawn => spanning::withdrawn(&conn.wire),
            Failure::Denied => opened::denied(&mut conn.wire),
            Failure::Borrowed => conn.wire.error(ErrorKind::Access, opened::BORROWED),
            Failure::Refused => conn
                .wire
                .error(ErrorKind::Rejected, "the peer dropped the message without receiving it"),
        };
        match ops.pending_for(id, conn.wire.id()).map(|op| op.stage()) {
            Some(Stage::Sending { .. }) => self.sender.finish(conn, ops, id, Some(error)),
            Some(Stage::Receiving { .. }) => self.receiver.fail(conn, ops, id, error),
            Some(Stage::OneSided { .. }) => self.origin.finish(conn, ops, id, Some(error)),
            _ => self.origin.grants().on_refused(&mut conn.wire, ops, id, error),
        }
    }

    fn on_goodbye(&mut self, Common { ops, inbox, .. }: &mut Common, goodbye: Goodbye) {
        let error = self.conn.wire.refusal();
        if goodbye != Goodbye::Nothing {
            inbox.fail_receives(ops, self.id(), &error);
        }
        // Nobody waits for what this side was not about to finish anyway.
        if goodbye == Goodbye::FailOperations {
            self.sender.fail_all(&mut self.conn, ops, &error, false);
            self.origin.fail_all(&mut self.conn, ops, &error, false);
        }
    }

    /// [`Self::receive`] without the poller's word that there is anything.
    pub(in crate::proto) fn fetch(&mut self, common: &mut Common) -> bool {
        self.is_fetchable = true;
        self.receive(common)
    }

    /// Takes what the system has for its lane, and all that the lane has. True if there was anything.
    #[inline]
    pub(in crate::proto) fn receive(&mut self, common: &mut Common) -> bool {
        let any = self.read_if_readable(common)
            | (std::mem::take(&mut self.is_fetchable) && self.read_from_system(common));
        any | self.take_events(&mut common.ops)
    }

    fn read_from_system(&mut self, common: &mut Common) -> bool {
        let mut any = false;
        for _ in 0..FETCHES_PER_TURN {
            let data = self.conn.wire.lane().unfinished().and_then(Data::of);
            let landing = data.and_then(|data| self.landing(&mut common.ops, data));
            // SAFETY: `landing` is memory that a pending operation may write, and no frame exists.
            match unsafe { self.conn.wire.lane().fetch(landing) } {
                Fetched::Nothing => break,
                Fetched::End(cause) => {
                    self.hang_up(common, cause);
                    return true;
                }
                Fetched::Bytes { landed, more } => {
                    data.filter(|_| landed > 0)
                        .into_iter()
                        .for_each(|it| self.on_landed(common, it, landed));
                    self.read_if_readable(common);
                    any = true;
                    if !more {
                        break;
                    }
                }
            }
        }
        any
    }

    #[inline]
    fn read_if_readable(&mut self, common: &mut Common) -> bool {
        let is_readable = self.conn.wire.fault().is_none() && self.conn.wire.lane().is_readable();
        if is_readable {
            self.read_frames(common);
        }
        is_readable
    }

    fn landing(&mut self, ops: &mut Ops, data: Data) -> Option<*mut [u8]> {
        let Self { conn, receiver, origin, spanning, .. } = self;
        match data {
            Data::OfGet(id) => origin.landing(&conn.wire, ops, id),
            Data::OfMessage(id) => receiver.landing(&conn.wire, ops, id),
            Data::Unasked => spanning.landing(Source { conn, receiver }, ops),
        }
    }

    fn on_landed(&mut self, Common { ops, inbox, .. }: &mut Common, data: Data, len: usize) {
        let Self { conn, receiver, origin, spanning, .. } = self;
        match data {
            Data::OfGet(id) => origin.on_landed(conn, ops, id, len),
            Data::OfMessage(id) => {
                conn.delivery.count_taken(len);
                receiver.on_landed(conn, ops, id, len);
            }
            Data::Unasked => spanning.on_landed(Source { conn, receiver }, inbox, ops, len),
        }
    }

    #[inline(always)]
    pub(super) fn take_events(&mut self, ops: &mut Ops) -> bool {
        !self.conn.wire.lane().is_uneventful() && self.handle_events(ops)
    }

    fn handle_events(&mut self, ops: &mut Ops) -> bool {
        let (conn, mut any) = (&mut self.conn, false);
        while let Some(event) = conn.wire.lane().next_event() {
            match event {
                Event::Transferred(id, ending) => {
                    self.receiver.on_transferred(conn, ops, OpId(id), ending);
                    self.origin.on_transferred(conn, ops, OpId(id), ending);
                }
                Event::Lost(cause) => conn.wire.fail(ErrorKind::PeerLost, cause),
                Event::Starved(Reason { text, errno }) => {
                    conn.wire
                        .fail_with(conn.wire.error(ErrorKind::Resource, text).with_errno(errno));
                }
                Event::Violated(violation) => conn.wire.fail_for(violation),
                Event::Unshared(obstacle) => conn.count_unmapped(Unmapped::Buf, obstacle, false),
                Event::Notice(notice) => self.notices.push(notice),
            }
            conn.wire.note_work();
            any = true;
        }
        any
    }

    /// The peer will write nothing more. What it has left in the lane is still delivered.
    pub(in crate::proto) fn hang_up(&mut self, common: &mut Common, cause: impl Into<Reason>) {
        self.read_to_end(common);
        self.take_events(&mut common.ops);
        let Reason { text, errno } = cause.into();
        let had_fault = self.conn.wire.fault().is_some();
        self.closing.on_hangup(&mut self.conn, &text);
        let wire = &mut self.conn.wire;
        if let Some(lost) = wire.fault().filter(|it| !had_fault && it.kind() == ErrorKind::PeerLost)
        {
            wire.replace_fault(Some(lost.clone().with_errno(errno)));
        }
    }

    pub(super) fn read_to_end(&mut self, common: &mut Common) {
        (0..LAST_TURNS).take_while(|_| self.read_if_readable(common)).for_each(drop);
    }
}
