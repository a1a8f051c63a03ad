//! Hosts with two ports each, in two subnets.

use super::*;

const SIDES: [&str; 2] = ["rxe0,rxe2,lo", "rxe1,rxe3,lo"];

fn two_rails(settings: &[(&str, &str)]) -> Pair {
    let pair = Pair::on(SIDES, settings);
    pair.until_rails(2);
    pair
}

impl Pair {
    fn until_rails(&self, count: usize) {
        let back = self.workers[1].connect(self.workers[0].address()).unwrap();
        let has_them = |it: &Endpoint| {
            it.lanes().routes.iter().filter(|it| it.lane == Lane::Rc).count() == count
        };
        self.until(|| has_them(&self.endpoint) && has_them(&back));
    }

    /// Delivers a large message, and gives the packets that each of the sender's ports has sent.
    fn packets_for_a_message(&self) -> [u64; 2] {
        let sent = || ["rxe0", "rxe2"].map(|device| device_counter(device, "sent_pkts"));
        let (before, zero_copy) = (sent(), self.zero_copy());
        self.deliver(9, || ());
        assert_eq!(self.zero_copy() - zero_copy, LARGE as u64);
        [0, 1].map(|port| sent()[port] - before[port])
    }
}

/// Fewer packets than half of a large message takes.
const HALF: u64 = LARGE as u64 / 1024 * 9 / 20;

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_large_message_is_split_over_two_rails_unless_a_setting_allows_only_one() {
    let pair = two_rails(&[("TLS", "rc")]);
    assert!(pair.packets_for_a_message().iter().all(|&packets| packets > HALF));
    let mut routes: Vec<_> = pair.endpoint.lanes().routes.iter().map(|it| it.to_string()).collect();
    routes.sort();
    assert_eq!(routes, ["rc through rxe0:1 to rxe1:1", "rc through rxe2:1 to rxe3:1"]);

    let pair = Pair::on(SIDES, &[("TLS", "rc"), ("MAX_RAILS", "1")]);
    pair.deliver(1, || ());
    assert!(pair.packets_for_a_message().contains(&0));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_message_survives_the_loss_of_either_rail_and_the_rail_is_used_again() {
    let pair = two_rails(&[("TLS", "rc"), ("IB_TIMEOUT", "14")]);
    let silently = || {
        Change::new(
            "tc qdisc replace dev veth2 root netem loss 100%",
            "tc qdisc del dev veth2 root",
        )
    };
    // The rail that has come back is the second, so the next loss is that of the first.
    for (seed, lose) in
        [(1, Change::link_down as fn() -> Change), (2, silently), (3, Change::link_down)]
    {
        let lost = pair.deliver(seed, lose);
        pair.until_rails(1);
        assert!(pair.packets_for_a_message().iter().any(|&packets| packets > 2 * HALF));
        drop(lost);
        pair.until_rails(2);
        assert!(pair.packets_for_a_message().iter().all(|&packets| packets > HALF));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn the_workers_of_a_host_spread_over_equal_ports() {
    let settings = [("TLS", "rc"), ("MAX_RAILS", "1"), ("CLOSE_TIMEOUT", "100ms")];
    let server = worker("rxe1,lo", &settings);
    let connect = |_| {
        let client = worker("rxe0,rxe1,lo", &settings);
        let endpoint = client.connect(server.address()).unwrap();
        let pair = Pair { workers: [client, server.clone()], endpoint };
        pair.until_on(Lane::Rc);
        pair
    };
    let pairs: Vec<_> = (0..4).map(connect).collect();
    let mut ports: Vec<_> =
        pairs.iter().map(|it| it.endpoint.lanes().routes.remove(0).device).collect();
    ports.sort();
    assert_eq!(ports, ["rxe0:1", "rxe0:1", "rxe1:1", "rxe1:1"]);
}
