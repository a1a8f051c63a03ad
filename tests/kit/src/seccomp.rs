//! Seccomp filters that refuse chosen system calls.

use std::io;

use libc::{c_long, sock_filter};

use crate::confine::checked;

/// `process_vm_readv` and `process_vm_writev`.
pub const CMA_CALLS: &[c_long] = &[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];

/// What happens to a denied call.
#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    /// It fails with this error number.
    Errno(i32),
    /// The process dies of `SIGSYS`.
    Kill,
}

const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
const EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ;
const AT_LEAST: u32 = libc::BPF_JMP | libc::BPF_JGE;

/// Denies `calls` to every thread of this process, and to its children, from now on.
pub fn deny(calls: &[c_long], verdict: Verdict) {
    for &call in calls {
        deny_when(call, 0, 0, verdict);
    }
}

/// Like [`deny`], but only if the low half of argument number `argument` is at least `least`.
pub fn deny_when(call: c_long, argument: u32, least: u32, verdict: Verdict) {
    install(call, argument, least, verdict).expect("cannot install a seccomp filter");
}

fn install(call: c_long, argument: u32, least: u32, verdict: Verdict) -> io::Result<()> {
    let step =
        |code: u32, k, skip_if_not| sock_filter { code: code as u16, jt: 0, jf: skip_if_not, k };
    let action = match verdict {
        Verdict::Errno(number) => libc::SECCOMP_RET_ERRNO | number as u32,
        Verdict::Kill => libc::SECCOMP_RET_KILL_PROCESS,
    };
    // The offsets are those of `seccomp_data` on a little-endian machine.
    let mut code = [
        step(LOAD, 0, 0),
        step(EQUAL, call as u32, 3),
        step(LOAD, 16 + 8 * argument, 0),
        step(AT_LEAST, least, 1),
        step(libc::BPF_RET, action, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: `program` describes `code`, and both outlive the call.
    checked("seccomp", unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })
}
