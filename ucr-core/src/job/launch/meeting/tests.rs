//! Threads stand in for ranks, on real loopback sockets.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::cipher::Cipher;
use super::*;
use crate::error::ErrorKind;
use crate::job::card::{Card, Machine};

const LONG: Duration = Duration::from_secs(60);
const SECRET: &[u8] = b"a worker's secret";

type Outcome = JoinHandle<Result<Vec<u8>>>;

#[derive(Clone, Copy)]
struct Rank {
    membership: Membership,
    serial: u32,
    token: &'static str,
    timeout: Duration,
}

fn rank(rank: usize, size: usize) -> Rank {
    Rank { membership: Membership { rank, size }, serial: 0, token: "sesame", timeout: LONG }
}

impl Rank {
    fn card(self) -> CardBytes {
        let (Self { membership, serial, .. }, machine) = (self, Machine::new(None, None));
        Card { membership, serial, machine, address: SECRET }.encode().unwrap()
    }

    fn start_at(self, place: Place) -> Outcome {
        thread::spawn(move || {
            let deadline = Deadline::after(self.timeout);
            let (place, token, card) = (&place, Some(self.token), &self.card());
            let (membership, notice) = (self.membership, Notice::new(self.membership.rank, ""));
            gather(&Participant { place, token, membership, card, deadline, notice })
        })
    }

    fn start(self, root: &str) -> Outcome {
        self.start_at(Place::given(root, self.membership.rank == 0).unwrap())
    }
}

fn occupied_root() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let root = listener.local_addr().unwrap().to_string();
    (listener, root)
}

fn free_root() -> String {
    occupied_root().1
}

fn connect(root: &str) -> TcpStream {
    let deadline = Instant::now() + LONG;
    loop {
        match TcpStream::connect(root) {
            Ok(stream) => return stream,
            Err(error) => assert!(Instant::now() < deadline, "{error}"),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

fn all_succeed(outcomes: impl IntoIterator<Item = Outcome>, size: usize) {
    let table: Vec<_> = (0..size).flat_map(|index| rank(index, size).card()).collect();
    for outcome in Vec::from_iter(outcomes) {
        assert!(outcome.join().unwrap().unwrap() == table);
    }
}

fn all_fail(outcomes: impl IntoIterator<Item = Outcome>, kind: ErrorKind, text: &str) {
    for outcome in outcomes {
        let error = outcome.join().unwrap().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    }
}

#[test]
fn ranks_meet_when_the_server_comes_last() {
    let root = free_root();
    all_succeed((0..9).rev().map(|index| rank(index, 9).start(&root)), 9);
}

#[test]
fn junk_silence_and_a_wrong_token_learn_nothing_and_stop_nobody() {
    let root = free_root();
    let early = [rank(0, 3).start(&root), rank(1, 3).start(&root)];
    let mut silent = connect(&root);
    let mut junk = connect(&root);
    junk.write_all(&[7; HELLO_LEN]).unwrap();
    connect(&root).write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    all_fail([Rank { token: "barley", ..rank(2, 3) }.start(&root)], ErrorKind::Job, "wrong token");
    all_succeed(early.into_iter().chain([rank(2, 3).start(&root)]), 3);
    for (stream, len) in [(&mut silent, GREETING_LEN), (&mut junk, GREETING_LEN + 4)] {
        assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), len);
    }
}

#[test]
fn a_server_without_the_token_sees_no_secret_and_is_not_believed() {
    let (impostor, root) = occupied_root();
    let client = rank(1, 2).start(&root);
    let (mut stream, _) = impostor.accept().unwrap();
    stream.write_all(&[&MAGIC[..], &[VERSION], &[0; 24]].concat()).unwrap();
    let mut hello = [0; HELLO_LEN];
    stream.read_exact(&mut hello).unwrap();
    for secret in [SECRET, b"sesame"] {
        assert!(!hello.windows(secret.len()).any(|window| window == secret));
    }
    let forged = Cipher::pair("barley", 0, &[0; 16]).1.encrypt(&[CARDS; 1 + 2 * CARD_LEN]);
    let words = [REGISTERED, forged.len() as u32].map(u32::to_le_bytes);
    stream.write_all(&[words.as_flattened(), &forged].concat()).unwrap();
    drop((impostor, stream));
    // The client connects again, and cannot tell this server from that of a restarted job.
    let server = Rank { timeout: Duration::from_secs(2), ..rank(0, 2) }.start(&root);
    all_fail([client], ErrorKind::Job, "start all ranks again");
    all_fail([server], ErrorKind::TimedOut, "rank 1 did not");
}

#[test]
fn a_message_decrypts_only_unaltered_for_its_own_token_meeting_and_direction() {
    let (hello, answer) = Cipher::pair("sesame", 1, &[2; 16]);
    let encrypted = hello.encrypt(SECRET);
    assert_eq!(encrypted.len(), cipher::OVERHEAD + SECRET.len());
    assert_eq!(hello.decrypt(&encrypted).as_deref(), Some(SECRET));
    let others = [("barley", 1, 2), ("sesame", 0, 2), ("sesame", 1, 3)]
        .map(|(token, name, salt)| Cipher::pair(token, name, &[salt; 16]).0);
    for other in others.iter().chain([&answer]) {
        assert_eq!(other.decrypt(&encrypted), None);
    }
    for index in 0..encrypted.len() {
        let mut altered = encrypted.clone();
        altered[index] ^= 1;
        assert_eq!(hello.decrypt(&altered), None);
        assert_eq!(hello.decrypt(&encrypted[..index]), None);
    }
}

#[test]
fn two_hellos_of_one_meeting_share_no_key_stream() {
    let hello = Cipher::pair("sesame", 1, &[2; 16]).0;
    let [one, other] = [0, 1].map(|last| hello.encrypt(&[&[0; 64][..], &[last]].concat()));
    assert!(one.chunks(8).zip(other.chunks(8)).take(12).all(|(one, other)| one != other));
}

#[test]
fn a_server_of_another_version_is_an_error_that_names_both() {
    let (older, root) = occupied_root();
    let client = rank(1, 2).start(&root);
    let (mut stream, _) = older.accept().unwrap();
    stream.write_all(&[&b"ucr-job\x02"[..], &[0; 24]].concat()).unwrap();
    let text = format!("version 2 of the protocol, and this one by version {VERSION}");
    all_fail([client], ErrorKind::Job, &text);
}

#[test]
fn the_first_rank_to_time_out_has_the_missing_ones_named_to_all() {
    let root = free_root();
    let hasty = Rank { timeout: Duration::from_secs(2), ..rank(2, 4) };
    all_fail([rank(0, 4).start(&root), hasty.start(&root)], ErrorKind::TimedOut, "ranks 1, 3 did");
}

#[test]
fn a_missing_server_is_named() {
    let hasty = Rank { timeout: Duration::from_millis(50), ..rank(1, 2) };
    all_fail([hasty.start(&free_root())], ErrorKind::TimedOut, "rank 0 did not");
}

#[test]
fn a_duplicate_rank_fails_everyone() {
    for twice in [0, 1] {
        let root = free_root();
        let server = rank(0, 3).start(&root);
        drop(connect(&root));
        let others = [rank(1, 3), Rank { serial: 1, ..rank(twice, 3) }].map(|it| it.start(&root));
        let text = format!("two processes joined as rank {twice}");
        all_fail(others.into_iter().chain([server]), ErrorKind::Job, &text);
    }
}

#[test]
fn sizes_that_disagree_fail_everyone() {
    let root = free_root();
    let ranks = [rank(0, 2), rank(5, 6)].map(|it| it.start(&root));
    all_fail(ranks, ErrorKind::Job, "rank 0 was given size 2, and rank 5 size 6");
}

#[test]
fn a_port_in_other_use_is_named() {
    let (_squatter, root) = occupied_root();
    all_fail([rank(0, 2).start(&root)], ErrorKind::Job, "Address already in use");
}

#[test]
fn two_jobs_that_derive_the_same_ports_stay_apart() {
    let listeners = [occupied_root().0, occupied_root().0];
    let ports = listeners.map(|listener| listener.local_addr().unwrap().port()).to_vec();
    let start = |name, index, size| {
        let mut place = Place::derived(name, None, index == 0);
        place.ports = ports.clone();
        rank(index, size).start_at(place)
    };
    let first = start("first", 0, 2);
    drop(connect(&format!("127.0.0.1:{}", ports[0])));
    all_succeed((0..3).map(|index| start("second", index, 3)), 3);
    all_succeed([first, start("first", 1, 2)], 2);
}
