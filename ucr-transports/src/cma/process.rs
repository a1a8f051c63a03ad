//! The system calls that reach another process's memory, and how that process is recognized.

use std::io;

use rustix::io::Errno;
use smallvec::SmallVec;

use super::gate;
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
pub fn is_survivable() -> bool {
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
    /// Reads the ranges and then the beacon in one call, and returns the beacon's proof.
    ///
    /// # Safety
    /// `local` must be writable.
    unsafe fn read_once(&self, local: &[Range], remote: &[Range]) -> Result<u64, Errno> {
        let (mut words, len) = ([0_u64; 2], remote.iter().map(|range| range.len).sum::<usize>());
        let parts = |ranges: &[Range], last: libc::iovec| {
            let mut left = len;
            let cut = ranges.iter().map(|range| {
                let len = range.len.min(left);
                left -= len;
                part(range.address as usize, len)
            });
            cut.chain([last]).collect::<SmallVec<[_; 4]>>()
        };
        let here = parts(local, part(words.as_mut_ptr().expose_provenance(), 16));
        let there = parts(remote, part(self.beacon as usize, 16));
        // SAFETY: the caller vouches for `local`, and the kernel checks the remote ranges.
        let count = unsafe {
            let (here, there) = ((here.as_ptr(), here.len()), (there.as_ptr(), there.len()));
            libc::process_vm_readv(self.pid, here.0, here.1 as _, there.0, there.1 as _, 0)
        };
        whole(count, len + 16)?;
        if words[0] == self.cookie { Ok(words[1]) } else { Err(Errno::SRCH) }
    }

    /// Writes each piece to its address, in order, and stops at the first that faults.
    fn write_pieces<'a>(
        &self,
        pieces: impl IntoIterator<Item = (u64, &'a [u8])>,
    ) -> Result<(), Errno> {
        let parts = |(address, bytes): (u64, &[u8])| {
            (
                part(bytes.as_ptr().expose_provenance(), bytes.len()),
                part(address as usize, bytes.len()),
            )
        };
        let (here, there): (SmallVec<[_; 12]>, SmallVec<[_; 12]>) =
            pieces.into_iter().map(parts).unzip();
        let count = here.len() as _;
        // SAFETY: the local ranges are borrowed for the call, which only reads them.
        let written = unsafe {
            libc::process_vm_writev(self.pid, here.as_ptr(), count, there.as_ptr(), count, 0)
        };
        whole(written, here.iter().map(|part| part.iov_len).sum())
    }

    /// Tries a read, and returns the proof of it.
    pub fn read_proof(&self) -> Result<u64, Errno> {
        // SAFETY: there is no range to write.
        unsafe { self.read_once(&[], &[]) }
    }

    /// Tries a write.
    pub fn try_write(&self) -> Result<(), Errno> {
        self.write_pieces([(self.beacon.wrapping_add(SCRATCH as u64), &[0_u8][..])])
    }

    /// Copies the `remote` ranges to the front of the `local` ones. After an error those hold rubbish.
    ///
    /// # Safety
    /// `local` must be writable. Beyond 1 GiB in all, the ranges of both sides must be equally long.
    pub(super) unsafe fn read(&self, local: &[Range], remote: &[Range]) -> Result<(), Errno> {
        if remote.iter().map(|range| range.len).sum::<usize>() <= CALL_BYTES {
            // SAFETY: passed on to the caller.
            return unsafe { self.read_once(local, remote) }.map(drop);
        }
        for (local, remote) in local.iter().zip(remote) {
            let len = local.len.min(remote.len);
            for at in (0..len).step_by(CALL_BYTES) {
                let len = CALL_BYTES.min(len - at);
                let cut = |it: &Range| [Range { address: it.address.wrapping_add(at as u64), len }];
                // SAFETY: the part lies within a local range.
                unsafe { self.read_once(&cut(local), &cut(remote)) }?;
            }
        }
        Ok(())
    }

    /// Copies a few pieces, of less than 2 GiB in all, to their addresses in the process, as the
    /// write with this number through its gate at this address.
    ///
    /// # Safety
    /// The process may be this one, so those must be memory that it offered for the purpose.
    pub unsafe fn write<'a>(
        &self,
        (gate, number): (u64, u64),
        pieces: impl IntoIterator<Item = (u64, &'a [u8])>,
    ) -> Result<(), Errno> {
        let number = &number.to_ne_bytes()[..];
        let [entered, gate, exited] = [gate::ENTERED, rustix::param::page_size(), gate::EXITED]
            .map(|offset| (gate.wrapping_add(offset as u64), number));
        #[expect(clippy::map_identity, reason = "it shortens the lifetime to that of the number")]
        let data = pieces.into_iter().map(|(address, bytes)| (address, bytes));
        self.write_pieces([entered, gate].into_iter().chain(data).chain([exited])).inspect_err(
            |_| {
                // The receiver must not wait for a write that has failed.
                _ = self.write_pieces([exited]);
            },
        )
    }
}
