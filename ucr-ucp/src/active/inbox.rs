//! Active messages on their way to the client's handlers.
//!
//! One sender's messages reach their handlers in order, whatever their ids and sizes. So while the
//! payload of one is being gathered, the later ones wait in a queue that a task works off.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::ptr;

use ucr::{ActiveMessage, PeerId, SendBuffer};

use super::kept::{Bytes, Data, Kept};
use super::label::{self, Label};
use crate::abi::*;
use crate::status::{Failure, Outcome};
use crate::stream;
use crate::worker::{Owner, Worker};

/// Clients count on a message of this size coming with its data, which ucr's does not when its
/// sender is out of credit.
const ALWAYS_WHOLE: usize = 4 << 10;

#[derive(Clone, Copy)]
pub enum Callback {
    Plain(ucp_am_callback_t),
    WithHeader(ucp_am_recv_callback_t),
}

#[derive(Clone, Copy)]
pub struct Handler {
    pub callback: Callback,
    pub arg: *mut c_void,
    /// It may keep the data.
    pub keeps: bool,
}

struct Arrival {
    label: Label,
    message: ActiveMessage,
    /// The header, if that has come in a message of its own.
    long_header: Option<Bytes>,
}

impl Arrival {
    #[inline(always)]
    fn header(&self) -> &[u8] {
        self.long_header.as_ref().map_or(&self.message.header()[label::LEN..], Bytes::as_bytes)
    }
}

pub struct Inbox {
    /// By id. The inner `None` is a handler that has been removed.
    handlers: RefCell<Vec<Option<Option<Handler>>>>,
    /// The senders that have a task.
    queues: RefCell<BTreeMap<PeerId, VecDeque<Arrival>>>,
    /// The headers whose messages have yet to come.
    long_headers: RefCell<BTreeMap<PeerId, Bytes>>,
    /// The messages that wait for their id to get its first handler.
    unhandled: RefCell<BTreeMap<u16, Vec<Arrival>>>,
    pub kept: Kept,
    alignment: usize,
}

impl Inbox {
    pub fn new(alignment: usize) -> Outcome<Self> {
        if !alignment.is_power_of_two() {
            return Err(Failure::invalid("am_alignment is not a power of two"));
        }
        let (handlers, queues, long_headers, unhandled, kept) = Default::default();
        Ok(Self { handlers, queues, long_headers, unhandled, kept, alignment })
    }
}

/// Has the engine bring its active messages to this worker.
pub fn listen(worker: &Worker) {
    let worker = worker.as_owner();
    worker.engine.on_active_message(label::CHANNEL, move |message| worker.on_message(message));
}

impl Worker {
    pub fn set_handler(&self, id: u16, handler: Option<Handler>) {
        let handlers = &mut *self.inbox.handlers.borrow_mut();
        handlers.resize(handlers.len().max(usize::from(id) + 1), None);
        handlers[usize::from(id)] = Some(handler);
        let waiting = self.inbox.unhandled.borrow_mut().remove(&id);
        for arrival in waiting.into_iter().flatten().rev() {
            self.enqueue(arrival, VecDeque::push_front);
        }
    }

    #[inline(always)]
    fn on_message(&self, message: ActiveMessage) {
        let Some(label) = Label::of(message.header()) else {
            return tracing::error!("an active message is dropped: it is not from libucp");
        };
        if label.has(label::STREAM) {
            return stream::on_message(self, label.ordinal, message);
        }
        self.settle_sends();
        // The commonest case, which the rest would come to as well.
        if let (0, false, 1, Some(payload)) =
            (label.flags, self.is_hushed.get(), self.inbox.alignment, message.payload())
            && self.inbox.queues.borrow().is_empty()
            && let Some(Some(handler @ Handler { keeps: false, .. })) = self.handler(label.id)
        {
            let data = (payload.as_ptr().cast_mut().cast(), payload.len());
            handler.call((&message.header()[label::LEN..], ptr::null_mut()), data, 0);
            return;
        }
        self.admit(Arrival { label, message, long_header: None });
    }

    #[inline(never)]
    fn admit(&self, arrival: Arrival) {
        let label = arrival.label;
        let must_wait = self.is_hushed.get()
            || label.has(label::IS_HEADER | label::FOLLOWS_HEADER)
            || self.inbox.queues.borrow().contains_key(&arrival.message.source());
        if let Some(arrival) = if must_wait { Some(arrival) } else { self.offer(arrival) } {
            self.enqueue(arrival, VecDeque::push_back);
        }
    }

    /// MPICH needs the callback of a send to run before the handler of its reply.
    #[inline(always)]
    fn settle_sends(&self) {
        if !self.is_hushed.get() && self.has_due() {
            self.complete_due();
        }
    }

    #[inline(never)]
    fn enqueue(&self, arrival: Arrival, push: fn(&mut VecDeque<Arrival>, Arrival)) {
        let (source, queues) = (arrival.message.source(), &mut *self.inbox.queues.borrow_mut());
        let queue = queues.entry(source).or_insert_with(|| {
            self.spawn(work_off(self.as_owner(), source));
            VecDeque::new()
        });
        push(queue, arrival);
    }

    #[inline(always)]
    fn handler(&self, id: u16) -> Option<Option<Handler>> {
        *self.inbox.handlers.borrow().get(usize::from(id))?
    }

    /// Runs the handler, or keeps the message for one. Gives it back if it has to be gathered first.
    #[inline(always)]
    fn offer(&self, arrival: Arrival) -> Option<Arrival> {
        let (label, len, alignment) = (arrival.label, arrival.message.len(), self.inbox.alignment);
        let Some(handler) = self.handler(label.id) else {
            self.inbox.unhandled.borrow_mut().entry(label.id).or_default().push(arrival);
            return None;
        };
        let handler = handler.or_else(|| warn_of_drop(label.id))?;
        let reply = self.reply_endpoint(label, || arrival.message.endpoint());
        let payload = arrival.message.payload();
        let is_large = payload.is_none() && len > ALWAYS_WHOLE && !label.has(label::WHOLE);
        if (is_large || label.has(label::DESCRIBED))
            && matches!(handler.callback, Callback::WithHeader(_))
        {
            let header = arrival.header().to_vec();
            self.lend(handler, (&header, reply), Data::AtSender(arrival.message.into()), len);
            return None;
        }
        let Some(payload) = payload else { return Some(arrival) };
        if !handler.keeps && payload.as_ptr().addr() & (alignment - 1) == 0 {
            handler.call((arrival.header(), reply), (payload.as_ptr().cast_mut().cast(), len), 0);
        } else if let Ok(copy) = Bytes::copy_of(payload, alignment) {
            self.lend(handler, (arrival.header(), reply), Data::Here(copy), len);
        }
        None
    }

    #[inline(always)]
    fn reply_endpoint(&self, label: Label, sender: impl FnOnce() -> ucr::Endpoint) -> *mut c_void {
        if !label.has(label::REPLY) {
            return ptr::null_mut();
        }
        let endpoint = self.endpoints.find_or_add(self, &sender(), label.ordinal);
        endpoint.is_known.set(true);
        endpoint.as_handle()
    }

    /// Runs a handler with data that it may keep.
    #[inline(never)]
    fn lend(&self, handler: Handler, about: (&[u8], *mut c_void), data: Data, len: usize) {
        let kind = match data {
            Data::Here(_) => UCP_AM_RECV_ATTR_FLAG_DATA,
            Data::AtSender(_) => UCP_AM_RECV_ATTR_FLAG_RNDV,
        };
        let address = self.inbox.kept.add(data);
        let status = handler.call(about, (address, len), kind);
        if status != UCS_INPROGRESS {
            self.inbox.kept.release(address, status != UCS_OK);
        }
    }
}

impl Handler {
    #[inline(always)]
    fn call(
        self,
        (header, reply_ep): (&[u8], *mut c_void),
        (data, len): (*mut c_void, usize),
        kind: u64,
    ) -> ucs_status_t {
        let reply = if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
        let param = ucp_am_recv_param_t { recv_attr: kind | reply, reply_ep };
        // SAFETY: the client gave the handler with this argument, and the bytes outlast the call.
        unsafe {
            match self.callback {
                Callback::Plain(handler) => {
                    let flags = if kind == 0 { 0 } else { UCP_CB_PARAM_FLAG_DATA };
                    handler(self.arg, data, len, reply_ep, flags)
                }
                Callback::WithHeader(handler) => {
                    handler(self.arg, header.as_ptr().cast(), header.len(), data, len, &param)
                }
            }
        }
    }
}

#[cold]
fn warn_of_drop(id: u16) -> Option<Handler> {
    tracing::warn!("active message {id} is dropped: its handler has been removed");
    None
}

/// Delivers a sender's queue in order. A message whose payload is lost only leaves its cause in the log.
async fn work_off(worker: Owner, source: PeerId) {
    let (inbox, alignment) = (&worker.inbox, worker.inbox.alignment);
    let next = || inbox.queues.borrow_mut().get_mut(&source)?.pop_front();
    while let Some(mut arrival) = next() {
        if arrival.label.has(label::IS_HEADER) {
            inbox.long_headers.borrow_mut().remove(&source);
            let header = Bytes::gather(arrival.message, 1).await;
            inbox.long_headers.borrow_mut().extend(header.map(|header| (source, header)));
            continue;
        } else if arrival.label.has(label::FOLLOWS_HEADER) && arrival.long_header.is_none() {
            let Some(header) = inbox.long_headers.borrow_mut().remove(&source) else { continue };
            arrival.long_header = Some(header);
        }
        worker.settle_sends();
        let Some(arrival) = worker.offer(arrival) else { continue };
        let (label, header, len) =
            (arrival.label, arrival.header().to_vec(), arrival.message.len());
        let sender = arrival.message.endpoint();
        let Ok(bytes) = Bytes::gather(arrival.message, alignment).await else { continue };
        worker.settle_sends();
        // Both may have changed meanwhile.
        if let Some(handler) = worker.handler(label.id).flatten().or_else(|| warn_of_drop(label.id))
        {
            let reply = worker.reply_endpoint(label, || sender);
            worker.lend(handler, (&header, reply), Data::Here(bytes), len);
        }
    }
    inbox.queues.borrow_mut().remove(&source);
}
