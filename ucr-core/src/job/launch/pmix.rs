//! A PMIx client. The protocol is private to `libpmix`, so that library is loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use ucr_transports::sys::foreign::{self, StandardNumbers};
use ucr_transports::sys::thread;

use super::MEET_INSTEAD;
use crate::error::Result;
use crate::job::card::{CARD_LEN, CardBytes, Membership, job_error, missing};
use crate::job::deadline::Deadline;

const LIBRARY: &str = "libpmix.so.2";
const CARD_KEY: &CStr = c"ucr.card";
/// How long the other ranks' servers get to say who has joined, after a timeout.
const LOOKUP_TIME: Duration = Duration::from_secs(3);
/// How long the server may take to accept an abort before this rank exits by itself.
const ABORT_TIME: Duration = Duration::from_secs(5);

// The values and layouts of pmix_common.h.
const SUCCESS: c_int = 0;
const OPERATION_SUCCEEDED: c_int = -157;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_UINT32: u16 = 14;
const TYPE_BYTE_OBJECT: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: ByteObject,
    /// The union's largest member, `pmix_envar_t`.
    _largest: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    start: *const u8,
    len: usize,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type OnFence = unsafe extern "C" fn(c_int, *mut c_void);
type OnValue = unsafe extern "C" fn(c_int, *mut Value, *mut c_void);
type Key = *const c_char;

struct Functions {
    init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Proc, usize) -> c_int,
    put: unsafe extern "C" fn(u8, Key, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence_nb:
        unsafe extern "C" fn(*const Proc, usize, *const Info, usize, OnFence, *mut c_void) -> c_int,
    get: unsafe extern "C" fn(*const Proc, Key, *const Info, usize, *mut *mut Value) -> c_int,
    get_nb:
        unsafe extern "C" fn(*const Proc, Key, *const Info, usize, OnValue, *mut c_void) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Functions {
    /// Prefers the copy that belongs to the Open MPI which started this process.
    fn load() -> Result<Self, libloading::Error> {
        let own = std::env::var_os("OMPI_LIBDIR_LOC").map(|dir| PathBuf::from(dir).join(LIBRARY));
        let path = own.filter(|path| path.exists()).unwrap_or_else(|| LIBRARY.into());
        // SAFETY: libpmix may be loaded at any time, and the signatures are those of pmix.h. It is
        // never unloaded, so they stay valid. Its plugins need its symbols to be global.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                abort: *library.get(b"PMIx_Abort")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence_nb: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                get_nb: *library.get(b"PMIx_Get_nb")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}

/// A call in flight: the arguments that libpmix may go on reading, and where its status goes.
/// The callback frees it. A call that fails at once leaks it.
struct Pending {
    about: Proc,
    info: Option<Info>,
    done: Sender<(u32, c_int)>,
}

unsafe extern "C" fn on_fence(status: c_int, pending: *mut c_void) {
    // SAFETY: libpmix calls back once, with the box that the call was given.
    let pending = unsafe { Box::from_raw(pending.cast::<Pending>()) };
    // After a timeout the receiver is gone, and the status is not needed.
    let _ = pending.done.send((pending.about.rank, status));
}

unsafe extern "C" fn on_value(status: c_int, _: *mut Value, pending: *mut c_void) {
    // SAFETY: the same contract.
    unsafe { on_fence(status, pending) }
}

/// Has the launcher end the job. Joining has finalized the first connection, so this makes another.
pub fn abort(rank: usize, code: c_int) {
    let (done, outcome) = channel();
    let request = move || {
        if let Ok(client) = Client::connect(rank) {
            // SAFETY: the library is initialized, the text is static, and no process means all.
            unsafe { (client.call.abort)(code, c"Job::abort was called".as_ptr(), null(), 0) };
        }
        let _ = done.send(());
    };
    // Neither call has a timeout. If they fail, the rank's exit still tells the launcher.
    if thread::spawn("ucr-abort", request).is_ok() {
        Deadline::after(ABORT_TIME).receive(&outcome);
    }
}

pub struct Client {
    call: Functions,
    me: Proc,
    /// The thread of libpmix may open a descriptor at any time.
    _held: StandardNumbers,
}

impl Client {
    pub fn connect(rank: usize) -> Result<Self> {
        let call = foreign::call(Functions::load).map_err(|cause| {
            job_error(format!(
                "the launcher speaks PMIx, but {LIBRARY} cannot be loaded: {cause}. Install it or \
                 add its directory to LD_LIBRARY_PATH, or {MEET_INSTEAD}"
            ))
        })?;
        let me = Proc { namespace: [0; 256], rank: 0 };
        let mut client = Self { call, me, _held: StandardNumbers::hold() };
        // SAFETY: `me` is a writable pmix_proc_t, and there are no directives.
        let status = foreign::call(|| unsafe { (client.call.init)(&raw mut client.me, null(), 0) });
        // libpmix has no status for a thread that cannot start, so another one is tried.
        if status != SUCCESS
            && let Err(cause) = thread::spawn("ucr-probe", || ())
        {
            return Err(job_error(format!("libpmix cannot start its thread: {cause}")));
        }
        client.check("PMIx_Init", status)?;
        if client.me.rank as usize != rank {
            return Err(job_error(format!(
                "PMIX_RANK is {rank}, but libpmix found no server that knows it; {MEET_INSTEAD}"
            )));
        }
        Ok(client)
    }

    pub fn membership(&self) -> Result<Membership> {
        let size = self.get(RANK_WILDCARD, c"pmix.job.size", TYPE_UINT32)?;
        // SAFETY: `get` checked the type.
        Membership::new(self.me.rank as usize, unsafe { size.uint32 } as usize, "PMIx")
    }

    pub fn gather(
        self,
        membership: Membership,
        card: &CardBytes,
        deadline: Deadline,
    ) -> Result<Vec<u8>> {
        let bytes = ByteObject { start: card.as_ptr(), len: card.len() };
        let mut value = Value { kind: TYPE_BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: the key and the value are valid for the call, which copies both.
        let status = unsafe { (self.call.put)(SCOPE_GLOBAL, CARD_KEY.as_ptr(), &raw mut value) };
        self.check("PMIx_Put", status)?;
        // SAFETY: the library is initialized.
        self.check("PMIx_Commit", unsafe { (self.call.commit)() })?;
        match self.fence(deadline) {
            Some(status) => self.check("PMIx_Fence", status)?,
            None => return Err(missing(self.absent(membership).into_iter(), membership.size, "")),
        }
        let mut table = vec![0; membership.size * CARD_LEN];
        for (rank, card) in (0..).zip(table.chunks_mut(CARD_LEN)) {
            let data = self.get(rank, CARD_KEY, TYPE_BYTE_OBJECT)?;
            // SAFETY: `get` checked the type, and the caller of PMIx_Get owns the malloc'ed bytes.
            unsafe {
                if data.bytes.len == CARD_LEN {
                    card.copy_from_slice(std::slice::from_raw_parts(data.bytes.start, CARD_LEN));
                }
                libc::free(data.bytes.start.cast_mut().cast());
            }
        }
        // SAFETY: this pairs with `connect`'s PMIx_Init, which counts its callers.
        self.check("PMIx_Finalize", unsafe { (self.call.finalize)(null(), 0) })?;
        Ok(table)
    }

    /// The fence's status, or `None` at the deadline: not every server honours a timeout.
    fn fence(&self, deadline: Deadline) -> Option<c_int> {
        const COLLECT: &[u8] = b"pmix.collect";
        let value = Value { kind: TYPE_BOOL, data: Data { flag: true } };
        let mut info = Info { key: [0; 512], flags: 0, value };
        info.key[..COLLECT.len()].copy_from_slice(COLLECT);
        let (done, outcome) = channel();
        let pending = Pending { about: self.proc(RANK_WILDCARD), info: Some(info), done };
        let pending = Box::into_raw(Box::new(pending));
        // SAFETY: both arguments live in `pending`, until the callback.
        let status = unsafe {
            let (all, info) = (&raw const (*pending).about, &raw const *(*pending).info.as_ref()?);
            (self.call.fence_nb)(all, 1, info, 1, on_fence, pending.cast())
        };
        match status {
            SUCCESS => Some(deadline.receive(&outcome)?.1),
            at_once => Some(at_once),
        }
    }

    /// The ranks whose cards cannot be had even by asking their servers directly.
    fn absent(&self, membership: Membership) -> Vec<usize> {
        let (done, outcomes) = channel();
        let others = || (0..membership.size).filter(|&rank| rank != membership.rank);
        for rank in others() {
            let pending = Pending { about: self.proc(rank as u32), info: None, done: done.clone() };
            let pending = Box::into_raw(Box::new(pending));
            // SAFETY: the key is static, and the process lives in `pending` until the callback.
            unsafe {
                let about = &raw const (*pending).about;
                (self.call.get_nb)(about, CARD_KEY.as_ptr(), null(), 0, on_value, pending.cast());
            }
        }
        drop(done);
        let deadline = Deadline::after(LOOKUP_TIME);
        let mut here = vec![false; membership.size];
        while let Some((rank, status)) = deadline.receive(&outcomes) {
            here[rank as usize] = status == SUCCESS;
        }
        others().filter(|&rank| !here[rank]).collect()
    }

    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<Data> {
        let what = format!("PMIx_Get of {key:?}");
        let mut found = null_mut();
        // SAFETY: all three pointers are valid for the call.
        let status =
            unsafe { (self.call.get)(&self.proc(rank), key.as_ptr(), null(), 0, &mut found) };
        self.check(&what, status)?;
        // SAFETY: on success libpmix hands over a malloc'ed value.
        let value = (!found.is_null()).then(|| unsafe {
            let value = found.read();
            libc::free(found.cast());
            value
        });
        let data = value.filter(|value| value.kind == kind).map(|value| value.data);
        data.ok_or_else(|| job_error(format!("{what} gave a value of another type")))
    }

    fn proc(&self, rank: u32) -> Proc {
        Proc { rank, ..self.me }
    }

    fn check(&self, what: &str, status: c_int) -> Result<()> {
        if matches!(status, SUCCESS | OPERATION_SUCCEEDED) {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let name = unsafe { CStr::from_ptr((self.call.error_string)(status)) }.to_string_lossy();
        Err(job_error(format!(
            "{what} failed with {name}. Check that every rank started and reaches the launcher's \
             PMIx server, or {MEET_INSTEAD}"
        )))
    }
}
