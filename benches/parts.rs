//! The ring, matching and selection, each alone on one core.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use ucr_core::{Context, Match};
use ucr_transports::frame::{Header, Sent};
use ucr_transports::lane::Lane;
use ucr_transports::mm::MmLane;

fn ring(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    for len in [8, 112, 256, 4096] {
        let (mut lane, payload) = (MmLane::to_self().unwrap(), vec![1; len]);
        let mut received = Vec::new();
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::new("send and receive", len), |bencher| {
            bencher.iter(|| {
                assert_eq!(lane.try_send(Header::new(1, 7), &[], black_box(&payload)), Sent::Gone);
                received.clear();
                // SAFETY: the frame ends with this statement.
                unsafe { lane.peek() }.unwrap().unwrap().take_onto(&mut received, len);
                lane.release(len);
            });
        });
    }
}

/// One message on the self lane, behind a queue of others on distinct tags.
fn matching(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("matching");
    for queued in [0_u64, 100, 100_000] {
        for unexpected in [false, true] {
            let worker = Context::new().unwrap().worker().unwrap();
            let peer = worker.connect(worker.address()).unwrap();
            let mut receives = Vec::new();
            for tag in 0..queued {
                match unexpected {
                    true => peer.send::<u8>(tag, &[]).unwrap(),
                    false => receives.push(worker.irecv(Match::tag(tag), Vec::<u8>::new())),
                }
                worker.progress().unwrap();
            }
            let name = if unexpected { "unexpected" } else { "posted" };
            group.bench_function(BenchmarkId::new(name, queued), |bencher| {
                bencher.iter(|| {
                    peer.send(queued, &[1_u64]).unwrap();
                    if unexpected {
                        worker.progress().unwrap();
                    }
                    worker.recv(Match::tag(queued), &mut [0_u64]).unwrap()
                });
            });
        }
    }
}

fn selection(criterion: &mut Criterion) {
    let context = Context::new().unwrap();
    for (name, errno) in [("cma works", None), ("cma denied", Some(1))] {
        criterion.bench_function(&format!("selection/{name}"), |bencher| {
            bencher.iter(|| ucr_core::internal::select_local(black_box(context.facts()), errno));
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for group in [ring, matching, selection] {
        group(&mut criterion);
    }
    criterion.final_summary();
}
