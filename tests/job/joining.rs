//! How ranks become a job. The meeting's own tests cover junk, tokens and timeouts.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::thread;
use std::time::Duration;

use ucr::{Config, Context, ErrorKind, Job, Launcher, Match};
use ucr_testkit::{Ranks, SCENARIOS, eventually, usage};

use crate::{assert_says, count_ranks, run_job};

fn meet_under(scenario: &str) {
    run_job(Ranks::new(2).confine_all(scenario), |job, rank| {
        assert_eq!((job.rank(), job.launcher()), (rank.index(), Launcher::Manual));
        assert_eq!((count_ranks(job), job.nodes()), (2, &[0, 0][..]));
    });
}

#[test]
fn ranks_meet_under_every_confinement() {
    // The first needs root, and the others leave the ranks no network in common.
    let apart = ["other-uid", "netns", "no-net"];
    SCENARIOS.iter().filter(|it| !apart.contains(&it.0)).for_each(|it| meet_under(it.0));
}

#[test]
#[ignore = "needs root"]
fn ranks_meet_across_users_and_hosts() {
    meet_under("other-uid");
    for root in ["192.0.2.2:7000", "[2001:db8::2]:7000"] {
        let ranks = Ranks::new(3).hosts(&[1, 0, 1]).env("UCR_ROOT", root);
        run_job(ranks, |job, _| assert_eq!(count_ranks(job), 3));
    }
}

#[test]
fn a_host_with_few_descriptors_gets_past_silent_callers_and_serves_many_ranks() {
    Ranks::new(20).job().confine(0, "low-nofile").run(|rank| {
        let mut silent = Vec::new();
        if rank.index() == 1 {
            eventually("thirty callers are in", || {
                silent.extend(TcpStream::connect(std::env::var("UCR_ROOT").unwrap()));
                silent.len() == 30
            });
        }
        assert_eq!(Job::from_env().unwrap().size(), 20);
        for mut caller in silent {
            // A reset is as good as an end, but nothing may follow the greeting.
            let mut heard = Vec::new();
            _ = caller.read_to_end(&mut heard);
            assert!(heard.len() <= 32);
        }
    });
}

#[test]
fn joining_leaves_no_descriptor_open_and_can_be_repeated() {
    Ranks::new(3).job().run(|_| {
        let worker = Context::new().unwrap().worker().unwrap();
        let before = usage::descriptors();
        let jobs: Vec<_> = (0..5).map(|_| Job::join(&worker).unwrap()).collect();
        assert_eq!(usage::descriptors(), before);
        jobs.iter().for_each(|job| assert_eq!(count_ranks(job), 3));
    });
}

#[test]
fn a_process_without_a_launcher_is_a_job_of_one() {
    Ranks::new(1).run(|_| {
        let job = Job::from_env().unwrap();
        assert_eq!((job.launcher(), count_ranks(&job)), (Launcher::None, 1));
        assert_eq!(job.rank_of(job.endpoint(0).unwrap().id()), Some(0));
        let stranger = job.worker().context().worker().unwrap();
        assert_eq!(job.rank_of(job.worker().connect(stranger.address()).unwrap().id()), None);
    });
}

#[test]
fn abort_without_a_launcher_fails_whatever_the_others_wait_for() {
    const CHILD: &str = "UCR_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        Job::from_env().unwrap().abort(7);
    }
    for lanes in ["sm", "tcp"] {
        Ranks::new(3).job().env("UCR_TLS", lanes).run(|rank| {
            if rank.index() == 1 {
                let mut child = Command::new(std::env::current_exe().unwrap());
                let child = child.args(std::env::args().skip(1)).env(CHILD, "y");
                return assert_eq!(child.status().unwrap().code(), Some(7));
            }
            let job = Job::from_env().unwrap();
            // The first is posted before the abort is heard, and the second after.
            for _ in 0..2 {
                let error = job.worker().recv_vec::<u8>(Match::any()).unwrap_err();
                assert_says(&error, "rank 1");
                assert_says(&error, "aborted the job with code 7");
            }
            job.worker().probe(Match::any()).unwrap_err();
            assert_says(&job.barrier().unwrap_err(), "rank 1");
        });
    }
}

#[test]
fn torchruns_variables_make_a_job() {
    let port = std::process::id().to_string();
    let ranks = Ranks::new(2).env("WORLD_SIZE", "2").env_of(0, "RANK", "0").env_of(1, "RANK", "1");
    ranks.env("HOME", "").env("MASTER_ADDR", "localhost").env("MASTER_PORT", &port).run(|_| {
        assert_eq!(Launcher::detect(&Config::from_env().unwrap()).unwrap(), Launcher::Torchrun);
        assert_eq!(count_ranks(&Job::from_env().unwrap()), 2);
    });
}

#[test]
fn a_pmi_descriptor_that_was_not_inherited_is_left_alone() {
    let ranks = Ranks::new(1).env("PMI_RANK", "0").env("PMI_SIZE", "2").env("PMI_FD", "40");
    ranks.run(|_| {
        let pairs: Vec<_> = (0..30).map(|_| UnixStream::pair().unwrap()).collect();
        assert_says(&Job::from_env().unwrap_err(), "did not inherit");
        let ends = Vec::from_iter(pairs.into_iter().flat_map(<[_; 2]>::from));
        assert!(ends.iter().any(|end| end.as_raw_fd() == 40));
        // No end has been closed, shut down or written to.
        for mut end in &ends {
            end.set_nonblocking(true).unwrap();
            assert_eq!(end.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        }
    });
}

#[test]
fn the_callers_exchange_makes_a_job_and_is_checked() {
    Ranks::new(2).run(|rank| {
        let worker = Context::new().unwrap().worker().unwrap();
        let join = |index, size| {
            Job::with_exchange(&worker, index, size, |mine, all| {
                let gathered = rank.allgather(mine).concat();
                all[..gathered.len()].copy_from_slice(&gathered);
                Ok::<_, Infallible>(())
            })
        };
        assert_says(&join(0, 2).unwrap_err(), "two processes");
        assert_says(&join(rank.index(), 2 + rank.index()).unwrap_err(), "sizes disagree");
        assert_says(&join(rank.index(), 3).unwrap_err(), "nothing for rank 2");
        assert_says(&join(2, 2).unwrap_err(), "rank 2 is outside");
        let error = Job::with_exchange(&worker, 0, 2, |_, _| Err("no MPI")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Job);
        assert_says(&error, "no MPI");
        let job = join(rank.index(), 2).unwrap();
        assert_eq!((job.launcher(), count_ranks(&job)), (Launcher::Custom, 2));
    });
}

#[test]
fn a_pmi_join_times_out_under_a_periodic_signal() {
    extern "C" fn ignore(_: i32) {}
    let ranks = Ranks::new(1).env("PMI_RANK", "0").env("PMI_SIZE", "2").env("PMI_FD", "40");
    ranks.env("UCR_JOIN_TIMEOUT", "1s").run(|_| {
        let (client, server) = UnixStream::pair().unwrap();
        // SAFETY: nothing owns descriptor 40, and the handler does nothing.
        let joiner = unsafe {
            libc::dup2(client.as_raw_fd(), 40);
            libc::signal(libc::SIGALRM, ignore as *const () as libc::sighandler_t);
            libc::pthread_self()
        };
        // A launcher that agrees to everything, and whose barrier never ends.
        thread::spawn(move || {
            let requests = BufReader::new(&server).lines().map(Result::unwrap);
            for request in requests.filter(|request| request != "cmd=barrier_in") {
                let port = if request.contains("ucr-job-0") { "here" } else { "none" };
                writeln!(&server, "cmd=reply rc=0 kvsname=job port={port}").unwrap();
            }
        });
        thread::spawn(move || {
            // SAFETY: the joining thread lives as long as the process.
            while unsafe { libc::pthread_kill(joiner, libc::SIGALRM) } == 0 {
                thread::sleep(Duration::from_millis(10));
            }
        });
        assert_says(&Job::from_env().unwrap_err(), "rank 1 did not");
    });
}
