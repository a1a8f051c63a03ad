//! The operations that an endpoint has in flight. They can outlast it.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;

use slab::Slab;
use ucr::{Error, ErrorKind, PeerId, RawRequest};

use crate::abi::*;
use crate::status::{Failure, Outcome, status_of};
use crate::worker::{Owner, Worker};

/// What an endpoint shares with its requests. It has no handle of the engine, so that a request
/// which the client abandons does not keep that alive.
pub struct Link {
    pub peer: PeerId,
    /// Tells a worker's endpoints apart.
    pub serial: u64,
    /// The engine does not tell one peer's endpoints apart, and a flush and a close have to.
    flights: RefCell<Slab<(RawRequest, Effect)>>,
    /// How many of them are sends.
    sends: Cell<usize>,
    /// How many sends have been lost, and the status of the last. One that its receiver has refused is not lost.
    losses: Cell<(u64, ucs_status_t)>,
    /// Its worker has it among those that may have sends.
    pub is_listed: Cell<bool>,
    pub stage: Cell<Stage>,
    /// The client has an error handler, and so expects peers to go.
    pub is_watched: Cell<bool>,
    /// It was made from a socket address.
    pub is_dialled: Cell<bool>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Open,
    Closing,
    /// Closed by force, so nothing will flush it any more.
    Abandoned,
}

/// What an operation does, as far as its end is concerned.
#[derive(Clone, Copy)]
pub enum Effect {
    /// A send that may wait for its receive.
    Message,
    /// A send that UCP promises to deliver without one.
    Eager,
    OneSided,
    /// An atomic operation whose old value goes to a word of this many bytes.
    Fetch(NonNull<c_void>, u8),
}

impl Effect {
    #[inline(always)]
    fn is_send(self) -> bool {
        matches!(self, Self::Message | Self::Eager)
    }

    #[inline(always)]
    pub fn deliver(self, old: u64) {
        // SAFETY: by the contract, the word is lent until the operation ends.
        unsafe {
            match self {
                Self::Fetch(word, 4) => word.cast().write_unaligned(old as u32),
                Self::Fetch(word, _) => word.cast().write_unaligned(old),
                Self::Message | Self::Eager | Self::OneSided => {}
            }
        }
    }
}

/// An operation's entry in a link.
pub struct Flight {
    link: Rc<Link>,
    key: usize,
}

impl Link {
    pub fn new(peer: PeerId, serial: u64) -> Self {
        let (flights, sends, losses, is_listed, stage, is_watched, is_dialled) = Default::default();
        Self { peer, serial, flights, sends, losses, is_listed, stage, is_watched, is_dialled }
    }

    #[inline]
    pub fn launch(self: &Rc<Self>, worker: &Worker, raw: RawRequest, effect: Effect) -> Flight {
        self.sends.set(self.sends.get() + usize::from(effect.is_send()));
        if effect.is_send() && !self.is_listed.replace(true) {
            worker.endpoints.list_sender(self);
        }
        Flight { link: self.clone(), key: self.flights.borrow_mut().insert((raw, effect)) }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.flights.borrow().len()
    }

    #[inline]
    pub fn has_sends(&self) -> bool {
        self.sends.get() > 0
    }

    pub fn for_each_flight(&self, act: impl Fn(RawRequest)) {
        self.flights.borrow().iter().for_each(|(_, &(raw, _))| act(raw));
    }

    /// Waits until each send so far has ended, or depends on a receive that it may wait for.
    /// Fails if a send is lost meanwhile.
    pub fn dispatched(self: &Rc<Self>, worker: Owner) -> impl Future<Output = Outcome<()>> + use<> {
        let flights = self.flights.borrow();
        let sends = flights.iter().filter(|(_, (_, effect))| effect.is_send());
        let sends: Vec<_> =
            sends.take(self.sends.get()).map(|(key, &(raw, _))| (key, raw)).collect();
        let (link, (lost_before, _)) = (self.clone(), self.losses.get());
        async move {
            for (key, raw) in sends {
                let is_on_its_way = || match link.flights.borrow().get(key) {
                    Some(&(other, _)) if other != raw => false,
                    Some((_, Effect::Message)) => !worker.engine.awaits_receive(raw),
                    found => found.is_some(),
                };
                worker.until(|| !is_on_its_way()).await;
            }
            let (lost, status) = link.losses.get();
            if lost == lost_before { Ok(()) } else { Err(Failure(status)) }
        }
    }

    /// The status for an error on this endpoint. The end of a peer is no news to a client that
    /// watches for it.
    #[cold]
    pub fn failure(&self, error: Error) -> Failure {
        match error.kind() {
            ErrorKind::Unreachable if self.is_dialled.get() => {
                Failure::new(UCS_ERR_NOT_CONNECTED, error)
            }
            ErrorKind::Closed | ErrorKind::PeerLost if self.is_watched.get() => {
                tracing::info!("{error}");
                Failure(status_of(&error))
            }
            // Two programs that end with a message unreceived, which UCX passes over in silence.
            ErrorKind::Closed | ErrorKind::Rejected if self.stage.get() != Stage::Open => {
                tracing::warn!("{error}");
                Failure(status_of(&error))
            }
            _ => error.into(),
        }
    }
}

impl Flight {
    /// Takes the engine's result, which has an atomic operation's old value, and gives the status.
    #[inline]
    pub fn land(self, worker: &Worker, result: ucr::Result<u64>) -> ucs_status_t {
        let (_, effect) = self.link.flights.borrow_mut().remove(self.key);
        self.link.sends.set(self.link.sends.get() - usize::from(effect.is_send()));
        match result {
            Ok(old) => {
                effect.deliver(old);
                UCS_OK
            }
            Err(error) => {
                let is_lost = effect.is_send() && error.kind() != ErrorKind::Rejected;
                let Failure(status) = self.link.failure(error);
                if is_lost {
                    self.link.losses.update(|(count, _)| (count + 1, status));
                } else if !effect.is_send() && self.link.stage.get() != Stage::Abandoned {
                    worker.endpoints.note_failure(&self.link, status);
                }
                status
            }
        }
    }

    pub fn describe(&self, worker: &Worker) -> String {
        let lanes = worker.engine.endpoint(self.link.peer).map(|it| it.lanes()).unwrap_or_default();
        let bulk: Vec<_> = lanes.bulk.iter().map(|lane| lane.name()).collect();
        match lanes.message {
            Some(lane) => format!("on {lane}, with large payloads on {}", bulk.join(" or ")),
            None => "connecting".into(),
        }
    }
}
