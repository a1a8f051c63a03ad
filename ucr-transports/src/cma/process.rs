//! The system calls that reach another process's memory, and how that process is recognized.

use std::io;
use std::marker::PhantomData;

use rustix::io::Errno;

use super::gate;
use crate::bulk::MOST_WRITTEN;
use crate::sys::mapping::Mapping;
use crate::sys::seccomp;

/// The kernel moves less than 2 GiB in one call.
const CALL_BYTES: usize = 1 << 30;
/// It takes 1,024 ranges on each side, of which the beacon needs one.
pub(super) const MOST_RANGES: usize = 1023;
/// Offset of the beacon's word that a trial write overwrites.
const SCRATCH: usize = 64;

/// A page by which peers recognize this process, whatever has become of its pid.
///
/// It holds a cookie, which peers are told, and a proof, which they can only learn by reading it.
/// It lies at a random address and is gone after `fork` and `exec`.
#[derive(Debug)]
pub struct Beacon {
    page: Mapping,
    /// What peers expect to read.
    pub cookie: u64,
    /// What a peer shows to prove that it may access this process.
    pub proof: u64,
}

impl Beacon {
    /// Makes a beacon from three random words.
    pub fn new([cookie, proof, place]: [u64; 3]) -> io::Result<Self> {
        let page = Mapping::at_random(place, 2 * SCRATCH)?;
        // SAFETY: the page is mapped, aligned, and nobody else has it yet.
        unsafe { page.start().cast::<[u64; 2]>().write([cookie, proof]) };
        Ok(Self { page, cookie, proof })
    }

    /// Where peers find it.
    pub fn address(&self) -> u64 {
        self.page.start().expose_provenance() as u64
    }
}

/// Whether this thread survives calling CMA, whatever the calls return.
///
/// # Errors
/// If the child process that finds this out under a seccomp filter cannot run.
pub fn is_survivable() -> io::Result<bool> {
    let nobody = Process { pid: 0, beacon: 0, cookie: 0 };
    seccomp::survives(|| _ = (nobody.read_proof(), nobody.try_write()))
}

/// Lets any process of this user attach under Yama's scope 1.
pub fn allow_any_ptracer() -> io::Result<()> {
    Ok(rustix::process::set_ptracer(rustix::process::PTracer::Any)?)
}

/// Another process's memory. `ESRCH` from any method means that it is no longer that process.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// From the socket's credentials, never from the peer.
    pub pid: i32,
    /// The address of its [`Beacon`].
    pub beacon: u64,
    /// That beacon's cookie.
    pub cookie: u64,
}

/// Bytes in this process or in another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Range {
    pub address: u64,
    pub len: usize,
}

impl Range {
    pub fn of(start: *mut u8, len: usize) -> Self {
        Self { address: start.expose_provenance() as u64, len }
    }
}

const SPARE: libc::iovec = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };

fn part(address: usize, iov_len: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len }
}

/// A short count means that a page could not be pinned.
fn whole(count: isize, expected: usize) -> Result<(), Errno> {
    match usize::try_from(count) {
        Ok(count) if count == expected => Ok(()),
        Ok(_) => Err(Errno::FAULT),
        Err(_) => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

impl Process {
    /// Reads the ranges and then the beacon in one call, and returns the beacon's proof. Each list
    /// ends with a spare entry for that, and has `len` bytes before it.
    ///
    /// # Safety
    /// `here` must be writable.
    unsafe fn read_once(
        &self,
        here: &mut [libc::iovec],
        there: &mut [libc::iovec],
        len: usize,
    ) -> Result<u64, Errno> {
        let mut words = [0_u64; 2];
        here[here.len() - 1] = part(words.as_mut_ptr().expose_provenance(), 16);
        there[there.len() - 1] = part(self.beacon as usize, 16);
        // SAFETY: the caller vouches for `here`, and the kernel checks the remote ranges.
        let count = unsafe {
            let (here, there) = ((here.as_ptr(), here.len()), (there.as_ptr(), there.len()));
            libc::process_vm_readv(self.pid, here.0, here.1 as _, there.0, there.1 as _, 0)
        };
        whole(count, len + 16)?;
        if words[0] == self.cookie { Ok(words[1]) } else { Err(Errno::SRCH) }
    }

    /// Tries a read, and returns the proof of it.
    pub fn read_proof(&self) -> Result<u64, Errno> {
        // SAFETY: there is no range to write.
        unsafe { self.read_once(&mut [SPARE], &mut [SPARE], 0) }
    }

    /// Tries a write.
    pub fn try_write(&self) -> Result<(), Errno> {
        Writing::of(self.beacon.wrapping_add(SCRATCH as u64), &[0]).to(self)
    }

    /// Fills `local` from the bytes at `remote`. After an error it holds rubbish.
    ///
    /// # Safety
    /// `local` must be writable.
    pub(super) unsafe fn read_run(&self, local: Range, remote: u64) -> Result<(), Errno> {
        let mut at = 0;
        loop {
            let len = CALL_BYTES.min(local.len - at);
            let list = |start: u64| [part((start as usize).wrapping_add(at), len), SPARE];
            // SAFETY: the part lies within `local`.
            unsafe { self.read_once(&mut list(local.address), &mut list(remote), len) }?;
            at += len;
            if at == local.len {
                return Ok(());
            }
        }
    }

    /// Copies the `remote` ranges to the front of the `local` ones. After an error those hold rubbish.
    ///
    /// # Safety
    /// `local` must be writable. Beyond 1 GiB in all, the ranges of both sides must be equally long.
    pub(super) unsafe fn read(&self, local: &[Range], remote: &[Range]) -> Result<(), Errno> {
        let len = remote.iter().map(|range| range.len).sum::<usize>();
        if len > CALL_BYTES {
            return local.iter().zip(remote).try_for_each(|(local, remote)| {
                // SAFETY: the part lies within a local range.
                unsafe {
                    self.read_run(
                        Range { len: local.len.min(remote.len), ..*local },
                        remote.address,
                    )
                }
            });
        }
        let list = |ranges: &[Range]| {
            let mut left = len;
            let cut = ranges.iter().map(|range| {
                let len = range.len.min(left);
                left -= len;
                part(range.address as usize, len)
            });
            cut.chain([SPARE]).collect::<Vec<_>>()
        };
        // SAFETY: passed on to the caller.
        unsafe { self.read_once(&mut list(local), &mut list(remote), len) }.map(drop)
    }

    /// Copies up to [`MOST_WRITTEN`] pieces, of less than 2 GiB in all, to their addresses in the
    /// process, as the write with this number through its gate at this address.
    ///
    /// # Safety
    /// The process may be this one, so those must be memory that it offered for the purpose.
    #[inline]
    pub unsafe fn write<'a>(
        &self,
        (gate, number): (u64, u64),
        pieces: impl IntoIterator<Item = (u64, &'a [u8])>,
    ) -> Result<(), Errno> {
        let number = &number.to_ne_bytes()[..];
        let [entered, gate, exited] = [gate::ENTERED, gate::GATE, gate::EXITED]
            .map(|offset| gate.wrapping_add(offset as u64));
        let mut writing = Writing::of(entered, number);
        writing.push(gate, number);
        pieces.into_iter().for_each(|(address, bytes)| writing.push(address, bytes));
        writing.push(exited, number);
        // The receiver must not wait for a write that has failed.
        writing.to(self).inspect_err(|_| _ = Writing::of(exited, number).to(self))
    }
}

/// The pieces of one write, each with its address in the other process.
struct Writing<'a> {
    here: [libc::iovec; MOST_WRITTEN + 3],
    there: [libc::iovec; MOST_WRITTEN + 3],
    count: usize,
    len: usize,
    pieces: PhantomData<&'a [u8]>,
}

impl<'a> Writing<'a> {
    #[inline(always)]
    fn of(address: u64, bytes: &'a [u8]) -> Self {
        let (here, there) = ([SPARE; _], [SPARE; _]);
        let mut writing = Self { here, there, count: 0, len: 0, pieces: PhantomData };
        writing.push(address, bytes);
        writing
    }

    #[inline(always)]
    fn push(&mut self, address: u64, bytes: &'a [u8]) {
        self.here[self.count] = part(bytes.as_ptr().expose_provenance(), bytes.len());
        self.there[self.count] = part(address as usize, bytes.len());
        (self.count, self.len) = (self.count + 1, self.len + bytes.len());
    }

    /// Writes the pieces in order, and stops at the first that faults.
    fn to(&self, process: &Process) -> Result<(), Errno> {
        let (here, there, count) = (self.here.as_ptr(), self.there.as_ptr(), self.count as _);
        // SAFETY: the local ranges are borrowed for the call, which only reads them.
        whole(
            unsafe { libc::process_vm_writev(process.pid, here, count, there, count, 0) },
            self.len,
        )
    }
}
