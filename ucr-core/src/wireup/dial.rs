//! The ways to try for one peer, and what became of each.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ucr_transports::channel::Channel;
use ucr_transports::sys::{clock, socket};

use super::address::Address;
use super::attempt::{Abandoned, Then};
use super::listeners::socket_name;
use super::local::Local;
use super::message::Invitation;
use super::network::contest::{Contest, Stage};
use super::network::{Way, Whereabouts};
use super::route::Route;
use crate::error::{Error, ErrorKind, explain};
use crate::lane::{Lane, LaneSet};
use crate::select;

/// How often a socket that connected and then closed is dialled again. A peer that has proved itself
/// is dialled again for as long as it takes, but only this often at once.
const RETRIES: u32 = 3;
/// The pause before something is tried again that has just failed.
pub const RETRY_PERIOD: Duration = Duration::from_millis(50);
/// The first and the longest pause before a peer that has had no room more than once is dialled again.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(4));
/// How long a shortage is taken for a passing one.
const PATIENCE: Duration = Duration::from_secs(1);
pub const NO_PORT: &str = "no local port is free; close connections, or widen the sysctl \
    net.ipv4.ip_local_port_range";
const NO_LOCAL_SOCKET: &str = "not there (the peer has ended, is on another host, or is in another \
    network namespace and needs a shared UCR_SOCKET_DIR)";
/// How long a rank, and any other peer, has to call by default. A dead peer is not known to be dead
/// any sooner, since a firewall's refusal looks the same.
const CALLBACK_TIMES: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(5));

/// A peer that is not yet connected.
#[derive(Default)]
pub struct Dial {
    /// Whom to ask for, with which secret. `None` while only the peer is dialling.
    pub target: Option<Invitation>,
    address: Option<Arc<Address>>,
    pub routes: VecDeque<Route>,
    /// Set while there is a choice among several networks to be made.
    pub contest: Option<Box<Contest>>,
    /// A listener's host name is being looked up.
    pub is_resolving: bool,
    /// How long the peer has to call if no route leads to it, and until when.
    callback: Option<(Duration, Duration)>,
    /// No route is left, and the peer's call is waited for.
    pub awaits_call: bool,
    /// When the next route joins the race.
    pub next_route_at: Duration,
    /// Before this no route is tried, and the peer is not given up for lack of one.
    pub rests_until: Duration,
    /// When the dial began, or the peer last showed that it is there.
    pub heard_at: Duration,
    retries: u32,
    redials: u32,
    dismissals: u32,
    short_since: Option<Duration>,
    /// The way back to a listener that has had no room, for when no other route is left.
    way_back: Option<Route>,
    /// The attempts that are known to be this peer's, and the one that this side has committed to.
    pub attempts: Vec<usize>,
    pub committed: Option<usize>,
    /// It is in the queue for handing its segment over.
    pub awaits_handover: bool,
    pub segment_errno: i32,
    pub failures: Vec<String>,
    /// The failure that explains more than the list of them all would.
    cause: Option<Error>,
    /// The errno of the latest failure that had one.
    errno: Option<i32>,
    /// The ticket that this side has issued to a client.
    pub ticket: Option<u64>,
}

impl Dial {
    pub fn new(now: Duration) -> Self {
        Self { heard_at: now, ..Self::default() }
    }

    /// Notes a step of the peer's. One that keeps hanging up gains no more time by them.
    pub fn note_step(&mut self, now: Duration) {
        if self.redials.max(self.dismissals) <= RETRIES {
            self.heard_at = now;
        }
    }

    /// Plans the unix sockets, which are tried first.
    pub fn aim(&mut self, local: &Local, target: Invitation) {
        self.target = Some(target);
        self.routes.clear();
        match select::disabled(Lane::Mm, local.lanes, target.lanes) {
            Some(refusal) => self.failures.push(refusal.to_string()),
            None => self.routes.extend(
                [Route::Abstract]
                    .into_iter()
                    .chain(local.host.config.socket_dir.as_ref().map(|_| Route::Directory)),
            ),
        }
    }

    /// Plans every way to a worker's address.
    pub fn aim_at(&mut self, local: &Local, address: &Arc<Address>) {
        let lanes = LaneSet(address.lanes.into());
        self.aim(
            local,
            Invitation { worker: address.id, ticket: address.id.0, secret: address.secret, lanes },
        );
        let refusals =
            [Lane::Tcp, Lane::Rc, Lane::Ud].map(|lane| select::disabled(lane, local.lanes, lanes));
        if refusals.iter().all(Option::is_some) {
            let lack = local.publisher.view().lack();
            self.failures.extend(lack.map(|lack| format!("on this side {lack}")));
            return self.failures.extend(refusals.iter().flatten().map(ToString::to_string));
        }
        self.address = Some(address.clone());
        self.routes.push_back(Route::Network);
    }

    /// Plans the ways anew if another address of the peer has further IP addresses.
    pub fn learn(&mut self, address: &Address) -> Option<()> {
        self.address = Some(self.address.as_ref()?.joined(address)?.into());
        self.routes.retain(|route| route.is_local());
        self.routes.push_back(Route::Network);
        if std::mem::take(&mut self.awaits_call) {
            self.rests_until = Duration::ZERO;
        }
        Some(())
    }

    /// Has a peer on another host, which a firewall or NAT may hide, given time to call this side.
    pub fn allow_callback(&mut self, local: &Local, is_rank: bool, now: Duration) {
        let usual = if is_rank { CALLBACK_TIMES.0 } else { CALLBACK_TIMES.1 };
        let time = local
            .host
            .config
            .callback_timeout
            .unwrap_or(usual.min(local.host.config.connect_timeout));
        let is_away = |it: &Arc<Address>| local.whereabouts_of(it) == Whereabouts::Elsewhere;
        let may_call =
            self.address.as_ref().is_some_and(is_away) && local.publisher.can_be_called();
        self.callback = may_call.then_some((time, now.saturating_add(time)));
    }

    /// Whether the time for the peer's call is still running.
    pub fn may_be_called(&self, now: Duration) -> bool {
        self.callback.is_some_and(|(_, until)| now < until)
    }

    /// Starts or goes on to wait for the peer's call. False if that is of no use, or over.
    pub fn wait_for_call(&mut self, now: Duration) -> bool {
        let Some((_, until)) = self.callback.filter(|_| self.cause.is_none()) else { return false };
        (self.awaits_call, self.rests_until) = (true, until);
        now < until
    }

    fn plan_ways(&mut self, local: &Local) -> Option<()> {
        let (address, view) = (self.address.as_ref()?, local.publisher.view());
        let (mut ways, failures) = view.ways(&address.targets, local.whereabouts_of(address));
        self.failures.extend(failures);
        if address.targets.is_empty() {
            let why = "the peer has no interface that is up with an address, and that its \
                UCR_NET_DEVICES allows";
            self.failures.push(format!("tcp: {why}"));
        }
        if let Some(lack) = view.lack() {
            self.failures.push(format!("on this side {lack}"));
        }
        self.contest = Contest::among(&ways, &view).map(Box::new);
        let ranking =
            self.contest.as_ref().and_then(|it| it.ranking(&local.host.races, clock::coarse()));
        if let Some(ranking) = ranking {
            let place = |way: &Way| ranking.iter().position(|it| it == way).unwrap_or(usize::MAX);
            ways.sort_by_key(|way| (!way.stays_home(), place(way)));
        }
        self.routes.extend(ways.into_iter().map(Route::Tcp));
        Some(())
    }

    /// Opens the next route that does not fail at once.
    pub fn open_next(&mut self, local: &Local) -> Option<(Route, Channel)> {
        loop {
            let route = self.routes.pop_front()?;
            if let Some(channel) = self.open(local, route) {
                return Some((route, channel));
            } else if self.routes.front() == Some(&route) {
                return None;
            }
        }
    }

    /// Opens a route ahead of its turn, unless it has had that.
    pub fn open_now(&mut self, local: &Local, route: Route) -> Option<Channel> {
        self.routes.remove(self.routes.iter().position(|&it| it == route)?);
        self.open(local, route)
    }

    /// Plans the route again, in the first place, if the peer is there but busy.
    fn open(&mut self, local: &Local, route: Route) -> Option<Channel> {
        let name = self.target.map(|target| socket_name(target.worker)).unwrap_or_default();
        let socket = match route {
            Route::Abstract => socket::dial_unix(None, &name),
            Route::Directory => socket::dial_unix(local.host.config.socket_dir.as_deref(), &name),
            Route::Network => return self.plan_ways(local).and(None),
            Route::Tcp(way) => way.dial(),
            Route::Listener(to) | Route::Return(to) => {
                local.publisher.view().way_to_listener(to).dial()
            }
        };
        match socket {
            Ok(socket) => return Some(Channel::new(socket, route.is_local())),
            // The peer's queue of connections is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.routes.push_front(route)
            }
            Err(error) => self.not_opened(route, &error),
        }
        None
    }

    /// Notes that this side could not get a socket for a route, or the system has refused it at once.
    fn not_opened(&mut self, route: Route, error: &io::Error) {
        let short = Then::Blame(ErrorKind::Resource);
        let (then, why) = match (route, error.raw_os_error().filter(|&errno| is_shortage(errno))) {
            (Route::Abstract | Route::Directory, Some(errno)) => {
                self.segment_errno = errno;
                (Then::Stop(ErrorKind::Resource), explain(error))
            }
            (_, Some(_)) => (short, explain(error)),
            _ if route.address().is_some_and(|to| socket::is_out_of_ports(error, to)) => {
                (short, NO_PORT.into())
            }
            (Route::Abstract, _) if error.kind() == io::ErrorKind::ConnectionRefused => {
                (Then::TryOthers, NO_LOCAL_SOCKET.into())
            }
            _ => (Then::TryOthers, explain(error)),
        };
        self.note_failure(then, format!("{route}: {why}"), error.raw_os_error());
    }

    /// Notes a failed attempt, and plans its route again if that may help.
    pub fn failed(
        &mut self,
        route: Option<Route>,
        Abandoned { why, then, errno }: Abandoned,
        now: Duration,
    ) {
        if then == Then::Outwait {
            return self.outwait(route, (why, errno), now);
        }
        let Some(route) = route else { return self.note_failure(then, why, errno) };
        // A second request would reach the server as a second client.
        let is_invited = self.target.is_some() && matches!(route, Route::Listener(_));
        match then {
            Then::Retry if !is_invited && self.retries < RETRIES => {
                self.retries += 1;
                self.routes.push_front(route);
            }
            Then::ComeBack if is_invited => self.way_back = route.address().map(Route::Return),
            Then::AskAnew => self.way_back = route.address().map(Route::Listener),
            Then::ComeBack => self.back_off(route, now),
            Then::Redial if !is_invited => {
                self.redials = self.redials.saturating_add(1);
                self.rests_until = if self.redials > RETRIES { now + RETRY_PERIOD } else { now };
                self.routes.push_front(route);
            }
            _ => self.note_failure(then, format!("{route}: {why}"), errno),
        }
    }

    /// Plans a route again after a growing pause. Otherwise a crowd that is too slow for its grace
    /// would keep pushing its own members out.
    fn back_off(&mut self, route: Route, now: Duration) {
        let pause =
            self.dismissals.checked_sub(1).map(|doublings| BACKOFF.0 * (1 << doublings.min(8)));
        self.rests_until = now + pause.unwrap_or_default().min(BACKOFF.1);
        self.dismissals += 1;
        self.routes.push_front(route);
    }

    /// Plans a route again while a shortage is young. The side that was dialled waits for that.
    fn outwait(
        &mut self,
        route: Option<Route>,
        (why, errno): (String, Option<i32>),
        now: Duration,
    ) {
        let (since, short) =
            (*self.short_since.get_or_insert(now), Then::Blame(ErrorKind::Resource));
        match route {
            Some(route) if now < since + PATIENCE => {
                self.rests_until = now + RETRY_PERIOD + (now - since) / 4;
                self.routes.push_front(route);
            }
            Some(route) => self.note_failure(short, format!("{route}: {why}"), errno),
            None => {
                if self.routes.is_empty() {
                    self.rests_until = self.rests_until.max(since + 2 * PATIENCE);
                }
                self.note_failure(short, why, errno);
            }
        }
    }

    fn note_failure(&mut self, then: Then, why: String, errno: Option<i32>) {
        self.errno = errno.or(self.errno);
        if let Then::Blame(kind) | Then::Stop(kind) = then {
            self.cause.get_or_insert_with(|| Error::new(kind, &why).with_errno(errno));
        }
        if let Then::Stop(_) = then {
            self.routes.clear();
        }
        // A peer can dial and hang up any number of times.
        if !self.failures.contains(&why) {
            self.failures.push(why);
        }
    }

    /// Plans the way back to a listener. False if there is none.
    pub fn come_back(&mut self, now: Duration) -> bool {
        let Some(route) = self.way_back.take() else { return false };
        if let Route::Listener(_) = route {
            *self = Self { dismissals: self.dismissals, ..Self::new(self.heard_at) };
        }
        self.back_off(route, now);
        true
    }

    /// Whether its next step may be up to the clock, rather than to one of its sockets.
    pub fn waits_for_time(&self, now: Duration) -> bool {
        self.contest.as_ref().is_some_and(|contest| contest.stage != Stage::Unanswered)
            || now >= self.rests_until
                && (!self.routes.is_empty()
                    || self.attempts.is_empty()
                    || !self.rests_until.is_zero())
    }

    /// What the peer fails with when nothing is left to try.
    pub fn verdict(&mut self) -> Error {
        self.cause.take().unwrap_or_else(|| {
            self.failures.dedup();
            let mut why = format!("no lane reaches it: {}", self.failures.join("; "));
            if let Some((time, _)) = self.callback.filter(|_| self.awaits_call) {
                why += &format!(
                    ". Nor has it called this side within UCR_CALLBACK_TIMEOUT ({time:?}). If it \
                     still runs, let its UCR_TCP_PORT_RANGE through the firewall, give it its \
                     outside address in UCR_TCP_ADVERTISE, or have it connect first"
                );
            }
            Error::new(ErrorKind::Unreachable, why).with_errno(self.errno)
        })
    }
}

/// Whether an errno means that a process or its host has run short, rather than that a way is barred.
pub fn is_shortage(errno: i32) -> bool {
    matches!(errno, libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::ETOOMANYREFS)
}
