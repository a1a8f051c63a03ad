//! Finds the server. It calls all ports at all of the host's addresses side by side, because any
//! of them may be stale or filtered, and follows the name while it does.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use ucr_transports::sys::socket::is_out_of_descriptors;

use super::{GREETING_LEN, LONGEST_PAUSE, Place, hung_up, silent};
use crate::job::deadline::Deadline;
use crate::job::launch::names::Name;
use crate::job::launch::{dial, is_transient};

/// How long whatever accepts a connection may take to greet, at first.
const GREETING_TIME: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// How often a lookup that is under way is asked for its outcome.
const LOOKUP_TICK: Duration = Duration::from_millis(10);
/// Bounds the descriptors that a name with many addresses costs.
const MAX_CALLS: usize = 32;
/// How many of a name's addresses a message lists.
const ADDRESSES_SHOWN: usize = 4;

/// A connection on which something has sent as many bytes as a greeting has.
pub struct Greeted {
    pub socket: Socket,
    pub address: SocketAddr,
    pub greeting: Vec<u8>,
}

pub struct Dialer<'a> {
    place: &'a Place,
    name: Name<'a>,
    targets: Vec<Target>,
    /// The hosts that are not called again.
    excluded: Vec<IpAddr>,
}

/// One port at one address.
struct Target {
    address: SocketAddr,
    /// Whether the name's latest answer holds the address.
    is_current: bool,
    call: Option<Call>,
    /// When to give the call up, or else to make the next.
    due: Deadline,
    pause: Duration,
    greeting_time: Duration,
    failure: Option<Failure>,
}

struct Call {
    socket: Socket,
    is_connected: bool,
    greeting: Vec<u8>,
}

struct Failure {
    /// Something had accepted the call, which tells more than a port that is closed.
    was_connected: bool,
    cause: io::Error,
}

impl<'a> Dialer<'a> {
    pub fn new(place: &'a Place) -> Self {
        Self { place, name: Name::new(&place.host), targets: Vec::new(), excluded: Vec::new() }
    }

    /// Waits a moment for a greeting. Fails only if the process has no descriptor for any call.
    pub fn turn(&mut self) -> io::Result<Option<Greeted>> {
        self.follow_name();
        let has_room = self.make_calls()?;
        let ready = self.wait(has_room)?;
        let calling = self.targets.iter_mut().filter(|it| it.call.is_some());
        Ok(calling.zip(ready).find_map(|(target, is_ready)| target.advance(is_ready)))
    }

    /// Ends all other calls, whose descriptors the meeting may need.
    pub fn hang_up(&mut self) {
        for target in self.targets.iter_mut().filter(|it| it.call.is_some()) {
            (target.call, target.due) = (None, Deadline::after(target.pause));
        }
    }

    /// Records why a connection that was greeted has led to nothing.
    pub fn note_failure(&mut self, address: SocketAddr, cause: io::Error) {
        if let Some(target) = self.targets.iter_mut().find(|it| it.address == address) {
            target.fail(Failure { was_connected: true, cause });
        }
    }

    /// Calls `host` no more. Returns whether the name has other addresses.
    pub fn exclude(&mut self, host: IpAddr) -> bool {
        self.excluded.push(host);
        self.targets.retain(|it| it.address.ip() != host);
        self.name.may_change() && !self.targets.is_empty()
    }

    /// Why the server has not been found, and what to check.
    pub fn trouble(&self) -> (String, &'static str) {
        let Place { server, .. } = self.place;
        let mut hosts = Vec::from_iter(self.targets.iter().map(|it| it.address.ip()));
        hosts.sort();
        hosts.dedup();
        if hosts.is_empty() {
            return (
                format!("{}, so {server} cannot be reached", self.name.trouble()),
                "Check the name, or set UCR_ROOT=host:port on every rank to an address of rank \
                 0's host",
            );
        }
        let describe = |&host: &IpAddr| {
            let there = self.targets.iter().filter(|it| it.address.ip() == host);
            let is_connected = there.clone().flat_map(|it| &it.call).any(|it| it.is_connected);
            let pending = if is_connected { silent() } else { io::Error::other("no answer yet") };
            let failure = there.filter_map(|it| it.failure.as_ref()).max_by_key(|it| it.weight());
            let cause = failure.map_or(&pending, |it| &it.cause).to_string();
            match self.name.may_change() {
                true if host.is_loopback() => format!("{host}, which is this host itself: {cause}"),
                true => format!("{host}: {cause}"),
                false => cause,
            }
        };
        let shown = if self.name.may_change() { ADDRESSES_SHOWN } else { 1 };
        let causes = Vec::from_iter(hosts.iter().take(shown).map(describe)).join("; ");
        (
            format!("{server} did not answer at {} ({causes})", self.place),
            "Check that it started there, that no firewall is in the way and that no other \
             process joined as this rank",
        )
    }

    /// The errno of the most telling failure so far.
    pub fn errno(&self) -> Option<i32> {
        let failures = self.targets.iter().filter_map(|it| it.failure.as_ref());
        failures.max_by_key(|it| it.weight())?.cause.raw_os_error()
    }

    /// The addresses of an earlier answer stay in use while lookups fail.
    fn follow_name(&mut self) {
        if let Some(hosts) = self.name.poll() {
            self.targets.iter_mut().for_each(|it| it.is_current = false);
            for mut address in hosts.into_iter().filter(|it| !self.excluded.contains(&it.ip())) {
                for port in self.place.all_ports() {
                    address.set_port(port);
                    match self.targets.iter_mut().find(|it| it.address == address) {
                        Some(known) => known.is_current = true,
                        None => self.targets.push(Target::new(address)),
                    }
                }
            }
        }
        self.targets.retain(|it| it.is_current || it.call.is_some());
    }

    /// Returns whether all that were due could be made.
    fn make_calls(&mut self) -> io::Result<bool> {
        // Where not all can be called at once, those that have waited longest go first.
        self.targets.sort_by_key(|it| it.due);
        let mut calls = self.targets.iter().filter(|it| it.call.is_some()).count();
        for target in self.targets.iter_mut().filter(|it| it.call.is_none()) {
            if !target.due.has_passed() {
                break;
            }
            if calls == MAX_CALLS {
                return Ok(false);
            }
            match dial::start(target.address) {
                Ok(socket) => {
                    target.call = Some(Call { socket, is_connected: false, greeting: Vec::new() });
                    target.due = Deadline::after(dial::CONNECT_TIME);
                    calls += 1;
                }
                Err(error) if is_out_of_descriptors(&error) && calls > 0 => return Ok(false),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error),
                Err(cause) => target.fail(Failure { was_connected: false, cause }),
            }
        }
        Ok(true)
    }

    /// Whether each call's socket is ready.
    fn wait(&self, has_room: bool) -> io::Result<Vec<bool>> {
        let dues = self.targets.iter().filter(|it| has_room || it.call.is_some()).map(|it| it.due);
        let lookup = self.name.is_pending().then(|| Deadline::after(LOOKUP_TICK));
        let wait =
            dues.chain(lookup).fold(Deadline::after(LONGEST_PAUSE), Deadline::min).next_wait();
        let calls = self.targets.iter().filter_map(|it| it.call.as_ref());
        let mut sockets = Vec::from_iter(calls.map(|call| {
            PollFd::new(
                &call.socket,
                if call.is_connected { PollFlags::IN } else { PollFlags::OUT },
            )
        }));
        match poll(&mut sockets, Some(&Timespec::try_from(wait).map_err(io::Error::other)?)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(sockets.iter().map(|socket| !socket.revents().is_empty()).collect())
    }
}

impl Target {
    fn new(address: SocketAddr) -> Self {
        Self {
            address,
            is_current: true,
            call: None,
            due: Deadline::after(Duration::ZERO),
            pause: FIRST_PAUSE,
            greeting_time: GREETING_TIME,
            failure: None,
        }
    }

    fn advance(&mut self, is_ready: bool) -> Option<Greeted> {
        let mut call = self.call.take()?;
        let outcome = match (is_ready, call.is_connected) {
            (true, false) => dial::finish(&call.socket).map(|()| {
                dial::keep_client_alive(&call.socket);
                (call.is_connected, self.due) = (true, Deadline::after(self.greeting_time));
            }),
            (true, true) => call.read_greeting(),
            (false, _) if !self.due.has_passed() => Ok(()),
            (false, false) => Err(dial::unanswered()),
            (false, true) => {
                // A client that gives up loses its place in the server's queue, which strangers
                // may have made long. So it waits longer each time.
                self.greeting_time = self.greeting_time.saturating_mul(2);
                Err(silent())
            }
        };
        match outcome {
            Ok(()) if call.greeting.len() == GREETING_LEN => {
                let Call { socket, greeting, .. } = call;
                return Some(Greeted { socket, address: self.address, greeting });
            }
            Ok(()) => self.call = Some(call),
            Err(cause) => self.fail(Failure { was_connected: call.is_connected, cause }),
        }
        None
    }

    fn fail(&mut self, failure: Failure) {
        if failure.was_connected || !self.failure.as_ref().is_some_and(|it| it.was_connected) {
            self.failure = Some(failure);
        }
        self.due = Deadline::after(self.pause);
        self.pause = LONGEST_PAUSE.min(self.pause + self.pause / 4);
    }
}

impl Call {
    fn read_greeting(&mut self) -> io::Result<()> {
        let wanted = (GREETING_LEN - self.greeting.len()) as u64;
        match (&self.socket).take(wanted).read_to_end(&mut self.greeting) {
            Ok(_) if self.greeting.len() < GREETING_LEN => Err(hung_up()),
            Err(error) if !is_transient(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Failure {
    /// How much it tells. Most of the ports are closed even where all is well.
    fn weight(&self) -> (bool, bool) {
        (self.was_connected, self.cause.kind() != io::ErrorKind::ConnectionRefused)
    }
}
