//! Which lanes reach a peer, and why the others do not: a pure function of facts and trials.

mod cma;
mod report;
pub(crate) mod verbs;

pub use self::cma::{Attach, cma_revoked};
pub(crate) use self::report::Unmapped;
pub use self::report::{Lanes, Protocol, Route, SizeRange, Traffic};
use crate::lane::{Cause, Lane, LaneSet, Refusal};
use crate::probe::Facts;

/// What one side brings to the choice.
#[derive(Clone, Copy, Debug)]
pub struct Side<'a> {
    /// What it probed.
    pub facts: &'a Facts,
    /// What its settings allow.
    pub lanes: LaneSet,
    /// What happened when it tried to read the other side's memory.
    pub attach: Attach,
}

/// How the two sides reached each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meeting {
    /// Over a unix socket, and both have mapped the segment.
    SharedMemory,
    /// Over TCP.
    Network {
        /// The error that kept them from sharing a segment, other than that no unix socket was there.
        segment_errno: Option<i32>,
    },
}

/// Ranks the lanes. Both sides get the same ranking from the same input.
///
/// Only the trials decide. The facts serve to name the cause of each refusal.
pub fn select(here: Side, there: Side, meeting: Meeting) -> Lanes {
    let shared_memory = match meeting {
        Meeting::SharedMemory => None,
        Meeting::Network { segment_errno } => Some(
            disabled(Lane::Mm, here.lanes, there.lanes)
                .unwrap_or_else(|| apart(here.facts, there.facts, segment_errno)),
        ),
    };
    let cma = disabled(Lane::Cma, here.lanes, there.lanes).or_else(|| match &shared_memory {
        Some(mm) => Some(Refusal::new(
            Lane::Cma,
            mm.cause,
            "it works only beside mm, which is refused",
            &mm.remedy,
        )),
        None => cma::refusal(here, there),
    });
    let tcp = disabled(Lane::Tcp, here.lanes, there.lanes);
    // Only the fabric's own trials can choose these, later. Shared memory makes them needless.
    let [rc, ud] = [Lane::Rc, Lane::Ud]
        .map(|lane| shared_memory.as_ref().and_then(|_| disabled(lane, here.lanes, there.lanes)));
    let message = match meeting {
        Meeting::SharedMemory => Some(Lane::Mm),
        Meeting::Network { .. } => tcp.is_none().then_some(Lane::Tcp),
    };
    Lanes {
        message,
        bulk: cma.is_none().then_some(Lane::Cma).into_iter().chain(message).collect(),
        refusals: [shared_memory, cma, rc, ud, tcp].into_iter().flatten().collect(),
        ..Lanes::default()
    }
}

/// The refusal of a lane that either side's settings leave out.
pub fn disabled(lane: Lane, here: LaneSet, there: LaneSet) -> Option<Refusal> {
    let side = match (here.contains(lane), there.contains(lane)) {
        (true, true) => return None,
        (false, true) => "on this side",
        (true, false) => "on the peer's side",
        (false, false) => "on both sides",
    };
    let settings = if lane == Lane::Tcp { "UCR_TLS or UCR_NET_DEVICES" } else { "UCR_TLS" };
    Some(Refusal::new(
        lane,
        Cause::Disabled,
        format!("{settings} leaves it out {side}"),
        format!("Allow it in {settings}."),
    ))
}

/// Whether both values are known, and differ.
fn differ<T: PartialEq>(here: Option<T>, there: Option<T>) -> bool {
    here.zip(there).is_some_and(|(here, there)| here != there)
}

/// Why two sides that both allow shared memory did not get it.
fn apart(here: &Facts, there: &Facts, segment_errno: Option<i32>) -> Refusal {
    const SHARE_A_DIRECTORY: &str =
        "On one host, set UCR_SOCKET_DIR on both sides to a directory that both can see.";
    let is_other_host = differ(here.boot_id, there.boot_id);
    let (cause, reason, remedy) = if let Some(errno) = segment_errno.filter(|_| !is_other_host) {
        let reason =
            format!("no segment could be shared: {}", std::io::Error::from_raw_os_error(errno));
        (
            Cause::NoSharedMemory,
            reason,
            match errno {
                libc::EMFILE | libc::ETOOMANYREFS => {
                    "Raise the descriptor limit (ulimit -n) on both sides."
                }
                _ => "Allow memfd_create or give /dev/shm room, and check ulimit -n and -f.",
            },
        )
    } else if is_other_host {
        (
            Cause::OtherHost,
            "the peer is on another host".into(),
            "Only ranks on one host share memory.",
        )
    } else if differ(here.network_namespace, there.network_namespace) {
        (
            Cause::NetworkNamespace,
            "the peer is in another network namespace".into(),
            SHARE_A_DIRECTORY,
        )
    } else {
        let reason = "the peer's local socket is out of reach: it is on another host or in another network namespace";
        (Cause::TrialFailed, reason.into(), SHARE_A_DIRECTORY)
    };
    Refusal::new(Lane::Mm, cause, reason, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(here: (&Facts, Attach), there: (&Facts, Attach), meeting: Meeting) -> Lanes {
        let side = |(facts, attach)| Side { facts, attach, lanes: LaneSet::ALL };
        select(side(here), side(there), meeting)
    }

    #[test]
    fn a_trial_that_works_outweighs_facts_that_look_bad() {
        let (one, other) = (
            Facts { boot_id: Some(1), ..Facts::default() },
            Facts { boot_id: Some(2), ptrace_scope: Some(3), ..Facts::default() },
        );
        let lanes = choose(
            (&one, Attach::Works),
            (&other, Attach::Failed(libc::EPERM)),
            Meeting::SharedMemory,
        );
        assert_eq!(
            (lanes.message, lanes.bulk, lanes.refusals),
            (Some(Lane::Mm), vec![Lane::Cma, Lane::Mm], vec![])
        );
    }

    #[test]
    fn the_facts_name_the_cause_of_a_denied_attach() {
        let plain = Facts { user_namespace: Some(1), uid: Some(1), ..Facts::default() };
        for (facts, cause) in [
            (Facts { user_namespace: Some(2), ..plain.clone() }, Cause::UserNamespace),
            (Facts { uid: Some(2), ..plain.clone() }, Cause::OtherUser),
            (Facts { dumpable: Some(false), ..plain.clone() }, Cause::NotDumpable),
            (Facts { ptrace_scope: Some(1), ..plain.clone() }, Cause::PtraceScope),
            (Facts { seccomp_mode: Some(2), ..plain.clone() }, Cause::Seccomp),
            (Facts::default(), Cause::PermissionDenied),
        ] {
            let denied = Attach::Failed(libc::EPERM);
            let lanes = choose((&plain, denied), (&facts, denied), Meeting::SharedMemory);
            assert_eq!((lanes.bulk, lanes.refusals[0].cause), (vec![Lane::Mm], cause));
        }
    }

    #[test]
    fn one_boot_id_with_nothing_shared_falls_to_tcp() {
        let facts = Facts { boot_id: Some(1), network_namespace: Some(1), ..Facts::default() };
        let lanes = choose(
            (&facts, Attach::Untried),
            (&facts, Attach::Untried),
            Meeting::Network { segment_errno: None },
        );
        assert_eq!((lanes.message, lanes.refusals[0].cause), (Some(Lane::Tcp), Cause::TrialFailed));
    }
}
