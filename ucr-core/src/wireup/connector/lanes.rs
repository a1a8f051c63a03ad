//! Making the lane and the bulk methods that a handshake has agreed on. A new lane is added here.

use ucr_transports::channel::Channel;
use ucr_transports::cma::{CmaCopy, Rights};
use ucr_transports::lane::AnyLane;
use ucr_transports::mm::{HeapCopy, MmLane, SelfCopy, Terms};
use ucr_transports::sys::socket;
use ucr_transports::tcp::SocketLane;
use ucr_transports::verbs::{Rdma, Role};

use super::Connector;
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Lane;
use crate::proto::connection::Identity;
use crate::proto::id::PeerId;
use crate::proto::methods::Methods;
use crate::proto::node::Node;
use crate::select::{self, Lanes, Meeting, Side};
use crate::token::Token;
use crate::wireup::attempt::Prepared;
use crate::wireup::fabric::WorkerFabric;
use crate::wireup::message::Trial;

impl Connector {
    /// Opens a peer on a socket that both sides have agreed on.
    pub(super) fn open(
        &mut self,
        node: &mut Node,
        (id, channel): (PeerId, Channel),
        (ours, theirs): (Prepared, Trial),
        segment_errno: i32,
    ) -> Option<()> {
        let (Prepared { profile, trial, process, segment }, local) = (ours, &self.local);
        let segment_errno =
            [segment_errno, profile.segment_errno].into_iter().find(|&errno| errno != 0);
        let meeting = if segment.is_some() {
            Meeting::SharedMemory
        } else {
            Meeting::Network { segment_errno }
        };
        let here = Side { facts: &local.facts(), lanes: local.lanes, attach: trial.attach };
        let there = Side { facts: &profile.facts, lanes: profile.lanes, attach: theirs.attach };
        let (mut lanes, peer) = (select::select(here, there, meeting), node.peer(id)?);
        if let Some(host) = &profile.facts.host_name {
            let name = format!("{} on {host}", peer.wire().name());
            peer.wire().rename(name);
        }
        peer.identity().sessions.1 = profile.session;
        peer.identity().is_same_user = segment.is_some() && socket::is_same_user(channel.socket());
        let (identity, mut methods) = (*peer.identity(), Methods::default());
        if segment.is_none() {
            lanes.routes.extend(local.publisher.view().route_of(channel.socket()));
        }
        let socket = SocketLane::new(channel, self.poller.clone(), Token::Socket(id).encode());
        let allows = |lane| lanes.refusals.iter().all(|refusal| refusal.lane != lane);
        if let Some(segment) = segment {
            let heap = identity.is_trusted().then(|| local.host.heap.clone());
            methods.push(Lane::Mm, Box::new(HeapCopy::new(heap)));
            if lanes.bulk.contains(&Lane::Cma) {
                let peer_writes = local.beacon.as_ref().is_some_and(|it| it.proof == theirs.proof);
                let rights = Rights { process, writes: trial.proof != 0, peer_writes };
                methods.push(Lane::Cma, Box::new(CmaCopy::new(rights)));
            }
            let terms = Terms {
                trusted: !identity.is_stranger,
                have_membarrier: profile.barrier && local.host.has_membarrier(),
                exit_token: Token::Exit(id).encode(),
            };
            peer.attach(
                AnyLane::Inlined(MmLane::new(segment, socket, terms)),
                methods,
                profile.credit,
            );
        } else if allows(Lane::Rc) || allows(Lane::Ud) {
            let role = Role {
                leads: identity.sessions.0 > identity.sessions.1,
                trusts: !identity.is_stranger,
                socket_carries: lanes.message.is_some(),
            };
            let fabric =
                self.fabric.get_or_insert_with(|| WorkerFabric::new(local.host.adapters()));
            methods.push(Lane::Rc, Box::new(Rdma::default()));
            peer.attach(
                AnyLane::Boxed(Box::new(fabric.lane(id, socket, role))),
                methods,
                profile.credit,
            );
            if let Err(error) = fabric.watch(&self.poller) {
                let (wire, text) =
                    (peer.wire(), format!("its devices cannot be watched ({error})"));
                wire.fail_with(wire.error(ErrorKind::Resource, text).caused_by(error));
            }
            // The peer opens when a path has passed its trial, or none can.
            peer.lanes().refusals = lanes.refusals;
            peer.lanes().routes = lanes.routes;
            node.attend(id);
            return Some(());
        } else {
            local.host.adviser.note_routes(&lanes.routes);
            peer.attach(AnyLane::Boxed(Box::new(socket)), methods, profile.credit);
        }
        node.open(id, lanes);
        Some(())
    }

    /// Opens the peer that is this worker itself.
    pub(super) fn open_looped(&self, node: &mut Node) -> Result<PeerId> {
        let lane = MmLane::to_self().map_err(|error| Error::system("map memory", error))?;
        let identity = Identity { worker: Some(self.local.address.id), ..Identity::default() };
        let id = node.add_peer("this worker".into(), identity)?;
        super::note_rank(node, self.local.address.id);
        let (credit, mut methods) = (node.first_credit(id), Methods::default());
        methods.push(Lane::Loopback, Box::new(SelfCopy));
        if let Some(peer) = node.peer(id) {
            peer.attach(AnyLane::Boxed(Box::new(lane)), methods, credit);
        }
        let lane = Lane::Loopback;
        node.open(id, Lanes { message: Some(lane), bulk: vec![lane], ..Lanes::default() });
        Ok(id)
    }
}
