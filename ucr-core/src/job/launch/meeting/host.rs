//! The side of the meeting that listens: one thread serves all guests, and trusts none of them.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};

use super::seal::{Nonce, Seal};
use super::{CARDS, FAILED, HELLO_LEN, MAGIC, Member, Place, TIMED_OUT, VERSION};
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CARD_LEN, Card, duplicate, job_error, missing, sizes_disagree};
use crate::job::launch::is_transient;

/// The most connections held at once.
const MAX_VISITORS: usize = 512;
/// A connection that has not proved the token by then gives way when room is short.
const HELLO_TIME: Duration = Duration::from_millis(100);
/// How long the host stays when some guests lack the cards, but none is collecting them.
const RETURN_TIME: Duration = Duration::from_secs(30);
/// How long after a failure latecomers are still told of it.
const LINGER_TIME: Duration = Duration::from_secs(2);
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The outer error is about the name; the inner one about the socket.
pub fn listen(place: &Place, deadline: Instant) -> Result<io::Result<TcpListener>> {
    let everywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let mut addresses = everywhere.map(|ip| SocketAddr::new(ip, 0)).to_vec();
    if !place.spans_machines {
        let resolved = place.resolve(deadline)?;
        if place.host.parse::<IpAddr>().is_ok() || resolved.iter().all(|it| it.ip().is_loopback()) {
            addresses = resolved;
        }
    }
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for &port in &place.ports {
        for mut address in addresses.iter().copied() {
            address.set_port(port);
            outcome = bind(address);
            match &outcome {
                Ok(_) => return Ok(outcome),
                // Another family's address would hide a second host from the first.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => break,
                Err(_) => {}
            }
        }
    }
    Ok(outcome)
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

pub fn serve(me: &Member<'_>, listener: &TcpListener) -> Result<Vec<u8>> {
    let failed = |cause: io::Error| job_error(format!("cannot host at {}: {cause}", me.place));
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|cause| failed(io::Error::other(cause.to_string())))?;
    let greeting = [&MAGIC[..], &[VERSION], &me.place.name.to_le_bytes(), &nonce].concat();
    let mut door = Door { listener, greeting, visitors: Vec::new(), full: false };
    let mut roll = Roll::new(me, &nonce);
    loop {
        let (knocked, ready) = door.wait(roll.answer.is_some()).map_err(failed)?;
        let mut ready = ready.into_iter();
        door.visitors.retain_mut(|it| ready.next() != Some(true) || it.advance(&mut roll));
        if knocked {
            door.admit(roll.answer.is_some()).map_err(failed)?;
        }
        if let Some(outcome) = roll.conclude() {
            return outcome.map(|()| roll.table);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Attendance {
    Absent,
    Noted,
    Answered,
}

/// Who has come, and what they are told.
struct Roll<'a> {
    me: &'a Member<'a>,
    seals: (Seal, Seal),
    table: Vec<u8>,
    ranks: Vec<Attendance>,
    deadline: Instant,
    /// The same bytes for every guest, once the meeting has succeeded or failed.
    answer: Option<Vec<u8>>,
    failure: Option<Error>,
    saw_wrong_token: bool,
}

impl<'a> Roll<'a> {
    fn new(me: &'a Member<'a>, nonce: &Nonce) -> Self {
        let mut roll = Self {
            me,
            seals: Seal::pair(me.token, me.place.name, nonce),
            table: vec![0; me.seat.size * CARD_LEN],
            ranks: vec![Attendance::Absent; me.seat.size],
            deadline: me.deadline,
            answer: None,
            failure: None,
            saw_wrong_token: false,
        };
        roll.slot(me.seat.rank).copy_from_slice(me.card);
        roll.ranks[me.seat.rank] = Attendance::Answered;
        roll
    }

    fn slot(&mut self, rank: usize) -> &mut [u8] {
        &mut self.table[rank * CARD_LEN..][..CARD_LEN]
    }

    /// Notes an opened hello. Returns its rank, or `None` if the guest is to call again.
    fn note(&mut self, hello: &[u8]) -> Option<usize> {
        let (patience, card) = hello.split_first_chunk()?;
        let seat = Card::decode(card)?.seat;
        let known = seat.size == self.me.seat.size && self.slot(seat.rank) == card;
        if self.answer.is_some() {
            // After a success, a new card belongs to the next job at this place.
            return (known || self.failure.is_some()).then_some(seat.rank);
        }
        if seat.size != self.me.seat.size {
            self.fail(sizes_disagree(self.me.seat, seat));
        } else if !known && self.ranks[seat.rank] != Attendance::Absent {
            self.fail(duplicate(seat.rank));
        } else {
            self.slot(seat.rank).copy_from_slice(card);
            self.ranks[seat.rank] = Attendance::Noted;
            // The job fails with the first rank to give up, which should learn who is missing.
            let patience = Duration::from_millis(u64::from_le_bytes(*patience));
            let gives_up = Instant::now().checked_add(patience).unwrap_or(self.deadline);
            self.deadline = self.deadline.min(gives_up);
        }
        Some(seat.rank)
    }

    fn fail(&mut self, error: Error) {
        let kind = if error.kind() == ErrorKind::TimedOut { TIMED_OUT } else { FAILED };
        self.decide(&[&[kind], error.to_string().as_bytes()].concat(), LINGER_TIME);
        self.failure = Some(error);
    }

    fn decide(&mut self, answer: &[u8], stay: Duration) {
        let sealed = self.seals.1.close(answer);
        self.answer = Some([&(sealed.len() as u32).to_le_bytes()[..], &sealed].concat());
        self.deadline = Instant::now() + stay;
    }

    fn ranks_that_are(&self, wanted: Attendance) -> impl Iterator<Item = usize> {
        (0..self.ranks.len()).filter(move |&rank| self.ranks[rank] == wanted)
    }

    /// Decides when it is time to, and returns the outcome when the meeting is over.
    fn conclude(&mut self) -> Option<Result<()>> {
        let (late, size) = (Instant::now() >= self.deadline, self.ranks.len());
        if let Some(failure) = &self.failure {
            return late.then(|| Err(failure.clone()));
        }
        if self.answer.is_some() {
            if !self.ranks.contains(&Attendance::Noted) {
                return Some(Ok(()));
            }
            return late
                .then(|| Err(missing(self.ranks_that_are(Attendance::Noted), size, " stay")));
        }
        if !self.ranks.contains(&Attendance::Absent) {
            self.decide(&[&[CARDS][..], &self.table].concat(), RETURN_TIME);
        } else if late {
            let hint = if self.saw_wrong_token { ", and a caller had the wrong token" } else { "" };
            self.fail(missing(self.ranks_that_are(Attendance::Absent), size, hint));
        }
        None
    }
}

struct Visitor {
    stream: TcpStream,
    state: State,
}

enum State {
    Stranger {
        since: Instant,
        hello: Vec<u8>,
    },
    /// `sent` bytes of the answer have gone out.
    Guest {
        rank: usize,
        sent: usize,
    },
}

impl Visitor {
    /// Reads or writes what the socket is ready for. Returns whether to keep it.
    fn advance(&mut self, roll: &mut Roll<'_>) -> bool {
        match (&mut self.state, &roll.answer) {
            (State::Stranger { hello, .. }, _) => {
                let wanted = (HELLO_LEN - hello.len()) as u64;
                let outcome = (&self.stream).take(wanted).read_to_end(hello);
                if hello.len() < HELLO_LEN {
                    return outcome.is_err_and(|error| is_transient(&error));
                }
                let Some(hello) = roll.seals.0.open(hello) else {
                    roll.saw_wrong_token = true;
                    let _ = self.stream.write(&0_u32.to_le_bytes());
                    return false;
                };
                roll.note(hello).map(|rank| self.state = State::Guest { rank, sent: 0 }).is_some()
            }
            // A waiting guest says nothing, so it has gone, and its rank may be started again.
            (State::Guest { rank, .. }, None) => {
                roll.ranks[*rank] = Attendance::Absent;
                false
            }
            (State::Guest { rank, sent }, Some(answer)) => {
                match self.stream.write(&answer[*sent..]) {
                    Ok(count) => *sent += count,
                    Err(error) => return is_transient(&error),
                }
                if roll.failure.is_none() {
                    roll.deadline = Instant::now() + RETURN_TIME;
                    if *sent == answer.len() {
                        roll.ranks[*rank] = Attendance::Answered;
                    }
                }
                *sent < answer.len()
            }
        }
    }
}

/// The listener and its connections, oldest first.
struct Door<'a> {
    listener: &'a TcpListener,
    greeting: Vec<u8>,
    visitors: Vec<Visitor>,
    /// Nobody could be sent away to make room, so the listener rests for a turn.
    full: bool,
}

impl Door<'_> {
    /// Whether someone is waiting to be let in, and which visitors are ready.
    fn wait(&mut self, answering: bool) -> io::Result<(bool, Vec<bool>)> {
        let knock = if std::mem::take(&mut self.full) { PollFlags::empty() } else { PollFlags::IN };
        let mut sockets = vec![PollFd::new(self.listener, knock)];
        sockets.extend(self.visitors.iter().map(|visitor| {
            let writes = answering && matches!(visitor.state, State::Guest { .. });
            PollFd::new(&visitor.stream, if writes { PollFlags::OUT } else { PollFlags::IN })
        }));
        match poll(&mut sockets, Some(&TICK)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut ready = sockets.iter().map(|socket| !socket.revents().is_empty());
        Ok((ready.next() == Some(true), ready.collect()))
    }

    fn admit(&mut self, answering: bool) -> io::Result<()> {
        if self.visitors.len() >= MAX_VISITORS {
            self.make_room(answering);
            return Ok(());
        }
        match self.listener.accept() {
            Ok((mut stream, _)) => {
                let greet =
                    stream.set_nonblocking(true).and_then(|()| stream.write(&self.greeting));
                if greet.is_ok_and(|count| count == self.greeting.len()) {
                    let state = State::Stranger { since: Instant::now(), hello: Vec::new() };
                    self.visitors.push(Visitor { stream, state });
                }
            }
            Err(error)
                if error.raw_os_error() == Some(libc::EMFILE) && self.visitors.is_empty() =>
            {
                return Err(io::Error::other(format!("{error}; raise `ulimit -n`")));
            }
            Err(error) if is_transient(&error) => {}
            Err(_) => self.make_room(answering),
        }
        Ok(())
    }

    fn make_room(&mut self, answering: bool) {
        let states = || self.visitors.iter().map(|visitor| &visitor.state);
        let silent = |state: &State| matches!(state, State::Stranger { since, .. } if since.elapsed() >= HELLO_TIME);
        let waiting = |state: &State| !answering && matches!(state, State::Guest { .. });
        match states().position(silent).or_else(|| states().position(waiting)) {
            Some(index) => drop(self.visitors.remove(index)),
            None => self.full = true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::card::Seat;

    #[test]
    fn the_host_stays_while_guests_are_collecting() {
        let (place, seat) = (Place::derived("", None, true), Seat { rank: 0, size: 3 });
        let me = Member {
            place: &place,
            token: "",
            seat,
            card: &[0; CARD_LEN],
            deadline: Instant::now(),
        };
        let mut roll = Roll::new(&me, &Nonce::default());
        roll.ranks[1..].fill(Attendance::Noted);
        roll.decide(&[CARDS], Duration::ZERO);
        assert!(matches!(roll.conclude(), Some(Err(_))));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        Visitor { stream, state: State::Guest { rank: 1, sent: 0 } }.advance(&mut roll);
        assert!(roll.conclude().is_none());
    }
}
