//! ud on a device that has EFA's rules.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::*;
use crate::verbs::label::Label;
use crate::verbs::survey::examine_all;

static REAL: OnceLock<(PostSend, PollCq)> = OnceLock::new();
/// The sends whose completion ucr has not been given: their queue's address, their id, and the
/// completion if the device has made it.
static OUTSTANDING: Mutex<Vec<(usize, u64, Option<ibv_wc>)>> = Mutex::new(Vec::new());
static HAS_REUSED_A_SLOT: AtomicBool = AtomicBool::new(false);
static REFUSES_ALL: AtomicBool = AtomicBool::new(false);

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let (mut request, mut outstanding) = (first, OUTSTANDING.lock());
    // SAFETY: the arguments are those of a real call.
    unsafe {
        while let Some(&one) = request.as_ref() {
            if one.send_flags & IBV_SEND_SIGNALED == 0 || REFUSES_ALL.load(Relaxed) {
                *bad = request;
                return libc::EINVAL;
            }
            let queue = (*qp).send_cq.addr();
            if outstanding.iter().any(|it| (it.0, it.1) == (queue, one.wr_id)) {
                HAS_REUSED_A_SLOT.store(true, Relaxed);
            }
            outstanding.push((queue, one.wr_id, None));
            let alone = &mut ibv_send_wr { next: std::ptr::null_mut(), ..one };
            assert_eq!(REAL.get().unwrap().0(qp, alone, bad), 0);
            request = one.next;
        }
    }
    0
}

/// Holds back the completions of sends, and gives out only the latest at each call.
unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, to: *mut ibv_wc) -> c_int {
    let (mut outstanding, mut given) = (OUTSTANDING.lock(), Vec::new());
    // SAFETY: the arguments are those of a real call, and no more than `room` are written.
    unsafe {
        for index in 0..REAL.get().unwrap().1(cq, room, to) as usize {
            let completion = *to.add(index);
            let is_it = |it: &&mut (_, _, _)| (it.0, it.1) == (cq.addr(), completion.wr_id);
            match outstanding.iter_mut().find(is_it).filter(|_| !Label::of(&completion).1) {
                Some(send) => send.2 = Some(completion),
                None => given.push(completion),
            }
        }
        let latest = outstanding.iter().rposition(|it| it.0 == cq.addr() && it.2.is_some());
        given.extend(
            latest.filter(|_| given.len() < room as usize).and_then(|at| outstanding.remove(at).2),
        );
        to.copy_from(given.as_ptr(), given.len());
    }
    given.len() as c_int
}

unsafe extern "C" fn open(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: the argument is that of a real call, and nothing has the new context yet.
    unsafe {
        let context = (real().ibv_open_device)(device);
        let operations = &mut (*context).ops;
        REAL.get_or_init(|| (operations.post_send.unwrap(), operations.poll_cq.unwrap()));
        operations.post_send = Some(post_send);
        operations.poll_cq = Some(poll_cq);
        context
    }
}

unsafe extern "C" fn create_cq(
    device: *mut ibv_context,
    entries: u32,
    context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    if !channel.is_null() {
        return unsupported();
    }
    // SAFETY: the arguments are those of a real call.
    let cq = unsafe { (real().ibv_create_cq)(device, entries, context, channel, vector) };
    // An earlier queue may have had this address.
    OUTSTANDING.lock().retain(|it| it.0 != cq.addr());
    cq
}

unsafe extern "C" fn create_qp(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the arguments are those of a real call.
    unsafe {
        match ((*wanted).qp_type, (*wanted).cap.max_inline_data) {
            (IBV_QPT_RC, _) => unsupported(),
            (_, 33..) => failing(libc::EINVAL),
            _ => (real().ibv_create_qp)(pd, wanted),
        }
    }
}

unsafe extern "C" fn create_srq(_: *mut ibv_pd, _: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    unsupported()
}

fn efa() -> &'static Library {
    altered(|it| {
        (it.ibv_open_device, it.ibv_create_cq) = (open, create_cq);
        (it.ibv_create_qp, it.ibv_create_srq) = (create_qp, create_srq);
    })
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn ud_works_where_every_send_is_signalled_and_completes_in_any_order() {
    let mut pair = Pair::with(efa(), [true; 2], true, |_| {});
    pair.exchange(60);
    assert_eq!(pair.0[0].carriers, [Some(Transport::Ud)]);
    assert_eq!(pair.0[0].cause(Transport::Rc), Some(Cause::Unsupported));
    assert!(!HAS_REUSED_A_SLOT.load(Relaxed));
    // Nothing could wake a worker that slept for longer.
    pair.until(|side| side.fabric.flush(0));
    assert!(pair.0[0].fabric.deadline().unwrap() <= Instant::now() + Duration::from_millis(1));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn the_survey_finds_a_device_that_takes_no_datagram() {
    REFUSES_ALL.store(true, Relaxed);
    let reports = examine_all(&adapters(efa(), settings("rxe0", [true; 2])));
    REFUSES_ALL.store(false, Relaxed);
    let fault = reports[0].transports[Transport::Ud as usize].as_ref().unwrap_err();
    assert!(fault.reason.contains("ibv_post_send"), "{fault:?}");
}
