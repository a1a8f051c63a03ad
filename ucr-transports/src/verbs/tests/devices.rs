//! What other devices, drivers and libraries do differently from Soft-RoCE.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::*;
use crate::verbs::survey::examine_all;

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn rc_works_without_a_shared_receive_queue_or_inline_data() {
    unsafe extern "C" fn no_srq(_: *mut ibv_pd, _: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        unsupported()
    }
    unsafe extern "C" fn no_inline(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            let create = real().ibv_create_qp;
            if (*wanted).cap.max_inline_data > 0 { unsupported() } else { create(pd, wanted) }
        }
    }
    let library = altered(|l| (l.ibv_create_srq, l.ibv_create_qp) = (no_srq, no_inline));
    let mut pair = Pair::with(library, [true; 2], true, |_| {});
    pair.exchange(120);
    assert_eq!(pair.0[0].carriers, [Some(Transport::Rc)]);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn where_fork_would_break_nothing_calls_fork_init_or_registers_the_applications_memory() {
    extern "C" fn status<const STATUS: u32>() -> u32 {
        STATUS
    }
    extern "C" fn forbidden() -> i32 {
        panic!("ibv_fork_init was called")
    }
    for status in [status::<IBV_FORK_DISABLED>, status::<IBV_FORK_ENABLED>] {
        let library = altered(|library| {
            library.ibv_is_fork_initialized = Some(status);
            library.ibv_fork_init = forbidden;
        });
        let mut pair = Pair::with(library, [true; 2], true, |_| {});
        pair.exchange(12);
        assert_eq!(
            pair.expose(&mut [0; 8]).err().map(|fault| fault.cause),
            Some(Cause::ForkUnsafe)
        );
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn on_other_devices_a_large_read_takes_one_post_and_one_completion() {
    unsafe extern "C" fn disguise(device: *mut ibv_context, to: *mut ibv_device_attr) -> i32 {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            let result = (real().ibv_query_device)(device, to);
            (*to).vendor_part_id = 1;
            result
        }
    }
    let mut local = vec![0_u8; 9 << 20];
    let library = altered(|library| library.ibv_query_device = disguise);
    let mut pair = Pair::with(library, only(Transport::Rc), true, |_| {});
    // Only the posting is counted, so the read may fail for lying outside these bytes.
    let mut exposed = [0; 8];
    let (_registration, remote) = pair.expose(&mut exposed).unwrap();
    let before = pair.0[0].fabric.counters();
    // SAFETY: `local` outlives the fabric.
    unsafe { pair.begin_transfer(Direction::Read, remote, &mut local) };
    let after = pair.0[0].fabric.counters();
    assert_eq!(after.work_requests - before.work_requests, 9);
    assert_eq!((after.doorbells - before.doorbells, after.signalled - before.signalled), (1, 1));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_device_that_grants_less_inline_data_than_was_asked_keeps_its_link() {
    unsafe extern "C" fn lower(pd: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            (*wanted).cap.max_inline_data = 32;
            (real().ibv_create_qp)(pd, wanted)
        }
    }
    for transport in Transport::ALL {
        let mut pair =
            Pair::with(altered(|l| l.ibv_create_qp = lower), only(transport), true, |_| {});
        pair.exchange(6);
        assert_eq!(pair.0[0].carriers, [Some(transport)]);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_huge_partition_table_is_read_in_part_and_on_ethernet_only_its_first_entry() {
    static QUERIES: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn port<const LAYER: u8>(
        device: *mut ibv_context,
        number: u8,
        to: *mut ibv_port_attr,
    ) -> c_int {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            let result = (real().ibv_query_port)(device, number, to);
            ((*to).pkey_tbl_len, (*to).link_layer) = (u16::MAX, LAYER);
            result
        }
    }
    unsafe extern "C" fn pkey(_: *mut ibv_context, _: u8, _: c_int, to: *mut u16) -> c_int {
        QUERIES.fetch_add(1, Relaxed);
        // SAFETY: the caller has room for one.
        unsafe { *to = 0xffff };
        0
    }
    let ethernet = port::<IBV_LINK_LAYER_ETHERNET> as unsafe extern "C" fn(_, _, _) -> _;
    for (port, queries) in [(ethernet, 1), (port::<IBV_LINK_LAYER_INFINIBAND>, 1024)] {
        let library = altered(|it| (it.ibv_query_port, it.ibv_query_pkey) = (port, pkey));
        examine_all(&adapters(library, settings("rxe0", [true; 2])));
        assert_eq!(QUERIES.swap(0, Relaxed), queries);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn queues_and_messages_are_registered_with_relaxed_ordering_and_windows_without() {
    static FLAGS: Mutex<Vec<u32>> = Mutex::new(Vec::new());
    unsafe extern "C" fn register(
        pd: *mut ibv_pd,
        start: *mut c_void,
        len: usize,
        address: u64,
        access: u32,
    ) -> *mut ibv_mr {
        FLAGS.lock().push(access);
        // SAFETY: the arguments are those of a real call.
        unsafe { real().ibv_reg_mr_iova2.unwrap()(pd, start, len, address, access) }
    }
    let relaxed = || {
        let all = std::mem::take(&mut *FLAGS.lock());
        let mut kinds: Vec<_> =
            all.iter().map(|it| it & IBV_ACCESS_RELAXED_ORDERING != 0).collect();
        kinds.dedup();
        kinds
    };
    let [on, off]: [fn(&mut Settings); 2] = [|_| {}, |it| it.relaxed_ordering = false];
    let recording = altered(|library| library.ibv_reg_mr_iova2 = Some(register));
    let older = altered(|library| library.ibv_reg_mr_iova2 = None);
    for (library, adjust, expected) in
        [(recording, on, &[true][..]), (recording, off, &[false]), (older, on, &[])]
    {
        let (mut window, mut local) = (vec![7; 100_000], vec![0; 100_000]);
        let mut pair = Pair::with(library, only(Transport::Rc), true, adjust);
        assert_eq!(relaxed(), expected);
        let (_registration, remote) = pair.expose(&mut window).unwrap();
        assert!(!relaxed().contains(&true));
        assert!(pair.transfer(Direction::Read, remote, &mut local) && local == window);
        assert_eq!(relaxed(), expected);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_gid_without_a_type_or_without_an_address_handle_is_not_offered() {
    /// Shows an IPv4 address in a hole of the table, whose type gives EINVAL as a foreign entry's does.
    unsafe extern "C" fn foreign(
        device: *mut ibv_context,
        port: u8,
        index: c_int,
        to: *mut ibv_gid,
    ) -> c_int {
        // SAFETY: the arguments are those of a real call.
        unsafe { (real().ibv_query_gid)(device, port, if index == 9 { 1 } else { index }, to) }
    }
    /// Mainline kernels make a handle with a foreign entry.
    unsafe extern "C" fn accept(pd: *mut ibv_pd, route: *mut ibv_ah_attr) -> *mut ibv_ah {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            (*route).grh.sgid_index = (*route).grh.sgid_index.min(1);
            (real().ibv_create_ah)(pd, route)
        }
    }
    unsafe extern "C" fn refuse(pd: *mut ibv_pd, route: *mut ibv_ah_attr) -> *mut ibv_ah {
        // SAFETY: the arguments are those of a real call.
        unsafe {
            let is_refused = (*route).grh.sgid_index == 1;
            if is_refused { failing(libc::ENODEV) } else { (real().ibv_create_ah)(pd, route) }
        }
    }
    let offered = |library| {
        let reports = examine_all(&adapters(library, settings("rxe0", [true; 2])));
        let (offer, _) = reports.into_iter().find_map(|report| report.offer).unwrap();
        offer.addresses.gids.iter().map(|gid| gid.index).collect::<Vec<_>>()
    };
    let shared = altered(|it| (it.ibv_query_gid, it.ibv_create_ah) = (foreign, accept));
    assert_eq!(offered(shared), [1, 0]);
    assert_eq!(offered(altered(|library| library.ibv_create_ah = refuse)), [0]);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_path_whose_first_trial_times_out_is_tried_again() {
    static FAILURES: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn modify(qp: *mut ibv_qp, to: *mut ibv_qp_attr, mask: u32) -> c_int {
        let fail = || FAILURES.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        // SAFETY: the arguments are those of a real call.
        unsafe {
            if mask & IBV_QP_AV != 0 && fail() {
                libc::ETIMEDOUT
            } else {
                (real().ibv_modify_qp)(qp, to, mask)
            }
        }
    }
    let (library, rc) = (altered(|library| library.ibv_modify_qp = modify), Some(Transport::Rc));
    for (transports, socket_carries, carriers) in [
        ([true, true], true, &[Some(Transport::Ud), rc][..]),
        ([true, false], true, &[None, rc]),
        ([true, false], false, &[rc]),
    ] {
        FAILURES.store(1, Relaxed);
        let mut pair = Pair::with(library, transports, socket_carries, |it| it.gid_index = Some(1));
        pair.exchange_on(Transport::Rc);
        assert_eq!(pair.0[1].carriers, carriers);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_provider_that_takes_less_inline_than_it_has_granted_keeps_its_link() {
    static REAL: std::sync::OnceLock<PostSend> = std::sync::OnceLock::new();
    /// Sends only the first entry of an inline request, and refuses more than 100 bytes there.
    unsafe extern "C" fn post(
        qp: *mut ibv_qp,
        first: *mut ibv_send_wr,
        bad: *mut *mut ibv_send_wr,
    ) -> c_int {
        let mut request = first;
        // SAFETY: the arguments are those of a real call.
        unsafe {
            while let Some(&one) = request.as_ref() {
                let is_inline = one.send_flags & IBV_SEND_INLINE != 0;
                if is_inline && (*one.sg_list).length > 100 {
                    *bad = request;
                    return libc::EINVAL;
                }
                let num_sge = if is_inline { 1 } else { one.num_sge };
                let alone = &mut ibv_send_wr { next: std::ptr::null_mut(), num_sge, ..one };
                assert_eq!(REAL.get().unwrap()(qp, alone, bad), 0);
                request = one.next;
            }
        }
        0
    }
    unsafe extern "C" fn open(device: *mut ibv_device) -> *mut ibv_context {
        // SAFETY: the argument is that of a real call, and nothing has the new context yet.
        unsafe {
            let context = (real().ibv_open_device)(device);
            let replaced = (*context).ops.post_send.replace(post);
            REAL.get_or_init(|| replaced.unwrap());
            context
        }
    }
    for transport in Transport::ALL {
        let mut pair =
            Pair::with(altered(|it| it.ibv_open_device = open), only(transport), true, |_| {});
        for (number, len) in (0..).zip([8, 120, 8]) {
            assert!(pair.0[0].send(Header::new(1, number), &vec![0; len]));
            pair.until(|side| side.received + side.sent == number + 1);
        }
        assert_eq!(pair.0[0].carriers, [Some(transport)]);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_trial_that_has_blocked_the_worker_puts_the_optional_ones_off() {
    const BLOCK: Duration = Duration::from_millis(250);
    static CALLS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());
    unsafe extern "C" fn modify(qp: *mut ibv_qp, to: *mut ibv_qp_attr, mask: u32) -> c_int {
        CALLS.lock().extend((mask & IBV_QP_AV != 0).then(Instant::now));
        if mask & IBV_QP_AV != 0 && CALLS.lock().len() == 1 {
            std::thread::sleep(BLOCK);
            return libc::ETIMEDOUT;
        }
        // SAFETY: the arguments are those of a real call.
        unsafe { (real().ibv_modify_qp)(qp, to, mask) }
    }
    let library = altered(|library| library.ibv_modify_qp = modify);
    let mut pair = Pair::with(library, only(Transport::Rc), true, |it| it.gid_index = Some(1));
    pair.exchange_on(Transport::Rc);
    let calls = CALLS.lock().clone();
    assert!(calls[1] - calls[0] >= 5 * BLOCK - BLOCK / 10);
}
