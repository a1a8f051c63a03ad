//! Naming the rank that failed first, when others have ended because of it.

use super::id::{PeerId, WorkerId};
use super::kind;
use super::peer::Peers;
use crate::error::{Error, ErrorKind};

/// A rank whose end has made an operation fail.
#[derive(Clone, Copy)]
pub struct Culprit {
    pub worker: WorkerId,
    /// Otherwise it dropped its worker, as a rank does that has failed, or has simply finished.
    pub died: bool,
}

impl Peers {
    /// Notes that the peer's end has made an operation fail. If it is the first rank to do so, the
    /// other ranks are told at once, since the program may exit on the error without another call.
    #[cold]
    pub fn blame(&mut self, id: PeerId) -> Option<()> {
        let peer = self.get(id).filter(|peer| !peer.closed_on_purpose)?;
        let died = peer.fault.as_ref()?.kind() != ErrorKind::Closed;
        let culprit = peer.blames.unwrap_or(Culprit { worker: peer.remote?, died });
        let is_news = self.first_failure.is_none_or(|known| culprit.died && !known.died);
        self.rank_of(culprit.worker).filter(|_| is_news)?;
        self.first_failure = Some(culprit);
        let open = self.iter().filter(|peer| peer.is_open());
        for (id, worker) in
            open.filter_map(|peer| Some((peer.id, peer.remote?))).collect::<Vec<_>>()
        {
            if self.rank_of(worker).is_some() {
                let flags = if culprit.died { kind::DIED } else { 0 };
                self.get(id)?.control(kind::BLAME, flags, culprit.worker.0, []);
            }
        }
        Some(())
    }

    /// Adds to the fault of a rank that has ended which other rank had failed before it.
    pub fn name_first_failure(&mut self, id: PeerId) -> Option<()> {
        let known = self.first_failure;
        let peer = self.get(id).filter(|peer| !peer.closed_on_purpose)?;
        let (worker, culprit) = (peer.remote?, peer.blames.or(known)?);
        self.rank_of(worker).filter(|_| culprit.worker != worker)?;
        let rank = self.rank_of(culprit.worker)?;
        let what =
            if culprit.died { "failed first" } else { "left first, while it was still needed" };
        let fault = self.get(id)?.fault.as_mut()?;
        *fault = Error::new(fault.kind(), format!("{fault}; rank {rank} had {what}"));
        Some(())
    }
}
