//! The progress thread's life, and what users' code on it cannot break.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ucr::{Access, ErrorKind, Lane, Match, RecvBuffer, SendBuffer};
use ucr_testkit::{eventually, pattern, usage};

use crate::lanes::ranks;
use crate::support::{LARGE, MOMENT, SMALL, kind};
use crate::threads::Side;

between_processes!(the_last_handle_delivers_what_was_sent_and_ends_the_thread);

fn threads() -> usize {
    usage::threads()
}

fn the_last_handle_delivers_what_was_sent_and_ends_the_thread(lane: Lane) {
    ranks(lane, 2).env("UCR_CLOSE_TIMEOUT", "100s").env("UCR_SERVICE_THREAD", "n").run(|rank| {
        let before = threads();
        let Side { worker, peer, .. } = Side::join(rank);
        if rank.index() == 1 {
            assert!(worker.recv_vec::<u8>(Match::any()).wait().unwrap().1 == pattern(1, LARGE));
            return;
        }
        drop(worker);
        assert_eq!(threads(), before + 1);
        let data = Arc::<[u8]>::from(pattern(1, LARGE));
        drop((peer.send(1, data.clone()), peer));
        assert_eq!(Arc::strong_count(&data), 1);
        eventually("the thread is gone", || threads() == before);
    });
}

#[test]
fn an_idle_progress_thread_sleeps() {
    Side::run(Lane::Mm, |side, _| {
        let _posted = side.worker.recv_vec::<u8>(Match::any());
        thread::sleep(MOMENT);
        let before = usage::cpu_time();
        thread::sleep(Duration::from_secs(1));
        assert!(usage::cpu_time() - before < Duration::from_millis(10));
    });
}

#[test]
fn code_on_the_progress_thread_may_wait_for_shared_handles_and_drop_the_last() {
    ranks(Lane::Loopback, 1).run(|rank| {
        let before = threads();
        let Side { worker, peer, .. } = Side::join(rank);
        let (own, (release, released)) = (worker.clone(), mpsc::channel());
        let nested = worker.with(move |_| {
            drop((own.recv_vec::<u8>(Match::any()), peer.send(1, "nested")));
            own.recv_vec::<u8>(Match::any()).wait()
        });
        assert_eq!(nested.wait().unwrap().1, b"nested");

        let last = worker.clone();
        drop(worker.with(move |_| Ok((released.recv().map(|()| drop(last))).is_ok())));
        drop(worker);
        release.send(()).unwrap();
        eventually("the thread is gone", || threads() == before);
    });
}

#[test]
fn shared_handles_give_errors_and_buffers_after_a_fork() {
    ranks(Lane::Loopback, 1).run(|rank| {
        let Side { worker, peer, .. } = Side::join(rank);
        let in_flight = worker.recv(Match::tag(1), Vec::<u8>::with_capacity(SMALL));
        let unawaited = worker.recv_vec::<u8>(Match::tag(2));
        peer.flush().wait().unwrap();
        // SAFETY: the child only allocates, which the C library allows, and leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let ((received, buffer), (sent, data)) =
                (in_flight.wait(), peer.send(1, "child").wait());
            let kinds = [kind(received), kind(sent), kind(worker.connect(worker.address()).wait())];
            drop((unawaited, peer, worker));
            let right =
                kinds == [ErrorKind::Forked; 3] && buffer.capacity() == SMALL && data == "child";
            // SAFETY: it ends the process.
            unsafe { libc::_exit(if right { 42 } else { 1 }) };
        }
        let ended = rustix::process::waitpid(
            rustix::process::Pid::from_raw(child),
            rustix::process::WaitOptions::empty(),
        );
        assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(42));
        peer.send(1, "parent").wait().0.unwrap();
        assert_eq!(in_flight.wait().1, b"parent");
    });
}

#[test]
fn dropping_the_worker_waits_for_the_reply_of_a_running_handler() {
    ranks(Lane::Mm, 2).run(|rank| {
        let Side { worker, peer, .. } = Side::join(rank);
        if rank.index() == 1 {
            drop(peer.send_active(1, &[], ""));
            assert_eq!(
                worker.recv_vec::<u8>(Match::any().from(peer.id())).wait().unwrap().1,
                b"reply"
            );
            return;
        }
        let (handled, done) = mpsc::channel();
        worker.on_active_message(1, move |message| {
            drop(message.endpoint().send(1, "reply"));
            handled.send(()).unwrap();
            thread::sleep(5 * MOMENT);
        });
        done.recv().unwrap();
        drop((peer, worker));
    });
}

#[test]
fn a_window_is_revoked_after_the_closure_that_still_uses_it() {
    Side::run(Lane::Loopback, |side, _| {
        let window = side.worker.expose(vec![7_u8], Access::READ).wait().unwrap();
        let go_on = side.worker.recv_vec::<u8>(Match::any());
        let using = window.with(|window| go_on.wait().map(|_| window.len()));
        let revoked = window.revoke();
        drop(side.peer.send(1, ""));
        assert_eq!((using.wait().unwrap(), revoked.wait().unwrap()), (1, vec![7]));
    });
}

#[test]
fn a_buffer_that_panics_comes_back() {
    struct Moody(Vec<u8>);
    // SAFETY: these are the bytes of a vector.
    unsafe impl SendBuffer for Moody {
        fn as_bytes(&self) -> &[u8] {
            &self.0
        }
    }
    // SAFETY: it gives out no room.
    unsafe impl RecvBuffer for Moody {
        fn room(&mut self) -> *mut [u8] {
            panic!("no room")
        }
    }
    Side::run(Lane::Loopback, |side, _| {
        let (result, buffer) = side.worker.recv(Match::any(), Moody(vec![7])).wait();
        assert_eq!((kind(result), buffer.0), (ErrorKind::Cancelled, vec![7]));
    });
}
