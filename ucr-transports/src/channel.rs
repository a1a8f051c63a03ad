//! Frames over a stream socket: the tcp lane, and the side channel of the other lanes.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::deframer::Deframer;
use crate::frame::{Header, Sent};
use crate::sys::descriptor;
use crate::sys::socket::Socket;

/// Frames up to this size are put together first: the kernel takes one piece faster than three.
const JOINED_BYTES: usize = 512;
/// Once this much waits for the socket, no further frame is taken.
const BACKLOG_BYTES: usize = 64 << 10;
/// Each descriptor is claimed by the frame that it came with, so more than a few is abuse.
const WAITING_FILES: usize = 4;
const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;

/// What one read brought.
#[derive(Debug, PartialEq, Eq)]
pub enum Filled {
    /// Bytes, of which `landed` went straight to the caller's memory.
    Bytes {
        /// See above.
        landed: usize,
        /// The read took all that it had room for, so more may be waiting.
        more: bool,
    },
    /// Nothing yet.
    Nothing,
    /// The peer has closed its end.
    End,
}

/// A nonblocking socket that carries frames and, if it is a unix socket, descriptors.
#[derive(Debug)]
pub struct Channel {
    socket: Socket,
    local: bool,
    /// What has been read.
    pub input: Deframer,
    files: VecDeque<Option<OwnedFd>>,
    backlog: Vec<u8>,
    written: usize,
    /// Kept for the reader to report, since what the peer sent earlier must be delivered first.
    write_error: Option<Errno>,
}

impl Channel {
    /// Wraps a unix socket if `local`, else a TCP socket.
    pub fn new(socket: Socket, local: bool) -> Self {
        let (input, files) = (Deframer::default(), VecDeque::new());
        Self { socket, local, input, files, backlog: Vec::new(), written: 0, write_error: None }
    }

    /// The socket.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Whether this is a unix socket.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// Whether bytes wait for room in the socket.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Sends a frame whose payload is `prefix` and then `payload`, unless too much is waiting.
    pub fn try_send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        let bulky = self.backlog.len() + payload.len() > BACKLOG_BYTES;
        if self.has_backlog() && bulky && !self.flush() || self.write_error.is_some() {
            return Sent::Full;
        }
        self.send(header, prefix, payload)
    }

    /// Sends a frame however much is waiting: for small frames of which there are few.
    pub fn send(&mut self, header: Header, prefix: &[u8], payload: &[u8]) -> Sent {
        let encoded = header.encode((prefix.len() + payload.len()) as u32);
        let parts = [&encoded[..], prefix, payload];
        let total = Header::LEN + prefix.len() + payload.len();
        let mut skip = 0;
        if !self.has_backlog() && total > JOINED_BYTES {
            let none = &mut SendAncillaryBuffer::default();
            skip =
                self.outcome(net::sendmsg(&self.socket, &parts.map(IoSlice::new), none, NO_SIGNAL));
            if skip == total {
                return Sent::Gone;
            }
        }
        let alone = !self.has_backlog() && total <= JOINED_BYTES;
        for part in parts {
            self.backlog.extend_from_slice(part.get(skip..).unwrap_or_default());
            skip = skip.saturating_sub(part.len());
        }
        if alone && self.flush() { Sent::Gone } else { Sent::Buffered }
    }

    /// Sends a small frame with a descriptor. If it cannot go at once, nothing is sent.
    pub fn send_file(
        &mut self,
        header: Header,
        payload: &[u8],
        file: BorrowedFd,
    ) -> Result<(), Errno> {
        if !self.local || !self.flush() {
            return Err(Errno::AGAIN);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [file]);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let frame = [&header.encode(payload.len() as u32), payload].concat();
        let sent = net::sendmsg(&self.socket, &[IoSlice::new(&frame)], &mut control, NO_SIGNAL);
        sent.map(|count| self.backlog.extend_from_slice(&frame[count..]))
    }

    /// The descriptor of the frame just received. `None` if this process had no room for it.
    pub fn take_file(&mut self) -> Option<OwnedFd> {
        self.files.pop_front().flatten()
    }

    fn outcome(&mut self, result: Result<usize, Errno>) -> usize {
        result.unwrap_or_else(|error| {
            if !matches!(error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS) {
                self.write_error.get_or_insert(error);
            }
            0
        })
    }

    /// Writes what is waiting, and tells whether all of it has gone.
    pub fn flush(&mut self) -> bool {
        if self.has_backlog() && self.write_error.is_none() {
            self.written +=
                self.outcome(net::send(&self.socket, &self.backlog[self.written..], NO_SIGNAL));
            if self.written == self.backlog.len() {
                self.backlog.clear();
                self.written = 0;
            }
        }
        !self.has_backlog()
    }

    /// Reads once. Payload of the open divisible frame goes straight to `landing`, if given.
    ///
    /// # Safety
    /// `landing` must be writable, and no frame from [`input`](Self::input) may still exist.
    pub unsafe fn fill(&mut self, landing: Option<*mut [u8]>) -> io::Result<Filled> {
        let open = self.input.open().map_or(0, |(_, remaining)| remaining);
        let landing = landing.map(|memory| (memory.cast::<u8>(), memory.len().min(open)));
        let (direct, room, result) = match landing {
            Some((target, len)) => {
                // Reading only the next header keeps the next payload out of the buffer as well.
                let spare = &mut self.input.spare()[..if len == open { Header::LEN } else { 0 }];
                let parts = [(target, len), (spare.as_mut_ptr(), spare.len())]
                    .map(|(base, iov_len)| libc::iovec { iov_base: base.cast(), iov_len });
                // SAFETY: the caller vouches for the first part, and `spare` is the second.
                let count = unsafe { libc::readv(self.socket.as_raw_fd(), parts.as_ptr(), 2) };
                (
                    len,
                    len + spare.len(),
                    usize::try_from(count).map_err(|_| io::Error::last_os_error()),
                )
            }
            None => {
                let room = self.input.spare().len();
                (0, room, self.read().map_err(io::Error::from))
            }
        };
        match (result, self.write_error) {
            (Ok(count @ 1..), _) => {
                let landed = count.min(direct);
                self.input.advance(landed, count - landed);
                // A unix socket ends a read at each descriptor.
                Ok(Filled::Bytes { landed, more: count == room || self.local })
            }
            (Ok(0), None | Some(Errno::PIPE)) => Ok(Filled::End),
            // Only the peer's own close proves that it writes none of this process's memory any more.
            (_, Some(error)) if !self.local => Err(error.into()),
            (Ok(0), _) => Ok(Filled::End),
            (Err(error), _) => match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(Filled::Nothing),
                _ => Err(error),
            },
        }
    }

    fn read(&mut self) -> Result<usize, Errno> {
        let spare = self.input.spare();
        if !self.local {
            return net::recv(&self.socket, spare, RecvFlags::empty()).map(|(count, _)| count);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got = net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(spare)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        if (!files.is_empty() || got.flags.contains(ReturnFlags::CTRUNC))
            && self.files.len() < WAITING_FILES
        {
            self.files.push_back(files.pop().and_then(|file| descriptor::lift(file).ok()));
        }
        Ok(got.bytes)
    }

    /// Frees the buffers of a channel that has gone quiet.
    pub fn trim(&mut self) {
        self.backlog.shrink_to_fit();
        self.input.trim();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_is_not_taken_for_a_local_peer_closing() {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        ours.shutdown(std::net::Shutdown::Write).unwrap();
        let mut channel = Channel::new(ours.into(), true);
        channel.send(Header::new(1, 0), &[], &[]);
        // SAFETY: there is no landing, and no frame.
        let mut fill = || unsafe { channel.fill(None) }.unwrap();
        assert_eq!(fill(), Filled::Nothing);
        drop(theirs);
        assert_eq!(fill(), Filled::End);
    }
}
