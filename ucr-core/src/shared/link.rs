//! What all handles share: the way to the progress thread, which ends when the last one goes.

use std::cell::OnceCell;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use super::host::{Command, Host, Queue};
use crate::{Address, Context, Error, ErrorKind, Result};

thread_local! {
    /// Lets a progress thread make handles, without keeping itself alive.
    static OWN: OnceCell<Weak<Link>> = const { OnceCell::new() };
}

pub(super) struct Link {
    pub(super) context: Context,
    pub(super) address: Address,
    pub(super) queue: Arc<Queue>,
    thread: Option<JoinHandle<()>>,
}

impl Link {
    pub(super) fn spawn(context: &Context) -> Result<Arc<Self>> {
        let (started, start) = mpsc::channel();
        let own_context = context.clone();
        let serve = move || match own_context.worker().and_then(Host::new) {
            Ok(host) => {
                drop(started.send(Ok((host.worker.address().clone(), host.queue.clone()))));
                host.serve();
            }
            Err(error) => drop(started.send(Err(error))),
        };
        let failed = |cause: &dyn std::fmt::Display| {
            let text = format!("cannot start the progress thread: {cause}; check `ulimit -u`");
            Error::new(ErrorKind::Resource, text)
        };
        let builder = thread::Builder::new().name("ucr-progress".into());
        let thread = builder.spawn(serve).map_err(|cause| failed(&cause))?;
        let (address, queue) = start.recv().map_err(|cause| failed(&cause))??;
        let link =
            Arc::new(Self { context: context.clone(), address, queue, thread: Some(thread) });
        let weak = Arc::downgrade(&link);
        link.run(|_| OWN.with(|own| drop(own.set(weak))));
        Ok(link)
    }

    /// The link to the calling progress thread.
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

    pub(super) fn run(&self, task: impl FnOnce(&Host) + Send + 'static) {
        self.send(Command::Run(Box::new(task)));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.send(Command::Stop);
        let thread = self.thread.take();
        if self.check().is_err() {
            // Joining or detaching a thread that `fork` left behind is undefined.
            std::mem::forget(thread);
        } else if let Some(thread) = thread.filter(|_| Host::current().is_none()) {
            // The worker lingers for unsent messages, and the process must not exit before that.
            // Progress threads do not wait for themselves or for one another.
            drop(thread.join());
        }
    }
}
