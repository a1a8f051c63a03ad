//! Leaving the application its signals, its standard streams and its tools.

use std::{fs, ptr};

use ucr::{Cause, Config, Context, ErrorKind, Lane, SharedWorker};
use ucr_testkit::{Ranks, Verdict, deny, eventually};

use crate::common::{cause, preferring_cma};
use crate::support::{Member, Pair};

/// The signals that each of the library's threads blocks, as bits.
fn masks_of_own_threads() -> Vec<u64> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let statuses = tasks.map(|task| fs::read_to_string(task.join("status")).unwrap());
    let mask = |status: String| {
        let hex = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        u64::from_str_radix(hex, 16).unwrap()
    };
    statuses.filter(|status| status.starts_with("Name:\tucr-")).map(mask).collect()
}

#[test]
fn threads_block_the_signals_of_the_process_but_not_their_own_faults() {
    Ranks::new(1).env("UCR_SERVICE_THREAD", "y").run(|_| {
        let _worker = SharedWorker::spawn(&Context::new().unwrap()).unwrap();
        eventually("all three threads have their names", || masks_of_own_threads().len() == 3);
        let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP];
        let open = [&faults[..], &[libc::SIGSYS, libc::SIGKILL, libc::SIGSTOP]].concat();
        for mask in masks_of_own_threads() {
            for signal in (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
                assert_eq!(mask >> (signal - 1) & 1 == 0, open.contains(&signal), "{signal}");
            }
        }
    });
}

/// Makes threads and processes fail to start as they do at `pids.max`, under a seccomp filter.
fn run_out_of_processes() {
    deny(&[libc::SYS_clone, libc::SYS_clone3], Verdict::Errno(libc::EAGAIN));
}

#[test]
fn a_thread_that_cannot_start_names_the_limits() {
    Ranks::new(1).run(|_| {
        let context = Context::new().unwrap();
        let served = Config::from_env().unwrap().set("SERVICE_THREAD", "y").unwrap();
        run_out_of_processes();
        let errors =
            [SharedWorker::spawn(&context).unwrap_err(), Context::with_config(served).unwrap_err()];
        for error in errors {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Resource);
            assert!(text.contains("ulimit -u") && text.contains("pids.max"), "{text}");
        }
    });
}

#[test]
fn a_probe_that_cannot_start_does_not_blame_the_filter() {
    preferring_cma(2).run(|rank| {
        run_out_of_processes();
        let pair = Pair::join(rank);
        pair.exchange(&pair.peer);
        assert_eq!(cause(&pair.peer, Lane::Cma), Cause::TrialFailed);
        let devices = pair.worker.context().devices();
        let device = devices.iter().find(|device| device.lane == Lane::Cma).unwrap();
        for text in [pair.peer.lanes().to_string(), format!("{:?}", device.refusal)] {
            assert!(text.contains("limit on processes") && !text.contains("seccomp"), "{text}");
        }
        pair.sync();
    });
}

#[test]
#[ignore = "needs root, to run as a user whom RLIMIT_NPROC binds"]
fn a_probe_that_could_not_start_is_made_for_the_next_peer() {
    let limit_processes = |most| {
        let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nproc);
        limit.current = Option::or(most, limit.maximum);
        rustix::process::setrlimit(rustix::process::Resource::Nproc, limit).unwrap();
    };
    preferring_cma(2).confine_all("other-uid=54321").run(|rank| {
        deny(&[libc::SYS_acct], Verdict::Kill);
        let context = Context::new().unwrap();
        for most in [Some(1), None] {
            limit_processes(most);
            let member = Member::with(rank, context.clone());
            let lanes = member.connect(1 - rank.index()).lanes();
            assert_eq!(lanes.bulk.contains(&Lane::Cma), most.is_none(), "{lanes}");
            member.sync();
        }
    });
}

#[test]
fn a_c_library_gets_no_standard_number_and_its_threads_no_signal() {
    Ranks::new(1).run(|_| {
        let is_open = || fs::read_link("/proc/self/fd/0").is_ok();
        let blocks_interrupts = || {
            // SAFETY: all zeros is a valid set, and the calls only write and read it.
            unsafe {
                let mut set = std::mem::zeroed();
                libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut set);
                libc::sigismember(&set, libc::SIGINT) == 1
            }
        };
        // SAFETY: nothing reads standard input.
        unsafe { libc::close(0) };
        let (_file, thread) = ucr_transports::sys::foreign::call(|| {
            (fs::File::open("/dev/null").unwrap(), std::thread::spawn(blocks_interrupts))
        });
        assert!(thread.join().unwrap() && !blocks_interrupts() && !is_open());
    });
}
