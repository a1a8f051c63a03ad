//! One peer: its protocols together, from its first frame to its end.

mod reading;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use ucr_transports::lane::AnyLane;

use super::close::Closing;
use super::connection::{Connection, Identity};
use super::credit::Cost;
use super::id::{PeerId, WorkerId};
use super::methods::Methods;
use super::ops::Ops;
use super::rma::origin::Origin;
use super::rma::target::Target;
use super::rma::windows::{Reachable, Windows};
use super::settings::Settings;
use super::tag::inbox::{Inbox, Source};
use super::tag::rendezvous::Receiver;
use super::tag::send::Sender;
use super::tag::spanning::Spanning;
use super::trim::{IN_USE, Trim};
use super::wire::{Phase, Wire};
use crate::error::ErrorKind;
use crate::log::log;
use crate::select::Lanes;

/// The parts of a worker that all its peers share.
pub(super) struct Common {
    pub ops: Ops,
    pub inbox: Inbox,
    pub windows: Arc<Windows>,
    pub worker: WorkerId,
    pub settings: Settings,
}

/// A rank whose end has made an operation fail.
#[derive(Clone, Copy)]
pub(super) struct Culprit {
    pub worker: WorkerId,
    /// Otherwise it dropped its worker, as a rank does that has failed, or has simply finished.
    pub died: bool,
}

/// What a peer has said about its job.
#[derive(Default)]
pub(super) struct JobNews {
    /// The rank whose end made an operation fail there.
    pub blames: Option<Culprit>,
    /// It ends the job, which counts only if it is a rank.
    pub aborts: bool,
}

pub struct Peer {
    pub(super) conn: Connection,
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
    pub(super) origin: Origin,
    pub(super) closing: Closing,
    pub(super) job: JobNews,
    spanning: Spanning,
    pub(super) target: Target,
    /// The endpoints that refer to it.
    pub(super) handles: usize,
    pub(super) is_on_agenda: bool,
    /// It has had one-sided operations in flight, whose failures a flush of every peer reports.
    pub(super) was_unflushed: bool,
    /// The system may have bytes for its lane.
    is_fetchable: bool,
    /// What its lane has reported for whoever made it.
    notices: Vec<Box<dyn Any + Send>>,
    /// Its traffic at the last sweep, and whether its buffers have been trimmed since.
    swept: (u64, bool),
    /// A byte stream has been made of it.
    has_stream: bool,
}

impl Peer {
    pub(super) fn new(wire: Wire, identity: Identity) -> Self {
        let (credit, delivery, meter, methods, announced, newest_whole) = Default::default();
        Self {
            conn: Connection {
                wire,
                credit,
                delivery,
                meter,
                methods,
                identity,
                announced,
                newest_whole,
            },
            sender: Sender::default(),
            receiver: Receiver::default(),
            origin: Origin::default(),
            closing: Closing::default(),
            job: JobNews::default(),
            spanning: Spanning::default(),
            target: Target::default(),
            handles: 0,
            is_on_agenda: false,
            was_unflushed: false,
            is_fetchable: false,
            notices: Vec::new(),
            swept: (0, false),
            has_stream: false,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> PeerId {
        self.conn.wire.id()
    }

    /// Its lane, its name and its phase.
    #[inline(always)]
    pub fn wire(&mut self) -> &mut Wire {
        &mut self.conn.wire
    }

    pub fn identity(&mut self) -> &mut Identity {
        &mut self.conn.identity
    }

    /// The report of its lanes.
    pub fn lanes(&mut self) -> &mut Lanes {
        self.conn.meter.count_effort(self.conn.wire.lane().take_effort());
        self.conn.meter.report()
    }

    /// Goes by what its lane's limits are now, which can change with the lane's path.
    pub(super) fn adopt_limits(&mut self, common: &Common) {
        let Connection { wire, meter, .. } = &mut self.conn;
        wire.adopt_limits();
        meter.report().split_at(self.sender.open(wire, common.settings.rendezvous_from));
    }

    #[inline]
    pub fn take_notices(&mut self) -> Vec<Box<dyn Any + Send>> {
        std::mem::take(&mut self.notices)
    }

    /// Notes that this side has committed to a socket, so that the peer may be sending already.
    pub fn commit(&mut self) {
        self.closing.set_committed(true);
    }

    /// Notes that this socket is lost, so that a close need not wait for the connection.
    pub fn uncommit(&mut self) {
        self.closing.set_committed(false);
        self.conn.wire.note_work();
    }

    /// Reserves the connection for a byte stream. False if it has one.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "only tokio has streams"))]
    pub fn claim_stream(&mut self) -> bool {
        !std::mem::replace(&mut self.has_stream, true)
    }

    /// Whether `connect` should return this peer rather than dial again. One that has gone away
    /// counts until its last message is received.
    pub fn is_current(&self) -> bool {
        self.conn.wire.takes_operations()
            || !self.closing.is_on_purpose() && self.conn.credit.holds_messages()
    }

    pub(super) fn is_forgettable(&self) -> bool {
        self.conn.wire.phase() == Phase::Ended
            && self.handles == 0
            && !self.conn.credit.holds_messages()
    }

    /// Whether it has opened a window, and whether it can write one that does not move.
    pub fn holds_windows(&mut self) -> (bool, bool) {
        self.target.admission().holds_windows()
    }

    /// Whether it is known to write no window any more. A process of this user is taken at its
    /// word, since it could as well attach to this one.
    pub fn has_stopped_writing(&self) -> bool {
        self.conn.identity.is_same_user
            && (self.closing.is_gone() || self.conn.wire.has_heard_goodbye())
    }

    /// Records why it may still be able to write a window.
    pub fn note_kept_window(&mut self, why: Option<crate::Error>) {
        self.closing.note_kept_window(why);
    }

    /// Whether a sleep has to end when its lane has room.
    pub fn waits_for_room(&mut self) -> bool {
        self.conn.wire.was_refused() || *self.sender.wants_room()
    }

    /// Whether the lane has made room for a message that it had refused the application.
    pub fn has_room_again(&mut self) -> bool {
        let (wants_room, wire) = (self.sender.wants_room(), &mut self.conn.wire);
        let has_room = *wants_room && (!wire.limits().is_memory || wire.lane().has_made_room());
        *wants_room &= !has_room;
        has_room
    }

    /// Notes that the poller has reported its socket.
    pub fn note_fetchable(&mut self) {
        self.is_fetchable = true;
        self.conn.wire.note_work();
    }

    /// Gives it the lane and the bulk methods that wire-up has made, and what it may send at first.
    pub fn attach(&mut self, lane: AnyLane, methods: Methods, credit: Cost) {
        self.conn.wire.attach(lane);
        self.conn.methods = methods;
        self.conn.credit.start_with(credit);
        // Frames may have been read along with the handshake's last message.
        self.note_fetchable();
    }

    /// Lets its operations begin, or fails it if no lane reaches it.
    pub(super) fn open(&mut self, common: &mut Common, lanes: Lanes) {
        let Connection { wire, meter, .. } = &mut self.conn;
        *meter.report() = lanes;
        if meter.message_lane().is_none() {
            let causes: Vec<_> = meter.report().refusals.iter().map(ToString::to_string).collect();
            return wire.fail(
                ErrorKind::Unreachable,
                format_args!("no lane reaches it: {}", causes.join(" ")),
            );
        }
        wire.open();
        wire.lane().set_reading(!common.inbox.is_closed());
        meter.report().split_at(self.sender.open(wire, common.settings.rendezvous_from));
        log!(info, "{}: {}", wire.name(), meter.report());
        self.closing.on_connected(&mut common.ops);
    }

    #[inline(always)]
    pub(super) fn source(&mut self) -> Source<'_> {
        Source { conn: &mut self.conn, receiver: &mut self.receiver }
    }

    /// One round of sending. Tells whether anything was sent, and leaves work noted if more may be.
    pub(super) fn pump(&mut self, common: &mut Common) -> bool {
        let Self { conn, sender, receiver, origin, target, .. } = self;
        let Common { ops, inbox, windows, worker, settings } = common;
        if conn.wire.fault().is_some() {
            return false;
        }
        let mut worked = conn.wire.begin_round();
        if conn.meter.message_lane().is_some() {
            worked |= receiver.pump(conn, ops, settings);
            worked |= !origin.is_settled() && origin.pump(conn, ops, sender);
            worked |= sender.pump(conn, ops);
            worked |= !target.is_idle() && target.pump(conn, Reachable(windows, *worker));
        }
        worked |= conn.wire.lane().flush() && sender.on_flushed(conn, ops);
        worked |= conn.delivery.is_flushing() && conn.delivery.pump(&mut conn.wire, ops);
        if conn.wire.phase() == Phase::Closing {
            self.closing.pump(conn, !receiver.is_idle() || !target.is_idle(), inbox.is_closed());
        }
        let is_copying = receiver.is_reading() || sender.is_helping() || receiver.awaits_time();
        worked |= target.admission().can_go_on(&mut conn.wire);
        conn.wire.end_round(worked || is_copying || self.is_fetchable);
        worked | self.take_events(ops)
    }

    /// Copies a few chunks in each direction, and tells whether there were any.
    #[inline]
    pub(super) fn copy(&mut self, ops: &mut Ops) -> bool {
        let (helps, reads) = (self.sender.is_helping(), self.receiver.is_reading());
        if !(helps || reads) || self.conn.wire.fault().is_some() {
            return false;
        }
        if helps {
            self.sender.help(&mut self.conn, ops);
        }
        self.receiver.read_chunks(&mut self.conn, ops);
        self.take_events(ops);
        true
    }

    /// Whether a transfer is being timed, so that [`Self::note_time`] has to follow.
    #[inline]
    pub fn awaits_time(&self) -> bool {
        self.receiver.awaits_time()
    }

    pub fn note_time(&mut self, now: Duration) {
        self.receiver.note_time(&mut self.conn.wire, now);
    }

    /// Whether the peer would lose no message that has left if this process exited now.
    pub fn has_arrived(&mut self) -> bool {
        self.has_arrived_up_to(self.conn.delivery.sent())
    }

    /// The same for the messages that had left when the count of what was sent was `count`.
    pub fn has_arrived_up_to(&mut self, count: u64) -> bool {
        self.conn.delivery.confirmed() >= count || self.conn.wire.lane().has_arrived()
    }

    /// Whether this process can exit without the peer losing anything, its goodbye included.
    pub fn has_left(&mut self) -> bool {
        let wire = &mut self.conn.wire;
        wire.phase() == Phase::Ended
            || wire.phase() == Phase::Closing
                && self.closing.has_said_goodbye()
                && !wire.has_unsent_answers()
                && wire.lane().has_arrived()
    }

    /// Gives memory and credit back if the peer has been quiet since the last sweep.
    pub(super) fn sweep(&mut self, inbox: &mut Inbox) {
        self.trim(if self.swept.1 { 0 } else { IN_USE });
        let Connection { wire, credit, meter, methods, .. } = &mut self.conn;
        if wire.phase() == Phase::Draining {
            // Nothing tells when the write that it had begun is over.
            return wire.note_work();
        }
        if wire.lane().is_readable() {
            // A doorbell that was only almost armed may have missed this.
            wire.note_work();
        }
        methods.sweep(wire.lane());
        self.origin.grants().sweep(wire);
        let carried = meter.report().carried();
        if carried != self.swept.0 {
            self.swept = (carried, false);
        } else if !self.swept.1 {
            self.swept.1 = wire.lane().trim();
            if !inbox.budget().is_ample() {
                credit.recall(wire, inbox.budget());
            }
        }
    }

    /// Takes what the lane of a peer with a fault still holds, since a flush may have counted on that.
    pub(super) fn stop_reading(&mut self, common: &mut Common) {
        let wire = &mut self.conn.wire;
        wire.lane().set_reading(false);
        let is_believed = wire.fault().is_some_and(|fault| fault.kind() != ErrorKind::Protocol);
        if is_believed && wire.limits().is_memory && !self.closing.is_aborted() {
            let fault = wire.replace_fault(None);
            self.read_to_end(common);
            self.conn.wire.replace_fault(fault);
        }
    }

    /// Takes down a peer that has a fault, and tells whether that made an operation fail.
    ///
    /// What it sent whole stays to be received. So does the announcement of each message that it took
    /// with it, whose receive gets the error: otherwise the next message would pass for that one.
    pub(super) fn retire(&mut self, Common { ops, inbox, .. }: &mut Common) -> bool {
        let Some(error) = self.conn.wire.fault().cloned() else { return false };
        log!(debug, "{error}");
        let is_undelivered = self.conn.delivery.has_unfinished() || !self.has_arrived();
        let Self { conn, sender, receiver, origin, closing, .. } = self;
        if inbox.is_closed() && !closing.is_gone() && is_undelivered {
            let remedy = "call flush first, or raise UCR_CLOSE_TIMEOUT";
            log!(
                warn,
                "{}: the worker ends before its messages have arrived; {remedy}",
                conn.wire.name()
            );
        }
        closing.say_last_words(conn);
        conn.wire.lane().stop();
        conn.meter.count_effort(conn.wire.lane().take_effort());
        let (flushes, was_receiving) = (conn.delivery.give_up_flushes(ops), !receiver.is_idle());
        let any_failed = inbox.fail_receives(ops, conn.wire.id(), &error)
            | sender.fail_all(conn, ops, &error, true)
            | origin.fail_all(conn, ops, &error, true);
        receiver.fail_all(conn, ops, &error, closing.is_gone());
        conn.wire.retire(!receiver.is_idle());
        if receiver.is_idle() {
            (*receiver, conn.methods) = Default::default();
        }
        origin.grants().retire();
        (*sender, *origin) = Default::default();
        self.target.retire();
        conn.credit.retire(inbox.budget());
        self.spanning.give_up(conn, inbox);
        inbox.drop_lost(conn, ops);
        inbox.budget().departed += usize::from(conn.credit.holds_messages());
        closing.on_retired(conn, ops, flushes) | any_failed | was_receiving
    }
}

impl Trim for Peer {
    fn trim(&mut self, kept: usize) {
        let Self { conn, sender, receiver, origin, target, .. } = self;
        let Connection { wire, delivery, announced, .. } = conn;
        let tables: [&mut dyn Trim; _] =
            [wire, delivery, announced, sender, receiver, origin, target];
        tables.into_iter().for_each(|table| table.trim(kept));
    }
}
