//! A worker whose budget is full of messages that nobody receives.

use ucr::{Context, Endpoint, Match, Worker};
use ucr_testkit::{Ranks, pattern, usage};

use crate::support::threadless::alternate;
use crate::support::{SMALL, verify};

const JUNK: u64 = 1 << 40;

/// A worker with a budget of 8 MiB, and a context for its clients.
struct Server {
    worker: Worker,
    clients: Context,
}

impl Server {
    /// Runs `test` on one whose budget has been filled by clients that have left.
    fn full(test: fn(&Self)) {
        for tls in ["mm", "tcp"] {
            Ranks::new(1).env("UCR_TLS", tls).env("UCR_HELD_LIMIT", "8M").run(|_| {
                let clients = Context::new().unwrap();
                let server = Self { worker: clients.worker().unwrap(), clients };
                while server.leave_junk(200, 8000) > 0 {}
                test(&server);
            });
        }
    }

    fn admit(&self) -> (Endpoint, Endpoint) {
        let client = self.clients.worker().unwrap();
        let ends = (
            client.connect(self.worker.address()).unwrap(),
            self.worker.connect(client.address()).unwrap(),
        );
        let connected = [ends.0.connected(), ends.1.connected()];
        alternate([&client, &self.worker], || connected.iter().all(|it| it.is_done()));
        ends
    }

    /// Lets a client send until neither side has anything to do.
    fn settle(&self, client: &Endpoint) {
        let mut idle = 0;
        while idle < 300 {
            let worked = client.worker().progress().unwrap() | self.worker.progress().unwrap();
            idle = if worked { 0 } else { idle + 1 };
        }
    }

    /// Has a client send and then abort. Returns how many of its messages the server has whole.
    fn leave_junk(&self, count: usize, len: usize) -> usize {
        let (client, its_end) = self.admit();
        let sends: Vec<_> = (0..count).map(|_| client.isend(JUNK, vec![0_u8; len])).collect();
        self.settle(&client);
        let held = sends.iter().filter(|send| send.is_done()).count();
        client.abort().unwrap();
        _ = its_end.closed().wait();
        held
    }
}

#[test]
fn the_sender_that_a_receive_names_is_never_starved() {
    const COUNT: u64 = 10_000;
    Server::full(|server| {
        for probes in [false, true] {
            let (client, its_end) = server.admit();
            let workers = [client.worker(), &server.worker];
            let _sends: Vec<_> =
                (0..=COUNT).map(|tag| client.isend(tag, pattern(tag, 8))).collect();
            server.settle(&client);
            let last = Match::tag(COUNT).from(&its_end);
            assert_eq!(server.worker.take(last.from(&its_end)).unwrap().map(drop), None);
            if probes {
                alternate(workers, || server.worker.probe(last).unwrap().is_some());
            }
            let receive = server.worker.irecv_vec(last);
            alternate(workers, || receive.is_done());
            verify(receive, COUNT, 8);
            its_end.abort().unwrap();
        }
    });
}

#[test]
fn a_receive_from_any_sender_gets_a_newcomer_its_share() {
    Server::full(|server| {
        let (client, _) = server.admit();
        let workers = [client.worker(), &server.worker];
        let receives = [1, 2].map(|tag| server.worker.irecv_vec(Match::tag(tag)));
        alternate(workers, || client.try_send(1, &pattern(1, SMALL)).unwrap());
        let _others: Vec<_> = (0..200).map(|_| client.isend_sync(3, "")).collect();
        let _last = client.isend(2, pattern(2, SMALL));
        alternate(workers, || receives.iter().all(|receive| receive.is_done()));
        (1..).zip(receives).for_each(|(tag, receive)| verify(receive, tag, SMALL));
    });
}

#[test]
fn floods_do_not_use_up_what_is_kept_for_a_receive_from_any_sender() {
    Server::full(|server| {
        let receive = server.worker.irecv_vec(Match::tag(1));
        (0..100).for_each(|_| _ = server.leave_junk(300, 1000));
        let (client, _) = server.admit();
        let _others: Vec<_> = (0..60).map(|_| client.isend_sync(3, "")).collect();
        let _last = client.isend(1, pattern(1, SMALL));
        alternate([client.worker(), &server.worker], || receive.is_done());
        verify(receive, 1, SMALL);
    });
}

#[test]
fn a_sender_that_was_refused_is_told_when_there_is_room() {
    Server::full(|server| {
        let (client, _) = server.admit();
        let payload = pattern(1, 60 << 10);
        for _ in 0..2 {
            assert!(!client.try_send(1, &payload).unwrap());
            server.settle(&client);
        }
        while server.worker.take(Match::tag(JUNK)).unwrap().is_some() {}
        alternate([client.worker(), &server.worker], || client.try_send(1, &payload).unwrap());
    });
}

#[test]
fn clients_that_leave_a_full_worker_add_nothing_to_it() {
    Server::full(|server| {
        let before = usage::resident();
        assert_eq!((0..300).map(|_| server.leave_junk(40, 8000)).sum::<usize>(), 0);
        let grown = usage::resident().saturating_sub(before);
        assert!(grown < 1 << 20, "{grown} more bytes are resident");
    });
}
