//! Keeping back the remedies that a host cannot follow.
//!
//! A connection names the first cause that it meets, such as a setting, and looks no further. Mending
//! that is useless if the host lacks the device anyway.

use std::cell::OnceCell;

use serde_json::Value;
use ucr::{Cause, Context, Device, Job, Lane, Refusal};

use super::profile::Profile;
use crate::json;

/// The lanes whose refusals an error may list, each as `lane: reason. Remedy.`
const LISTED: [Lane; 5] = [Lane::Mm, Lane::Cma, Lane::Rc, Lane::Ud, Lane::Tcp];

pub struct Advice<'a> {
    job: &'a Job,
    profiles: &'a [Option<Profile>],
    lacks_rdma: bool,
    /// The devices as they would be if the settings allowed all.
    unrestricted: OnceCell<Vec<Device>>,
}

impl<'a> Advice<'a> {
    pub fn new(job: &'a Job, profiles: &'a [Option<Profile>]) -> Self {
        let lacks_rdma = Profile::of(job.worker().context()).lacks_rdma;
        Self { job, profiles, lacks_rdma, unrestricted: OnceCell::new() }
    }

    /// Why nothing could make this lane reach the peer, if so.
    fn hopeless(&self, lane: Lane, peer: usize) -> Option<(Cause, String)> {
        let (own, nodes) = (self.job.rank(), self.job.nodes());
        let lacking =
            |rank| (Cause::NoDevice, format!("the host of rank {rank} has no RDMA device"));
        match lane {
            Lane::Mm | Lane::Cma if nodes[own] != nodes[peer] => {
                Some((Cause::OtherHost, "the peer is on another host".into()))
            }
            Lane::Rc | Lane::Ud if self.lacks_rdma => Some(lacking(own)),
            Lane::Rc | Lane::Ud => self.profiles[peer].as_ref()?.lacks_rdma.then(|| lacking(peer)),
            _ => None,
        }
    }

    /// A refusal as JSON. Its remedy is `null` if nothing can be done.
    pub fn refusal(&self, refusal: &Refusal, peer: usize) -> Value {
        let mut shown = json::refusal(self.deeper_cause(refusal).unwrap_or(refusal));
        if let Some((cause, reason)) = self.hopeless(refusal.lane, peer) {
            shown["cause"] = format!("{cause:?}").into();
            (shown["reason"], shown["remedy"]) = (reason.into(), Value::Null);
        }
        shown
    }

    /// An error of the connection to `peer`, without the refusals of lanes that are hopeless.
    pub fn error(&self, text: &str, peer: usize) -> String {
        let mut is_kept = true;
        let words = text.split(' ').filter(|word| {
            if let Some(&lane) = LISTED.iter().find(|it| word.strip_suffix(':') == Some(it.name()))
            {
                is_kept = self.hopeless(lane, peer).is_none();
            }
            is_kept
        });
        Vec::from_iter(words).join(" ").trim_end_matches(';').into()
    }

    /// Why a lane that the settings leave out would not work here either.
    fn deeper_cause(&self, refusal: &Refusal) -> Option<&Refusal> {
        // For the other lanes it is enough that the peer can make a segment, or copy.
        let needs_own = matches!(refusal.lane, Lane::Rc | Lane::Ud | Lane::Tcp);
        (needs_own && refusal.cause == Cause::Disabled).then_some(())?;
        let all = self.unrestricted.get_or_init(|| {
            let config = self.job.worker().context().config().clone().set("TLS", "all");
            let context = config.and_then(|it| Context::with_config(it.set("NET_DEVICES", "all")?));
            context.map(|context| context.devices()).unwrap_or_default()
        });
        let devices = all.iter().filter(|device| device.lane == refusal.lane);
        devices.map(|device| device.refusal.as_ref()).collect::<Option<Vec<_>>>()?.first().copied()
    }
}
