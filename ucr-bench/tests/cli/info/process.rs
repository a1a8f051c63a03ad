//! `ucr-info -p` on live processes.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::{fs, thread};

use serde_json::{Value, json};
use ucr::{Context, Job, Match, SharedWorker};
use ucr_testkit::{Process, Rank, Ranks, Verdict, deny, eventually};

use crate::{column, command, expect, run};

/// Standard output after a success, or else standard error.
fn ask(pid: u32, flags: &str) -> Result<String, String> {
    let output = command(&format!("ucr-info -p {pid} {flags}")).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn workers(pid: u32) -> Value {
    let mut answer: Value = serde_json::from_str(&ask(pid, "--json").unwrap()).unwrap();
    answer["process"]["workers"].take()
}

/// The first worker of a process, once it is as `wanted`.
fn worker_when(pid: u32, wanted: impl Fn(&Value) -> bool) -> Value {
    let mut worker = Value::Null;
    eventually("the worker is as expected", || {
        worker = workers(pid)["items"][0].take();
        wanted(&worker)
    });
    worker
}

fn pids(rank: &Rank) -> Vec<u32> {
    let all = rank.allgather(&std::process::id().to_ne_bytes());
    all.into_iter().map(|bytes| u32::from_ne_bytes(bytes.try_into().unwrap())).collect()
}

#[track_caller]
fn assert_refused(pid: u32, words: &str) {
    let error = ask(pid, "").unwrap_err();
    assert!(error.contains(words), "{error}");
}

fn own_socket() -> SocketAddr {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut names = tasks.flat_map(|task| fs::read_to_string(task.path().join("comm")));
    let name = names.find(|name| name.starts_with("ucr-info-")).unwrap();
    SocketAddr::from_abstract_name(name.trim_end()).unwrap()
}

#[test]
fn a_blocked_rank_shows_its_call_whom_it_waits_for_and_the_message_with_the_wrong_tag() {
    for (tls, served) in [("mm", "n"), ("tcp", "n"), ("mm", "y")] {
        Ranks::new(2).job().env("UCR_TLS", tls).env("UCR_SERVICE_THREAD", served).run(|rank| {
            let (job, pids) = (Job::from_env().unwrap(), pids(rank));
            let peer = job.endpoint(1 - rank.index()).unwrap();
            if rank.index() == 0 {
                job.worker().recv(Match::tag(7).from(&peer), &mut [0_u8; 16]).unwrap();
                return drop(rank.hear(1));
            }
            peer.send(8, b"wrong").unwrap();
            let has_waited = |it: &Value| it["seconds"].as_f64() > Some(0.05);
            let worker =
                worker_when(pids[0], |it| it["unexpected"]["total"] == 1 && has_waited(it));
            assert_eq!([&worker["rank"], &worker["state"]], [&json!(0), &json!("blocked")]);
            assert_eq!(worker["waits_for"]["items"], json!(["rank 1"]));
            assert_eq!(worker["receives"]["items"], json!([worker["call"]]));
            assert_eq!(worker["peers"]["items"][0]["traffic"][tls]["received"], 5);
            let text = ask(pids[0], "").unwrap();
            for line in [
                " in recv (tag 7, from rank 1, 16 bytes)\n",
                "waits for: rank 1\n",
                "unexpected message: tag 8, from rank 1, 5 bytes\n",
                &format!(": open; message {tls}; "),
            ] {
                assert!(text.contains(line), "{line} in {text}");
            }
            peer.send(7, b"right").unwrap();
            let worker = worker_when(pids[0], |it| it["state"] == "computing");
            assert_eq!([&worker["call"], &worker["receives"]["items"]], [&json!(null), &json!([])]);
            rank.tell(0, &[]);
        });
    }
}

#[test]
fn a_rank_that_joins_is_blocked_and_one_that_is_stuck_in_a_handler_is_not() {
    Ranks::new(2).job().run(|rank| {
        let (worker, pids) = (Context::new().unwrap().worker().unwrap(), pids(rank));
        if rank.index() == 1 {
            worker_when(pids[0], |it| it["state"] == "blocked" && it["call"]["name"] == "join");
        }
        let job = Job::join(&worker).unwrap();
        let (peer, release) =
            (job.endpoint(1 - rank.index()).unwrap(), rank.directory().join("go"));
        if rank.index() == 0 {
            job.worker()
                .on_active_message(1, move |_| eventually("it may go on", || release.exists()));
            job.worker().recv::<u8>(Match::tag(7).from(&peer), &mut []).unwrap();
            return;
        }
        peer.connected().wait().0.unwrap();
        worker_when(pids[0], |it| it["state"] == "blocked" && it["call"]["name"] == "recv");
        peer.send_active::<u8>(1, &[], &[]).unwrap();
        let worker = worker_when(pids[0], |it| it["state"] == "computing");
        assert_eq!(worker["waits_for"]["items"], json!([]));
        fs::write(release, "").unwrap();
        peer.send::<u8>(7, &[]).unwrap();
    });
}

#[test]
fn a_rank_in_a_collective_names_the_rank_that_is_missing_and_shows_no_raw_tag() {
    Ranks::new(2).job().run(|rank| {
        let (job, pids) = (Job::from_env().unwrap(), pids(rank));
        job.barrier().unwrap();
        for blocks in [true, false] {
            let data = vec![0_u64; 4];
            if rank.index() == 1 {
                let call =
                    format!("allreduce of 4 x u64 with Sum (call {})", 3 - usize::from(blocks));
                let is_waiting = |it: &Value| it["waits_for"]["items"] == json!(["rank 1"]);
                let is_in_call =
                    |it: &Value| it["state"] == "blocked" && it.to_string().contains(&call);
                let worker =
                    worker_when(pids[0], |it| is_in_call(it) && is_waiting(it)).to_string();
                assert!(!worker.contains("tagged") && !worker.contains("accept"), "{worker}");
            }
            match blocks {
                true => job.allreduce_in_place(&mut { data }, ucr::Sum),
                false => job.iallreduce_in_place(data, ucr::Sum).wait().0,
            }
            .unwrap();
        }
    });
}

#[test]
fn a_polling_rank_shows_the_send_that_nobody_receives() {
    Ranks::new(2).job().run(|rank| {
        let (job, pids) = (Job::from_env().unwrap(), pids(rank));
        let peer = job.endpoint(1 - rank.index()).unwrap();
        if rank.index() == 0 {
            let send = peer.isend_sync(1 << 40, "abc");
            while !send.is_done() {
                job.worker().progress_expectantly().unwrap();
            }
            return;
        }
        eventually("the message is there", || job.worker().probe(Match::any()).unwrap().is_some());
        let is_stuck = |it: &Value| it["state"] == "polling" && it["seconds"].as_f64() > Some(0.05);
        let sender = worker_when(pids[0], is_stuck);
        assert_eq!(sender["waits_for"]["items"], json!(["rank 1"]));
        assert_eq!(column(&sender["operations"]["items"], "tag"), [1_u64 << 40]);
        let text = ask(pids[1], "").unwrap();
        assert!(
            text.contains("tag 0x10000000000, from rank 0, 3 bytes; its sender waits"),
            "{text}"
        );
        job.worker().recv_vec::<u8>(Match::any()).unwrap();
    });
}

#[test]
fn a_million_receives_are_counted_and_the_oldest_are_listed() {
    Ranks::new(1).run(|_| {
        let worker = Context::new().unwrap().worker().unwrap();
        let post = |tag| worker.irecv(Match::masked(tag, 0xfffff), Vec::<u8>::new());
        let receives: Vec<_> = (0..1_000_000).map(post).collect();
        // This message passes over the first receives, which moves them to other tables.
        worker.connect(worker.address()).unwrap().send::<u8>(5, &[]).unwrap();
        worker.progress_until(None, || receives[5].is_done()).unwrap();
        let listed = &workers(std::process::id())["items"][0]["receives"];
        assert_eq!(listed["total"], 999_999);
        assert_eq!(column(&listed["items"], "tag"), Vec::from_iter((0..5).chain(6..65)));
        assert_eq!(column(&listed["items"], "mask"), [0xfffff; 64]);
        assert!(ask(std::process::id(), "").unwrap().contains("receive: and 999935 more\n"));
        std::mem::forget(receives);
    });
}

#[test]
fn every_worker_of_every_context_answers_even_without_membarrier() {
    for is_filtered in [false, true] {
        Ranks::new(1).run(|_| {
            is_filtered.then(|| deny(&[libc::SYS_membarrier], Verdict::Kill));
            let _asleep = SharedWorker::spawn(&Context::new().unwrap()).unwrap();
            let context = Context::new().unwrap();
            rustix::thread::set_name(c"a\n\x1b[2J\"").unwrap();
            let [_idle, armed, dropped] = [(); 3].map(|()| context.worker().unwrap());
            while !armed.arm().unwrap() {
                armed.progress().unwrap();
            }
            drop(dropped);
            let all = || workers(std::process::id())["items"].take();
            let states = ["blocked", "computing", "armed"];
            eventually("all have settled", || column(&all(), "state") == states);
            assert_eq!(all()[1]["thread"], "a\n\x1b[2J\"");
            let text = ask(std::process::id(), "").unwrap();
            assert!(text.lines().all(|it| it.starts_with('#') && !it.contains('\x1b')), "{text}");
        });
    }
}

#[test]
fn it_says_why_a_process_cannot_be_asked() {
    assert_refused(i32::MAX as u32, "does not exist");
    assert_refused(std::process::id(), "has no ucr context");
    run(2, "ucr-info -p 0");
    Ranks::new(2).run(|rank| {
        let (_context, pids) = (Context::new().unwrap(), pids(rank));
        if rank.index() == 0 {
            rank.stop(1);
            assert_refused(pids[1], "is stopped");
            rank.resume(1);
            assert_eq!(workers(pids[1])["total"], 0);
        }
        rank.barrier();
    });
    let asker = |scenario| {
        let arguments = format!("ucr-info -p {}", std::process::id());
        expect(1, Process::spawn(scenario, command(&arguments))).stderr
    };
    assert!(asker("no-proc").contains("without /proc"));
}

/// A process that has a worker, and waits for the other rank of its job.
fn joining_process(scenarios: &str) -> Process {
    let line = "UCR_RANK=0 UCR_SIZE=2 UCR_TOKEN=t ucr-bench barrier";
    let mut joining = command(line);
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    joining.env("UCR_ROOT", free.to_string());
    let process = Process::spawn(scenarios, joining);
    let pid = process.pid() as u32;
    eventually("it has a context", || !ask(pid, "").is_err_and(|it| it.contains("no ucr context")));
    process
}

#[test]
fn a_process_in_a_container_answers_unless_it_has_its_own_network() {
    let process = joining_process("container,nodump,seccomp-kill");
    worker_when(process.pid() as u32, |worker| worker["call"]["name"] == "join");
    assert_refused(joining_process("netns").pid() as u32, "another network namespace");
}

#[test]
#[ignore = "needs root, to run as two users"]
fn another_user_learns_nothing() {
    let process = joining_process("other-uid");
    assert_refused(process.pid() as u32, "answers only its own user");
}

#[test]
fn a_forked_child_neither_answers_for_its_parent_nor_silences_it() {
    Ranks::new(1).run(|_| {
        let mut worker = Some(Context::new().unwrap().worker().unwrap());
        // SAFETY: the other threads wait, and hold no lock.
        let (child, mut status) = (unsafe { libc::fork() }, -1);
        if child == 0 {
            let count = || Some(ucr::inspect::process(std::process::id()).ok()?.workers.total);
            let (inherited, own) = (count(), Context::new().unwrap());
            let _workers = [(); 2].map(|()| own.worker().unwrap());
            drop(worker.take());
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(((inherited, count()) != (None, Some(2))).into()) };
        }
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert_eq!(workers(std::process::id())["total"], 1);
    });
}

#[test]
fn callers_that_leave_or_never_read_harm_nothing_and_the_last_context_takes_the_socket_along() {
    Ranks::new(1).run(|_| {
        // SAFETY: no handler is installed. A write to a caller that has left could now kill.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (worker, socket) = (Context::new().unwrap().worker().unwrap(), own_socket());
        (0..20).for_each(|_| drop(UnixStream::connect_addr(&socket).unwrap()));
        let _silent = UnixStream::connect_addr(&socket).unwrap();
        assert_eq!(workers(std::process::id())["total"], 1);
        drop(worker);
        assert!(UnixStream::connect_addr(&socket).is_err());
    });
}

#[test]
fn an_answer_that_is_garbled_or_of_another_version_is_an_error() {
    Ranks::new(1).run(|_| {
        let name = format!("ucr-info-{:06x}", std::process::id());
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap());
        let huge = [&b"ucr-info 1\n"[..], &[0xff; 16]].concat();
        let (named, has_name) = std::io::pipe().unwrap();
        let impostor = move || {
            drop(has_name);
            let (listener, answers) = (listener.unwrap(), [&huge[..], b"ucr-info 0\n", b""]);
            answers.iter().for_each(|it| listener.accept().unwrap().0.write_all(it).unwrap());
            loop {
                thread::park();
            }
        };
        thread::Builder::new().name(name).spawn::<_, ()>(impostor).unwrap();
        assert_eq!((&named).read(&mut [0]).unwrap(), 0);
        for words in ["garbled", "another version", "without an answer"] {
            assert_refused(std::process::id(), words);
        }
    });
}

#[test]
fn a_process_that_declines_has_no_thread_for_it() {
    Ranks::new(1).env("UCR_INSPECT", "n").run(|_| {
        let threads = ucr_testkit::usage::status("Threads");
        let _worker = Context::new().unwrap().worker().unwrap();
        assert_eq!(ucr_testkit::usage::status("Threads"), threads);
        assert_refused(std::process::id(), "UCR_INSPECT=n");
    });
}

#[test]
fn a_context_that_cannot_start_the_thread_still_works() {
    Ranks::new(1).run(|_| {
        deny(&[libc::SYS_clone, libc::SYS_clone3], Verdict::Errno(libc::EAGAIN));
        let worker = Context::new().unwrap().worker().unwrap();
        worker.connect(worker.address()).unwrap().send(1, b"alone").unwrap();
        assert_eq!(worker.recv_vec::<u8>(Match::any()).unwrap().1, b"alone");
        let error = ucr::inspect::process(std::process::id()).unwrap_err();
        assert!(error.to_string().contains("lacked a thread"), "{error}");
    });
}
