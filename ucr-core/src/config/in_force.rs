//! The values that hold where a setting is capped, rounded or translated.

use ucr_transports::verbs;

use super::grammar::{self, Thresholds};
use super::{Config, transports};
use crate::lane::Lane;

impl Config {
    /// The value that holds in place of `value`, which is that of the setting `name`, and why.
    pub(super) fn adjustment(&self, name: &str, value: &str) -> Option<(String, &'static str)> {
        let eager_limit = self.eager_limit.min(self.held_limit);
        match name {
            "UCR_TLS" if transports::choose(value).is_ok_and(|it| it.is_translated) => {
                let lanes = Vec::from_iter(self.lanes().into_iter().map(Lane::name));
                Some((lanes.join(","), "these are the lanes that do the work of UCX's transports"))
            }
            "UCR_RNDV_THRESH" => {
                let Thresholds { intra, inter } = self.rndv_thresh;
                let reason = "a larger message does not fit UCR_EAGER_LIMIT at the receiver";
                let show = |size: Option<usize>| {
                    size.map_or("auto".into(), |size| show_size(size.min(eager_limit)))
                };
                let capped = match (show(intra), show(inter)) {
                    (intra, inter) if intra == inter => intra,
                    (intra, inter) => format!("intra:{intra},inter:{inter}"),
                };
                (intra.max(inter) > Some(eager_limit)).then_some((capped, reason))
            }
            "UCR_EAGER_LIMIT" if eager_limit < self.eager_limit => {
                Some((show_size(eager_limit), "UCR_HELD_LIMIT allows no more to all senders"))
            }
            "UCR_IB_TIMEOUT" if grammar::number::<u8>(value).is_err() => {
                Some((self.ib_timeout.to_string(), "a device takes the nearest exponent"))
            }
            "UCR_MAX_RAILS" if grammar::size(value) != Ok(self.max_rails.into()) => {
                Some((self.max_rails.to_string(), "a message takes from 1 to 8 rails"))
            }
            "UCR_REGISTRATION_CACHE" if self.registration_cache > 0 => {
                let most = verbs::most_cached(verbs::lockable());
                let reason = "the cache takes at most a quarter of RLIMIT_MEMLOCK (ulimit -l)";
                (most < self.registration_cache).then(|| (show_size(most), reason))
            }
            "UCR_IB_FORK_INIT" if grammar::is_try(value) && !self.ib_fork_init => {
                Some(("n".into(), "libibverbs is missing, or has registered memory already"))
            }
            "UCR_RC_MAX_PEERS" if self.tls.contains(Lane::Rc) && !self.tls.contains(Lane::Ud) => {
                let reason = "UCR_TLS leaves no ud for further peers";
                (self.rc_max_peers < usize::MAX).then(|| ("inf".into(), reason))
            }
            _ => None,
        }
    }
}

/// In the largest unit that leaves a whole number.
fn show_size(bytes: usize) -> String {
    let mut units = [("T", 40), ("G", 30), ("M", 20), ("k", 10)].into_iter();
    match units.find(|&(_, bits)| bytes > 0 && bytes.trailing_zeros() >= bits) {
        Some((unit, bits)) => format!("{}{unit}", bytes >> bits),
        None => bytes.to_string(),
    }
}
