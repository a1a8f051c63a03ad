//! The file in which Cray's PALS describes an application to its ranks, at `PALS_APINFO`.
//!
//! It holds C structures as they lie in memory. Later versions append fields, and the header gives
//! the size of each entry, so one reader serves them all.

use std::ffi::CStr;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use ucr_transports::sys::descriptor::lift;

use super::names::is_host;

/// Where the header describes the tables of ranks and of nodes.
const RANK_TABLE: u64 = 64;
const NODE_TABLE: u64 = 88;
/// Where a rank's entry holds the index of its node.
const NODE_INDEX: u64 = 8;
/// Where a node's entry holds its name, and the length of that field.
const NODE_NAME: u64 = 4;
const NAME_LEN: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Application {
    pub size: usize,
    /// Rank 0's host, unless all ranks run on one.
    pub host: Option<String>,
}

pub fn read(path: &str) -> io::Result<Application> {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    let file = lift(OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)?;
    let (ranks, nodes) = (Table::read(&file, RANK_TABLE)?, Table::read(&file, NODE_TABLE)?);
    let node = u32::from_ne_bytes(bytes(&file, ranks.field(0, NODE_INDEX)?)?);
    let name: [u8; NAME_LEN] = bytes(&file, nodes.field(node, NODE_NAME)?)?;
    let name = CStr::from_bytes_until_nul(&name).ok().and_then(|name| name.to_str().ok());
    let name = name.filter(|name| is_host(name)).ok_or_else(unknown_layout)?;
    Ok(Application { size: ranks.len as usize, host: (nodes.len > 1).then(|| name.to_owned()) })
}

struct Table {
    entry_bytes: u64,
    start: u64,
    len: u32,
}

impl Table {
    fn read(file: &File, at: u64) -> io::Result<Self> {
        Ok(Self {
            entry_bytes: u64::from_ne_bytes(bytes(file, at)?),
            start: u64::from_ne_bytes(bytes(file, at + 8)?),
            len: u32::from_ne_bytes(bytes(file, at + 16)?),
        })
    }

    /// The place in the file of the field at `offset` in an entry.
    fn field(&self, index: u32, offset: u64) -> io::Result<u64> {
        let entry = self.entry_bytes.checked_mul(index.into());
        let place = entry.and_then(|entry| entry.checked_add(self.start)?.checked_add(offset));
        place.filter(|_| index < self.len && offset < self.entry_bytes).ok_or_else(unknown_layout)
    }
}

fn bytes<const N: usize>(file: &File, at: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, at).map_err(|_| unknown_layout())?;
    Ok(bytes)
}

fn unknown_layout() -> io::Error {
    io::Error::other("it does not have the layout that ucr knows")
}
