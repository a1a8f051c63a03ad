//! A PMI-1 client: lines of `key=value` fields on a socket that the launcher left open.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd, read, retry_on_intr};
use rustix::net::{SendFlags, send};
use ucr_transports::sys::clock::Stopwatch;

use super::{MEET_INSTEAD, is_transient, termination};
use crate::error::Result;
use crate::job::card::{CARD_LEN, CardBytes, Membership, job_error, missing};
use crate::job::deadline::Deadline;

/// How long the launcher may take over a request that waits for no other rank.
const REPLY_TIME: Duration = Duration::from_secs(60);
/// A rank that has waited this long at the barrier publishes its arrival, so that a timeout can
/// name the missing ranks.
const PUBLISH_AFTER: Duration = Duration::from_secs(5);
/// How long looking up who has arrived may delay the timeout's error.
const LOOKUP_TIME: Duration = Duration::from_secs(5);
/// How long the launcher may take to end the job before this rank exits by itself.
const ABORT_TIME: Duration = Duration::from_secs(2);
const MAX_LINE: usize = 4096;

pub fn gather(
    fd: RawFd,
    membership: Membership,
    card: &CardBytes,
    deadline: Deadline,
) -> Result<Vec<u8>> {
    let broken = |cause: io::Error| {
        job_error(format!(
            "the launcher's PMI channel (PMI_FD={fd}) does not work: {cause}. It serves one \
             program per rank, and sudo and some containers close it; {MEET_INSTEAD}"
        ))
    };
    let mut client = Client::open(fd).map_err(broken)?;
    client.put(membership.rank, card).map_err(broken)?;
    if !client.barrier(membership.rank, deadline).map_err(broken)? {
        return Err(missing(client.absent(membership.size).into_iter(), membership.size, ""));
    }
    let table = client.collect(membership.size).map_err(broken)?;
    termination::keep_pmi(client.stream.into_inner(), membership.rank, membership.size);
    Ok(table)
}

/// Ends the session. The watcher calls this, so it must not allocate or lock.
pub fn finalize(channel: &UnixStream) {
    // Hydra ends the job if it cannot deliver its reply.
    send_last(channel, b"cmd=finalize\n", REPLY_TIME);
}

/// Has the launcher end the job. The watcher calls this, so it must not allocate or lock.
pub fn abort(channel: &UnixStream, code: i32) {
    let mut request = io::Cursor::new([0; 64]);
    // The longest request fits.
    let _ = writeln!(request, "cmd=abort exitcode={code}");
    // Hydra reports the code only if the request arrives before the channel closes.
    send_last(channel, &request.get_ref()[..request.position() as usize], ABORT_TIME);
}

/// Sends a request whose outcome changes nothing, and waits for a reply or the channel's end.
fn send_last(channel: &UnixStream, request: &[u8], limit: Duration) {
    if retry_on_intr(|| send(channel, request, SendFlags::NOSIGNAL)).is_err() {
        return;
    }
    // A `Deadline` would use thread-local storage, which the watcher must not.
    let (mut stopwatch, mut has_reply) = (Stopwatch::start(), false);
    let wait = Timespec { tv_sec: 0, tv_nsec: Stopwatch::LONGEST_GAP.subsec_nanos().into() };
    while !has_reply && stopwatch.read() < limit {
        has_reply = poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&wait)) == Ok(1);
    }
    if has_reply {
        // A socket that is closed with bytes unread shows the other end an error.
        let _ = read(channel, &mut [0; 256]);
    }
}

struct Client {
    stream: BufReader<UnixStream>,
    /// The part of a line that had arrived when a read timed out.
    partial: Vec<u8>,
    /// The name of the job's key-value space.
    space: String,
    barrier_passed: bool,
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn succeeded(reply: &str) -> bool {
    field(reply, "rc").is_none_or(|code| code == "0")
        && field(reply, "info").is_none_or(|info| info == "ok")
}

impl Client {
    fn open(fd: RawFd) -> io::Result<Self> {
        // A descriptor that closes on exec was not inherited: something else took the number.
        // SAFETY: F_GETFD only reads the flags, and accepts any number.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } != 0 {
            return Err(io::Error::other("this process did not inherit that descriptor"));
        }
        // SAFETY: it is open, as just seen, and the launcher gave it to this process for good.
        let inherited = unsafe { BorrowedFd::borrow_raw(fd) };
        let stream = UnixStream::from(inherited.try_clone_to_owned()?);
        stream.set_write_timeout(Some(REPLY_TIME))?;
        let stream = BufReader::new(stream);
        let mut client =
            Self { stream, partial: Vec::new(), space: String::new(), barrier_passed: false };
        client.require("init pmi_version=1 pmi_subversion=1")?;
        client.space = client.fetch("get_my_kvsname", "kvsname")?;
        // The channel stays open, and a program that this one starts must not speak on it.
        fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
        Ok(client)
    }

    fn put(&mut self, rank: usize, card: &CardBytes) -> io::Result<()> {
        let (space, value) = (&self.space, hex::encode(card));
        self.require(&format!("put kvsname={space} key=ucr-{rank} value={value}")).map(drop)
    }

    /// Whether all ranks came in time. Nobody sees a `put` before the barrier ends, so ranks that
    /// wait long publish their arrival in the launcher's name service, where others see it at once.
    fn barrier(&mut self, rank: usize, deadline: Deadline) -> io::Result<bool> {
        self.send("barrier_in")?;
        self.await_barrier(Deadline::after(PUBLISH_AFTER.min(deadline.left() / 4)))?;
        if !self.barrier_passed {
            let request = format!("publish_name service=ucr-{}-{rank} port=here", self.space);
            self.ask(&request, Deadline::after(REPLY_TIME))?;
            self.await_barrier(deadline)?;
        }
        Ok(self.barrier_passed)
    }

    fn await_barrier(&mut self, deadline: Deadline) -> io::Result<()> {
        while !self.barrier_passed {
            match self.read(deadline) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => break,
                other => other?,
            };
        }
        Ok(())
    }

    /// The ranks that have not published their arrival, as far as the launcher tells in time.
    fn absent(&mut self, size: usize) -> Vec<usize> {
        let deadline = Deadline::after(LOOKUP_TIME);
        let look_up = |rank| {
            let request = format!("lookup_name service=ucr-{}-{rank}", self.space);
            Some((rank, field(&self.ask(&request, deadline).ok()?, "port") == Some("here")))
        };
        let arrivals = (0..size).map_while(look_up);
        let absent: Vec<_> = arrivals.filter(|(_, here)| !here).map(|(rank, _)| rank).collect();
        // If even this rank is not found, the launcher has no name service.
        if absent.len() == size { Vec::new() } else { absent }
    }

    fn collect(&mut self, size: usize) -> io::Result<Vec<u8>> {
        let mut table = vec![0; size * CARD_LEN];
        for (rank, card) in table.chunks_mut(CARD_LEN).enumerate() {
            let value =
                self.fetch(&format!("get kvsname={} key=ucr-{rank}", self.space), "value")?;
            hex::decode_to_slice(value, card)
                .map_err(|cause| io::Error::other(format!("rank {rank}'s entry: {cause}")))?;
        }
        Ok(table)
    }

    fn fetch(&mut self, request: &str, key: &str) -> io::Result<String> {
        let reply = self.require(request)?;
        let value = field(&reply, key).map(str::to_owned);
        value.ok_or_else(|| io::Error::other(format!("the answer to `{request}` has no {key}")))
    }

    fn require(&mut self, request: &str) -> io::Result<String> {
        let reply = self.ask(request, Deadline::after(REPLY_TIME))?;
        if !succeeded(&reply) {
            // A value holds a worker's secret, so it stays out of the message.
            let request = request.split(" value=").next().unwrap_or_default();
            return Err(io::Error::other(format!("`{request}` was answered with `{reply}`")));
        }
        Ok(reply)
    }

    fn ask(&mut self, request: &str, deadline: Deadline) -> io::Result<String> {
        self.send(request)?;
        loop {
            if let Some(reply) = self.read(deadline)? {
                return Ok(reply);
            }
        }
    }

    fn send(&mut self, request: &str) -> io::Result<()> {
        self.stream.get_mut().write_all(format!("cmd={request}\n").as_bytes())
    }

    /// The next line, or `None` for the end of the barrier, which may overtake another reply.
    fn read(&mut self, deadline: Deadline) -> io::Result<Option<String>> {
        // One system call a turn: `read_until` would start the timeout afresh after each signal.
        while self.partial.pop_if(|last| *last == b'\n').is_none() {
            if deadline.has_passed() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.stream.get_ref().set_read_timeout(Some(deadline.next_wait()))?;
            let count = match self.stream.fill_buf() {
                Ok(mut arrived) => arrived.read_until(b'\n', &mut self.partial)?,
                Err(error) if is_transient(&error) => continue,
                Err(error) => return Err(error),
            };
            if count == 0 || self.partial.len() > MAX_LINE {
                return Err(io::Error::other("the launcher closed it, or does not speak PMI"));
            }
            self.stream.consume(count);
        }
        let line =
            String::from_utf8(std::mem::take(&mut self.partial)).map_err(io::Error::other)?;
        let ends_barrier = field(&line, "cmd") == Some("barrier_out");
        if ends_barrier && !succeeded(&line) {
            return Err(io::Error::other(format!("the barrier ended with `{line}`")));
        }
        self.barrier_passed |= ends_barrier;
        Ok((!ends_barrier).then_some(line))
    }
}
