//! Living in somebody else's process: fork, signals, and no side effects.

use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, mem, ptr, thread};

use ucr::{Context, ErrorKind, Match};
use ucr_testkit::{Ranks, check, eventually, fill, fork, pattern, reap, usage};

use crate::common::{LOCAL_LANES, using};
use crate::support::{LARGE, MOMENT, Pair, SMALL, carried, finish, kind, verify};

#[test]
fn a_forked_child_gets_errors_and_cannot_harm_its_parent() {
    for (tls, lane) in LOCAL_LANES {
        using(&format!("self,{tls}"), 2).socket_dir().run(|rank| {
            let pair = Pair::join(rank);
            let mut buf = pair.worker.context().alloc(LARGE).unwrap();
            fill(3, &mut buf);
            let receive = pair.worker.irecv_vec::<u8>(Match::tag(2));
            let send = pair.peer.isend(1, pattern(1, LARGE));
            let mut inherited = Some((pair, buf, receive, send));
            let child = fork(|| {
                let (pair, mut buf, receive, send) = inherited.take().unwrap();
                assert_eq!(kind(pair.peer.send(2, b"child")), ErrorKind::Forked);
                assert_eq!(kind(pair.peer.try_send(2, b"child")), ErrorKind::Forked);
                assert_eq!(kind(pair.worker.progress()), ErrorKind::Forked);
                assert_eq!(kind(pair.worker.recv_vec::<u8>(Match::any())), ErrorKind::Forked);
                assert_eq!(kind(pair.worker.connect(&pair.addresses[0])), ErrorKind::Forked);
                assert_eq!(kind(pair.peer.close()), ErrorKind::Forked);
                assert_eq!(kind(receive.wait().0), ErrorKind::Forked);
                // The child does not have the buffer's bytes, and must not take it for an empty one.
                let touched = panic::catch_unwind(AssertUnwindSafe(|| buf.fill(0)));
                assert!(touched.unwrap_err().downcast::<String>().unwrap().contains("fork"));
                send.cancel();
                drop((send, pair));

                let worker = Context::new().unwrap().worker().unwrap();
                let (sent, buf) = worker.connect(worker.address()).unwrap().isend(1, buf).wait();
                let (received, buf) = worker.irecv(Match::any(), buf).wait();
                let exposed = worker.expose(buf, ucr::Access::READ);
                assert_eq!([kind(sent), kind(received), kind(exposed)], [ErrorKind::Forked; 3]);
                let _send = worker.connect(worker.address()).unwrap().isend(1, pattern(1, LARGE));
                verify(worker.irecv_vec(Match::any()), 1, LARGE);
            });
            assert_eq!(reap(child), 0);
            rank.barrier();

            let (pair, buf, receive, send) = inherited.unwrap();
            check(3, &buf);
            pair.peer.send(2, &pattern(2, SMALL)).unwrap();
            verify(receive, 2, SMALL);
            pair.expect(1, LARGE);
            finish([send]);
            assert!(carried(&pair.peer, lane) >= 2 * LARGE);
            assert!(tls == "tcp" || rank.directory().read_dir().unwrap().count() == 2);
            pair.sync();
        });
    }
}

/// All that a library could change behind the application's back.
fn process_state() -> Vec<String> {
    let fields = ["SigIgn", "SigCgt", "Umask", "Cpus_allowed", "Seccomp", "VmLck"];
    let mut state: Vec<_> = fields.map(usage::status).into();
    state.push(usage::threads().to_string());
    let thread = fs::read_to_string("/proc/thread-self/status").unwrap();
    state.extend(
        thread
            .lines()
            .filter(|line| line.starts_with("SigBlk") || line.starts_with("Cpus"))
            .map(Into::into),
    );
    state.push(fs::read_to_string("/proc/self/limits").unwrap());
    // SAFETY: these options take no pointer.
    let options = [libc::PR_GET_DUMPABLE, libc::PR_GET_TIMERSLACK]
        .map(|option| unsafe { libc::prctl(option) });
    state.push(format!("{options:?} {:?} {:?}", std::env::current_dir(), std::env::vars_os()));
    state
}

static SIGNALS: AtomicUsize = AtomicUsize::new(0);

/// Counts `signal`, which also interrupts system calls.
fn count(signal: i32) {
    extern "C" fn handler(_: i32) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    // SAFETY: all zeros is a valid `sigaction`, and the handler is async-signal-safe.
    unsafe {
        let action =
            libc::sigaction { sa_sigaction: handler as *const () as usize, ..mem::zeroed() };
        assert_eq!(libc::sigaction(signal, &action, ptr::null_mut()), 0);
    }
}

#[test]
fn the_library_leaves_no_trace_in_the_process() {
    for (tls, scenario) in [("sm", "none"), ("sm", "seccomp-kill"), ("tcp", "none")] {
        Ranks::new(2).env("UCR_TLS", tls).confine_all(scenario).run(|rank| {
            // Nothing ran before `main` either: these are the handlers of Rust's runtime.
            let handled = u64::from_str_radix(&usage::status("SigCgt"), 16).unwrap() as u32;
            assert_eq!(handled, 1 << (libc::SIGSEGV - 1) | 1 << (libc::SIGBUS - 1));
            let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
            let inherited_before = inherited();
            count(libc::SIGCHLD);
            count(libc::SIGPIPE);
            let (state, descriptors) = (process_state(), usage::descriptors());
            let threads = usage::status("Threads");

            let pair = Pair::join(rank);
            pair.exchange(&pair.peer);
            pair.linger(MOMENT);
            assert_eq!(process_state(), state);
            assert_eq!(SIGNALS.load(Relaxed), 0);
            assert_eq!(inherited(), inherited_before);
            eventually("the end of ls is signalled", || SIGNALS.swap(0, Relaxed) == 1);
            pair.sync();
            rank.barrier();
            if pair.receives() {
                rank.kill(1);
            }
            rank.await_exit(1);
            while pair.peer.send(1, &[0_u8; 1000]).is_ok() {}
            drop(pair);

            eventually("no thread is left", || usage::status("Threads") == threads);
            assert_eq!((process_state(), usage::descriptors()), (state, descriptors));
            assert_eq!(SIGNALS.load(Relaxed), 0);
            // SAFETY: a null status is allowed.
            let child = unsafe { libc::waitpid(-1, ptr::null_mut(), libc::__WALL | libc::WNOHANG) };
            assert_eq!(child, -1, "the library left a child");
        });
    }
}

#[test]
fn a_storm_of_signals_is_harmless() {
    for (tls, lane) in LOCAL_LANES {
        using(tls, 2).confine(1, "no-memfd").run(|rank| {
            count(libc::SIGUSR1);
            // SAFETY: `pthread_self` has no preconditions.
            let target = unsafe { libc::pthread_self() };
            thread::spawn(move || {
                loop {
                    // SAFETY: the target thread ends only with the process.
                    unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
                    thread::sleep(Duration::from_micros(30));
                }
            });
            let pair = Pair::join(rank);
            let mut rounds = 0;
            while rank.allgather(&[(SIGNALS.load(Relaxed) > 300).into()]) != [[1], [1]]
                || rounds == 0
            {
                pair.exchange(&pair.peer);
                let deadline = Instant::now() + Duration::from_millis(5);
                let result = pair.worker.recv_until(Match::tag(9), &mut [0_u8], deadline);
                assert!(kind(result) == ErrorKind::TimedOut && Instant::now() >= deadline);
                rounds += 1;
                pair.sync();
            }
            assert!(carried(&pair.peer, lane) >= rounds * 2 * LARGE);
        });
    }
}
