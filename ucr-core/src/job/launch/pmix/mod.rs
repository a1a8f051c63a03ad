//! A PMIx client. The protocol is private to `libpmix`, so that library is loaded at run time.

mod library;

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use ucr_transports::sys::foreign::{self, StandardNumbers};
use ucr_transports::sys::thread;

use self::library::{
    ByteObject, Data, Functions, Info, OPERATION_SUCCEEDED, Proc, RANK_WILDCARD, SCOPE_GLOBAL,
    SUCCESS, TYPE_BOOL, TYPE_BYTE_OBJECT, TYPE_UINT32, Value,
};
use super::notice::{Notice, at_barrier, missing};
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, CardBytes, Membership, job_error};
use crate::job::deadline::Deadline;

const CARD_KEY: &CStr = c"ucr.card";
/// How many cards are fetched under one timeout.
const BATCH: usize = 1024;
/// How long the other ranks' servers get to say who has joined, after a timeout.
const LOOKUP_TIME: Duration = Duration::from_secs(3);
/// The same for a notice, during which the rank does not see the fence end.
const NOTICE_LOOKUP_TIME: Duration = Duration::from_secs(1);
/// How long the server may take to accept an abort before this rank exits by itself.
const ABORT_TIME: Duration = Duration::from_secs(5);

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
        if let Ok(client) = Client::init(rank) {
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

/// Waits for a value until the deadline, and gives the notice `what` whenever that is due.
fn wait<T>(
    outcome: &Receiver<T>,
    deadline: Deadline,
    notice: &Notice<'_>,
    what: impl Fn() -> String,
) -> Option<T> {
    loop {
        let pause = deadline.min(notice.due());
        match pause.receive(outcome) {
            None if pause.has_passed() && !deadline.has_passed() => notice.give_if_due(&what),
            outcome => return outcome,
        }
    }
}

/// Makes a call that waits for the server without limit on a thread, which is left behind at the
/// deadline. A process that cannot start one has to wait.
fn in_time<T: Send + 'static>(
    deadline: Deadline,
    notice: &Notice<'_>,
    call: impl FnOnce() -> T + Clone + Send + 'static,
) -> Result<T> {
    const MUTE: &str = "the launcher's PMIx server does not answer";
    let ((done, outcome), copy) = (channel(), call.clone());
    let Ok(thread) = thread::spawn("ucr-pmix", move || _ = done.send(copy())) else {
        return Ok(call());
    };
    let value = wait(&outcome, deadline, notice, || MUTE.to_owned()).ok_or_else(|| {
        let text = format!(
            "timed out waiting to join: {MUTE}. Check that the launcher is running, or raise \
             UCR_JOIN_TIMEOUT"
        );
        Error::new(ErrorKind::TimedOut, text)
    })?;
    // The thread has sent its value, so it has not panicked.
    _ = thread.join();
    Ok(value)
}

#[derive(Clone)]
pub struct Client {
    call: Functions,
    me: Proc,
    /// The thread of libpmix may open a descriptor at any time.
    _held: Arc<StandardNumbers>,
}

impl Client {
    pub fn connect(rank: usize, deadline: Deadline, notice: &Notice<'_>) -> Result<Self> {
        in_time(deadline, notice, move || Self::init(rank))?
    }

    fn init(rank: usize) -> Result<Self> {
        let call = Functions::load()?;
        let me = Proc { namespace: [0; 256], rank: 0 };
        let mut client = Self { call, me, _held: StandardNumbers::hold().into() };
        // SAFETY: `me` is a writable pmix_proc_t, and there are no directives.
        let status = foreign::call(|| unsafe { (client.call.init)(&raw mut client.me, null(), 0) });
        // libpmix has no status for a thread that cannot start, so another one is tried.
        if status != SUCCESS
            && let Err(cause) = thread::spawn("ucr-probe", || ())
        {
            return Err(
                job_error(format!("libpmix cannot start its thread: {cause}")).caused_by(cause)
            );
        }
        client.check("PMIx_Init", status)?;
        if client.me.rank as usize != rank {
            return Err(job_error(format!(
                "PMIX_RANK is {rank}, but libpmix found no server that knows it"
            )));
        }
        Ok(client)
    }

    /// Makes calls that may wait for the server. The library is not finalized while they do.
    fn ask<T: Send + 'static>(
        &self,
        deadline: Deadline,
        notice: &Notice<'_>,
        calls: impl FnOnce(&Self) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let client = self.clone();
        in_time(deadline, notice, move || calls(&client))?
    }

    pub fn membership(&self, deadline: Deadline, notice: &Notice<'_>) -> Result<Membership> {
        self.ask(deadline, notice, |client| {
            let size = client.get(RANK_WILDCARD, c"pmix.job.size", TYPE_UINT32)?;
            // SAFETY: `get` checked the type.
            Membership::new(client.me.rank as usize, unsafe { size.uint32 } as usize, "PMIx")
        })
    }

    pub fn gather(
        self,
        membership: Membership,
        card: &CardBytes,
        deadline: Deadline,
        patience: Duration,
        notice: &Notice<'_>,
    ) -> Result<Vec<u8>> {
        let card = *card;
        self.ask(deadline, notice, move |client| client.publish(&card))?;
        match self.fence(membership, deadline, notice) {
            Some(status) => self.check("PMIx_Fence", status)?,
            None => {
                return Err(missing(&self.absent(membership, LOOKUP_TIME), membership.size, ""));
            }
        }
        let mut table = Vec::with_capacity(membership.size * CARD_LEN);
        for first in (0..membership.size).step_by(BATCH) {
            let ranks = first as u32..membership.size.min(first + BATCH) as u32;
            table.extend(self.ask(Deadline::after(patience), notice, |it| it.cards(ranks))?);
        }
        self.ask(Deadline::after(patience), notice, |client| {
            // SAFETY: this pairs with `connect`'s PMIx_Init, which counts its callers.
            client.check("PMIx_Finalize", unsafe { (client.call.finalize)(null(), 0) })
        })?;
        Ok(table)
    }

    fn publish(&self, card: &CardBytes) -> Result<()> {
        let bytes = ByteObject { start: card.as_ptr(), len: card.len() };
        let mut value = Value { kind: TYPE_BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: the key and the value are valid for the call, which copies both.
        let status = unsafe { (self.call.put)(SCOPE_GLOBAL, CARD_KEY.as_ptr(), &raw mut value) };
        self.check("PMIx_Put", status)?;
        // SAFETY: the library is initialized.
        self.check("PMIx_Commit", unsafe { (self.call.commit)() })
    }

    fn cards(&self, ranks: Range<u32>) -> Result<Vec<u8>> {
        let mut table = vec![0; ranks.len() * CARD_LEN];
        for (rank, card) in ranks.zip(table.chunks_mut(CARD_LEN)) {
            let data = self.get(rank, CARD_KEY, TYPE_BYTE_OBJECT)?;
            // SAFETY: `get` checked the type, and the caller of PMIx_Get owns the malloc'ed bytes.
            unsafe {
                if data.bytes.len == CARD_LEN {
                    card.copy_from_slice(std::slice::from_raw_parts(data.bytes.start, CARD_LEN));
                }
                libc::free(data.bytes.start.cast_mut().cast());
            }
        }
        Ok(table)
    }

    /// The fence's status, or `None` at the deadline: not every server honours a timeout.
    fn fence(&self, me: Membership, deadline: Deadline, notice: &Notice<'_>) -> Option<c_int> {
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
        if status != SUCCESS {
            return Some(status);
        }
        let what = || at_barrier("PMIx", me, || self.absent(me, NOTICE_LOOKUP_TIME));
        Some(wait(&outcome, deadline, notice, what)?.1)
    }

    /// The ranks whose cards cannot be had even by asking their servers directly.
    fn absent(&self, membership: Membership, time: Duration) -> Vec<usize> {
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
        let deadline = Deadline::after(time);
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
        // SAFETY: on success libpmix hands over a malloc'ed value. Its union may be shorter than the
        // one declared here, but holds a byte object, which is the longest member that is used.
        let value = (!found.is_null()).then(|| unsafe {
            let (kind, mut data) = ((*found).kind, std::mem::zeroed::<Data>());
            let source = (&raw const (*found).data).cast::<u8>();
            source.copy_to((&raw mut data).cast(), size_of::<ByteObject>());
            libc::free(found.cast());
            (kind, data)
        });
        let data = value.filter(|value| value.0 == kind).map(|value| value.1);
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
             PMIx server"
        )))
    }
}
