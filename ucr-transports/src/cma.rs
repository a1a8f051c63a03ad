//! Cross-memory attach: one copy between two address spaces.

use std::io;

use rustix::io::Errno;

use crate::gate;
use crate::sys::mapping::Mapping;
use crate::sys::seccomp;

/// The kernel moves less than 2 GiB in one call.
const CALL_BYTES: usize = 1 << 30;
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
    /// Reads the data and then the beacon in one call, and returns the beacon's proof.
    unsafe fn read_once(&self, remote: u64, local: *mut u8, len: usize) -> Result<u64, Errno> {
        let mut words = [0_u64; 2];
        let here = [
            part(local.expose_provenance(), len),
            part(words.as_mut_ptr().expose_provenance(), 16),
        ];
        let there = [part(remote as usize, len), part(self.beacon as usize, 16)];
        // SAFETY: the caller vouches for `local`, and the kernel checks the remote ranges.
        let count =
            unsafe { libc::process_vm_readv(self.pid, here.as_ptr(), 2, there.as_ptr(), 2, 0) };
        whole(count, len + 16)?;
        if words[0] == self.cookie { Ok(words[1]) } else { Err(Errno::SRCH) }
    }

    /// Writes each piece to its address, in order, and stops at the first that faults.
    fn write_pieces<const N: usize>(&self, pieces: [(u64, &[u8]); N]) -> Result<(), Errno> {
        let here = pieces.map(|(_, bytes)| part(bytes.as_ptr().expose_provenance(), bytes.len()));
        let there = pieces.map(|(address, bytes)| part(address as usize, bytes.len()));
        // SAFETY: the local ranges are borrowed for the call, which only reads them.
        let count = unsafe {
            libc::process_vm_writev(self.pid, here.as_ptr(), N as _, there.as_ptr(), N as _, 0)
        };
        whole(count, pieces.iter().map(|(_, bytes)| bytes.len()).sum())
    }

    /// Tries a read, and returns the proof of it.
    pub fn read_proof(&self) -> Result<u64, Errno> {
        // SAFETY: nothing is written for a length of zero.
        unsafe { self.read_once(0, std::ptr::null_mut(), 0) }
    }

    /// Tries a write.
    pub fn try_write(&self) -> Result<(), Errno> {
        self.write_pieces([(self.beacon.wrapping_add(SCRATCH as u64), &[0])])
    }

    /// Copies `len` bytes from the process. After an error, `local` holds rubbish.
    ///
    /// # Safety
    /// `local` must be writable for `len` bytes.
    pub unsafe fn read(&self, remote: u64, local: *mut u8, len: usize) -> Result<(), Errno> {
        (0..len).step_by(CALL_BYTES).try_for_each(|at| {
            // SAFETY: the piece lies within `len` bytes.
            unsafe {
                self.read_once(
                    remote.wrapping_add(at as u64),
                    local.add(at),
                    CALL_BYTES.min(len - at),
                )
            }
            .map(drop)
        })
    }

    /// Copies less than 2 GiB into the process, as the write with this number through its
    /// [`Gate`](gate::Gate) at this address.
    ///
    /// # Safety
    /// The process may be this one, so `remote` must be memory that it offered for the purpose.
    pub unsafe fn write(
        &self,
        (gate, number): (u64, u64),
        remote: u64,
        data: &[u8],
    ) -> Result<(), Errno> {
        let number = &number.to_ne_bytes()[..];
        let [entered, gate, exited] = [gate::ENTERED, rustix::param::page_size(), gate::EXITED]
            .map(|offset| (gate.wrapping_add(offset as u64), number));
        self.write_pieces([entered, gate, (remote, data), exited]).inspect_err(|_| {
            // The receiver must not wait for a write that has failed.
            _ = self.write_pieces([exited]);
        })
    }
}
