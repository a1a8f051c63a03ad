//! Each rank's main thread: it passes orders to the threads of its trials, and their news back.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ucr::{Config, Endpoint, ErrorKind, Job, Match};

use super::inventory::Inventory;
use super::messages::{Id, Inbox, NEWS, News, ORDER, Order, Setup, View, post};
use super::side::Side;
use crate::exit::{Code, Failure, Result};

/// How long closed trials may take to give back their ports and their locked memory.
const CLOSING: Duration = Duration::from_secs(1);

/// Sends news from another thread.
#[derive(Clone)]
pub struct Outbox(Sender<News>, Waker);

impl Outbox {
    pub fn send(&self, news: News) {
        // The agent is gone only when nobody wants news any more.
        _ = self.0.send(news);
        self.1.wake_by_ref();
    }
}

pub struct Agent {
    root: Endpoint,
    config: Config,
    seed: u64,
    orders: Inbox,
    outbox: Outbox,
    news: Receiver<News>,
    /// Dropping a sender closes its trial.
    open: HashMap<Id, (Sender<Order>, JoinHandle<()>)>,
    closed: Vec<JoinHandle<()>>,
    dismissed: bool,
}

impl Agent {
    /// Starts by taking the rank's inventory.
    pub fn start(job: &Job, config: Config, seed: u64) -> Result<Self> {
        let (root, (sender, news)) = (job.endpoint(0)?, mpsc::channel());
        let outbox = Outbox(sender, job.worker().waker()?);
        let (own, to_root) = (config.clone(), outbox.clone());
        let take = move || Inventory::take(&own).map(Box::new).map_err(|error| error.to_string());
        if let Err(error) = spawn("inventory", move || to_root.send(News::Inventory(take()))) {
            outbox.send(News::Inventory(Err(error)));
        }
        let orders = Inbox::new(job.worker(), Match::tag(ORDER).from(&root));
        let (open, closed) = Default::default();
        Ok(Self { root, config, seed, orders, outbox, news, open, closed, dismissed: false })
    }

    pub fn is_dismissed(&self) -> bool {
        self.dismissed
    }

    /// Waits for something to do, for the `deadline` or until `done`, and does it.
    pub fn serve(&mut self, deadline: Option<Instant>, done: impl Fn() -> bool) -> Result<()> {
        let mut first = None;
        let waited = self.root.worker().progress_until(deadline, || {
            first = first.take().or_else(|| self.news.try_recv().ok());
            first.is_some() || self.orders.has_mail() || done()
        });
        waited.or_else(|it| if it.kind() == ErrorKind::TimedOut { Ok(()) } else { Err(it) })?;
        first.into_iter().chain(self.news.try_iter()).for_each(|it| post(&self.root, NEWS, &it));
        while !self.dismissed
            && let Some(mail) = self.orders.take()
        {
            self.obey(mail?.1.map_err(|why| Failure::new(Code::Failed, why))?);
        }
        Ok(())
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Open(id, setup) => self.open(id, setup),
            Order::Connect(id, _) | Order::Measure(id) => {
                // A trial whose thread has ended has said why.
                _ = self.open.get(&id).map(|(orders, _)| orders.send(order));
            }
            Order::Close(id) => self.closed.extend(self.open.remove(&id).map(|(_, thread)| thread)),
            Order::Dismiss => self.dismissed = true,
        }
    }

    fn open(&mut self, id: Id, setup: Setup) {
        let ((sender, orders), earlier) = (mpsc::channel(), std::mem::take(&mut self.closed));
        let side = Side { id, setup, seed: self.seed, orders, outbox: self.outbox.clone() };
        let config = self.config.clone();
        let work = move || {
            await_end(&earlier);
            side.run(config);
        };
        match spawn("trial", work) {
            Ok(thread) => drop(self.open.insert(id, (sender, thread))),
            Err(error) => self.outbox.send(News::Trial(id, View::failed(error).into())),
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.closed.extend(self.open.drain().map(|(_, (_, thread))| thread));
        await_end(&self.closed);
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, String> {
    thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map_err(|error| format!("cannot start a thread: {error}"))
}

/// Does not join them, since one may hang in a device's driver.
fn await_end(threads: &[JoinHandle<()>]) {
    let began = Instant::now();
    while !threads.iter().all(JoinHandle::is_finished) && began.elapsed() < CLOSING {
        thread::sleep(Duration::from_millis(1));
    }
}
