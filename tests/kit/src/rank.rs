//! What a test's closure can do as one rank.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::channel::{self, TEST, order};

/// One rank of [`Ranks::run`](crate::Ranks::run). Its notes travel outside the library under test,
/// in order between each pair.
#[derive(Debug)]
pub struct Rank {
    pub(crate) index: usize,
    pub(crate) size: usize,
    pub(crate) directory: PathBuf,
    pub(crate) socket: UnixStream,
    pub(crate) inbox: RefCell<VecDeque<(usize, Vec<u8>)>>,
}

impl Rank {
    /// This rank's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// An empty directory that all ranks can write, even under `private-tmp`.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Sends a note to rank `to`.
    pub fn tell(&self, to: usize, bytes: &[u8]) {
        channel::write(&self.socket, to, bytes).unwrap();
    }

    /// Sleeps until the next note from rank `from`.
    pub fn hear(&self, from: usize) -> Vec<u8> {
        loop {
            match self.try_hear(from) {
                Some(note) => return note,
                None => self.receive(),
            }
        }
    }

    /// Calls `meanwhile`, which usually progresses a worker, until the next note from `from`.
    pub fn hear_while(&self, from: usize, mut meanwhile: impl FnMut()) -> Vec<u8> {
        loop {
            if let Some(note) = self.try_hear(from) {
                return note;
            }
            meanwhile();
            thread::yield_now();
        }
    }

    /// The next note from rank `from`, if it has arrived.
    pub fn try_hear(&self, from: usize) -> Option<Vec<u8>> {
        let now = Timespec::default();
        while poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&now)) == Ok(1) {
            self.receive();
        }
        let mut inbox = self.inbox.borrow_mut();
        let position = inbox.iter().position(|note| note.0 == from)?;
        inbox.remove(position).map(|note| note.1)
    }

    fn receive(&self) {
        let note = channel::read(&self.socket).expect("the test process is gone");
        self.inbox.borrow_mut().push_back(note);
    }

    /// Every rank's `bytes`, by rank.
    pub fn allgather(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        (0..self.size).for_each(|to| self.tell(to, bytes));
        (0..self.size).map(|from| self.hear(from)).collect()
    }

    /// Sleeps until every rank has reached a barrier.
    pub fn barrier(&self) {
        self.allgather(&[]);
    }

    /// A [`barrier`](Self::barrier) that calls `meanwhile` instead of sleeping.
    pub fn barrier_while(&self, mut meanwhile: impl FnMut()) {
        (0..self.size).for_each(|to| self.tell(to, &[]));
        (0..self.size).for_each(|from| drop(self.hear_while(from, &mut meanwhile)));
    }

    /// Kills a rank, which may be this one, and waits until it is dead. That fails no test.
    pub fn kill(&self, rank: usize) {
        self.order(order::SIGNAL, rank, &[libc::SIGKILL as u8]);
    }

    /// Stops a rank, and waits until it stands still.
    pub fn stop(&self, rank: usize) {
        self.order(order::SIGNAL, rank, &[libc::SIGSTOP as u8]);
    }

    /// Continues a stopped rank.
    pub fn resume(&self, rank: usize) {
        self.order(order::SIGNAL, rank, &[libc::SIGCONT as u8]);
    }

    /// Sleeps until another rank's process has ended.
    pub fn await_exit(&self, rank: usize) {
        self.order(order::AWAIT_EXIT, rank, &[]);
    }

    /// Sleeps until this rank is killed.
    pub fn park(&self) -> ! {
        loop {
            thread::park();
        }
    }

    /// Runs a shell script as root on one of the [`hosts`](crate::Ranks::hosts).
    pub fn shell(&self, host: usize, script: &str) {
        self.order(order::SHELL, host, script.as_bytes());
    }

    pub(crate) fn order(&self, order: u8, index: usize, details: &[u8]) {
        self.tell(TEST, &[&[order][..], &(index as u16).to_ne_bytes(), details].concat());
        self.hear(TEST);
    }
}
