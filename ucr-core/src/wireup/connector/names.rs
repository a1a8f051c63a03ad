//! Dialling a listener by its host's name, which may stand for several addresses.

use std::net::SocketAddr;
use std::time::Duration;

use ucr_transports::sys::resolver::Lookup;

use super::{Connector, STRANGER};
use crate::error::{Error, ErrorKind, Result, explain};
use crate::proto::id::PeerId;
use crate::proto::node::Node;
use crate::wireup::network::MOST_WAYS;
use crate::wireup::route::Route;

/// One lookup serves all the dials to its host and port that start before it ends.
pub(super) struct Pending {
    lookup: Lookup,
    since: Duration,
    peers: Vec<PeerId>,
}

impl Connector {
    /// Starts a connection to a listener.
    pub fn dial(&mut self, node: &mut Node, listener: SocketAddr) -> Result<PeerId> {
        let id = node.add_peer(format!("server {listener}"), STRANGER)?;
        self.dial_of(id).routes.push_back(Route::Listener(listener));
        self.carry_on(node, id);
        Ok(id)
    }

    /// The same once the resolver has answered.
    pub fn dial_host(&mut self, node: &mut Node, host: &str, port: u16) -> Result<PeerId> {
        // An answer that nobody has waited for may be old.
        self.take_answers(node);
        let name = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let id = node.add_peer(format!("server {name}:{port}"), STRANGER)?;
        self.dial_of(id).is_resolving = true;
        let start =
            || Pending { lookup: Lookup::start(host, port), since: self.now, peers: Vec::new() };
        self.lookups.entry((host.into(), port)).or_insert_with(start).peers.push(id);
        self.take_answers(node);
        Ok(id)
    }

    /// How soon to look for answers. The pauses grow with the wait.
    pub(super) fn time_to_answers(&self) -> Option<Duration> {
        let awaited = self.lookups.values().filter(|it| !it.peers.is_empty());
        awaited.map(|it| (self.now - it.since) / 4).min()
    }

    pub(super) fn take_answers(&mut self, node: &mut Node) {
        let mut answers = Vec::new();
        self.lookups.retain(|_, Pending { lookup, peers, .. }| {
            peers.retain(|id| self.dials.contains_key(id));
            let answer = lookup.wait(Duration::ZERO);
            answer.map(|answer| answers.push((std::mem::take(peers), answer))).is_none()
        });
        for (peers, answer) in answers {
            let answer = answer.map_err(|error| {
                let why = format!("its name cannot be resolved: {}", explain(&error));
                Error::new(ErrorKind::Unreachable, why).caused_by(error)
            });
            for id in peers {
                match &answer {
                    Ok(addresses) => {
                        let dial = self.dial_of(id);
                        dial.is_resolving = false;
                        dial.routes
                            .extend(addresses.iter().take(MOST_WAYS).copied().map(Route::Listener));
                        self.carry_on(node, id)
                    }
                    Err(error) => self.give_up(node, id, error),
                };
            }
        }
    }

    /// Leaves a listener's other addresses alone once a request has gone to one of them, since each
    /// request would reach the server as another client.
    pub(super) fn settle_on(&mut self, index: usize) -> Option<()> {
        let id = Some(&self.attempts[index]).filter(|it| it.has_requested())?.peer?;
        for other in self.dials.get(&id)?.attempts.clone() {
            if other != index {
                self.put_off(id, other);
            }
        }
        Some(())
    }
}
