//! Completion queues, shared receive queues, queue pairs and address handles.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use super::Transport;
use super::abi::*;
use super::device::{Device, Handle};
use super::fault::{Cause, Fault, check};
use crate::sys::foreign;

/// Datagrams are told apart by their token, so all use this Q_Key. Its top bit has to be clear.
pub const QKEY: u32 = 0x0075_6372;
/// Inline sizes to ask for in turn, in bytes. Devices do not publish their limit.
const INLINE_SIZES: [u32; 7] = [220, 156, 124, 96, 60, 32, 0];
/// Retries of an rc packet. Soft-RoCE takes the highest count, 7, to mean for ever.
pub const RETRIES: u8 = 6;

fn provided<F>(name: &str, function: Option<F>) -> Result<F, Fault> {
    function.ok_or_else(|| Fault::new(Cause::Unsupported, format!("the provider lacks {name}")))
}

/// A completion queue.
pub struct Cq {
    queue: Handle<ibv_cq>,
    /// Some EFA devices cannot tell of completions.
    channel: Option<Handle<ibv_comp_channel>>,
    poll: PollCq,
    notify: NotifyCq,
    pub device: Arc<Device>,
}

impl Cq {
    pub fn new(device: &Arc<Device>, entries: u32) -> Result<Arc<Self>, Fault> {
        let entries = entries.min(device.limits.max_cqe);
        let make = |has_channel| foreign::call(|| Self::make(device, entries, has_channel));
        let cq = match device.locking(|| make(true)) {
            Err(Fault { cause: Cause::Unsupported, .. }) => device.locking(|| make(false)),
            made => made,
        }?;
        if let Some(channel) = cq.channel() {
            rustix::io::ioctl_fionbio(channel, true).map_err(|e| Fault::of("ioctl", e))?;
        }
        Ok(Arc::new(cq))
    }

    fn make(device: &Arc<Device>, entries: u32, has_channel: bool) -> Result<Self, Fault> {
        let (library, context) = (device.library, device.context.as_ptr());
        let operations = &device.context.fields().ops;
        let poll = provided("ibv_poll_cq", operations.poll_cq)?;
        let notify = provided("ibv_req_notify_cq", operations.req_notify_cq)?;
        // SAFETY: the context is alive, and the fields are dropped in the reverse of this order.
        unsafe {
            let channel = has_channel.then(|| {
                let channel = (library.ibv_create_comp_channel)(context);
                Handle::new("ibv_create_comp_channel", channel, library.ibv_destroy_comp_channel)
            });
            let channel = channel.transpose()?;
            let notices = channel.as_ref().map_or(ptr::null_mut(), Handle::as_ptr);
            let queue = (library.ibv_create_cq)(context, entries, ptr::null_mut(), notices, 0);
            let queue = Handle::new("ibv_create_cq", queue, library.ibv_destroy_cq)?;
            Ok(Self { queue, channel, poll, notify, device: device.clone() })
        }
    }

    pub fn capacity(&self) -> u32 {
        self.queue.fields().cqe
    }

    /// By which the device's events name it.
    pub fn address(&self) -> usize {
        self.queue.as_ptr().addr()
    }

    /// Readable after the first completion that follows [`Self::arm`].
    pub fn channel(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel keeps it open.
        self.channel.as_ref().map(|channel| unsafe { BorrowedFd::borrow_raw(channel.fields().fd) })
    }

    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut [ibv_wc]) -> Result<&'a [ibv_wc], Fault> {
        // SAFETY: the queue is alive, and it writes at most `batch.len()` completions.
        let count =
            unsafe { (self.poll)(self.queue.as_ptr(), batch.len() as i32, batch.as_mut_ptr()) };
        batch.get(..count as usize).ok_or_else(|| Fault::new(Cause::Failed, "ibv_poll_cq failed"))
    }

    pub fn arm(&self) -> Result<(), Fault> {
        if self.channel.is_none() {
            return Ok(());
        }
        // SAFETY: the queue is alive.
        check("ibv_req_notify_cq", unsafe { (self.notify)(self.queue.as_ptr(), 0) })
    }

    /// Empties the channel.
    pub fn take_notices(&self) {
        let (library, Some(channel)) = (self.device.library, &self.channel) else { return };
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and does not block; each notice is acknowledged once.
        unsafe {
            while (library.ibv_get_cq_event)(channel.as_ptr(), &mut queue, &mut context) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

/// Where receives are posted.
pub trait Receiver {
    /// # Safety
    /// `first` heads a valid chain, whose buffers stay registered while the queue lives.
    unsafe fn post_receives(&self, first: *mut ibv_recv_wr) -> Result<(), Fault>;
}

/// A shared receive queue.
pub struct Srq {
    queue: Handle<ibv_srq>,
    post: PostRecv<ibv_srq>,
    pub capacity: u32,
    _device: Arc<Device>,
}

impl Srq {
    pub fn new(device: &Arc<Device>, entries: u32) -> Result<Arc<Self>, Fault> {
        let post = provided("ibv_post_srq_recv", device.context.fields().ops.post_srq_recv)?;
        let (library, capacity) = (device.library, entries.min(device.limits.max_srq_wr));
        let attr = ibv_srq_attr { max_wr: capacity, max_sge: 1, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is alive, and `_device` keeps it so.
        let queue = device.locking(|| unsafe {
            let queue = (library.ibv_create_srq)(device.domain.as_ptr(), &mut wanted);
            Handle::new("ibv_create_srq", queue, library.ibv_destroy_srq)
        })?;
        Ok(Arc::new(Self { queue, post, capacity, _device: device.clone() }))
    }

    /// By which the device's events name it.
    pub fn address(&self) -> usize {
        self.queue.as_ptr().addr()
    }
}

impl Receiver for Srq {
    unsafe fn post_receives(&self, first: *mut ibv_recv_wr) -> Result<(), Fault> {
        // SAFETY: the queue is alive, and the caller answers for the chain.
        let result = unsafe { (self.post)(self.queue.as_ptr(), first, &mut ptr::null_mut()) };
        check("ibv_post_srq_recv", result)
    }
}

/// What a queue pair is made with.
pub struct QpShape<'a> {
    pub transport: Transport,
    pub sends: u32,
    /// Ignored with a shared receive queue.
    pub receives: u32,
    pub srq: Option<&'a Arc<Srq>>,
}

/// How a reliable queue pair reaches its peer.
pub struct Connection {
    pub route: ibv_ah_attr,
    pub mtu: u32,
    pub remote_number: u32,
    pub first_sent: u32,
    pub first_received: u32,
    pub reads_out: u8,
    pub reads_in: u8,
    pub timeout_exponent: u8,
}

/// A queue pair.
pub struct Qp {
    pair: Handle<ibv_qp>,
    post_send: PostSend,
    post_receive: PostRecv<ibv_qp>,
    /// The most requests in its send queue.
    pub sends: u32,
    pub inline_size: usize,
    _srq: Option<Arc<Srq>>,
    cq: Arc<Cq>,
}

impl Qp {
    pub fn new(cq: &Arc<Cq>, shape: &QpShape) -> Result<Self, Fault> {
        let [first, rest @ ..] = INLINE_SIZES;
        let attempt = |size| cq.device.locking(|| Self::with_inline_size(cq, shape, size));
        rest.into_iter().fold(attempt(first), |made, size| made.or_else(|_| attempt(size)))
    }

    fn with_inline_size(cq: &Arc<Cq>, shape: &QpShape, inline_size: u32) -> Result<Self, Fault> {
        let (device, library) = (&cq.device, cq.device.library);
        let operations = &device.context.fields().ops;
        let own_receives = u32::from(shape.srq.is_none());
        let sends = shape.sends.min(device.limits.max_qp_wr);
        let mut wanted = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: cq.queue.as_ptr(),
            recv_cq: cq.queue.as_ptr(),
            srq: shape.srq.map_or(ptr::null_mut(), |srq| srq.queue.as_ptr()),
            cap: ibv_qp_cap {
                max_send_wr: sends,
                max_recv_wr: shape.receives * own_receives,
                // A packet's header, and its bytes of the stream.
                max_send_sge: 2,
                max_recv_sge: own_receives,
                max_inline_data: inline_size,
            },
            qp_type: match shape.transport {
                Transport::Rc => IBV_QPT_RC,
                Transport::Ud => IBV_QPT_UD,
            },
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queues are alive, and `Self` keeps them so.
        let pair = unsafe {
            let pair = (library.ibv_create_qp)(device.domain.as_ptr(), &mut wanted);
            Handle::new("ibv_create_qp", pair, library.ibv_destroy_qp)?
        };
        Ok(Self {
            pair,
            post_send: provided("ibv_post_send", operations.post_send)?,
            post_receive: provided("ibv_post_recv", operations.post_recv)?,
            sends,
            // Some devices grant less than was asked, without an error, and some grant more.
            inline_size: wanted.cap.max_inline_data as usize,
            _srq: shape.srq.cloned(),
            cq: cq.clone(),
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.cq.device
    }

    pub fn number(&self) -> u32 {
        self.pair.fields().qp_num
    }

    fn enter(&self, qp_state: u32, mask: u32, attributes: ibv_qp_attr) -> Result<(), Fault> {
        let mut attributes = ibv_qp_attr { qp_state, ..attributes };
        let modify = self.cq.device.library.ibv_modify_qp;
        // SAFETY: the pair is alive, and the attributes hold no pointers.
        let result = unsafe { modify(self.pair.as_ptr(), &mut attributes, IBV_QP_STATE | mask) };
        check("ibv_modify_qp", result)
    }

    /// Makes a datagram pair ready to send.
    pub fn start_datagrams(&self, port_num: u8, pkey_index: u16) -> Result<(), Fault> {
        let attributes = ibv_qp_attr { port_num, pkey_index, qkey: QKEY, ..Default::default() };
        self.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, attributes)?;
        self.enter(IBV_QPS_RTR, 0, attributes)?;
        self.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN, attributes)
    }

    /// Lets a reliable pair take receives. Without `rdma`, its peer can reach no memory.
    pub fn prepare(&self, port_num: u8, pkey_index: u16, rdma: bool) -> Result<(), Fault> {
        let qp_access_flags = u32::from(rdma) * (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
        let attributes =
            ibv_qp_attr { port_num, pkey_index, qp_access_flags, ..Default::default() };
        self.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, attributes)
    }

    /// Makes a prepared pair ready to send.
    pub fn connect(&self, connection: &Connection) -> Result<(), Fault> {
        const PSN_MASK: u32 = (1 << 24) - 1;
        let attributes = ibv_qp_attr {
            ah_attr: connection.route,
            path_mtu: IBV_MTU_256 + (connection.mtu / 256).ilog2(),
            dest_qp_num: connection.remote_number,
            rq_psn: connection.first_received & PSN_MASK,
            sq_psn: connection.first_sent & PSN_MASK,
            max_dest_rd_atomic: connection.reads_in,
            max_rd_atomic: connection.reads_out,
            timeout: connection.timeout_exponent,
            retry_cnt: RETRIES,
            // Where there are more peers than credits, they can use up a shared receive queue. They
            // then try every 0.64 ms, for ever.
            min_rnr_timer: 12,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.enter(IBV_QPS_RTR, path | receiving, attributes)?;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.enter(IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC, attributes)
    }

    /// Ends all work on the pair. The call fails only if the device is gone, which ends the work too.
    pub fn halt(&self) {
        let _ = self.enter(IBV_QPS_ERR, 0, ibv_qp_attr::default());
    }

    /// An error comes with the first request that was not taken.
    ///
    /// # Safety
    /// `first` heads a valid chain, whose buffers and address handles outlive its work.
    pub unsafe fn post_sends(
        &self,
        first: *mut ibv_send_wr,
    ) -> Result<(), (*mut ibv_send_wr, Fault)> {
        let mut refused = first;
        // SAFETY: the pair is alive, and the caller answers for the chain.
        let result = unsafe { (self.post_send)(self.pair.as_ptr(), first, &mut refused) };
        check("ibv_post_send", result).map_err(|fault| (refused, fault))
    }
}

impl Receiver for Qp {
    unsafe fn post_receives(&self, first: *mut ibv_recv_wr) -> Result<(), Fault> {
        // SAFETY: the pair is alive, and the caller answers for the chain.
        let result =
            unsafe { (self.post_receive)(self.pair.as_ptr(), first, &mut ptr::null_mut()) };
        check("ibv_post_recv", result)
    }
}

/// Where datagrams to one peer go.
pub struct Destination {
    handle: Handle<ibv_ah>,
    number: u32,
    _device: Arc<Device>,
}

impl Destination {
    pub fn new(device: &Arc<Device>, mut route: ibv_ah_attr, number: u32) -> Result<Self, Fault> {
        let library = device.library;
        // SAFETY: the domain is alive, and `_device` keeps it so.
        let handle = unsafe {
            let handle = (library.ibv_create_ah)(device.domain.as_ptr(), &mut route);
            Handle::new("ibv_create_ah", handle, library.ibv_destroy_ah)?
        };
        Ok(Self { handle, number, _device: device.clone() })
    }

    pub fn for_request(&self) -> ud_t {
        ud_t { ah: self.handle.as_ptr(), remote_qpn: self.number, remote_qkey: QKEY }
    }
}
