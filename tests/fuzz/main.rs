//! Runs the body of each fuzz target on seeded inputs. The targets in `fuzz/` include the same files.

mod address;
mod frames;
mod handshake;
mod key;

use std::io::{ErrorKind, Read};
use std::net::TcpListener;
use std::panic::catch_unwind;
use std::time::Instant;

use fastrand::Rng;
use ucr::{Access, Config, Context, Worker};
use ucr_transports::frame::Header;

fn worker() -> Worker {
    let config = Config::default().set("TLS", "tcp").unwrap().set("NET_DEVICES", "lo").unwrap();
    Context::with_config(config).unwrap().worker().unwrap()
}

/// Runs `target` on one input for each seed, and returns the results. A failure shows its input.
fn for_seeds<T>(seeds: u64, input: impl Fn(&mut Rng) -> Vec<u8>, target: fn(&[u8]) -> T) -> Vec<T> {
    let run = |seed| {
        let data = input(&mut Rng::with_seed(seed));
        catch_unwind(|| target(&data)).unwrap_or_else(|_| panic!("seed {seed}: {data:02x?}"))
    };
    (0..seeds).map(run).collect()
}

/// Inputs that are all refused, or all taken, would leave half of a parser untried.
fn assert_mixed(parsed: &[bool]) {
    assert!(parsed.contains(&true) && parsed.contains(&false));
}

/// Half of the bytes are zero, so that lengths and flags are often in range.
fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| if rng.bool() { 0 } else { rng.u8(..) }).collect()
}

/// `sample` with up to three short ranges replaced, each by noise of another length or the same.
fn mutate(rng: &mut Rng, sample: &[u8]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.usize(..=3) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + rng.usize(..8));
        let len = if rng.bool() { end - start } else { rng.usize(..20) };
        bytes.splice(start..end, noise(rng, len));
    }
    bytes
}

/// A mutation of a stored value: of its bytes, of its text, or of the body between its version and
/// its checksum.
fn mutate_stored(rng: &mut Rng, bytes: &[u8], text: &str) -> Vec<u8> {
    let forms = [bytes, text.as_bytes(), &bytes[5..bytes.len() - 4]];
    let form = forms[rng.usize(..forms.len())];
    mutate(rng, form)
}

/// The header with which a worker opens a handshake. Its word holds the protocol's version.
fn first_header() -> Header {
    let (worker, listener) = (worker(), TcpListener::bind("127.0.0.1:0").unwrap());
    let _endpoint = worker.dial(listener.local_addr().unwrap()).unwrap();
    listener.set_nonblocking(true).unwrap();
    let deadline = Instant::now() + ucr_testkit::DEADLINE;
    let (mut socket, mut bytes) = (None, Vec::new());
    loop {
        assert!(Instant::now() < deadline);
        worker.progress().unwrap();
        socket = socket.or_else(|| Some(listener.accept().ok()?.0));
        let Some(socket) = &mut socket else { continue };
        socket.set_nonblocking(true).unwrap();
        assert_eq!(socket.read_to_end(&mut bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        if let Some(&header) = bytes.first_chunk() {
            return Header::decode(header).0;
        }
    }
}

#[test]
fn an_address_that_parses_is_written_back_the_same() {
    let sample = worker().address().clone();
    let (bytes, text) = (sample.to_bytes(), sample.to_string());
    assert_mixed(&for_seeds(20_000, |rng| mutate_stored(rng, &bytes, &text), address::run));
}

#[test]
fn a_key_that_parses_is_written_back_the_same() {
    let sample = worker().expose(vec![0_u64], Access::all()).unwrap().key();
    let (bytes, text) = (sample.to_bytes(), sample.to_string());
    assert_mixed(&for_seeds(20_000, |rng| mutate_stored(rng, &bytes, &text), key::run));
}

#[test]
fn any_stream_is_handshake_messages_or_junk() {
    let first = first_header();
    let stream = |rng: &mut Rng| {
        let mut bytes = vec![rng.u8(..)];
        for _ in 0..4 {
            // The kinds of a handshake are numbered together.
            let header = Header { kind: first.kind.wrapping_add_signed(rng.i8(-12..12)), ..first };
            let len = rng.usize(..160);
            bytes.extend(header.encode(len as u32));
            bytes.extend(noise(rng, len));
        }
        mutate(rng, &bytes)
    };
    assert_mixed(&for_seeds(20_000, stream, handshake::run));
}

#[test]
fn no_frames_of_a_peer_crash_or_hang_a_worker() {
    let input = |rng: &mut Rng| (0..rng.usize(..200)).map(|_| rng.u8(..)).collect();
    for_seeds(1000, input, frames::run);
}
