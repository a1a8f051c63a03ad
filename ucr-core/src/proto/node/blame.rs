//! Naming the rank that failed first, when others have ended because of it, and ending a job that has
//! no launcher to do it.

use super::Node;
use crate::error::ErrorKind;
use crate::proto::frames::Blame;
use crate::proto::id::PeerId;
use crate::proto::peer::Culprit;

impl Node {
    /// Notes that the peer's end has made an operation fail. If it is the first rank to do so, the
    /// other ranks are told at once, since the program may exit on the error without another call.
    #[cold]
    pub(super) fn blame(&mut self, id: PeerId) -> Option<()> {
        let peer = self.peers.get(id).filter(|peer| !peer.closing.is_on_purpose())?;
        let died = peer.wire().fault()?.kind() != ErrorKind::Closed;
        let culprit =
            peer.job.blames.unwrap_or(Culprit { worker: peer.conn.identity.worker?, died });
        let is_news = self.first_failure.is_none_or(|known| culprit.died && !known.died);
        self.peers.rank_of(culprit.worker).filter(|_| is_news)?;
        self.first_failure = Some(culprit);
        let open = self.peers.iter().filter(|peer| peer.conn.wire.is_open());
        let open: Vec<_> =
            open.filter_map(|it| Some((it.id(), it.conn.identity.worker?))).collect();
        for (id, worker) in open {
            if self.peers.rank_of(worker).is_some() {
                self.peers
                    .get(id)?
                    .wire()
                    .send(Blame { culprit: culprit.worker, died: culprit.died });
                self.attend(id);
            }
        }
        Some(())
    }

    /// Adds to the fault of a rank that has ended which other rank had failed before it.
    pub(super) fn name_first_failure(&mut self, id: PeerId) -> Option<()> {
        let peer = self.peers.get(id).filter(|peer| !peer.closing.is_on_purpose())?;
        let (worker, culprit) =
            (peer.conn.identity.worker?, peer.job.blames.or(self.first_failure)?);
        self.peers.rank_of(worker).filter(|_| culprit.worker != worker)?;
        let rank = self.peers.rank_of(culprit.worker)?;
        let what =
            if culprit.died { "failed first" } else { "left first, while it was still needed" };
        let wire = self.peers.get(id)?.wire();
        let fault = wire.fault().map(|it| it.reworded(format!("{it}; rank {rank} had {what}")));
        wire.replace_fault(fault).map(drop)
    }

    /// Acts on the abort of a peer that is being retired, if it is a rank. A rank's exit fails only
    /// what waits for that rank. Its abort also fails the receives from any peer.
    pub(super) fn honour_job_abort(&mut self, id: PeerId) -> Option<()> {
        let peer = self.peers.get(id).filter(|peer| peer.job.aborts)?;
        let (worker, error) = (peer.conn.identity.worker?, peer.wire().fault()?.clone());
        self.peers.rank_of(worker)?;
        self.common.inbox.fail_receives(&mut self.common.ops, PeerId::ANY, &error);
        self.job_abort.get_or_insert(error);
        self.blame(id)
    }
}
