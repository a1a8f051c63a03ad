//! Joining while the job is suspended or beset by strangers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use ucr::{Context, Job};
use ucr_testkit::{Rank, Ranks, eventually, usage};

const JOIN_TIMEOUT: &str = "3s";
const LONGER_THAN_THAT: Duration = Duration::from_millis(3200);

fn call_root() -> TcpStream {
    let mut caller = None;
    eventually("rank 0 listens", || {
        caller = TcpStream::connect(env::var("UCR_ROOT").unwrap()).ok();
        caller.is_some()
    });
    caller.unwrap()
}

/// Joins through a launcher that agrees to everything, and whose barrier rank 2 ends.
fn join_by_pmi(rank: &Rank) {
    let (client, server) = UnixStream::pair().unwrap();
    // SAFETY: nothing owns descriptor 40.
    unsafe { libc::dup2(client.as_raw_fd(), 40) };
    let joiner = thread::spawn(|| Job::from_env().map(drop));
    let mut card = String::new();
    for request in BufReader::new(&server).lines().map(Result::unwrap) {
        if request == "cmd=barrier_in" {
            rank.barrier();
            rank.hear(2);
            writeln!(&server, "cmd=barrier_out").unwrap();
            continue;
        }
        card.extend(request.split_once(" value=").map(|it| it.1));
        writeln!(&server, "cmd=reply rc=0 kvsname=job value={card}").unwrap();
        if request == "cmd=finalize" {
            break;
        }
    }
    joiner.join().unwrap().unwrap();
}

#[test]
fn a_suspension_does_not_count_towards_the_join_timeout() {
    // Ranks 0 to 2 are a job, of which the last is late. Rank 3 is a job of its own under PMI.
    let mut ranks = Ranks::new(4).job().env("UCR_SIZE", "3").env("UCR_JOIN_TIMEOUT", JOIN_TIMEOUT);
    for variable in "UCR_ROOT= UCR_RANK= UCR_SIZE= PMI_RANK=0 PMI_SIZE=1 PMI_FD=40".split(' ') {
        let (name, value) = variable.split_once('=').unwrap();
        ranks = ranks.env_of(3, name, value);
    }
    ranks.run(|rank| {
        if rank.index() == 3 {
            return join_by_pmi(rank);
        }
        let worker = Context::new().unwrap().worker().unwrap();
        rank.barrier();
        if rank.index() == 2 {
            drop(call_root());
            [0, 1, 3].into_iter().for_each(|other| rank.stop(other));
            thread::sleep(LONGER_THAN_THAT);
            [0, 1, 3].into_iter().for_each(|other| rank.resume(other));
            rank.tell(3, &[]);
        }
        Job::join(&worker).unwrap();
    });
}

#[test]
fn silent_strangers_keep_no_rank_out_and_leave_rank_zero_its_descriptors() {
    const LIMIT: usize = 256;
    Ranks::new(2).job().confine(0, &format!("low-nofile={LIMIT}")).run(|rank| {
        if rank.index() == 1 {
            let strangers: Vec<_> = (0..LIMIT + 44).map(|_| call_root()).collect();
            // Once the last has its greeting, rank 0 has had to do with them all.
            strangers.last().unwrap().read_exact(&mut [0]).unwrap();
            rank.tell(0, &[]);
            rank.hear(0);
            return drop(Job::from_env().unwrap());
        }
        let (joined, outcome) = mpsc::channel();
        thread::spawn(move || joined.send(Job::from_env().map(drop)));
        rank.hear(1);
        assert!(usage::descriptors() < LIMIT / 4);
        rank.tell(1, &[]);
        outcome.recv().unwrap().unwrap();
    });
}
