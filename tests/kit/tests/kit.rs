//! The other suites mean something only if the confinements bite and failures show.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;
use std::{fs, process};

use ucr_testkit::{
    CMA_CALLS, DEADLINE, Process, Rank, Ranks, Verdict, check, deny, pattern, usage,
};

/// Reads a byte of the other rank's memory.
fn read_peer(rank: &Rank) -> io::Result<()> {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let all = rank.allgather(format!("{} {}", process::id(), local.iov_base as usize).as_bytes());
    let (pid, at) = str::from_utf8(&all[1 - rank.index()]).unwrap().split_once(' ').unwrap();
    let remote = libc::iovec { iov_base: at.parse::<usize>().unwrap() as _, iov_len: 1 };
    // SAFETY: `local` describes `byte`.
    let read = unsafe { libc::process_vm_readv(pid.parse().unwrap(), &local, 1, &remote, 1, 0) };
    let result = if read == 1 { Ok(()) } else { Err(io::Error::last_os_error()) };
    rank.barrier();
    result
}

#[test]
fn scenarios_refuse_cma() {
    for (scenario, errno) in [
        ("userns", libc::EPERM),
        ("nodump", libc::EPERM),
        ("seccomp-eperm", libc::EPERM),
        ("seccomp-enosys", libc::ENOSYS),
    ] {
        let ranks = Ranks::new(2).confine_all(scenario);
        ranks.run(|rank| assert_eq!(read_peer(rank).unwrap_err().raw_os_error(), Some(errno)));
    }
    Ranks::new(2).run(|rank| {
        assert_eq!(usage::status("CapEff"), "0000000000000000");
        deny(CMA_CALLS, Verdict::Errno(libc::EIO));
        assert_eq!(read_peer(rank).unwrap_err().raw_os_error(), Some(libc::EIO));
    });
}

#[test]
fn a_container_shares_only_the_test_directory() {
    Ranks::new(2).confine_all("container,uts,no-sys,tiny-shm=4,netns").run(|rank| {
        assert_eq!(process::id(), 2);
        assert_eq!(fs::read_dir("/sys").unwrap().count(), 0);
        assert_eq!(fs::write("/dev/shm/x", [0; 8192]).unwrap_err().kind(), ErrorKind::StorageFull);
        let _same_port = TcpListener::bind("127.0.0.1:7000").unwrap();
        fs::write(rank.directory().join(rank.index().to_string()), "").unwrap();
        rank.barrier();
        assert_eq!(fs::read_dir(rank.directory()).unwrap().count(), 2);
    });
}

#[test]
fn ranks_stop_and_kill_one_another_across_pid_namespaces() {
    Ranks::new(2).confine_all("pidns").run(|rank| {
        if rank.index() == 1 {
            rank.tell(0, &rank.hear(0));
            rank.park();
        }
        rank.stop(1);
        rank.tell(1, b"echo");
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(rank.try_hear(1), None);
        rank.resume(1);
        assert_eq!(rank.hear(1), b"echo");
        rank.kill(1);
    });
}

#[test]
#[should_panic = "a rank failed"]
fn a_rank_that_dies_unasked_fails_the_test() {
    Ranks::new(2).confine(1, "pidns,seccomp-kill").run(|rank| drop(read_peer(rank)));
}

#[test]
#[should_panic = "a rank failed"]
fn wrong_bytes_in_a_later_run_fail_the_test() {
    for seed in [1, 2] {
        Ranks::new(1).run(|_| check(1, &pattern(seed, 3)));
    }
}

#[test]
#[should_panic = "a rank failed"]
fn a_hang_fails_the_test() {
    Ranks::new(1).deadline(Duration::from_millis(100)).run(|rank| rank.park());
}

#[test]
#[ignore = "needs root and iproute2"]
fn hosts_reach_one_another_until_the_link_is_cut() {
    Ranks::new(2).hosts(&[0, 1]).confine_all("other-uid,container").run(|rank| {
        let _listener = TcpListener::bind("0.0.0.0:7000").unwrap();
        let other = format!("192.0.2.{}:7000", 2 - rank.index());
        rank.barrier();
        TcpStream::connect(&other).unwrap();
        rank.barrier();
        rank.shell(rank.index(), "ip link set eth0 down");
        TcpStream::connect(&other).unwrap_err();
    });
}

#[test]
#[ignore = "needs root"]
fn nodump_holds_for_a_user_who_cannot_reach_the_program() {
    let private = tempfile::tempdir().unwrap();
    fs::set_permissions(&private, fs::Permissions::from_mode(0o700)).unwrap();
    let program = private.path().join("cat");
    symlink("/bin/cat", &program).unwrap();
    // A process that is not dumpable loses its own files in /proc to root.
    for (scenario, dumpable) in [("other-uid,userns", true), ("other-uid,userns,nodump", false)] {
        let mut command = process::Command::new(&program);
        command.arg("/proc/self/auxv");
        let finished = Process::spawn(scenario, command).wait(DEADLINE);
        assert_eq!(finished.status.code(), Some(if dumpable { 0 } else { 1 }), "{finished}");
    }
}
