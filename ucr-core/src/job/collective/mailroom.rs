//! Sorts the reports that come for a job's groups.
//!
//! Whichever group looks takes them all out of the worker, so that none piles up there for a group
//! that is idle or has been dropped.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::wire::{Report, Tags};
use crate::job::card::job_error;
use crate::job::roster::Roster;
use crate::{Result, Worker};

/// A number for a job or a group that no other in this process has had.
pub fn new_id() -> Result<u32> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    // Relaxed: it orders no other memory.
    NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |id| id.checked_add(1))
        .map_err(|_| job_error(format!("a process can make at most {} groups", u32::MAX)))
}

/// For how many of the groups that failed last late messages are looked for.
const MOST_CLOSED: usize = 64;

type Reports = RefCell<Vec<Report>>;

pub struct Mailroom {
    pub(super) roster: Rc<Roster>,
    /// Each rank's id for the whole job, under which it receives all reports.
    job_ids: Vec<u32>,
    boxes: RefCell<HashMap<u32, Weak<Reports>>>,
    /// The ids of groups that have failed. Other ranks may have run ahead in them.
    closed: RefCell<VecDeque<u32>>,
    /// The ranks whose end a group has met, and has waited for news of an earlier cause.
    pub(super) mourned: RefCell<HashSet<usize>>,
}

/// Where a group's messages and reports come.
pub struct Mailbox {
    id: u32,
    pub(super) tags: Tags,
    /// Kept until this rank has reached the calls that they are about.
    pub(super) reports: Rc<Reports>,
    pub(super) mailroom: Rc<Mailroom>,
}

impl Mailroom {
    pub fn new(roster: Rc<Roster>, job_ids: Vec<u32>) -> Rc<Self> {
        let (boxes, closed, mourned) = Default::default();
        Rc::new(Self { roster, job_ids, boxes, closed, mourned })
    }

    /// It must be open before another rank learns of its id.
    pub fn open(self: &Rc<Self>, id: u32) -> Mailbox {
        let reports = Rc::default();
        self.boxes.borrow_mut().insert(id, Rc::downgrade(&reports));
        Mailbox { id, tags: Tags::new(id), reports, mailroom: self.clone() }
    }

    pub(super) fn tags_of(&self, job_rank: usize) -> Tags {
        Tags::new(self.job_ids[job_rank])
    }

    /// Sorts the reports that have come, and discards what has for groups that have failed.
    pub(super) fn sort(&self, worker: &Worker) -> Result<()> {
        self.discard_closed(worker);
        let reports = self.tags_of(self.roster.membership.rank).any_report();
        while worker.peek(reports)?.is_some() && self.collect(worker, Instant::now()) {}
        Ok(())
    }

    /// Sorts one report, if one arrives by `deadline`.
    pub(super) fn collect(&self, worker: &Worker, deadline: Instant) -> bool {
        let (tags, mut bytes) = (self.tags_of(self.roster.membership.rank), [0; Report::MAX_BYTES]);
        let Ok(received) = worker.receive_quietly(tags.any_report(), &mut bytes, deadline) else {
            return false;
        };
        if let Some(rank) = self.roster.rank_of(received.source)
            && let Some((id, report)) =
                bytes.get(..received.len).and_then(|it| Report::decode(rank, it))
            && let Some(reports) = self.boxes.borrow().get(&id).and_then(Weak::upgrade)
        {
            reports.borrow_mut().push(report);
        }
        true
    }

    /// Messages that stayed would keep their senders' credit, which all groups share.
    fn discard_closed(&self, worker: &Worker) {
        for &id in self.closed.borrow().iter() {
            while let Ok(Some(_)) = worker.take(Tags::new(id).any_data()) {}
        }
    }
}

impl Mailbox {
    /// Nothing will be received by this group any more.
    pub(super) fn close(&self, worker: &Worker) {
        let mailroom = &self.mailroom;
        mailroom.closed.borrow_mut().push_front(self.id);
        // Also for the earlier ones, whose last messages may have come since and are otherwise left
        // until a call waits long.
        mailroom.discard_closed(worker);
        mailroom.closed.borrow_mut().truncate(MOST_CLOSED);
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.mailroom.boxes.borrow_mut().remove(&self.id);
    }
}
