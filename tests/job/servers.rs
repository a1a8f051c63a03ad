//! Launchers' servers that stop answering, or that belong to another launch.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use ucr::{ErrorKind, Job};
use ucr_testkit::{Rank, Ranks};

use crate::launches::{pair_with, step};
use crate::remedies::unset_as_told;
use crate::{assert_says, count_ranks};

/// Plays `mpiexec -pmi-port -n 1`, which never answers the request `unanswered`.
fn serve_pmi(unanswered: &'static str) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // SAFETY: the only other thread is the harness's, which waits for this one.
    unsafe { env::set_var("PMI_PORT", listener.local_addr().unwrap().to_string()) };
    thread::spawn(move || {
        let (socket, mut card) = (listener.accept().unwrap().0, String::new());
        for request in BufReader::new(&socket).lines().map_while(Result::ok) {
            let field = |key| request.split(' ').find_map(|word| word.strip_prefix(key));
            card.extend(field("value="));
            let reply = match field("cmd=").unwrap() {
                command if command == unanswered => continue,
                "initack" => "initack\ncmd=set size=1\ncmd=set rank=0\ncmd=set debug=0".to_owned(),
                "barrier_in" => "barrier_out".to_owned(),
                _ => format!("result rc=0 kvsname=one value={card}"),
            };
            (&socket).write_all(format!("cmd={reply}\n").as_bytes()).unwrap();
        }
    });
}

/// Has the ranks load a `libpmix` that never returns from the call `unanswered`.
fn offer_pmix(rank: &Rank, unanswered: &str) {
    if rank.index() == 0 {
        fs::write(rank.directory().join("libpmix.c"), include_str!("libpmix.c")).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args("-shared -fPIC -o libpmix.so.2 libpmix.c".split(' '));
        assert!(compiler.current_dir(rank.directory()).status().unwrap().success());
    }
    rank.barrier();
    // SAFETY: the only other thread is the harness's, which waits for this one.
    unsafe {
        env::set_var("OMPI_LIBDIR_LOC", rank.directory());
        env::set_var("UNANSWERED", unanswered);
    }
}

/// One process for each request. None has the time to wait for a minute.
fn impatient(requests: &[&str]) -> Ranks {
    Ranks::new(requests.len()).env("UCR_JOIN_TIMEOUT", "1s").deadline(Duration::from_secs(45))
}

#[test]
fn a_mute_pmi_server_is_given_up_at_the_timeout() {
    let requests = ["initack", "init", "put", "get", "finalize"];
    impatient(&requests).env("PMI_ID", "0").run(|rank| {
        let unanswered = requests[rank.index()];
        serve_pmi(unanswered);
        if unanswered == "finalize" {
            return assert_eq!(Job::from_env().unwrap().size(), 1);
        }
        let error = Job::from_env().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_says(&error, "PMI server does not answer");
        assert_says(&Job::from_env().unwrap_err(), "already tried to join");
    });
}

#[test]
#[ignore = "needs gcc"]
fn a_mute_pmix_server_is_given_up_at_the_timeout() {
    let calls = ["init", "pmix.job.size", "put", "commit", "ucr.card", "finalize"];
    impatient(&calls).env("PMIX_RANK", "0").env("PMIX_NAMESPACE", "one").run(|rank| {
        offer_pmix(rank, calls[rank.index()]);
        let error = Job::from_env().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_says(&error, "PMIx server does not answer");
    });
}

/// A step's two tasks have inherited the variables `outer` of a launch of one.
fn stays_one_job(outer: &str, test: u32, serve: fn(&Rank)) {
    pair_with(Ranks::new(2), &format!("{outer} {}", step(test))).run(|rank| {
        serve(rank);
        let error = Job::from_env().unwrap_err();
        assert_says(&error, "offers a job of one, but srun");
        unset_as_told(&error, 0);
        assert_eq!(count_ranks(&Job::from_env().unwrap()), 2);
    });
}

#[test]
fn an_outer_pmi_port_does_not_split_the_job() {
    stays_one_job("PMI_ID=0", 14, |_| serve_pmi(""));
}

#[test]
#[ignore = "needs gcc"]
fn an_outer_pmix_server_does_not_split_the_job() {
    stays_one_job("PMIX_RANK=0 PMIX_NAMESPACE=one", 15, |rank| offer_pmix(rank, ""));
}

#[test]
fn an_outer_application_of_pals_does_not_split_the_job() {
    let variables = "PALS_RANKID=0 PALS_APINFO=apinfo HOROVOD_RANK=@ HOROVOD_SIZE=2";
    pair_with(Ranks::new(2), variables).run(|rank| {
        // The header places one rank's entry at byte 112, and one node's at byte 128.
        let tables = [16, 112, 1, 68, 128, 1_u64].map(u64::to_le_bytes).concat();
        if rank.index() == 0 {
            let file = [&[0; 64][..], &tables, &[0; 20], b"node", &[0; 60]].concat();
            fs::write(rank.directory().join("apinfo"), file).unwrap();
        }
        rank.barrier();
        env::set_current_dir(rank.directory()).unwrap();
        assert_says(&Job::from_env().unwrap_err(), "offers a job of one, but Horovod");
    });
}
