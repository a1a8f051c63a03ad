//! One side of a trial, from its context to its figures. It answers each order with its view.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use ucr::{Address, Config, Context, Endpoint, Worker};

use super::agent::Outbox;
use super::exercise::{Exercise, finish};
use super::messages::{Id, News, Order, Setup, View};
use crate::bench::Payload;
use crate::exit::Result;

/// How long an order may wait while the worker is kept going for its partner.
const LOOK_FOR_ORDERS: Duration = Duration::from_millis(5);

pub struct Side {
    pub id: Id,
    pub setup: Setup,
    pub seed: u64,
    pub orders: Receiver<Order>,
    pub outbox: Outbox,
}

impl Side {
    /// Returns when the trial is closed, so that the partner never sees this side leave early.
    pub fn run(self, config: Config) {
        let worker = match self.open(config) {
            Ok(worker) => worker,
            Err(error) => return self.answer(View::failed(error)),
        };
        self.answer(View { address: worker.address().to_bytes(), ..View::default() });
        let Some(Order::Connect(_, address)) = self.next_order(&worker) else { return };
        let peer = match Address::from_bytes(&address).and_then(|it| worker.connect(&it)) {
            Ok(peer) => peer,
            Err(error) => return self.answer(View::failed(error)),
        };
        let connected = finish(peer.connected(), self.deadline()).map(drop);
        self.answer(self.view(&peer, connected));
        if let Some(Order::Measure(_)) = self.next_order(&worker) {
            let payload = Payload::checked(self.seed);
            let figures = Exercise::new(&peer, &self.setup, &payload, self.deadline()).run();
            let (mismatch, measured) =
                (payload.mismatch().cloned(), figures.as_ref().ok().copied());
            self.answer(View {
                mismatch,
                figures: measured,
                ..self.view(&peer, figures.map(drop))
            });
            self.next_order(&worker);
        }
        // Everything has been judged, so nothing has to arrive any more.
        _ = peer.abort();
    }

    fn open(&self, config: Config) -> ucr::Result<Worker> {
        let mut settings = self.setup.settings.iter();
        let config = settings.try_fold(config, |config, (name, value)| config.set(name, value))?;
        Context::with_config(self.setup.limits.apply(config)?)?.worker()
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.setup.limits.for_side()
    }

    fn answer(&self, view: View) {
        self.outbox.send(News::Trial(self.id, view.into()));
    }

    /// `None` once the trial is closed.
    fn next_order(&self, worker: &Worker) -> Option<Order> {
        loop {
            match self.orders.try_recv() {
                Err(TryRecvError::Empty) => {}
                order => return order.ok(),
            }
            // The only error that matters here is the endpoint's, which the next step sees.
            _ = worker.progress_until(Some(Instant::now() + LOOK_FOR_ORDERS), || false);
        }
    }

    fn view(&self, peer: &Endpoint, step: Result<()>) -> View {
        // An error first lists mm, which a trial of a device has itself turned off.
        let tidy = |error: String| match error.split_once("; tcp: ") {
            Some((_, ways)) if self.setup.settings.iter().any(|it| it.0 == "NET_DEVICES") => {
                format!("tcp: {ways}")
            }
            _ => error,
        };
        let error = step.err().and_then(|failure| failure.message).map(tidy);
        View { error, ..View::of(&peer.lanes()) }
    }
}
