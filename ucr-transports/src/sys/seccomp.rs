//! Finds out, without being killed, whether a seccomp filter kills the caller of a system call.

use std::io;
use std::ptr::null;

/// Whether a filter may be active on this thread.
pub fn filtered() -> bool {
    // SAFETY: PR_GET_SECCOMP takes no pointer.
    let mode = unsafe { libc::prctl(libc::PR_GET_SECCOMP, 0, 0, 0, 0) };
    // EINVAL comes from a kernel without seccomp; any other error comes from a filter.
    mode > 0 || mode < 0 && io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL)
}

/// Whether this thread can run `call` without being killed.
///
/// Under a filter `call` runs in a throwaway child, so it may do nothing but make system calls.
/// The child sends no SIGCHLD, is invisible to a plain `wait`, and leaves no core file.
///
/// # Errors
/// If the child cannot start, or something else ends it; `EOPNOTSUPP` under valgrind. That says
/// nothing about the filter.
pub(crate) fn survives(call: impl FnOnce()) -> io::Result<bool> {
    if !filtered() {
        return Ok(true);
    } else if super::memcheck::is_running() {
        // Valgrind would report on the child's copy of the heap, or never finish with it.
        return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
    }
    // SAFETY: the child has its own copy of memory and makes only system calls, so no lock that
    // another thread held matters. With every signal blocked, none of the application's handlers runs there.
    let status = super::signals::all_blocked(|| unsafe {
        let child =
            libc::syscall(libc::SYS_clone, 0_usize, null::<u8>(), 0_usize, 0_usize, 0_usize);
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0);
            call();
            libc::_exit(0);
        }
        let mut status = 0;
        if child < 0 || libc::waitpid(child as libc::pid_t, &mut status, libc::__WCLONE) < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(status)
    })?;
    match libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)) {
        None => Ok(true),
        Some(libc::SIGSYS) => Ok(false),
        Some(_) => Err(io::Error::from_raw_os_error(libc::EINTR)),
    }
}
