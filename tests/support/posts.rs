//! Posted operations with buffers of their own, which a test can wait for in any order.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem::ManuallyDrop;

use ucr::{Data, Endpoint, Match, Pack, Posted, RawRequest, Received, SendMode, Worker};
use ucr_testkit::{check, pattern};

/// Takes all the completions of one worker.
pub struct Posts<'w> {
    worker: &'w Worker,
    last_token: Cell<u64>,
    ended: RefCell<HashMap<u64, (Received, ucr::Result<()>)>>,
}

/// One posted operation. Its bytes stay in place until it has ended, and leak if it is dropped.
pub struct Ticket {
    token: u64,
    posted: Posted,
    bytes: ManuallyDrop<Vec<u8>>,
}

/// What has come of a [`Ticket`].
pub struct Ended {
    pub received: Received,
    pub result: ucr::Result<()>,
    pub bytes: Vec<u8>,
}

impl Ticket {
    #[track_caller]
    pub fn request(&self) -> RawRequest {
        let Posted::Pending(request) = self.posted else { panic!("it is done already") };
        request
    }
}

impl<'w> Posts<'w> {
    pub fn new(worker: &'w Worker) -> Self {
        Self { worker, last_token: Cell::new(0), ended: RefCell::default() }
    }

    /// Calls `post` with the start of `bytes`, which the ticket keeps, and with a new token.
    #[track_caller]
    pub fn start(
        &self,
        bytes: Vec<u8>,
        post: impl FnOnce(*mut u8, u64) -> ucr::Result<Posted>,
    ) -> Ticket {
        let (token, mut bytes) = (self.last_token.get() + 1, ManuallyDrop::new(bytes));
        self.last_token.set(token);
        Ticket { token, posted: post(bytes.as_mut_ptr(), token).unwrap(), bytes }
    }

    /// Posts a send of `len` bytes of the pattern of `tag`.
    pub fn send(&self, peer: &Endpoint, tag: u64, len: usize, mode: SendMode) -> Ticket {
        // SAFETY: the ticket keeps the bytes.
        self.start(pattern(tag, len), |start, token| unsafe {
            peer.post_send(tag, Data::contiguous(start, len), mode, token)
        })
    }

    /// Posts a receive with room for `len` bytes.
    pub fn recv(&self, filter: Match, len: usize) -> Ticket {
        // SAFETY: the ticket keeps the bytes.
        self.start(vec![0; len], |start, token| unsafe {
            self.worker.post_recv(filter, Data::contiguous(start, len), token)
        })
    }

    pub fn send_packed(
        &self,
        peer: &Endpoint,
        (tag, len, mode): (u64, usize, SendMode),
        pack: impl Pack + 'static,
    ) -> Ticket {
        let data = Data::packed(len, Box::new(pack));
        // SAFETY: packed data borrows nothing.
        self.start(Vec::new(), |_, token| unsafe { peer.post_send(tag, data, mode, token) })
    }

    pub fn recv_packed(&self, filter: Match, len: usize, pack: impl Pack + 'static) -> Ticket {
        let data = Data::packed(len, Box::new(pack));
        // SAFETY: packed data borrows nothing.
        self.start(Vec::new(), |_, token| unsafe { self.worker.post_recv(filter, data, token) })
    }

    /// This makes no progress.
    pub fn has_ended(&self, ticket: &Ticket) -> bool {
        while let Some(it) = self.worker.next_completion() {
            let earlier = self.ended.borrow_mut().insert(it.token, (it.received, it.result));
            assert!(earlier.is_none(), "token {} has two completions", it.token);
        }
        let has_completion = self.ended.borrow().contains_key(&ticket.token);
        let was_done = matches!(ticket.posted, Posted::Done(_));
        assert!(!(was_done && has_completion), "an operation that was done has a completion");
        was_done || has_completion
    }

    pub fn wait(&self, ticket: Ticket) -> Ended {
        self.worker.progress_until(None, || self.has_ended(&ticket)).unwrap();
        let (received, result) = match ticket.posted {
            Posted::Done(received) => (received, Ok(())),
            Posted::Pending(_) => self.ended.borrow()[&ticket.token].clone(),
        };
        Ended { received, result, bytes: ManuallyDrop::into_inner(ticket.bytes) }
    }

    /// Waits for operations, which must succeed.
    #[track_caller]
    pub fn finish(&self, tickets: impl IntoIterator<Item = Ticket>) {
        for ticket in tickets {
            self.wait(ticket).result.unwrap();
        }
    }

    /// Waits for a receive, which must bring `len` bytes of the pattern of `tag`.
    #[track_caller]
    pub fn verify(&self, ticket: Ticket, tag: u64, len: usize) {
        let Ended { received, result, bytes } = self.wait(ticket);
        result.unwrap();
        assert_eq!((received.tag, received.len), (tag, len));
        check(tag, &bytes[..len]);
    }
}
