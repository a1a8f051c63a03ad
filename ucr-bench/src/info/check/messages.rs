//! What rank 0 and the ranks tell each other, as JSON through the job.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ucr::{Config, Endpoint, Lane, Lanes, Match, Received, Request, Worker};

use super::inventory::Inventory;

pub const ORDER: u64 = 1;
pub const NEWS: u64 = 2;

/// Numbers the trials.
pub type Id = usize;

/// Rank 0's options, which hold for all trials.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub timeout: Duration,
    /// Of the large messages.
    pub size: usize,
}

impl Limits {
    /// Has the library give up first, since only it can name the cause.
    pub fn apply(self, config: Config) -> ucr::Result<Config> {
        let timeout = format!("{}ms", self.timeout.as_millis().max(1));
        (config.set("CONNECT_TIMEOUT", &timeout)?.set("PEER_TIMEOUT", &timeout)?)
            .set("CLOSE_TIMEOUT", "500ms")
    }

    /// How long one side of a trial waits for the other.
    pub fn for_side(self) -> Duration {
        self.timeout + Duration::from_millis(500)
    }

    /// How long rank 0 waits for a rank, which may first have to give up on its partner.
    pub fn for_rank(self) -> Duration {
        self.timeout + Duration::from_secs(2)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Open(Id, Setup),
    /// With the address of the other side.
    Connect(Id, Vec<u8>),
    Measure(Id),
    Close(Id),
    Dismiss,
}

/// One side's part in a trial.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    /// They replace the rank's own.
    pub settings: Vec<(String, String)>,
    pub rank: usize,
    pub partner: usize,
    /// Whether this side starts each exchange, and has it on its clock.
    pub leads: bool,
    pub with_buf: bool,
    pub limits: Limits,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    Inventory(Result<Box<Inventory>, String>),
    /// The answer to each order but the last of a trial.
    Trial(Id, Box<View>),
}

/// How a trial looks from one side.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct View {
    /// The worker's, in the answer to [`Order::Open`].
    pub address: Vec<u8>,
    pub message: Option<String>,
    pub bulk: Vec<String>,
    pub routes: Vec<Route>,
    pub refusals: Vec<Refusal>,
    /// By lane, and then by the name of the counter. Zeros are left out.
    pub traffic: BTreeMap<String, BTreeMap<String, u64>>,
    pub figures: Option<Figures>,
    pub mismatch: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub lane: String,
    pub device: String,
    pub peer: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub lane: String,
    pub reason: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Figures {
    pub latency_us: f64,
    pub p99_us: f64,
    pub bandwidth_mb_s: f64,
    pub buf_bandwidth_mb_s: Option<f64>,
}

impl View {
    pub fn of(lanes: &Lanes) -> Self {
        let counters = |lane: Lane| {
            let it = lanes.traffic(lane);
            let all = [
                ("sent", it.sent),
                ("received", it.received),
                ("zero_copy", it.zero_copy),
                ("fallbacks", it.fallbacks),
                ("registrations", it.registrations),
                ("registration_hits", it.registration_hits),
                ("copied", it.copied),
            ];
            let used = all.into_iter().filter(|&(_, count)| count > 0);
            let used: BTreeMap<_, _> = used.map(|(name, count)| (name.into(), count)).collect();
            (!used.is_empty()).then(|| (lane.to_string(), used))
        };
        let route = |it: &ucr::Route| Route {
            lane: it.lane.to_string(),
            device: it.device.clone(),
            peer: it.peer.clone(),
        };
        let refusal = |it: &ucr::Refusal| Refusal {
            lane: it.lane.to_string(),
            reason: it.reason.clone(),
            remedy: it.remedy.clone(),
        };
        Self {
            message: lanes.message.map(|lane| lane.to_string()),
            bulk: lanes.bulk.iter().map(Lane::to_string).collect(),
            routes: lanes.routes.iter().map(route).collect(),
            refusals: lanes.refusals.iter().map(refusal).collect(),
            traffic: super::plan::LANES.into_iter().filter_map(counters).collect(),
            ..Self::default()
        }
    }

    pub fn failed(error: impl ToString) -> Self {
        Self { error: Some(error.to_string()), ..Self::default() }
    }

    /// The lanes that have carried payload.
    pub fn carriers(&self) -> impl Iterator<Item = &str> {
        let carried = |counters: &BTreeMap<_, _>| {
            ["sent", "received"].into_iter().any(|it| counters.contains_key(it))
        };
        self.traffic.iter().filter(move |(_, counters)| carried(counters)).map(|(lane, _)| &**lane)
    }
}

/// Sends without waiting. A message that is lost shows as a failed endpoint or a missed deadline.
pub fn post(to: &Endpoint, tag: u64, message: &impl Serialize) {
    drop(to.isend(tag, serde_json::to_vec(message).unwrap_or_default()));
}

/// A receive that is always posted.
pub struct Inbox {
    worker: Worker,
    filter: Match,
    next: Request<Received, Vec<u8>>,
}

impl Inbox {
    pub fn new(worker: &Worker, filter: Match) -> Self {
        Self { worker: worker.clone(), filter, next: worker.irecv_vec(filter) }
    }

    pub fn has_mail(&self) -> bool {
        self.next.is_done()
    }

    /// The next message, if it has come. The inner error says why it cannot be read.
    pub fn take<T: DeserializeOwned>(
        &mut self,
    ) -> Option<ucr::Result<(Received, Result<T, String>)>> {
        self.has_mail().then(|| {
            let (received, bytes) =
                std::mem::replace(&mut self.next, self.worker.irecv_vec(self.filter)).wait();
            let unreadable = |error| format!("its message is not this version's: {error}");
            Ok((received?, serde_json::from_slice(&bytes).map_err(unreadable)))
        })
    }
}
