//! What waits in a worker and takes no part in the test: receives, messages and handlers.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucr::{Endpoint, Match, Received, Request};

use super::CompanyOptions;
use crate::bench::tags;
use crate::exit::{Code, Failure, Result};

/// Settings that limit held messages would otherwise make the set-up wait for ever.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(30);
/// The posted receives take these in turn. Their tags differ above the bits that a mask leaves out.
const MASKS: [u64; 4] = [u64::MAX, u64::MAX, u64::MAX << 8, u64::MAX << 16];

pub struct Bystanders {
    partner: Endpoint,
    posted: Vec<Request<Received, Vec<u64>>>,
    /// What the partner holds. A send that has no credit ends only when it is received.
    sent: Vec<Request<(), Vec<u64>>>,
}

impl Bystanders {
    /// The partner must do the same, since each sends what the other holds.
    pub fn new(partner: Endpoint, options: &CompanyOptions) -> Result<Self> {
        let worker = partner.worker();
        run_handlers_once(&partner, options.handlers)?;
        let posted = (0..options.posted as u64).zip(MASKS.iter().cycle());
        let posted = posted
            .map(|(index, &mask)| Match::masked(tags::FIRST_POSTED + (index << 16), mask))
            .map(|filter| worker.irecv(filter, vec![0]))
            .collect();
        let held = (0..options.held as u64).map(|index| tags::FIRST_HELD + index);
        let sent = held.map(|tag| partner.isend(tag, vec![tag])).collect();
        // One sender's messages arrive in order, so all are held once this one has come.
        let last = partner.isend(tags::ALL_SENT, vec![0_u8]);
        let deadline = Instant::now() + ARRIVAL_TIMEOUT;
        (worker.recv_until(Match::tag(tags::ALL_SENT).from(&partner), &mut [0_u8], deadline))
            .map_err(|error| {
                Failure::from(error).within("the messages of --held did not arrive")
            })?;
        last.wait().0?;
        Ok(Self { partner, posted, sent })
    }

    /// Fails unless all receives and messages waited throughout, and then ends them.
    pub fn finish(self) -> Result<()> {
        let changed = |what: &str| Err(Failure::new(Code::Failed, what));
        if self.posted.iter().any(Request::is_done) {
            return changed("a receive of --posted ended during the test");
        }
        for tag in (0..self.sent.len() as u64).map(|index| tags::FIRST_HELD + index) {
            match self.partner.worker().claim(Match::tag(tag))? {
                Some(message) => message.recv(&mut [0_u64])?,
                None => return changed("a message of --held went away during the test"),
            };
        }
        Ok(self.sent.into_iter().try_for_each(|request| request.wait().0)?)
    }
}

/// Sets `count` handlers, and waits until the partner has reached each with a message.
fn run_handlers_once(partner: &Endpoint, count: usize) -> ucr::Result<()> {
    let (worker, calls) = (partner.worker(), Rc::new(Cell::new(0)));
    let ids = (tags::FIRST_OTHER_HANDLER..=u16::MAX).take(count);
    for id in ids.clone() {
        let calls = Rc::clone(&calls);
        worker.on_active_message(id, move |_| calls.set(calls.get() + 1));
    }
    for id in ids {
        partner.send_active::<u8>(id, &[], &[])?;
    }
    let closed = partner.closed();
    worker.progress_until(None, || calls.get() == count || closed.is_done())?;
    partner.status()
}
