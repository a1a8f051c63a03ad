//! Many receives into one buffer, as `-b single` asks. Only the raw API can express that.

use std::cell::Cell;

use ucr::{Match, Received, Worker};

use super::memory::Memory;

// Thread-local, so that the callback captures nothing and posting a receive cannot allocate.
thread_local! {
    static OUTSTANDING: Cell<usize> = const { Cell::new(0) };
    static FAILURE: Cell<Option<ucr::Error>> = const { Cell::new(None) };
}

fn complete(result: ucr::Result<Received>) {
    OUTSTANDING.set(OUTSTANDING.get() - 1);
    if let Err(error) = result {
        FAILURE.set(Some(error));
    }
}

/// A buffer that is leaked if receives into it may still be outstanding.
pub struct OverlappingReceives(Option<Memory>);

impl OverlappingReceives {
    pub fn new(memory: Memory) -> Self {
        Self(Some(memory))
    }

    /// Posts `count` receives, calls `meanwhile`, waits for them, and returns the buffer. After an
    /// error it must not be called again.
    pub fn receive(
        &mut self,
        worker: &Worker,
        matching: Match,
        count: usize,
        meanwhile: impl FnOnce() -> ucr::Result<()>,
    ) -> ucr::Result<&[u8]> {
        let mut memory = std::mem::ManuallyDrop::new(self.0.take());
        let buffer = memory.as_deref_mut().expect("no call follows an error");
        let (address, len) = (buffer.as_mut_ptr(), buffer.len());
        OUTSTANDING.set(OUTSTANDING.get() + count);
        for _ in 0..count {
            // SAFETY: the bytes are writable, and are neither referenced nor freed until every
            // callback has run: an early return or a panic leaks them.
            unsafe { worker.recv_raw(matching, address, len, complete) };
        }
        meanwhile()?;
        worker.progress_until(None, || OUTSTANDING.get() == 0)?;
        self.0 = memory.take();
        FAILURE.take().map_or(Ok(self.0.as_deref().unwrap_or_default()), Err)
    }
}
