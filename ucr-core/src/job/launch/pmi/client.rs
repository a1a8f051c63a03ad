//! The requests of PMI-1, and their replies.

use std::io::{self, BufRead, BufReader};
use std::time::Duration;

use socket2::Socket;

use crate::job::card::{CARD_LEN, CardBytes, Membership};
use crate::job::deadline::Deadline;
use crate::job::launch::notice::{Notice, at_barrier};
use crate::job::launch::{LEAST_PATIENCE, is_transient};

/// A rank that has waited this long at the barrier publishes its arrival, so that others can name
/// the missing ranks.
const PUBLISH_AFTER: Duration = Duration::from_secs(2);
/// How long a rank goes on looking up who has arrived.
const LOOKUP_TIME: Duration = Duration::from_secs(5);
const MAX_LINE: usize = 4096;

/// How the barrier has ended. A failure holds the server's reply.
type Verdict = Result<(), String>;

pub struct Client<'a> {
    stream: BufReader<Socket>,
    notice: &'a Notice<'a>,
    /// The end of the time for joining.
    deadline: Deadline,
    /// How long a reply may take, even if that is past the deadline.
    patience: Duration,
    /// The part of a line that had arrived when a read timed out.
    partial: Vec<u8>,
    /// The name of the job's key-value space.
    space: String,
    verdict: Option<Verdict>,
    /// Whether the launcher's name service has taken this rank's arrival. Flux has none.
    is_published: bool,
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn succeeded(reply: &str) -> bool {
    field(reply, "rc").is_none_or(|code| code == "0")
        && field(reply, "info").is_none_or(|info| info == "ok")
}

impl<'a> Client<'a> {
    pub fn new(socket: Socket, deadline: Deadline, notice: &'a Notice<'a>) -> io::Result<Self> {
        socket.set_write_timeout(Some(deadline.left().max(LEAST_PATIENCE)))?;
        Ok(Self {
            stream: BufReader::new(socket),
            notice,
            deadline,
            patience: LEAST_PATIENCE,
            partial: Vec::new(),
            space: String::new(),
            verdict: None,
            is_published: false,
        })
    }

    /// Tells a server on a TCP port who calls. It answers with the rank and the size.
    pub fn identify(&mut self, id: usize) -> io::Result<(usize, usize)> {
        self.require(&format!("initack pmiid={id}"))?;
        let mut settings = String::new();
        // One line each sets the size, the rank and a debug flag.
        for _ in 0..3 {
            settings += &(self.reply(self.reply_due())? + " ");
        }
        let number = |key| field(&settings, key)?.parse().ok();
        let numbers = number("rank").zip(number("size"));
        numbers.ok_or_else(|| io::Error::other(format!("`initack` was answered with `{settings}`")))
    }

    pub fn init(mut self) -> io::Result<Self> {
        self.require("init pmi_version=1 pmi_subversion=1")?;
        self.space = self.fetch("get_my_kvsname", "kvsname")?;
        Ok(self)
    }

    pub fn into_socket(self) -> Socket {
        self.stream.into_inner()
    }

    pub fn put(&mut self, rank: usize, card: &CardBytes) -> io::Result<()> {
        let (space, value) = (&self.space, hex::encode(card));
        self.require(&format!("put kvsname={space} key=ucr-{rank} value={value}")).map(drop)
    }

    /// `None` unless all ranks came in time. Nobody sees a `put` before the barrier ends, so ranks
    /// that wait long publish their arrival in the launcher's name service, where it shows at once.
    pub fn barrier(&mut self, me: Membership) -> io::Result<Option<Verdict>> {
        let deadline = self.deadline;
        self.send("barrier_in")?;
        if !self.await_barrier(Deadline::after(PUBLISH_AFTER.min(deadline.left() / 4)))? {
            let request = format!("publish_name service=ucr-{}-{} port=here", self.space, me.rank);
            self.is_published = succeeded(&self.ask(&request, self.reply_due())?);
        }
        let notice = self.notice;
        while !self.await_barrier(deadline.min(notice.due()))? && !deadline.has_passed() {
            notice.give_if_due(|| at_barrier("PMI", me, || self.absent(me, Some(deadline))));
        }
        Ok(self.verdict.clone())
    }

    /// Whether the barrier has ended by the deadline.
    fn await_barrier(&mut self, deadline: Deadline) -> io::Result<bool> {
        while self.verdict.is_none() {
            match self.read(deadline) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => break,
                other => other?,
            };
        }
        Ok(self.verdict.is_some())
    }

    /// The ranks that have not published their arrival, as far as the launcher tells in time.
    /// A rank that goes on joining until `goes_on` must not leave a reply unread before that.
    pub fn absent(&mut self, me: Membership, goes_on: Option<Deadline>) -> Vec<usize> {
        let (enough, mut absent) = (Deadline::after(LOOKUP_TIME), Vec::new());
        for rank in (0..me.size).filter(|&rank| rank != me.rank) {
            if !self.is_published || enough.has_passed() {
                break;
            }
            let request = format!("lookup_name service=ucr-{}-{rank}", self.space);
            let Ok(reply) = self.ask(&request, goes_on.unwrap_or(enough)) else { break };
            absent.extend((field(&reply, "port") != Some("here")).then_some(rank));
        }
        absent
    }

    /// Fetches all cards, and waits for each with this `patience`.
    pub fn collect(&mut self, size: usize, patience: Duration) -> io::Result<Vec<u8>> {
        self.patience = patience;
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
        let reply = self.ask(request, self.reply_due())?;
        if !succeeded(&reply) {
            // A value holds a worker's secret, so it stays out of the message.
            let request = request.split(" value=").next().unwrap_or_default();
            return Err(io::Error::other(format!("`{request}` was answered with `{reply}`")));
        }
        Ok(reply)
    }

    fn reply_due(&self) -> Deadline {
        self.deadline.max(Deadline::after(self.patience))
    }

    fn ask(&mut self, request: &str, deadline: Deadline) -> io::Result<String> {
        self.send(request)?;
        self.reply(deadline)
    }

    fn reply(&mut self, deadline: Deadline) -> io::Result<String> {
        loop {
            match self.read(deadline.min(self.notice.due())) {
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) => {}
                Err(error) if error.kind() == io::ErrorKind::TimedOut && !deadline.has_passed() => {
                    self.notice.give_if_due(|| "the launcher has yet to answer by PMI".to_owned());
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn send(&mut self, request: &str) -> io::Result<()> {
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match self.stream.get_ref().send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Ok(count) => rest = &rest[count..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The next line, or `None` for the end of the barrier, which may overtake another reply.
    fn read(&mut self, deadline: Deadline) -> io::Result<Option<String>> {
        // One system call a turn: `read_until` would start the timeout afresh after each signal.
        while self.partial.pop_if(|last| *last == b'\n').is_none() {
            if deadline.has_passed() {
                return Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "the launcher does not answer",
                ));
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
        if field(&line, "cmd") != Some("barrier_out") {
            return Ok(Some(line));
        }
        self.verdict = Some(if succeeded(&line) { Ok(()) } else { Err(line) });
        Ok(None)
    }
}
