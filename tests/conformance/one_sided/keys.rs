//! What a key does not allow.

use ucr::{Access, Atomic, Block, ErrorKind, Key, Lane, RemoteWindow};
use ucr_testkit::{check, pattern};

use super::{MEMORIES, Memory, OWNED, create, on_each_memory, pass_key, share};
use crate::support::{LARGE, Pair, SMALL, kind};

on_every_lane!(
    each_right_allows_only_its_operation,
    a_range_past_the_end_is_refused_whole,
    a_revoked_key_is_an_error_and_the_endpoint_lives_on,
    an_altered_key_opens_nothing_more,
    revoked_memory_is_never_written_again,
);

fn each_right_allows_only_its_operation(pair: &Pair, _: Lane) {
    for access in [Access::READ, Access::WRITE, Access::ATOMIC, Access::empty()] {
        let reach = |remote: &RemoteWindow, _| {
            let seed = if access == Access::WRITE { OWNED } else { 1 };
            let outcomes = [
                (Access::READ, remote.get(0, &mut [0_u8; SMALL])),
                (Access::WRITE, remote.put(0, &pattern(seed, SMALL))),
                (
                    Access::ATOMIC,
                    remote.atomic(0, Atomic::Add(u64::from(access != Access::ATOMIC))).map(drop),
                ),
            ];
            for (needed, outcome) in outcomes {
                let expected = if needed == access { Ok(()) } else { Err(ErrorKind::Access) };
                assert_eq!(outcome.map_err(|error| error.kind()), expected, "{needed:?}");
            }
        };
        on_each_memory(pair, SMALL, access, reach, |bytes| check(OWNED, bytes));
    }
}

fn a_range_past_the_end_is_refused_whole(pair: &Pair, _: Lane) {
    const LEN: usize = 4096;
    let reach = |remote: &RemoteWindow, _| {
        for offset in [LEN - 7, LEN, LEN + 8, usize::MAX - 7, usize::MAX] {
            assert_eq!(kind(remote.put(offset, &[1_u64])), ErrorKind::Access);
            assert_eq!(kind(remote.get(offset, &mut [0_u64])), ErrorKind::Access);
        }
        assert_eq!(kind(remote.atomic(LEN, Atomic::Add(1_u32))), ErrorKind::Access);
        assert_eq!(kind(remote.atomic(4, Atomic::Add(1_u64))), ErrorKind::InvalidInput);

        let good = Block { local: 0, remote: 0, len: 8 };
        let bad = [
            (Block { remote: LEN - 7, ..good }, ErrorKind::Access),
            (Block { local: 9, ..good }, ErrorKind::InvalidInput),
            (Block { local: usize::MAX, ..good }, ErrorKind::InvalidInput),
        ];
        for (block, expected) in bad {
            let (result, data) = remote.iput_batch(&[good, block], vec![1_u8; 16]).wait();
            assert_eq!(kind(result), expected);
            let (result, data) = remote.iget_batch(&[good, block], data).wait();
            assert_eq!((kind(result), data), (expected, vec![1; 16]));
        }
        remote.get(LEN - 8, &mut [0_u64]).unwrap();
    };
    on_each_memory(pair, LEN, Access::all(), reach, |bytes| check(OWNED, bytes));

    let window = pair.worker.window(LEN, Access::all()).unwrap();
    assert!(
        window.write(LEN - 7, &[1_u64]).is_err() && window.read(usize::MAX, &mut [0_u64]).is_err()
    );
    assert!(
        window.atomic(LEN, Atomic::Add(1_u32)).is_err()
            && window.atomic(2, Atomic::Add(1_u32)).is_err()
    );
}

fn a_revoked_key_is_an_error_and_the_endpoint_lives_on(pair: &Pair, _: Lane) {
    for memory in MEMORIES {
        let (owned, remote) = share(pair, memory, LARGE, Access::all());
        let key = pass_key(pair, owned.map(|window| window.key()));
        // The next window is likely to get the old one's slot and address.
        let successor = pair.receives().then(|| create(&pair.worker, memory, LARGE, Access::all()));
        pair.sync();
        if let Some((remote, key)) = remote.zip(key) {
            for len in [8, LARGE] {
                assert_eq!(kind(remote.put(0, &pattern(1, len))), ErrorKind::Access, "{memory:?}");
                assert_eq!(
                    kind(remote.get(0, &mut pattern(1, len))),
                    ErrorKind::Access,
                    "{memory:?}"
                );
            }
            assert_eq!(kind(remote.atomic(0, Atomic::Swap(1_u64))), ErrorKind::Access);
            assert_eq!(kind(pair.peer.open(&key)), ErrorKind::Access);
        }
        pair.transfer(1, SMALL);
        successor.inspect(|window| check(OWNED, &window.bytes()));
    }
}

fn an_altered_key_opens_nothing_more(pair: &Pair, _: Lane) {
    let window =
        pair.receives().then(|| create(&pair.worker, Memory::Library, SMALL, Access::READ));
    if let Some(key) = pass_key(pair, window.as_ref().map(|window| window.key())) {
        let bytes = key.to_bytes();
        for index in 0..bytes.len() {
            assert!(Key::from_bytes(&bytes[..index]).is_err());
            let mut altered = bytes.to_vec();
            altered[index] ^= 3;
            let refusal = kind(Key::from_bytes(&altered).and_then(|key| pair.peer.open(&key)));
            assert!(matches!(
                refusal,
                ErrorKind::Access | ErrorKind::InvalidInput | ErrorKind::Protocol
            ));
        }
        // A key is good only at the worker that made it.
        let elsewhere =
            pair.worker.context().worker().unwrap().window(SMALL, Access::READ).unwrap();
        assert_eq!(kind(pair.peer.open(&elsewhere.key())), ErrorKind::Access);
        assert_eq!(pair.peer.open(&key.to_string().parse().unwrap()).unwrap().len(), SMALL);
    }
    pair.sync();
}

fn revoked_memory_is_never_written_again(pair: &Pair, _: Lane) {
    let window =
        pair.receives().then(|| pair.worker.expose(vec![0_u8; LARGE], Access::WRITE).unwrap());
    let key = pass_key(pair, window.as_ref().map(|window| window.key()));
    let remote = key.map(|key| pair.peer.open(&key).unwrap());
    let put = || remote.as_ref().map(|remote| remote.iput(0, vec![1_u8; LARGE]));
    let first = put();
    let memory = window.map(|window| {
        let mut byte = [0_u8];
        while byte == [0] {
            pair.progress();
            window.read(0, &mut byte).unwrap();
        }
        let mut memory = window.revoke();
        memory.fill(2);
        memory
    });
    let mut puts = first.into_iter().chain(std::iter::from_fn(put));
    if let Some(refusal) = puts.find_map(|put| put.wait().0.err()) {
        assert_eq!(refusal.kind(), ErrorKind::Access);
    }
    pair.sync();
    assert!(memory.into_iter().flatten().all(|byte| byte == 2));
}
