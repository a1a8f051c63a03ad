//! The scheduler: what a worker looks at next, and when it sleeps. It alone reads the clock and the poller.

mod activity;
mod calls;
mod census;
mod cutoff;
mod ending;
mod eviction;
mod first_look;
mod housekeeping;
mod inquiry;
mod lock;
mod lone_socket;
mod notices;
mod outages;
mod pace;
mod patience;
mod poll;
mod rings;
mod service;
mod sleep;
mod throttle;
mod timers;
mod turn;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ucr_transports::sys::clock::Stopwatch;
use ucr_transports::sys::poller::Poller;

use self::activity::Activity;
pub use self::activity::{Awaited, Call, Collective};
pub use self::calls::LONG_ACCESS_BYTES;
pub use self::census::Census;
pub use self::cutoff::Cutoff;
use self::housekeeping::Schedule;
use self::inquiry::Inquiry;
pub use self::inquiry::Witness;
pub use self::lock::{EngineGuard, EngineLock};
use self::lone_socket::LoneSocket;
use self::outages::Outages;
use self::pace::Pace;
use self::rings::Rings;
pub use self::service::Service;
use self::sleep::Sleep;
use self::throttle::Throttle;
use self::timers::Timers;
use crate::allocation;
use crate::error::{Error, Result};
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::proto::rma::windows::Windows;
use crate::proto::settings::Settings;
use crate::wireup::connector::Connector;
use crate::wireup::local::{Host, Local};
use crate::wireup::random;

pub struct Engine {
    /// Declared first, so that the lanes end before the fabric that wire-up has made for them.
    pub node: Node,
    pub connector: Connector,
    pub sleep: Sleep,
    /// Set for the turns of a call that has a deadline.
    pub cutoff: Cutoff,
    pub activity: Activity,
    pub throttle: Throttle,
    inquiry: Arc<Inquiry>,
    poller: Arc<Poller>,
    rings: Rings,
    pace: Pace,
    schedule: Schedule,
    timers: Timers,
    stopwatch: Stopwatch,
    outages: Outages,
    /// The peers whose frames come on a socket.
    on_sockets: BTreeSet<PeerId>,
    lone_socket: LoneSocket,
    /// Buffers for one turn.
    due: Vec<PeerId>,
    tokens: Vec<u64>,
}

/// Nothing in an engine is tied to a thread, which the service thread and `Portable` rely on.
const _: fn(Engine) -> Box<dyn Send> = |engine| Box::new(engine);

impl Engine {
    pub fn new(host: Arc<Host>, windows: Arc<Windows>) -> Result<Self> {
        let poller =
            Arc::new(Poller::new().map_err(|error| Error::system("create a poller", error))?);
        let connector = Connector::new(Local::new(host)?, poller.clone())?;
        let Local { address, host, .. } = &connector.local;
        let settings = Settings::new(&host.config, allocation::check_headroom);
        Ok(Self {
            node: Node::new(address.id, settings, windows, random()? as u64),
            connector,
            sleep: Sleep::default(),
            cutoff: Cutoff::default(),
            activity: Activity::default(),
            throttle: Throttle::default(),
            inquiry: Arc::default(),
            poller,
            rings: Rings::default(),
            pace: Pace::default(),
            schedule: Schedule::default(),
            timers: Timers::default(),
            stopwatch: Stopwatch::start(),
            outages: Outages::default(),
            on_sockets: BTreeSet::new(),
            lone_socket: LoneSocket::default(),
            due: Vec::new(),
            tokens: Vec::new(),
        })
    }

    pub fn poller(&self) -> &Arc<Poller> {
        &self.poller
    }

    /// The time by which everything here times out. It stands still while the process is stopped.
    pub fn now(&mut self) -> Duration {
        self.stopwatch.read()
    }

    /// Runs a step of wire-up.
    pub fn wire_up<T>(&mut self, step: impl FnOnce(&mut Connector, &mut Node) -> T) -> T {
        self.connector.set_time(self.stopwatch.read());
        let result = step(&mut self.connector, &mut self.node);
        self.connector.resume_listeners();
        self.schedule.plan_for(&self.connector);
        self.pace.look_now();
        result
    }
}
