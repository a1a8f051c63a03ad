//! Why cross-memory attach was refused.

use std::io;

use rustix::io::Errno;

use super::{Side, differ};
use crate::lane::{Cause, Lane, Refusal};

/// The result of trying to read another process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    /// It read the peer's cookie.
    Works,
    /// The lane is off, or the peer is not local.
    Untried,
    /// The peer has no pid in this pid namespace.
    Invisible,
    /// A seccomp filter kills the caller.
    Fatal,
    /// The call failed with this error number, unless this comes from [`Self::unprobed`].
    Failed(i32),
}

/// Marks the error number of a probe's child process, as opposed to that of the call itself.
const UNPROBED: i32 = 1 << 16;

impl Attach {
    /// The call was not risked, because the child that tries it under a seccomp filter could not run.
    pub fn unprobed(error: &io::Error) -> Self {
        Self::Failed(UNPROBED | error.raw_os_error().unwrap_or(libc::EIO))
    }

    /// The refusal for an [`unprobed`](Self::unprobed) call.
    pub fn unprobed_refusal(self) -> Option<Refusal> {
        let Self::Failed(code @ UNPROBED..) = self else { return None };
        let (why, remedy) = match code - UNPROBED {
            libc::EAGAIN => (
                "the limit on processes is reached (EAGAIN)".into(),
                "Raise `ulimit -u` or the cgroup's pids.max; each new connection tries again.",
            ),
            libc::EOPNOTSUPP => {
                ("a process runs under valgrind".into(), "Run it without valgrind to get cma back.")
            }
            errno => (
                io::Error::from_raw_os_error(errno).to_string(),
                "Let the process fork; each new connection tries again.",
            ),
        };
        let reason = format!(
            "the child process that tries process_vm_readv cannot run: {why}; using shared-memory copy"
        );
        Some(Refusal::new(Lane::Cma, Cause::TrialFailed, reason, remedy))
    }
}

const ALLOW_THE_CALLS: &str =
    "Allow process_vm_readv and process_vm_writev in the seccomp profile.";

/// `None` if either side can reach the other's memory, since that side then does the copying.
pub fn refusal(here: Side, there: Side) -> Option<Refusal> {
    let attaches = [here.attach, there.attach];
    if attaches.contains(&Attach::Works) {
        return None;
    } else if let Some(refusal) = attaches.into_iter().find_map(Attach::unprobed_refusal) {
        return Some(refusal);
    }
    let (ours, theirs) = (here.facts, there.facts);
    let filtered = ours.seccomp_mode == Some(2) || theirs.seccomp_mode == Some(2);
    let (missing, denied) = (
        attaches.contains(&Attach::Failed(libc::ENOSYS)),
        attaches.contains(&Attach::Failed(libc::EPERM)),
    );
    let scope = ours.ptrace_scope.max(theirs.ptrace_scope).unwrap_or(0);
    let (cause, reason, remedy): (_, String, _) = if attaches.contains(&Attach::Fatal) {
        (
            Cause::Seccomp,
            "a seccomp filter kills callers of process_vm_readv".into(),
            ALLOW_THE_CALLS,
        )
    } else if missing && filtered {
        (Cause::Seccomp, "a seccomp filter hides process_vm_readv (ENOSYS)".into(), ALLOW_THE_CALLS)
    } else if missing {
        (
            Cause::NoKernelSupport,
            "the kernel lacks process_vm_readv".into(),
            "Use a kernel with CONFIG_CROSS_MEMORY_ATTACH.",
        )
    } else if denied && differ(ours.user_namespace, theirs.user_namespace) {
        let remedy = "Start both ranks in one container instance to get cma back.";
        (Cause::UserNamespace, "the peer is in another user namespace (EPERM)".into(), remedy)
    } else if attaches.contains(&Attach::Invisible) {
        let remedy =
            "Start both ranks in one container instance, or share the host's pid namespace.";
        (Cause::PidNamespace, "the peer is in another pid namespace".into(), remedy)
    } else if !denied {
        let error = attaches
            .into_iter()
            .find_map(|attach| if let Attach::Failed(errno) = attach { Some(errno) } else { None });
        let error = io::Error::from_raw_os_error(error.unwrap_or(libc::EIO));
        (
            Cause::TrialFailed,
            format!("a trial read failed: {error}"),
            "Leave cma out of UCR_TLS to skip the trial.",
        )
    } else if differ(ours.uid, theirs.uid) {
        (
            Cause::OtherUser,
            "the peer runs as another user (EPERM)".into(),
            "Run both ranks as one user.",
        )
    } else if ours.dumpable == Some(false) || theirs.dumpable == Some(false) {
        let remedy = "Make the program readable and not setuid, or call prctl(PR_SET_DUMPABLE, 1).";
        (Cause::NotDumpable, "a process is not dumpable (EPERM)".into(), remedy)
    } else if scope > 0 {
        let remedy = match scope {
            1 => "Set UCR_CMA_PTRACER=y, or kernel.yama.ptrace_scope=0.",
            _ => "Set kernel.yama.ptrace_scope=0, which from 3 takes a reboot.",
        };
        (Cause::PtraceScope, format!("Yama's ptrace_scope is {scope} (EPERM)"), remedy)
    } else if filtered {
        (
            Cause::Seccomp,
            "a seccomp filter refuses process_vm_readv (EPERM)".into(),
            ALLOW_THE_CALLS,
        )
    } else {
        let remedy = "Give both ranks the same user namespace, groups and capabilities, and check the security module's policy.";
        (
            Cause::PermissionDenied,
            "the kernel denies access to the peer's memory (EPERM)".into(),
            remedy,
        )
    };
    Some(Refusal::new(Lane::Cma, cause, reason + "; using shared-memory copy", remedy))
}

/// The refusal of a direction that worked at wire-up and has failed since.
pub fn cma_revoked(error: Errno) -> Refusal {
    let (cause, remedy) = match error {
        Errno::PERM => (
            Cause::PermissionDenied,
            "Keep both processes dumpable, under one user, and let seccomp allow the calls.",
        ),
        Errno::NOSYS => (Cause::Seccomp, ALLOW_THE_CALLS),
        _ => (Cause::TrialFailed, "Send from and receive into memory that the kernel can pin."),
    };
    Refusal::new(
        Lane::Cma,
        cause,
        format!("a copy failed mid-run: {error}; using shared-memory copy"),
        remedy,
    )
}
