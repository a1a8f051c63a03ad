//! The storage of requests.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::ptr::NonNull;

use parking_lot::Mutex;

use super::{ALIGNMENT, HEADER_SIZE, Header, Request};
use crate::abi::*;
use crate::status::{Failure, Outcome};
use crate::worker::Owner;

/// How the client wants its requests made.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    init: Option<ucp_request_init_callback_t>,
    cleanup: Option<ucp_request_cleanup_callback_t>,
}

impl Shape {
    pub fn new(
        client_size: usize,
        init: Option<ucp_request_init_callback_t>,
        cleanup: Option<ucp_request_cleanup_callback_t>,
    ) -> Outcome<Self> {
        let layout = Layout::from_size_align(HEADER_SIZE.saturating_add(client_size), ALIGNMENT)
            .map_err(|_| Failure::invalid("request_size is too large"))?;
        Ok(Self { layout, init, cleanup })
    }
}

pub struct Pool {
    shape: Shape,
    /// It has a lock of its own, for [`Self::has`].
    allocated: Mutex<BTreeSet<Request>>,
    /// The first of those that are free, which are linked through their headers.
    free: Cell<Option<Request>>,
}

impl Pool {
    pub fn new(shape: Shape) -> Self {
        Self { shape, allocated: Default::default(), free: Default::default() }
    }

    /// The request that [`Self::take`] would give. An operation that ends at once needs no more.
    #[inline(always)]
    pub fn next(&self, worker: Owner) -> Outcome<Request> {
        if let Some(request) = self.free.get() { Ok(request) } else { self.allocate(worker) }
    }

    /// Takes what [`Self::next`] has just given.
    #[inline(always)]
    pub fn take(&self, request: Request) -> Request {
        self.free.set(request.header().next.get());
        request
    }

    #[inline(always)]
    pub fn put(&self, request: Request) {
        request.header().next.set(self.free.replace(Some(request)));
    }

    /// Any thread may ask, about any address.
    pub fn has(&self, request: Request) -> bool {
        self.allocated.lock().contains(&request)
    }

    /// The client's `init` runs once for each allocation, and its bytes survive reuse.
    #[cold]
    fn allocate(&self, worker: Owner) -> Outcome<Request> {
        let blank = Header::blank(worker, true);
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(self.shape.layout) })
            .ok_or_else(|| Failure::new(UCS_ERR_NO_MEMORY, "cannot allocate a request"))?;
        // SAFETY: the layout has room for the header, and then for the bytes that the client asked for.
        let request = unsafe {
            let request = Request::with_header(start.add(HEADER_SIZE).cast(), blank);
            self.shape.init.inspect(|init| init(request.as_ptr()));
            request
        };
        self.allocated.lock().insert(request);
        self.put(request);
        Ok(request)
    }
}

/// Operations in flight get no callback, and their conversions no `finish`: Open MPI has already
/// freed what those would touch.
impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.allocated.get_mut().iter().map(|request| request.as_ptr()) {
            // SAFETY: `allocate` made it with this layout, and by the contract no request outlives
            // its worker.
            unsafe {
                self.shape.cleanup.inspect(|cleanup| cleanup(request));
                let header = request.byte_sub(HEADER_SIZE).cast::<Header>();
                header.drop_in_place();
                alloc::dealloc(header.cast(), self.shape.layout);
            }
        }
    }
}
