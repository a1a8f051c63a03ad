//! Waiting for the worker's descriptors, and taking the devices' completions.

use std::time::{Duration, Instant};

use ucr_transports::verbs::VerbsLane;

use super::Engine;
use crate::error::Error;
use crate::token::Token;

pub(super) const DIED: &str = "the peer has exited or died without closing the endpoint";

impl Engine {
    /// Waits up to `timeout` for the descriptors, handles them, and tells whether anything happened.
    pub fn poll(&mut self, timeout: Duration) -> bool {
        if !timeout.is_zero() {
            self.poll_every_socket();
        }
        let mut tokens = std::mem::take(&mut self.tokens);
        tokens.extend(self.unpolled_peer().map(|id| Token::Socket(id).encode()));
        if let Err(error) = self.poller.wait(timeout, &mut tokens) {
            self.fail_all(&Error::system("wait for the sockets", error));
        }
        let (any, mut worked) = (!tokens.is_empty(), false);
        for token in tokens.drain(..).map(Token::decode) {
            worked |= matches!(token, Token::Listener(_) | Token::Attempt(_) | Token::Exit(_));
            match token {
                Token::Timer => {}
                Token::Wake => worked |= self.sleep.silence(),
                Token::Listener(index) => self.wire_up(|it, node| it.on_listener(node, index)),
                Token::Attempt(index) => self.wire_up(|it, node| it.on_attempt(node, index)),
                Token::Socket(id) => {
                    self.node.peer(id).into_iter().for_each(|peer| peer.note_fetchable());
                    self.node.attend(id);
                }
                Token::Fabric => worked |= self.poll_fabric(true),
                Token::Exit(id) => self.node.hang_up(id, DIED),
            }
        }
        self.tokens = tokens;
        worked |= !timeout.is_zero() && self.poll_fabric(false);
        let has_served = (any || worked) && self.node.has_agenda() && self.serve_agenda();
        has_served || worked
    }

    /// Hands the fabric's events to their lanes, and tells whether anything happened.
    pub(super) fn poll_fabric(&mut self, is_readable: bool) -> bool {
        let verbs = if is_readable { self.connector.any_fabric() } else { self.connector.fabric() };
        let Some(verbs) = verbs else { return false };
        let mut worked = if is_readable { verbs.lock().on_readable() } else { verbs.lock().poll() };
        while let Some((id, event)) = verbs.next_event() {
            if let Some(wire) = self.node.peer(id).map(|peer| peer.wire()) {
                wire.lane()
                    .downcast::<VerbsLane>()
                    .into_iter()
                    .zip([event])
                    .for_each(|(it, event)| it.on_event(event));
                wire.note_work();
                self.node.attend(id);
            }
            worked = true;
        }
        worked
    }

    /// How long the fabric lets the worker sleep, if at all.
    pub(super) fn arm_fabric(&mut self) -> Option<Duration> {
        let Some(verbs) = self.connector.fabric() else { return Some(Duration::MAX) };
        let mut fabric = verbs.lock();
        // A timer of zero would never fire.
        let left = |due: Instant| {
            due.saturating_duration_since(Instant::now()).max(Duration::from_micros(1))
        };
        let longest = fabric.arm().then(|| fabric.deadline().map_or(Duration::MAX, left));
        drop(fabric);
        if longest.is_none() {
            self.poll_fabric(false);
        }
        longest
    }
}
