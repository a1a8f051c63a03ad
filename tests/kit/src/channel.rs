//! The socket between a rank and the test process, which forwards notes and carries out orders.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

/// Stands for the test process where a rank's index would.
pub(crate) const TEST: usize = u32::MAX as usize;

/// The first byte of a note to [`TEST`]. A rank's or host's index follows, then the details.
pub(crate) mod order {
    pub const STARTED: u8 = 0;
    pub const SIGNAL: u8 = 1;
    pub const SHELL: u8 = 2;
    pub const AWAIT_EXIT: u8 = 3;
}

/// `party` is the destination on the way to the test process, and the source on the way back.
pub(crate) fn write(mut socket: &UnixStream, party: usize, bytes: &[u8]) -> io::Result<()> {
    let header = (party as u64) << 32 | bytes.len() as u64;
    socket.write_all(&[&header.to_ne_bytes(), bytes].concat())
}

pub(crate) fn read(mut socket: &UnixStream) -> io::Result<(usize, Vec<u8>)> {
    let mut header = [0; 8];
    socket.read_exact(&mut header)?;
    let header = u64::from_ne_bytes(header);
    let mut bytes = vec![0; header as u32 as usize];
    socket.read_exact(&mut bytes)?;
    Ok(((header >> 32) as usize, bytes))
}
