//! One-sided operations. The pair's receiver owns the window, and its sender reaches into it.

mod atomics;
mod failures;
mod keys;
mod lazy;
mod pages;
mod posted;
mod regions;
mod slices;
mod subwindows;
mod transfers;
mod unseen;

use std::ops::Range;

use ucr::{
    Access, Atomic, Block, Key, RemoteWindow, Result, Subwindow, Window, WindowSlice, Worker,
};
use ucr_testkit::{fill, pattern};

use crate::support::{Member, Pair};

/// The pattern that a new window holds.
const OWNED: u64 = 100;

/// Where a window's bytes live, which decides how peers reach them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Library,
    Application,
    SharedHeap,
}

const MEMORIES: [Memory; 3] = [Memory::Library, Memory::Application, Memory::SharedHeap];

/// A window of any kind of memory.
trait Owned {
    fn key(&self) -> Key;
    fn bytes(&self) -> Vec<u8>;
    fn apply(&self, offset: usize, atomic: Atomic<u64>) -> u64;
    fn part(&self, bytes: Range<usize>, access: Access) -> Result<Subwindow>;
    fn borrow(&mut self, bytes: Range<usize>) -> WindowSlice<'_>;
}

impl<B> Owned for Window<B> {
    fn key(&self) -> Key {
        self.key()
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes).unwrap();
        bytes
    }

    fn apply(&self, offset: usize, atomic: Atomic<u64>) -> u64 {
        self.atomic(offset, atomic).unwrap()
    }

    fn part(&self, bytes: Range<usize>, access: Access) -> Result<Subwindow> {
        self.subwindow(bytes, access)
    }

    fn borrow(&mut self, bytes: Range<usize>) -> WindowSlice<'_> {
        self.slice(bytes).unwrap()
    }
}

fn create(worker: &Worker, memory: Memory, len: usize, access: Access) -> Box<dyn Owned> {
    match memory {
        Memory::Library => {
            let window = worker.window(len, access).unwrap();
            assert!(window.bytes().iter().all(|&byte| byte == 0));
            window.write(0, &pattern(OWNED, len)).unwrap();
            Box::new(window)
        }
        Memory::Application => Box::new(worker.expose(pattern(OWNED, len), access).unwrap()),
        Memory::SharedHeap => {
            let mut buf = worker.context().alloc(len).unwrap();
            fill(OWNED, &mut buf);
            Box::new(worker.expose(buf, access).unwrap())
        }
    }
}

fn hear_key(member: &Member, owner: usize) -> Key {
    Key::from_bytes(&member.hear(owner)).unwrap()
}

/// Gives the sender the key of the receiver's window.
fn pass_key(pair: &Pair, key: Option<Key>) -> Option<Key> {
    key.inspect(|key| pair.rank.tell(0, &key.to_bytes()));
    pair.sends().then(|| hear_key(pair, pair.rank.size() - 1))
}

/// A window on the receiver, opened by the sender.
fn share(
    pair: &Pair,
    memory: Memory,
    len: usize,
    access: Access,
) -> (Option<Box<dyn Owned>>, Option<RemoteWindow>) {
    let owned = pair.receives().then(|| create(&pair.worker, memory, len, access));
    let remote = open(pair, owned.as_ref().map(|window| window.key()));
    (owned, remote)
}

/// Opens the receiver's `key` on the sender.
fn open(pair: &Pair, key: Option<Key>) -> Option<RemoteWindow> {
    let remote = pass_key(pair, key).map(|key| pair.peer.open(&key).unwrap());
    pair.sync();
    remote
}

/// For each kind of memory: `reach` uses a new window, then `inspect` gets its bytes at the owner.
fn on_each_memory(
    pair: &Pair,
    len: usize,
    access: Access,
    reach: impl Fn(&RemoteWindow, Memory),
    inspect: impl Fn(&[u8]),
) {
    for memory in MEMORIES {
        println!("{memory:?} memory, {access:?}");
        let (owned, remote) = share(pair, memory, len, access);
        remote.inspect(|remote| reach(remote, memory));
        pair.sync();
        owned.inspect(|window| inspect(&window.bytes()));
    }
}

/// `count` blocks of `len` bytes, packed locally and strewn over every other slot of a window.
fn scattered(count: usize, len: usize) -> Vec<Block> {
    let block = |index| Block { local: index * len, remote: index * 7919 % count * 2 * len, len };
    (0..count).map(block).collect()
}
