//! Joining by PMI-1: lines of `key=value` fields on a socket to the launcher.

mod client;
mod connection;

use std::io::{self, Write};
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{read, retry_on_intr};
use rustix::net::{SendFlags, send};
use socket2::Socket;
use ucr_transports::sys::clock::Stopwatch;

use self::client::Client;
use super::notice::{Notice, missing};
use super::termination;
use crate::error::{Error, ErrorKind, Result};
use crate::job::card::{CardBytes, Membership, job_error};
use crate::job::deadline::Deadline;

/// The longest that the launcher may take to confirm the end of a session.
const FINALIZE_TIME: Duration = Duration::from_secs(60);
/// How long the launcher may take to end the job before this rank exits by itself.
const ABORT_TIME: Duration = Duration::from_secs(2);

/// How the launcher offers its server.
#[derive(Debug, PartialEq)]
pub enum Access {
    Inherited {
        membership: Membership,
        fd: RawFd,
    },
    /// The server tells the rank and the size to a client that gives its `id`.
    Port {
        id: usize,
        address: String,
    },
}

impl Access {
    /// The rank, as far as it is known before the server has answered.
    pub fn rank(&self) -> usize {
        match self {
            Self::Inherited { membership, .. } => membership.rank,
            Self::Port { id, .. } => *id,
        }
    }

    fn broken(&self, cause: io::Error) -> Error {
        if cause.kind() == io::ErrorKind::TimedOut {
            let text = "timed out waiting to join: the launcher's PMI server does not answer. Check \
                        that the launcher is running, or raise UCR_JOIN_TIMEOUT";
            return Error::new(ErrorKind::TimedOut, text).caused_by(cause);
        }
        job_error(match self {
            Self::Inherited { fd, .. } => format!(
                "the launcher's PMI channel (PMI_FD={fd}) does not work: {cause}. It serves one \
                 program per rank, and sudo and some containers close it, which `mpiexec \
                 -pmi-port` avoids"
            ),
            Self::Port { address, .. } => {
                format!("the launcher's PMI channel (PMI_PORT={address}) does not work: {cause}")
            }
        })
        .caused_by(cause)
    }
}

/// A connection on which the server has accepted this rank.
pub struct Session<'a> {
    access: &'a Access,
    client: Client<'a>,
    pub membership: Membership,
}

impl<'a> Session<'a> {
    pub fn open(access: &'a Access, deadline: Deadline, notice: &'a Notice<'a>) -> Result<Self> {
        let broken = |cause| access.broken(cause);
        let (client, membership) = match *access {
            Access::Inherited { membership, fd } => {
                let greet = |socket| Client::new(socket, deadline, notice)?.init();
                (connection::inherited(fd, greet).map_err(broken)?, membership)
            }
            Access::Port { id, ref address } => {
                let socket = connection::dialled(address, deadline, notice).map_err(broken)?;
                let mut client = Client::new(socket, deadline, notice).map_err(broken)?;
                let (rank, size) = client.identify(id).map_err(broken)?;
                (client.init().map_err(broken)?, Membership::new(rank, size, "PMI_PORT")?)
            }
        };
        Ok(Self { access, client, membership })
    }

    pub fn gather(self, card: &CardBytes, patience: Duration) -> Result<Vec<u8>> {
        let Self { access, mut client, membership } = self;
        let broken = |cause| access.broken(cause);
        client.put(membership.rank, card).map_err(broken)?;
        let verdict = client.barrier(membership).map_err(broken)?;
        match verdict {
            Some(Ok(())) => {}
            Some(Err(reply)) => {
                return Err(job_error(format!(
                    "the launcher's PMI barrier failed with `{reply}`; its log may say why"
                )));
            }
            None => return Err(missing(&client.absent(membership, None), membership.size, "")),
        }
        let table = client.collect(membership.size, patience).map_err(broken)?;
        termination::keep_pmi(client.into_socket(), membership.rank, membership.size, patience);
        Ok(table)
    }
}

/// Ends the session. The watcher calls this, so it must not allocate or lock.
pub fn finalize(channel: &Socket, patience: Duration) {
    // Hydra ends the job if it cannot deliver its reply.
    send_last(channel, b"cmd=finalize\n", patience.min(FINALIZE_TIME));
}

/// Has the launcher end the job. The watcher calls this, so it must not allocate or lock.
pub fn abort(channel: &Socket, code: i32) {
    let mut request = io::Cursor::new([0; 64]);
    // The longest request fits.
    let _ = writeln!(request, "cmd=abort exitcode={code}");
    // Hydra reports the code only if the request arrives before the channel closes.
    send_last(channel, &request.get_ref()[..request.position() as usize], ABORT_TIME);
}

/// Sends a request whose outcome changes nothing, and waits for a reply or the channel's end.
fn send_last(channel: &Socket, request: &[u8], limit: Duration) {
    if retry_on_intr(|| send(channel, request, SendFlags::NOSIGNAL)).is_err() {
        return;
    }
    // A `Deadline` would use thread-local storage, which the watcher must not.
    let (mut stopwatch, mut has_reply) = (Stopwatch::start(), false);
    let wait = Timespec { tv_sec: 0, tv_nsec: Stopwatch::LONGEST_GAP.subsec_nanos().into() };
    while !has_reply && stopwatch.read() < limit {
        has_reply = poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&wait)) == Ok(1);
    }
    if has_reply {
        // A socket that is closed with bytes unread shows the other end an error.
        let _ = read(channel, &mut [0; 256]);
    }
}
