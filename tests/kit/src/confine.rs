//! Puts the calling process into a [`Confinement`], and executes a command there.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, ptr};

use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, CpuSet};

use crate::pidns;
use crate::scenario::Confinement;
use crate::seccomp::{CMA_CALLS, Verdict, deny};

const UNIQUE_UID_BASE: u32 = 2_000_000_000;
const NEED_MOUNTS: [&str; 9] = [
    "pidns",
    "private-shm",
    "tiny-shm",
    "no-shm",
    "private-tmp",
    "no-proc",
    "no-sys",
    "uts",
    "nodump",
];

impl Confinement {
    /// Makes `command` run confined. Call this last: it captures the arguments and environment.
    /// The exit status is 125 if the scenario cannot be set up, 127 if the program is not found,
    /// and 126 if it cannot be executed.
    pub fn apply(&self, command: &mut Command) {
        self.apply_reporting(command, None);
    }

    /// In a pid namespace the command is a grandchild, whose pid is written to `report`.
    pub(crate) fn apply_reporting(&self, command: &mut Command, report: Option<PipeWriter>) {
        let (this, image) = (self.clone(), Image::of(command));
        let start = move || {
            let name = image.path.display();
            let opened = File::open(&image.path);
            let mut file = opened.unwrap_or_else(|error| fail(127, format!("{name}: {error}")));
            // A shell makes its background jobs ignore SIGINT, and children inherit that.
            // SAFETY: the default action needs no handler.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            if let Err(error) = this.enter(&image.path, &mut file, report.as_ref()) {
                fail(125, format!("cannot set up the scenario: {error}"));
            }
            fail(126, format!("{name}: {}", image.execute(&file)))
        };
        // SAFETY: after the fork the closure takes no lock but the allocator's, which the C library
        // resets in the child.
        unsafe { command.pre_exec(start) };
    }

    /// `opened` is the program, and is replaced if that is.
    fn enter(
        &self,
        program: &Path,
        opened: &mut File,
        report: Option<&PipeWriter>,
    ) -> io::Result<()> {
        let identity = std::process::id();
        let unique = |uid| if uid == 0 { UNIQUE_UID_BASE + identity } else { uid };
        let mut uid = self.value("other-uid").map(unique);
        if let Some(network) = &self.network {
            thread::move_into_link_name_space(network.as_fd(), None)?;
        }
        let mounts = NEED_MOUNTS.iter().any(|name| self.has(name));
        let network = self.has("netns") || self.has("no-net");
        let privileged = mounts || network || self.has("ipcns");
        if self.has("userns") || (privileged && !process::geteuid().is_root()) {
            // A user namespace maps only the uid that made it.
            uid.take().map(become_user).transpose()?;
            enter_user_namespace()?;
        }
        if self.has("ipcns") {
            unshare(libc::CLONE_NEWIPC)?;
        }
        if network {
            unshare(libc::CLONE_NEWNET)?;
            if !self.has("no-net") {
                raise_loopback()?;
            }
        }
        if mounts {
            unshare(libc::CLONE_NEWNS)?;
            mount("", "/", "", libc::MS_REC | libc::MS_PRIVATE, "")?;
            if self.has("pidns") {
                self.tie()?;
                pidns::enter(report)?;
                let flags = libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
                mount("proc", "/proc", "proc", flags, "")?;
            }
            self.change_mounts(program, opened, identity)?;
        }
        self.limit()?;
        uid.map(become_user).transpose()?;
        // Without this, uid 0 would regain its capabilities on exec.
        thread::set_no_new_privs(true)?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        thread::set_capabilities(None, sets)?;
        self.filter();
        self.tie()
    }

    /// The kernel forgets this setting when the uid changes.
    fn tie(&self) -> io::Result<()> {
        Ok(process::set_parent_process_death_signal(self.tied.then_some(Signal::KILL))?)
    }

    fn change_mounts(&self, program: &Path, opened: &mut File, identity: u32) -> io::Result<()> {
        if self.has("uts") {
            unshare(libc::CLONE_NEWUTS)?;
            let name = format!("confined-{identity}");
            rustix::system::sethostname(name.as_bytes())?;
            let hosts = format!("{}\n127.0.0.1 {name}\n", fs::read_to_string("/etc/hosts")?);
            cover("/etc/hosts".as_ref(), hosts.as_bytes(), 0o644)?;
        }
        if self.has("nodump") {
            // The kernel clears the dumpable flag on executing an unreadable file.
            *opened = cover(program, &*opened, 0o111)?;
        }
        if self.has("private-shm") {
            tmpfs("/dev/shm", 0, "")?;
        }
        if let Some(kib) = self.value("tiny-shm") {
            tmpfs("/dev/shm", 0, &format!(",size={kib}k"))?;
        }
        if self.has("private-tmp") {
            let shared = self.shared.as_ref().map(|path| (path, File::open(path)));
            tmpfs("/tmp", 0, "")?;
            if let Some((path, directory)) = shared {
                fs::create_dir_all(path)?;
                let directory = directory?;
                let source = format!("/proc/self/fd/{}", directory.as_raw_fd());
                mount(&source, path, "", libc::MS_BIND, "")?;
            }
        }
        for (name, path) in [("no-shm", "/dev/shm"), ("no-sys", "/sys"), ("no-proc", "/proc")] {
            if self.has(name) {
                tmpfs(path, libc::MS_RDONLY, "")?;
            }
        }
        Ok(())
    }

    fn limit(&self) -> io::Result<()> {
        if let Some(index) = self.value("one-cpu") {
            let (allowed, mut one) = (thread::sched_getaffinity(None)?, CpuSet::new());
            let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(index as usize);
            one.set(cpu.ok_or(io::Error::other("one-cpu: no such CPU"))?);
            thread::sched_setaffinity(None, &one)?;
        }
        let limits =
            [("low-memlock", Resource::Memlock, 1024), ("low-nofile", Resource::Nofile, 1)];
        for (name, resource, unit) in limits {
            if let Some(value) = self.value(name) {
                let limit = Some(u64::from(value) * unit);
                process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
            }
        }
        Ok(())
    }

    fn filter(&self) {
        for (name, calls, verdict) in [
            ("seccomp-enosys", CMA_CALLS, Verdict::Errno(libc::ENOSYS)),
            ("seccomp-eperm", CMA_CALLS, Verdict::Errno(libc::EPERM)),
            ("seccomp-kill", CMA_CALLS, Verdict::Kill),
            ("no-memfd", &[libc::SYS_memfd_create], Verdict::Errno(libc::ENOSYS)),
        ] {
            if self.has(name) {
                deny(calls, verdict);
            }
        }
    }
}

/// A command, ready for `execve`.
struct Image {
    path: PathBuf,
    arguments: Vec<CString>,
    environment: Vec<CString>,
}

impl Image {
    fn of(command: &Command) -> Self {
        let mut variables: BTreeMap<_, _> = env::vars_os().map(|(k, v)| (k, Some(v))).collect();
        variables.extend(command.get_envs().map(|(k, v)| (k.into(), v.map(OsString::from))));
        let program = command.get_program();
        let search = variables.get(OsStr::new("PATH")).cloned().flatten().unwrap_or_default();
        let found = env::split_paths(&search).map(|dir| dir.join(program)).find(|p| p.is_file());
        let entry = |(name, value): (OsString, Option<OsString>)| {
            Some(c_string([name, value?].join(OsStr::new("="))))
        };
        Self {
            path: found.filter(|_| !program.as_bytes().contains(&b'/')).unwrap_or(program.into()),
            arguments: [program].into_iter().chain(command.get_args()).map(c_string).collect(),
            environment: variables.into_iter().filter_map(entry).collect(),
        }
    }

    /// `opened` serves when the confinement hides the path: a checkout in `/tmp` or in a home
    /// directory that another uid cannot enter.
    fn execute(&self, opened: &File) -> io::Error {
        let pointers = |strings: &[CString]| -> Vec<_> {
            strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
        };
        let (arguments, environment) = (pointers(&self.arguments), pointers(&self.environment));
        // SAFETY: both arrays end with null and point to live C strings.
        unsafe {
            libc::execve(c_string(&self.path).as_ptr(), arguments.as_ptr(), environment.as_ptr());
            libc::fexecve(opened.as_raw_fd(), arguments.as_ptr(), environment.as_ptr());
        }
        io::Error::last_os_error()
    }
}

fn fail(status: i32, message: String) -> ! {
    // Another thread may have held the lock of `io::stderr` at the fork.
    let line = format!("confine: {message}\n");
    // SAFETY: `line` is valid for its length.
    unsafe {
        libc::write(2, line.as_ptr().cast(), line.len());
        libc::_exit(status)
    }
}

fn c_string(text: impl AsRef<OsStr>) -> CString {
    CString::new(text.as_ref().as_bytes()).expect("a NUL in a command")
}

/// Turns a C function's result into an error that names the call.
pub(crate) fn checked(call: &str, result: impl Into<i64>) -> io::Result<()> {
    match result.into() {
        -1 => Err(io::Error::other(format!("{call}: {}", io::Error::last_os_error()))),
        _ => Ok(()),
    }
}

pub(crate) fn unshare(namespace: i32) -> io::Result<()> {
    // SAFETY: a new namespace invalidates no memory and no descriptor.
    checked("unshare", unsafe { libc::unshare(namespace) })
}

fn mount(source: &str, at: impl AsRef<Path>, kind: &str, flags: u64, data: &str) -> io::Result<()> {
    let ([source, kind, data], path) = ([source, kind, data].map(c_string), c_string(at.as_ref()));
    // SAFETY: all four are live C strings.
    let result = unsafe {
        libc::mount(source.as_ptr(), path.as_ptr(), kind.as_ptr(), flags, data.as_ptr().cast())
    };
    checked(&format!("mount on {path:?}"), result)
}

fn tmpfs(path: &str, flags: u64, options: &str) -> io::Result<()> {
    let flags = flags | libc::MS_NOSUID | libc::MS_NODEV;
    mount("confine", path, "tmpfs", flags, &format!("mode=1777{options}"))
}

/// Shadows a file in this mount namespace, with `/sys` as scratch space for a moment. Returns the
/// stand-in, which is the only way to it if this uid cannot reach `path`.
fn cover(path: &Path, mut content: impl Read, mode: u32) -> io::Result<File> {
    tmpfs("/sys", 0, "")?;
    io::copy(&mut content, &mut File::create("/sys/file")?)?;
    fs::set_permissions("/sys/file", fs::Permissions::from_mode(mode))?;
    let reachable = path.exists();
    if reachable {
        mount("/sys/file", path, "", libc::MS_BIND, "")?;
    }
    let way = if reachable { path } else { "/sys/file".as_ref() };
    let stand_in = File::options().read(true).custom_flags(libc::O_PATH).open(way)?;
    // SAFETY: the path is a C string.
    checked("umount", unsafe { libc::umount2(c"/sys".as_ptr(), libc::MNT_DETACH) })?;
    Ok(stand_in)
}

fn become_user(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    Ok(process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

fn enter_user_namespace() -> io::Result<()> {
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    unshare(libc::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

pub(crate) fn raise_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: this request reads one `ifreq`.
    checked("raising lo", unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) })
}
