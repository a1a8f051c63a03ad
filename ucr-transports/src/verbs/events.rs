//! What a device reports outside its completion queues. Whichever worker reads it tells all of them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::abi::*;
use super::device::{Device, text};
use super::fault::{Cause, Fault};
use crate::sys::descriptor::lift;

/// The most events about queue pairs that wait for a worker. Their failed requests tell the same.
const MOST_WAITING: usize = 1024;

#[derive(Clone, PartialEq, Eq)]
pub enum DeviceEvent {
    /// The queue pair with this number is in the error state.
    QueuePair(u32, Fault),
    /// The completion queue or shared receive queue at this address is beyond use.
    Queue(usize, Fault),
    /// A port went down or changed its addresses.
    Port,
    /// The device is beyond use.
    Fatal(Fault),
}

/// Wakes a worker for which another has read events.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        lift(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?).map(Self)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn silence(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// The events that one worker's port has yet to see.
pub struct Mailbox {
    events: Mutex<Vec<DeviceEvent>>,
    bell: Arc<Bell>,
}

impl Mailbox {
    pub fn take(&self) -> Vec<DeviceEvent> {
        std::mem::take(&mut self.events.lock())
    }

    fn deliver(&self, event: &DeviceEvent) {
        let mut events = self.events.lock();
        let is_surplus =
            events.len() >= MOST_WAITING && matches!(event, DeviceEvent::QueuePair(..));
        if !is_surplus && !events.contains(event) {
            events.push(event.clone());
            _ = rustix::io::write(&self.bell.0, &1_u64.to_ne_bytes());
        }
    }
}

/// The mailboxes of a device's open ports.
#[derive(Default)]
pub struct Subscribers(Mutex<Vec<Weak<Mailbox>>>);

impl Device {
    pub fn subscribe(&self, bell: &Arc<Bell>) -> Arc<Mailbox> {
        let mailbox = Arc::new(Mailbox { events: Mutex::default(), bell: bell.clone() });
        let mut all = self.subscribers.0.lock();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&mailbox));
        mailbox
    }

    /// Moves the device's events into all mailboxes.
    pub fn distribute_events(&self) {
        while let Some(event) = self.next_event() {
            let all = self.subscribers.0.lock();
            all.iter().filter_map(Weak::upgrade).for_each(|mailbox| mailbox.deliver(&event));
            if matches!(event, DeviceEvent::Fatal(_)) {
                return;
            }
        }
    }

    fn next_event(&self) -> Option<DeviceEvent> {
        let (library, mut event) = (self.library, ibv_async_event::default());
        // SAFETY: the context is alive, and it writes one event.
        while unsafe { (library.ibv_get_async_event)(self.context.as_ptr(), &mut event) } == 0 {
            // SAFETY: it returns a static string for any number.
            let name = unsafe { text((library.ibv_event_type_str)(event.event_type)) };
            let fault = Fault::new(Cause::Failed, format!("the device reported: {name}"));
            let decoded = match event.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    // SAFETY: these name a queue pair, which lives until they are acknowledged.
                    let number = unsafe { (*event.element.cast::<ibv_qp>()).qp_num };
                    Some(DeviceEvent::QueuePair(number, fault))
                }
                IBV_EVENT_PORT_ERR
                | IBV_EVENT_LID_CHANGE
                | IBV_EVENT_PKEY_CHANGE
                | IBV_EVENT_GID_CHANGE => Some(DeviceEvent::Port),
                IBV_EVENT_DEVICE_FATAL => {
                    Some(DeviceEvent::Fatal(Fault { cause: Cause::NoDevice, ..fault }))
                }
                IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                    Some(DeviceEvent::Queue(event.element.addr(), fault))
                }
                _ => None,
            };
            // SAFETY: the event was just received, and is acknowledged once.
            unsafe { (library.ibv_ack_async_event)(&mut event) };
            if decoded.is_some() {
                return decoded;
            }
        }
        let fault = Fault::of("ibv_get_async_event", io::Error::last_os_error());
        (fault.cause == Cause::NoDevice).then_some(DeviceEvent::Fatal(fault))
    }
}
