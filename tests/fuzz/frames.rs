//! A connected peer sends any frames to a worker with operations of every kind pending. The worker
//! must not panic or touch other memory, and everything pending must end once the peer is gone.

use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use ucr_core::{Access, Atomic, Config, Context, Match, Worker, internal};
use ucr_transports::frame::Header;

const LARGE: usize = 70_000;

/// Mostly values that mean something: ids of operations, and lengths near the real ones.
fn word(input: &mut Unstructured) -> Result<u64> {
    let byte: u8 = input.arbitrary()?;
    let low = u64::from(byte & 15);
    Ok(match byte >> 4 {
        generation @ 0..8 => u64::from(generation) << 32 | low,
        8 | 9 => LARGE as u64 + low - 8,
        10 => u64::MAX - low,
        11..15 => input.arbitrary::<u16>()?.into(),
        _ => input.arbitrary()?,
    })
}

/// Any byte, but mostly one from -1 to `most`, where the kinds of frame and their flags are numbered.
fn small(input: &mut Unstructured, most: i8) -> Result<u8> {
    if input.ratio(1, 8)? { input.arbitrary() } else { Ok(input.int_in_range(-1..=most)? as u8) }
}

fn frame(input: &mut Unstructured, key: &[u8]) -> Result<(Header, Vec<u8>)> {
    let header = Header { kind: small(input, 40)?, flags: small(input, 3)?, word: word(input)? };
    let mut payload = if input.arbitrary()? { key.to_vec() } else { Vec::new() };
    for _ in 0..input.int_in_range(0..=7)? {
        payload.extend(word(input)?.to_le_bytes());
    }
    if input.ratio(1, 4)? {
        payload.resize(payload.len() + input.int_in_range(0..=34_000)?, 0x55);
    }
    Ok((header, payload))
}

fn drive(workers: &[&Worker], mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(10), "an operation hangs");
        workers.iter().for_each(|worker| _ = worker.progress().unwrap());
    }
}

/// Without cma: both workers are in this process, so a wild address would be the fuzzer's own.
fn context(lane: &str) -> Context {
    let settings = [("TLS", lane), ("NET_DEVICES", "lo"), ("CLOSE_TIMEOUT", "1ms")];
    let set = |config: Config, (name, value)| config.set(name, value).unwrap();
    Context::with_config(settings.into_iter().fold(Config::default(), set)).unwrap()
}

thread_local!(static CONTEXTS: [Context; 2] = ["mm", "tcp"].map(context));

pub fn run(data: &[u8]) {
    let mut input = Unstructured::new(data);
    let lane = usize::from(input.ratio(1, 8).unwrap_or(false));
    let [victim, rogue] =
        CONTEXTS.with(|contexts| [(); 2].map(|()| contexts[lane].worker().unwrap()));
    let (to_rogue, to_victim) =
        (victim.connect(rogue.address()).unwrap(), rogue.connect(victim.address()).unwrap());
    let [window, target] =
        [&victim, &rogue].map(|worker| worker.expose(vec![0_u64; 512], Access::all()).unwrap());
    let opening = to_rogue.iopen(&target.key());
    drive(&[&victim, &rogue], || opening.is_done());
    let remote = opening.wait().0.unwrap();

    let from_rogue = |tag| Match::tag(tag).from(&to_rogue);
    let bytes = |len| vec![1_u8; len];
    let receives =
        [victim.irecv(from_rogue(1), bytes(LARGE)), victim.irecv(from_rogue(2), bytes(9))];
    let others = [
        to_rogue.isend(1, bytes(LARGE)),
        to_rogue.isend_sync(2, bytes(9)),
        remote.iget(0, bytes(100)),
        remote.iput(0, bytes(100)),
    ];
    let (atomic, flush) = (remote.iatomic(0, Atomic::Add(1_u64)), to_rogue.iflush());
    let reopening = to_rogue.iopen(&target.key());
    victim.on_active_message(0, |message| drop(message.irecv(Vec::<u8>::with_capacity(LARGE))));

    // The key's secret follows its magic and version.
    let key = window.key().to_bytes()[5..21].to_vec();
    while let (false, Ok((header, payload))) = (input.is_empty(), frame(&mut input, &key)) {
        internal::send_frame(&to_victim, header, &payload);
        match input.int_in_range(0..=7).unwrap_or(0) {
            0 => {}
            1 => others[0].cancel(),
            2 => drop(victim.claim(Match::any())),
            3 => drop(victim.irecv(Match::any(), bytes(100))),
            _ => _ = victim.progress(),
        }
    }
    victim.progress().unwrap();
    drop((target, to_victim, rogue));
    drive(&[&victim], || {
        let singles = atomic.is_done() && flush.is_done() && reopening.is_done();
        singles && receives.iter().all(|r| r.is_done()) && others.iter().all(|r| r.is_done())
    });
}
