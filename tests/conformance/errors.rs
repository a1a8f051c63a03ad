//! What a program can read from an error.

use std::error::Error as _;
use std::io;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};
use ucr::{Access, Context, Error, ErrorKind, Job, Lane, Match, SharedWorker};
use ucr_testkit::Ranks;

use crate::lanes::ranks;
use crate::support::{LARGE, Pair};

between_processes!(an_error_names_its_peer_and_that_peers_rank);

/// Checks the errno, and that the system's error is among the sources.
#[track_caller]
fn assert_errno(error: &Error, errno: i32) {
    assert_eq!(error.raw_os_error(), Some(errno), "{error}");
    let mut sources = std::iter::successors(error.source(), |&it| it.source());
    let system = sources.find_map(|it| it.downcast_ref::<io::Error>());
    assert_eq!(system.and_then(io::Error::raw_os_error), Some(errno), "{error}");
}

/// A port of this test's own, at which nothing listens.
fn closed_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

fn an_error_names_its_peer_and_that_peers_rank(lane: Lane) {
    ranks(lane, 3).job().run(|rank| {
        let job = Job::from_env().unwrap();
        let (worker, victim) = (job.worker(), job.endpoint(2).unwrap());
        victim.connected().wait().0.unwrap();
        let receive = worker.irecv(Match::tag(1).from(&victim), vec![0_u8; 8]);
        let unseen = victim.isend_sync(2, vec![0_u8; 8]);
        rank.barrier_while(|| _ = worker.progress());
        if job.rank() == 2 {
            rank.kill(2);
        }
        let lost = receive.wait().0.unwrap_err();
        drop(unseen);
        for error in [lost, victim.send(3, &[0_u8]).unwrap_err(), victim.flush().unwrap_err()] {
            let details = (error.kind(), error.peer(), error.rank());
            assert_eq!(details, (ErrorKind::PeerLost, Some(victim.id()), Some(2)), "{error}");
        }
    });
}

#[test]
fn a_connection_that_is_older_than_its_job_learns_its_rank() {
    ranks(Lane::Mm, 2).job().run(|rank| {
        let pair = Pair::join(rank);
        let stale = pair.worker.window(8, Access::READ).unwrap().key();
        let refusal = || pair.peer.open(&stale).unwrap_err();
        assert_eq!((refusal().peer(), refusal().rank()), (Some(pair.peer.id()), None));
        pair.sync();
        let _job = Job::join(&pair.worker).unwrap();
        assert_eq!(refusal().rank(), Some(1 - rank.index()));
        pair.sync();
    });
}

#[test]
fn a_wrong_exchange_names_the_rank_and_so_does_a_ranks_own_endpoint() {
    ranks(Lane::Mm, 1).job().run(|_| {
        let job = Job::from_env().unwrap();
        let echo = |mine: &[u8], all: &mut [u8]| {
            all.chunks_mut(mine.len()).for_each(|place| place.copy_from_slice(mine));
            Ok::<_, ucr::Error>(())
        };
        let error = Job::with_exchange(job.worker(), 0, 2, echo).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Job, Some(1)), "{error}");

        let stale = job.worker().window(8, Access::READ).unwrap().key();
        assert_eq!(job.endpoint(0).unwrap().open(&stale).unwrap_err().rank(), Some(0));
    });
}

#[test]
fn both_sides_of_a_failed_meeting_learn_which_rank_differs() {
    Ranks::new(2).job().env_of(1, "UCR_SIZE", "3").run(|_| {
        let error = Job::from_env().unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Job, Some(1)), "{error}");
    });
}

#[test]
fn a_rank_that_waits_in_vain_learns_who_is_missing_or_the_errno() {
    let alone = |rank| Ranks::new(1).job().env("UCR_RANK", rank).env("UCR_SIZE", "2");
    let (_socket, address) = closed_port();
    let ranks = alone("1").env("UCR_ROOT", &address.to_string()).env("UCR_JOIN_TIMEOUT", "500ms");
    ranks.run(|_| assert_errno(&Job::from_env().unwrap_err(), libc::ECONNREFUSED));
    alone("0").env("UCR_JOIN_TIMEOUT", "10ms").run(|_| {
        let error = Job::from_env().unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(1)), "{error}");
    });
}

#[test]
fn a_port_in_use_keeps_its_errno_through_a_progress_thread_and_an_io_error() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let worker = SharedWorker::spawn(&Context::new().unwrap()).unwrap();
    let error = worker.listen(taken.local_addr().unwrap()).wait().unwrap_err();
    assert_errno(&error, libc::EADDRINUSE);
    let error = io::Error::from(error);
    assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
    assert_errno(&error.downcast().unwrap(), libc::EADDRINUSE);
}

#[test]
fn a_refused_dial_keeps_its_errno_in_every_operation() {
    let (_socket, address) = closed_port();
    let server = Context::new().unwrap().worker().unwrap().dial(address).unwrap();
    for error in
        [server.send(1, &[0_u8; 8]).and_then(|()| server.flush()), server.connected().wait().0]
    {
        let error = error.unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Unreachable, Some(server.id())));
        assert_errno(&error, libc::ECONNREFUSED);
    }
}

#[test]
fn a_reset_connection_keeps_its_errno() {
    ranks(Lane::Tcp, 2).run(|rank| {
        let pair = Pair::join(rank);
        rank.barrier();
        if pair.receives() {
            rank.park();
        }
        // A process that ends with unread bytes in a socket resets it.
        let send = pair.peer.isend(1, vec![0_u8; LARGE]);
        pair.progress();
        rank.kill(1);
        assert_errno(&send.wait().0.unwrap_err(), libc::ECONNRESET);
    });
}

#[test]
fn a_failed_allocation_keeps_its_errno() {
    let worker = Context::new().unwrap().worker().unwrap();
    assert_errno(&worker.window(usize::MAX, Access::READ).unwrap_err(), libc::ENOMEM);
    let error = worker.context().alloc(1 << 60).unwrap_err();
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::OutOfMemory);
}
