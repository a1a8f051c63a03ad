//! The progress thread as its handles see it. They share one [`ProgressThread`], and the thread
//! ends when the last of them is dropped.

use std::cell::OnceCell;
use std::sync::{Arc, Weak, mpsc};

use ucr_transports::sys::thread;

use super::ending::Ending;
use super::executor::{Command, Executor, Queue};
use crate::wireup::network::Publisher;
use crate::{Address, Context, Error, ErrorKind, Result};

thread_local! {
    /// Lets a progress thread make handles, without keeping itself alive.
    static OWN: OnceCell<Weak<ProgressThread>> = const { OnceCell::new() };
}

pub(super) struct ProgressThread {
    pub(super) context: Context,
    /// The address at first, which is all that a forked child gets.
    address: Address,
    publisher: Arc<Publisher>,
    pub(super) queue: Arc<Queue>,
    ending: Arc<Ending>,
}

impl ProgressThread {
    pub(super) fn spawn(context: &Context) -> Result<Arc<Self>> {
        let ((started, start), (stopped, stages)) = (mpsc::channel(), mpsc::channel());
        let own_context = context.clone();
        let serve = move || match own_context.worker().and_then(Executor::new) {
            Ok(executor) => {
                let (publisher, queue) =
                    (executor.worker.publisher().clone(), executor.queue.clone());
                drop(started.send(Ok((publisher, queue, executor.headway.clone()))));
                executor.serve(|| _ = stopped.send(()));
            }
            Err(error) => drop(started.send(Err(error))),
        };
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Resource, format!("cannot start the progress thread: {cause}"))
        };
        let handle = thread::spawn("ucr-progress", serve)
            .map_err(|cause| failed(&cause).caused_by(cause))?;
        let (publisher, queue, headway) =
            start.recv().map_err(|_| failed(&"it has panicked"))??;
        let timeout = context.config().close_timeout;
        let ending = Arc::new(Ending::new((handle, stages), (queue.clone(), headway), timeout));
        let address = publisher.address().clone();
        let thread = Arc::new(Self { context: context.clone(), address, publisher, queue, ending });
        let weak = Arc::downgrade(&thread);
        thread.run(|_| OWN.with(|own| drop(own.set(weak))));
        Ok(thread)
    }

    /// The calling progress thread.
    pub(super) fn own() -> Result<Arc<Self>> {
        OWN.with(|own| own.get().and_then(Weak::upgrade))
            .ok_or_else(|| Error::new(ErrorKind::Closed, "the shared worker was dropped"))
    }

    pub(super) fn address(&self) -> &Address {
        if self.check().is_ok() { self.publisher.address() } else { &self.address }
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

    /// Whether the caller may wait for the thread. Progress threads do not wait for themselves or
    /// for one another.
    fn may_wait(&self) -> bool {
        self.check().is_ok() && Executor::current().is_none()
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.send(Command::Stop);
        if self.check().is_err() {
            // Joining or detaching a thread that `fork` left behind is undefined.
            std::mem::forget(self.ending.clone());
        } else if self.may_wait() {
            // The worker lingers for unsent messages, and the process must not exit before that.
            self.ending.await_end();
        }
    }
}

/// A handle that waits for the thread's end even if running handlers and queued closures hold the
/// last ones. Nobody else would, and the process could exit with their messages unsent.
pub(super) struct Owner(Option<Arc<ProgressThread>>);

impl Owner {
    pub(super) fn new(thread: Arc<ProgressThread>) -> Self {
        Self(Some(thread))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(thread) = self.0.take().filter(|thread| thread.may_wait()) else { return };
        let (handles, ending) = (Arc::downgrade(&thread), thread.ending.clone());
        drop(thread);
        let is_ending = || handles.strong_count() == 0;
        if ending.await_return(is_ending) && is_ending() {
            ending.await_end();
        }
    }
}
