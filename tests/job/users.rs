//! Who gets into a job that has no `UCR_TOKEN`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use ucr::Job;
use ucr_testkit::{Rank, Ranks, Verdict, deny_when};

use crate::{assert_says, count_ranks};

const SECRET: &str = ".ucr-secret";

fn without_token(size: usize) -> Ranks {
    Ranks::new(size).job().env("UCR_TOKEN", "").env("HOME", "").env("UCR_TLS", "tcp")
}

/// For meetings that the host can only time out of.
fn impatient(ranks: Ranks) -> Ranks {
    ranks.env_of(0, "UCR_JOIN_TIMEOUT", "3s")
}

fn move_into(rank: &Rank, name: &str) -> PathBuf {
    let home = rank.directory().join(name);
    fs::create_dir_all(&home).unwrap();
    // SAFETY: the only other thread is the harness's, which waits for this one.
    unsafe { std::env::set_var("HOME", &home) };
    home
}

/// Puts the others' unix sockets out of reach, whose addresses are longer than any of IP's.
fn leave_the_host() {
    let longer_than_ip = size_of::<libc::sockaddr_in6>() as u32 + 1;
    deny_when(libc::SYS_connect, 2, longer_than_ip, Verdict::Errno(libc::ECONNREFUSED));
}

#[test]
fn one_users_ranks_on_one_host_need_no_home_and_write_to_none() {
    for scenario in ["none", "container", "low-nofile"] {
        without_token(12).confine(0, scenario).env_of(1, "HOME", "/nonexistent").run(|rank| {
            let home = (rank.index() % 2 == 0).then(|| move_into(rank, &rank.index().to_string()));
            assert_eq!(Job::from_env().unwrap().size(), 12);
            assert!(home.is_none_or(|home| fs::read_dir(home).unwrap().count() == 0));
        });
    }
}

#[test]
fn ranks_on_other_hosts_race_to_make_one_private_secret_in_a_shared_home() {
    without_token(12).run(|rank| {
        let home = move_into(rank, "shared");
        if rank.index() % 4 != 0 {
            leave_the_host();
        }
        rank.barrier();
        assert_eq!(count_ranks(&Job::from_env().unwrap()), 12);
        let files = Vec::from_iter(fs::read_dir(&home).unwrap().map(|it| it.unwrap().file_name()));
        assert_eq!(files, [SECRET]);
        assert_eq!(fs::metadata(home.join(SECRET)).unwrap().mode() & 0o777, 0o600);
    });
}

#[test]
fn ranks_that_share_no_secret_are_told_to_set_a_token() {
    for homes in [[Some("one"), Some("other")], [None, None], [Some("one"), None]] {
        impatient(without_token(2)).run(|rank| {
            homes[rank.index()].map(|name| move_into(rank, name));
            leave_the_host();
            rank.barrier();
            assert_says(&Job::from_env().unwrap_err(), "UCR_TOKEN");
        });
    }
}

#[test]
fn a_token_on_one_side_only_is_refused_even_on_one_host() {
    for holder in [0, 1] {
        impatient(without_token(2)).env_of(holder, "UCR_TOKEN", "sesame").run(|rank| {
            rank.barrier();
            assert_says(&Job::from_env().unwrap_err(), "UCR_TOKEN");
        });
    }
}

#[test]
fn a_secret_that_others_could_know_or_choose_is_not_used() {
    fn write(path: &Path, len: usize, mode: u32) {
        fs::write(path, "a".repeat(len)).unwrap();
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
    type Spoil = fn(&Path);
    let cases: [(&str, Spoil); 6] = [
        ("open to other users", |path| write(path, 64, 0o640)),
        ("damaged", |path| write(path, 0, 0o600)),
        ("damaged", |path| write(path, 32, 0o600)),
        ("symbolic link", |path| {
            write(&path.with_file_name("target"), 64, 0o600);
            symlink("target", path).unwrap();
        }),
        ("not a regular file", |path| mknodat(CWD, path, FileType::Fifo, Mode::RUSR, 0).unwrap()),
        ("Permission denied", |path| {
            fs::set_permissions(path.parent().unwrap(), Permissions::from_mode(0o500)).unwrap();
        }),
    ];
    for (fault, spoil) in cases {
        impatient(without_token(2)).run(|rank| {
            let home = move_into(rank, "shared");
            if rank.index() == 0 {
                spoil(&home.join(SECRET));
            }
            leave_the_host();
            rank.barrier();
            let error = Job::from_env().unwrap_err();
            assert_says(&error, fault);
            assert_says(&error, "UCR_TOKEN");
        });
    }
}

#[test]
fn deleting_a_refused_secret_gets_a_new_one_while_the_others_wait() {
    without_token(2).run(|rank| {
        let path = move_into(rank, "shared").join(SECRET);
        leave_the_host();
        if rank.index() == 1 {
            fs::write(&path, "damaged").unwrap();
            assert_says(&Job::from_env().unwrap_err(), "delete it to get a new one");
            fs::remove_file(&path).unwrap();
        }
        assert_eq!(count_ranks(&Job::from_env().unwrap()), 2);
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_is_neither_guest_nor_host_even_with_the_same_home() {
    for stranger in [0, 1] {
        impatient(without_token(2)).confine(stranger, "other-uid").run(|rank| {
            move_into(rank, "");
            rank.barrier();
            assert_says(&Job::from_env().unwrap_err(), "UCR_TOKEN");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_shared_home_serves_across_real_networks() {
    without_token(4).hosts(&[0, 1, 0, 1]).run(|rank| {
        move_into(rank, "shared");
        assert_eq!(count_ranks(&Job::from_env().unwrap()), 4);
    });
}
