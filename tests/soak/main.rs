//! Clients come and go against one server, whose descriptors and memory must return to where they
//! were, while a steady client gets checked answers. `.ci/soak` runs the long tests.
//!
//! The test's one rank is the steady client. It starts the server and each crowd of clients as
//! processes of their own, all in its network namespace.

mod census;
mod client;
mod crowd;
mod server;

use std::env;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use ucr::{Context, Lane, SharedWorker};
use ucr_testkit::{DEADLINE, Process, Ranks, eventually};

use self::census::Census;
use self::client::{Client, SMALL};
use self::crowd::Fate;

/// Makes a copy of the test the server, or a crowd.
const PART: &str = "UCR_TEST_PART";

/// How long the server gets to give memory back, which it does once a second.
const RETURN_TIME: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 3;

/// How the server is asked.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Tags,
    ActiveMessages,
    ByteStreams,
    Windows,
}

#[derive(Clone, Copy)]
struct Scale {
    clients: usize,
    /// Clients in one process, which are there at once.
    crowd: usize,
    /// How much more memory the server may have in the end. It is below 100 bytes a client.
    slack_bytes: usize,
    /// How long the server gets after the warm-up to give back what it only keeps for a while.
    rest: Duration,
}

const SHORT: Scale = Scale { clients: 400, crowd: 25, slack_bytes: 32 << 10, rest: Duration::ZERO };
const LONG: Scale =
    Scale { clients: 10_000, crowd: 100, slack_bytes: 128 << 10, rest: Duration::from_secs(2) };

macro_rules! soaks {
    ($($name:ident: $way:ident on $lane:ident,)*) => {
        mod hundreds_of_clients_leave_nothing_behind {$(
            #[test]
            fn $name() {
                crate::soak(crate::Way::$way, ucr::Lane::$lane, crate::SHORT);
            }
        )*}

        mod ten_thousand_clients_leave_nothing_behind {$(
            #[test]
            #[ignore = "takes long, so .ci/soak runs it"]
            fn $name() {
                crate::soak(crate::Way::$way, ucr::Lane::$lane, crate::LONG);
            }
        )*}
    };
}

soaks! {
    tags_on_mm: Tags on Mm,
    tags_on_tcp: Tags on Tcp,
    active_messages_on_mm: ActiveMessages on Mm,
    active_messages_on_tcp: ActiveMessages on Tcp,
    byte_streams_on_mm: ByteStreams on Mm,
    byte_streams_on_tcp: ByteStreams on Tcp,
    windows_on_mm: Windows on Mm,
    windows_on_tcp: Windows on Tcp,
}

#[test]
fn a_burst_of_shared_handles_leaves_nothing_behind() {
    Ranks::new(1).run(|_| {
        let worker = shared_worker();
        let peer = worker.connect(worker.address()).wait().unwrap();
        let before = census::allocated_bytes();
        let requests: Vec<_> = (0..50_000).map(|_| worker.endpoint(peer.id())).collect();
        drop(Vec::from_iter(requests.into_iter().map(|request| request.wait().unwrap())));
        worker.with(|_| Ok(())).wait().unwrap();
        let kept = census::allocated_bytes().saturating_sub(before);
        assert!(kept < SHORT.slack_bytes, "{kept} bytes");
    });
}

fn runtime() -> Runtime {
    Builder::new_current_thread().build().unwrap()
}

fn shared_worker() -> SharedWorker {
    SharedWorker::spawn(&Context::new().unwrap()).unwrap()
}

fn soak(way: Way, lane: Lane, scale: Scale) {
    if let Ok(part) = env::var(PART) {
        return runtime().block_on(async {
            match part.split(' ').collect::<Vec<_>>()[..] {
                [fate, size, server] => {
                    let fate = Fate::ALL[fate.parse::<usize>().unwrap()];
                    crowd::run(way, fate, size.parse().unwrap(), server.parse().unwrap()).await
                }
                _ => server::run(way).await,
            }
        });
    }
    let ranks = Ranks::new(1).confine_all("netns").deadline(DEADLINE + Duration::from_secs(180));
    ranks.env("UCR_TLS", if lane == Lane::Mm { "sm" } else { "tcp" }).run(|_| {
        let server = start("server");
        eventually("the server listens", || server::address_in(&server.stdout()).is_some());
        let address = server::address_in(&server.stdout()).unwrap();
        runtime().block_on(async {
            let client = Client::connect(&shared_worker(), way, address).await;
            let lanes = client.endpoint.with(|it| Ok(it.lanes())).await.unwrap();
            assert_eq!(lanes.message, Some(lane));
            Steady { client, address, calls: 0 }.measure(scale).await;
        });
    });
}

fn start(part: &str) -> Process {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(env::args().skip(1)).env(PART, part);
    Process::spawn("none", command)
}

/// The client that stays. It makes a call whenever it has to wait for anything.
struct Steady {
    client: Client,
    address: SocketAddr,
    calls: u64,
}

impl Steady {
    async fn measure(&mut self, scale: Scale) {
        // The warm-up has larger crowds, so that later ones seldom make a table grow.
        self.admit_crowds(Fate::ALL.len(), 2 * scale.crowd).await;
        // A table that grows to a new peak does so once, whereas a leak shows in every attempt.
        for _ in 0..ATTEMPTS {
            let before = self.count_until(scale.rest, |_| false).await;
            self.admit_crowds(scale.clients / scale.crowd, scale.crowd).await;
            let is_back = |now: &Census| now.is_back_to(&before, scale.slack_bytes);
            let after = self.count_until(RETURN_TIME, is_back).await;
            println!("before: {before:?}\n after: {after:?}\n{} steady calls", self.calls);
            if is_back(&after) {
                return;
            }
        }
        panic!("the server has kept something of its clients");
    }

    /// The first census that is `wanted`, or else the last within `time`.
    async fn count_until(&mut self, time: Duration, wanted: impl Fn(&Census) -> bool) -> Census {
        let start = Instant::now();
        loop {
            let census = self.call_and_count().await;
            if wanted(&census) || start.elapsed() >= time {
                return census;
            }
        }
    }

    async fn admit_crowds(&mut self, count: usize, size: usize) {
        for (index, &fate) in Fate::ALL.iter().enumerate().cycle().take(count) {
            let crowd = start(&format!("{index} {size} {}", self.address));
            while !crowd.has_ended() && !crowd.stdout().contains(crowd::READY) {
                self.call_and_count().await;
            }
            if fate == Fate::Killed {
                crowd.signal(libc::SIGKILL);
            }
            // A silent crowd lives on meanwhile, so the server gets rid of it without its help.
            while self.call_and_count().await.clients > 1 {
                if matches!(fate, Fate::Silent | Fate::Unintroduced) {
                    self.client.order(server::EVICT).await;
                }
            }
            if !crowd.stdout().contains(crowd::READY) {
                panic!("{fate:?} clients have failed: {}", crowd.wait(Duration::ZERO));
            }
        }
    }

    async fn call_and_count(&mut self) -> Census {
        // The pause leaves the processors to the crowd.
        std::thread::sleep(Duration::from_millis(2));
        self.calls += 1;
        self.client.call(self.calls, SMALL).await;
        self.client.census().await
    }
}
