//! Whether the kernel can watch memory, and if not, why.

use std::io;

use linux_raw_sys::general::{UFFD_FEATURE_EXACT_ADDRESS, UFFD_FEATURE_PAGEFAULT_FLAG_WP};
use rustix::io::Errno;

use super::kernel::{Standing, Userfaultfd};
use crate::sys::mapping::Mapping;
use crate::sys::shortage::Limit;
use crate::sys::{memcheck, seccomp};

/// Before this release pending events were a flag, which the first of two unmaps would clear.
const OLDEST_LINUX: [u32; 2] = [5, 15];
const ALLOW: &str = "allow that call in the seccomp profile of the container or the service";
const UPGRADE: &str = "use Linux 5.15 or later with CONFIG_USERFAULTFD, or on AArch64 6.10";

/// A userfaultfd that has shown that it answers as the cache expects.
pub fn open() -> Result<Userfaultfd, String> {
    if memcheck::is_running() {
        return Err("valgrind has no userfaultfd; run without it".into());
    }
    match Userfaultfd::may_be_asked_for() {
        Ok(true) => {}
        Ok(false) => return Err(format!("a seccomp filter kills callers of userfaultfd; {ALLOW}")),
        Err(error) => return Err(failure("cannot try userfaultfd under a seccomp filter", &error)),
    }
    let (kernel, features) = Userfaultfd::open().map_err(|error| refusal(&error))?;
    let has = |feature: u32| features & u64::from(feature) != 0;
    // Distributions bring the code of later releases to old ones, which this later feature shows.
    let recent = release() >= OLDEST_LINUX || has(UFFD_FEATURE_EXACT_ADDRESS);
    if !recent || !has(UFFD_FEATURE_PAGEFAULT_FLAG_WP) {
        return Err(format!("this kernel's userfaultfd is too old; {UPGRADE}"));
    }
    match tells_watched_from_unwatched(&kernel) {
        Ok(true) => Ok(kernel),
        Ok(false) => Err(format!("this kernel's userfaultfd hides what it watches; {UPGRADE}")),
        Err(error) => Err(failure("userfaultfd cannot watch a page", &error)),
    }
}

/// An error's text, with the limit that is behind it.
pub fn failure(what: &str, error: &io::Error) -> String {
    match Limit::behind(error, None) {
        Some(limit) => format!("{what}: {error}; {limit}"),
        None => format!("{what}: {error}"),
    }
}

fn refusal(error: &io::Error) -> String {
    match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::NOSYS | Errno::ACCESS) if seccomp::filtered() => format!(
            "userfaultfd is refused under a seccomp filter: {error}; {ALLOW}, or give access to \
             /dev/userfaultfd"
        ),
        Some(Errno::PERM | Errno::ACCESS) => format!(
            "userfaultfd is refused: {error}; allow it in the policy of SELinux or AppArmor"
        ),
        Some(Errno::NOSYS | Errno::INVAL) => {
            format!("this kernel has no userfaultfd for ordinary users: {error}; {UPGRADE}")
        }
        _ => failure("cannot open a userfaultfd", error),
    }
}

fn release() -> [u32; 2] {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|it: char| !it.is_ascii_digit());
    [(); 2].map(|()| numbers.next().and_then(|it| it.parse().ok()).unwrap_or(0))
}

fn tells_watched_from_unwatched(kernel: &Userfaultfd) -> io::Result<bool> {
    let memory = Mapping::private(0, rustix::param::page_size())?;
    let page = memory.start().addr()..memory.start().addr() + memory.size();
    // The advice keeps the page from merging with a neighbour, which another watcher may take whole.
    memory.wipe_in_children()?;
    kernel.register(&page)?;
    let watched = kernel.standing(&page);
    if let Err(error) = kernel.unregister(&page) {
        // Nobody reads events yet, so unmapping the page would never return.
        std::mem::forget(memory);
        return Err(error.into());
    }
    Ok((watched, kernel.standing(&page)) == (Standing::Watched, Standing::Unwatched))
}
