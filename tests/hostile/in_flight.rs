//! The kernel's limit on the descriptors that one user has in flight on unix sockets.
//!
//! Reaching it disturbs every other process of that user, so `.ci/hostile` runs these tests alone.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use ucr::{Cause, Job, Lane, Match};
use ucr_testkit::Ranks;

use crate::common::{cause, using};
use crate::support::{Member, finish};

/// Leaves descriptors in flight until the kernel takes no more, for as long as the sockets exist.
fn use_up() -> (UnixStream, UnixStream) {
    let (sockets, file) = (UnixStream::pair().unwrap(), File::open("/dev/null").unwrap());
    let files = [file.as_fd(); 16];
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        sendmsg(&sockets.0, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT).err()
    };
    assert_eq!(std::iter::repeat_with(send).flatten().next(), Some(Errno::TOOMANYREFS));
    sockets
}

#[test]
#[ignore = "starts 256 ranks, and must run alone"]
fn hundreds_of_ranks_that_dial_at_once_all_get_shared_memory() {
    let ranks = Ranks::new(256).job().confine_all("low-nofile=1024");
    ranks.deadline(5 * ucr_testkit::DEADLINE).run(|_| {
        let job = Job::from_env().unwrap();
        let others = (1..job.size()).map(|distance| (job.rank() + distance) % job.size());
        let peers = Vec::from_iter(others.map(|rank| (rank, job.endpoint(rank).unwrap())));
        finish(Vec::from_iter(peers.iter().map(|(_, peer)| peer.isend(1, vec![job.rank()]))));
        for (rank, peer) in &peers {
            let (_, sender) = job.worker().recv_vec::<usize>(Match::tag(1).from(peer)).unwrap();
            assert_eq!(sender, [*rank]);
            assert_eq!(peer.lanes().message, Some(Lane::Mm), "{}", peer.lanes());
        }
        job.barrier().unwrap();
    });
}

#[test]
#[ignore = "must run alone"]
fn a_shortage_that_lasts_leaves_a_pair_on_tcp_and_is_named() {
    using("mm,tcp", 2).confine_all("low-nofile=128").run(|rank| {
        let member = Member::join(rank);
        let _in_flight = (rank.index() == 0).then(use_up);
        rank.barrier();
        let peer = member.connect(1 - rank.index());
        member.exchange(&peer);
        assert_eq!(peer.lanes().message, Some(Lane::Tcp));
        assert_eq!(cause(&peer, Lane::Mm), Cause::NoSharedMemory);
        assert!(peer.lanes().to_string().contains("ulimit -n"), "{}", peer.lanes());
        member.sync();
    });
}
