//! The progress thread as its handles see it. They share one [`ProgressThread`], and the thread
//! ends when the last of them is dropped.

use std::cell::OnceCell;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use super::executor::{Command, Executor, Queue};
use crate::{Address, Context, Error, ErrorKind, Result};

thread_local! {
    /// Lets a progress thread make handles, without keeping itself alive.
    static OWN: OnceCell<Weak<ProgressThread>> = const { OnceCell::new() };
}

pub(super) struct ProgressThread {
    pub(super) context: Context,
    pub(super) address: Address,
    pub(super) queue: Arc<Queue>,
    handle: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub(super) fn spawn(context: &Context) -> Result<Arc<Self>> {
        let (started, start) = mpsc::channel();
        let own_context = context.clone();
        let serve = move || match own_context.worker().and_then(Executor::new) {
            Ok(executor) => {
                drop(started.send(Ok((executor.worker.address().clone(), executor.queue.clone()))));
                executor.serve();
            }
            Err(error) => drop(started.send(Err(error))),
        };
        let failed = |cause: &dyn std::fmt::Display| {
            let text = format!("cannot start the progress thread: {cause}; check `ulimit -u`");
            Error::new(ErrorKind::Resource, text)
        };
        let builder = thread::Builder::new().name("ucr-progress".into());
        let handle = builder.spawn(serve).map_err(|cause| failed(&cause))?;
        let (address, queue) = start.recv().map_err(|cause| failed(&cause))??;
        let thread =
            Arc::new(Self { context: context.clone(), address, queue, handle: Some(handle) });
        let weak = Arc::downgrade(&thread);
        thread.run(|_| OWN.with(|own| drop(own.set(weak))));
        Ok(thread)
    }

    /// The calling progress thread.
    pub(super) fn own() -> Result<Arc<Self>> {
        OWN.with(|own| own.get().and_then(Weak::upgrade))
            .ok_or_else(|| Error::new(ErrorKind::Closed, "the shared worker was dropped"))
    }

    /// Fails in the child of a `fork`, where the thread does not exist.
    pub(super) fn check(&self) -> Result<()> {
        self.context.check_fork()
    }

    pub(super) fn send(&self, command: Command) {
        if self.check().is_ok() {
            self.queue.push(command);
        }
    }

    pub(super) fn run(&self, task: impl FnOnce(&Executor) + Send + 'static) {
        self.send(Command::Run(Box::new(task)));
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.send(Command::Stop);
        let handle = self.handle.take();
        if self.check().is_err() {
            // Joining or detaching a thread that `fork` left behind is undefined.
            std::mem::forget(handle);
        } else if let Some(handle) = handle.filter(|_| Executor::current().is_none()) {
            // The worker lingers for unsent messages, and the process must not exit before that.
            // Progress threads do not wait for themselves or for one another.
            drop(handle.join());
        }
    }
}
