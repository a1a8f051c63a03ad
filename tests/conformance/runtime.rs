//! The `tokio` feature: shared handles in tasks, the byte stream, and a driven worker.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::timeout;
use ucr::{ByteStream, ErrorKind, Lane, Match};
use ucr_testkit::{check, pattern, usage};

use crate::lanes::{ranks, scaled};
use crate::support::{LARGE, MOMENT, Pair, SMALL, kind};
use crate::threads::Side;

on_every_lane!(
    shared => tasks_on_many_threads_time_out_and_lose_nothing,
    a_stream_carries_bytes_both_ways_until_each_shutdown,
    a_stream_that_nobody_reads_holds_its_writer_back,
    a_second_stream_of_a_connection_fails_and_leaves_the_first_alone,
);
on_every_lane!(a_driven_worker_serves_local_tasks_and_sleeps);
between_processes!(
    a_stream_that_lost_a_chunk_does_not_end_in_order,
    a_dropped_stream_ends_in_order_and_a_killed_one_does_not
);

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap()
}

fn tasks_on_many_threads_time_out_and_lose_nothing(side: &Side, lane: Lane) {
    runtime().block_on(async {
        let mut tasks = JoinSet::new();
        for tag in 0..scaled(lane, 200) as u64 {
            let (worker, peer) = (side.worker.clone(), side.peer.clone());
            tasks.spawn(async move {
                let len = if tag % 50 == 0 { LARGE } else { SMALL };
                assert!(timeout(MOMENT, worker.recv_vec::<u8>(Match::tag(!tag))).await.is_err());
                // A send that its timeout drops still arrives.
                drop(timeout(Duration::ZERO, peer.send(tag, pattern(tag, len))).await);
                let (received, bytes) = loop {
                    let receive = worker.recv(Match::tag(tag), Vec::with_capacity(len));
                    receive.cancel();
                    match receive.await {
                        (Err(error), _) if error.kind() == ErrorKind::Cancelled => {
                            tokio::time::sleep(MOMENT).await
                        }
                        outcome => break outcome,
                    }
                };
                assert_eq!(received.unwrap().len, len);
                check(tag, &bytes);
            });
        }
        tasks.join_all().await;
    });
}

fn a_stream_carries_bytes_both_ways_until_each_shutdown(side: &Side, _: Lane) {
    let wildcard = side.worker.recv_vec::<u8>(Match::any());
    let (mut reader, mut writer) = tokio::io::split(ByteStream::new(side.peer.clone()));
    runtime().block_on(async {
        let writing = tokio::spawn(async move {
            let bytes = pattern(1, 3 * LARGE);
            let cuts = [0, 1, 8, SMALL, LARGE, LARGE + 1, bytes.len()];
            for cut in cuts.windows(2) {
                writer.write_all(&bytes[cut[0]..cut[1]]).await.unwrap();
                assert_eq!(writer.write(&[]).await.unwrap(), 0);
            }
            writer.shutdown().await.unwrap();
            assert_eq!(writer.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
            writer
        });
        let mut bytes = vec![0; 3];
        reader.read_exact(&mut bytes).await.unwrap();
        reader.read_to_end(&mut bytes).await.unwrap();
        assert!(bytes == pattern(1, 3 * LARGE));
        assert_eq!(reader.read(&mut [0]).await.unwrap(), 0);
        writing.await.unwrap();
    });
    wildcard.cancel();
    assert_eq!(kind(wildcard.wait()), ErrorKind::Cancelled);
    side.rank.barrier();
}

fn a_stream_that_nobody_reads_holds_its_writer_back(side: &Side, _: Lane) {
    let (mut stream, piece) = (ByteStream::new(side.peer.clone()), pattern(1, 100_000));
    runtime().block_on(async {
        let mut pieces = 0_u8;
        while let Ok(written) = timeout(5 * MOMENT, stream.write(&piece)).await {
            assert_eq!(written.unwrap(), piece.len());
            pieces += 1;
            assert!(pieces < 200, "20 MB went into a stream that nobody reads");
        }
        let theirs = side.rank.allgather(&[pieces])[side.rank.size() - 1 - side.rank.index()][0];
        for _ in 0..theirs {
            let mut bytes = vec![0; piece.len()];
            stream.read_exact(&mut bytes).await.unwrap();
            check(1, &bytes);
        }
        stream.flush().await.unwrap();
    });
    side.rank.barrier();
}

fn a_dropped_stream_ends_in_order_and_a_killed_one_does_not(lane: Lane) {
    for killed in [false, true] {
        ranks(lane, 2).env("UCR_PEER_TIMEOUT", "5s").env("UCR_CLOSE_TIMEOUT", "100s").run(|rank| {
            let mut stream = ByteStream::new(Side::join(rank).peer);
            runtime().block_on(async move {
                if rank.index() == 0 {
                    stream.write_all(&pattern(1, LARGE)).await.unwrap();
                    if killed {
                        stream.flush().await.unwrap();
                        rank.kill(0);
                    }
                    return;
                }
                let mut bytes = Vec::new();
                let end = stream.read_to_end(&mut bytes).await.map_err(|error| error.kind());
                assert_eq!(
                    end,
                    if killed { Err(io::ErrorKind::ConnectionReset) } else { Ok(LARGE) }
                );
                assert!(bytes == pattern(1, LARGE));
                while stream.write_all(&bytes).await.is_ok() {}
                assert!(stream.flush().await.is_err());
            });
        });
    }
}

fn a_stream_that_lost_a_chunk_does_not_end_in_order(lane: Lane) {
    ranks(lane, 2).env("UCR_CLOSE_TIMEOUT", "1s").env("UCR_PEER_TIMEOUT", "5s").run(|rank| {
        // One large write more than the reader has room for, and then a small one.
        let bytes = pattern(1, (5 << 17) + SMALL);
        let mut stream = ByteStream::new(Side::join(rank).peer);
        runtime().block_on(async move {
            if rank.index() == 0 {
                return stream.write_all(&bytes).await.unwrap();
            }
            drop(stream.endpoint().closed().await);
            let mut read = Vec::new();
            assert!(stream.read_to_end(&mut read).await.is_err(), "{} bytes", read.len());
            assert!(bytes.starts_with(&read));
        });
    });
}

fn a_driven_worker_serves_local_tasks_and_sleeps(pair: &Pair, lane: Lane) {
    let mut tasks = JoinSet::new();
    let local = LocalSet::new();
    for (tag, len, rounds) in [(1, SMALL, scaled(lane, 300)), (2, LARGE, 3)] {
        let peer = pair.peer.clone();
        let exchange = async move {
            for _ in 0..rounds {
                let send = peer.isend(tag, pattern(tag, len));
                assert!(
                    peer.worker().irecv_vec::<u8>(Match::tag(tag)).await.1 == pattern(tag, len)
                );
                send.await.0.unwrap();
            }
        };
        tasks.spawn_local_on(exchange, &local);
    }
    let all = local.run_until(async {
        tasks.join_all().await;
        let nothing_for = |time| timeout(time, pair.worker.irecv_vec::<u8>(Match::any()));
        // The last acknowledgements are still work, and so is emulating code for the first time.
        assert!(nothing_for(3 * MOMENT).await.is_err());
        let before = usage::cpu_time();
        assert!(nothing_for(10 * MOMENT).await.is_err());
        usage::cpu_time() - before
    });
    let idle = runtime().block_on(pair.worker.progress_during(all)).unwrap();
    assert!(idle < 2 * MOMENT, "{idle:?} of CPU time with nothing to do");
}

fn a_second_stream_of_a_connection_fails_and_leaves_the_first_alone(side: &Side, _: Lane) {
    runtime().block_on(async {
        let [mut first, mut second] = [(); 2].map(|()| ByteStream::new(side.peer.clone()));
        let refused = second.write_all(b"for the second").await.unwrap_err();
        assert!(refused.to_string().contains("already has a byte stream"), "{refused}");
        first.write_all(b"for the first").await.unwrap();
        assert_eq!(second.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::InvalidInput);
        drop(second);
        first.write_all(b" alone").await.unwrap();
        first.shutdown().await.unwrap();
        let mut text = String::new();
        first.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "for the first alone");
        side.rank.barrier();
    });
}
