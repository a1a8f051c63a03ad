//! A worker's endpoints, and which of a peer's each is paired with.
//!
//! All endpoints between two workers share one connection. As in UCX, the first that one side makes
//! is paired with the first that the other side makes, and so on. A stream or a reply names its
//! endpoint by that *ordinal*. If it comes early, it gets an endpoint that the client's own then becomes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use ucr::PeerId;

use super::{Endpoint, Link};
use crate::abi::*;
use crate::worker::Worker;

#[derive(Default)]
pub struct Endpoints {
    open: RefCell<BTreeMap<(PeerId, u32), Rc<Endpoint>>>,
    /// How many the client has made to each peer, and how many peers that were at the last pruning.
    made: RefCell<(BTreeMap<PeerId, u32>, usize)>,
    serial: Cell<u64>,
    /// By serial number: the first one-sided operation of each that has failed since its last flush.
    failures: RefCell<BTreeMap<u64, ucs_status_t>>,
    /// By serial number: those that the client has not been told have data in their stream.
    pub readable: RefCell<BTreeMap<u64, Rc<Endpoint>>>,
    /// By serial number: those that may have sends in flight.
    senders: RefCell<BTreeMap<u64, Rc<Link>>>,
    /// When a close last gave up waiting for receives.
    pub gave_up_at: Cell<Option<Instant>>,
}

impl Endpoints {
    #[inline]
    pub fn find(&self, peer: PeerId, ordinal: u32) -> Option<Rc<Endpoint>> {
        self.open.borrow().get(&(peer, ordinal)).cloned()
    }

    /// Whether the client has made this one already, although it may have closed it since.
    pub fn has_made(&self, peer: PeerId, ordinal: u32) -> bool {
        self.made.borrow().0.get(&peer).is_some_and(|&count| ordinal < count)
    }

    fn add(&self, worker: &Worker, engine: ucr::Endpoint, ordinal: u32) -> Rc<Endpoint> {
        let link = Link::new(engine.id(), self.serial.replace(self.serial.get() + 1));
        let endpoint = Endpoint::new(worker, engine, link, ordinal);
        self.open.borrow_mut().insert((endpoint.link.peer, ordinal), endpoint.clone());
        endpoint
    }

    /// The endpoint that a peer's message names. One that is made for it goes with the
    /// connection, unless the client has been given it.
    pub fn find_or_add(&self, worker: &Worker, from: &ucr::Endpoint, ordinal: u32) -> Rc<Endpoint> {
        self.find(from.id(), ordinal).unwrap_or_else(|| {
            let endpoint = self.add(worker, from.clone(), ordinal);
            endpoint.watch();
            endpoint
        })
    }

    /// The client's next endpoint to a peer.
    pub fn make(&self, worker: &Worker, engine: ucr::Endpoint) -> Rc<Endpoint> {
        let (made, kept) = &mut *self.made.borrow_mut();
        if made.len() > 2 * *kept {
            made.retain(|&peer, _| worker.engine.endpoint(peer).is_ok());
            *kept = made.len();
        }
        let count = made.entry(engine.id()).or_default();
        let ordinal = std::mem::replace(count, count.wrapping_add(1));
        let early = self.find(engine.id(), ordinal);
        let endpoint = early.unwrap_or_else(|| self.add(worker, engine, ordinal));
        endpoint.is_known.set(true);
        endpoint.stream.advertise(&endpoint);
        endpoint
    }

    pub fn remove(&self, endpoint: &Endpoint) {
        self.readable.borrow_mut().remove(&endpoint.link.serial);
        self.open.borrow_mut().remove(&(endpoint.link.peer, endpoint.ordinal));
    }

    #[cold]
    pub fn list_sender(&self, link: &Rc<Link>) {
        self.senders.borrow_mut().insert(link.serial, link.clone());
    }

    /// For an endpoint that has been removed, once a flush of the worker need not wait for it.
    pub fn unlist_sender(&self, link: &Link) {
        self.senders.borrow_mut().remove(&link.serial);
    }

    /// The links that have sends in flight, also of endpoints that are closing.
    #[inline]
    pub fn senders(&self) -> Vec<Rc<Link>> {
        let senders = &mut *self.senders.borrow_mut();
        if senders.is_empty() {
            return Vec::new();
        }
        senders.retain(|_, link| {
            link.is_listed.set(link.has_sends());
            link.has_sends()
        });
        senders.values().cloned().collect()
    }

    /// Whether an open endpoint to this peer has sends in flight.
    pub fn is_sending_to(&self, peer: PeerId) -> bool {
        self.open.borrow().range((peer, 0)..=(peer, u32::MAX)).any(|(_, it)| it.link.has_sends())
    }

    #[cold]
    pub fn note_failure(&self, link: &Link, status: ucs_status_t) {
        self.failures.borrow_mut().entry(link.serial).or_insert(status);
    }

    /// The failure that a flush of one endpoint, or else of them all, has to report.
    #[inline]
    pub fn take_failure(&self, link: Option<&Link>) -> Option<ucs_status_t> {
        let failures = &mut *self.failures.borrow_mut();
        match link {
            _ if failures.is_empty() => None,
            Some(link) => failures.remove(&link.serial),
            None => std::mem::take(failures).into_values().next(),
        }
    }
}
