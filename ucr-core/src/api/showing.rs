//! Putting collectives on show for `ucr-info -p`.

use std::fmt::Display;
use std::time::Instant;

use super::worker::Worker;
use crate::engine::Collective;
use crate::proto::id::PeerId;

/// Keeps a collective on show until it is dropped.
pub(crate) struct ShownCollective {
    worker: Worker,
    /// `None` in a forked child.
    key: Option<usize>,
}

impl Worker {
    /// Shows a collective that is nonblocking, or that `blocks` the thread and has had to wait.
    ///
    /// `call` reads like "allreduce of 4 x u64 with Sum (call 3)". It is formatted only when
    /// somebody asks, inside the engine and perhaps on another thread.
    pub(crate) fn show_collective(
        &self,
        call: impl Display + Send + 'static,
        since: Instant,
        blocks: bool,
    ) -> ShownCollective {
        let shown = Collective { call: Box::new(call), since, blocks, waits_for: Vec::new() };
        let key = self.inspect().ok().map(|mut engine| engine.activity.collectives.insert(shown));
        ShownCollective { worker: self.clone(), key }
    }
}

impl ShownCollective {
    /// Replaces the peers that its present step needs.
    pub(crate) fn set_waiting_for(&self, peers: impl IntoIterator<Item = PeerId>) {
        // The iterator may call the worker, so it is used up before the engine is entered.
        let peers = Vec::from_iter(peers);
        self.change(|shown| shown.waits_for = peers);
    }

    fn change(&self, change: impl FnOnce(&mut Collective)) {
        if let (Some(key), Ok(mut engine)) = (self.key, self.worker.inspect()) {
            engine.activity.collectives.get_mut(key).map(change);
        }
    }
}

impl Drop for ShownCollective {
    fn drop(&mut self) {
        if let (Some(key), Ok(mut engine)) = (self.key, self.worker.inspect()) {
            engine.activity.collectives.try_remove(key);
        }
    }
}
