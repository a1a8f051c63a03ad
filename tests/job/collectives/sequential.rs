//! Random calls of every collective in every form, against a plain sequential version.

use ucr::{Group, Lane};
use ucr_testkit::Ranks;

use super::compose;
use crate::run_job;

type Map = [u32; 2];

const BLANK: Map = [0, 0];
/// On both sides of each length at which an algorithm or a protocol changes.
const LENGTHS: [usize; 10] = [0, 0, 1, 3, 33, 65, 129, 1025, 2049, 9000];

fn values(rank: usize, len: usize) -> Vec<Map> {
    (0..len).map(|index| [2 * rank as u32 + 3, (index * 31 + rank) as u32]).collect()
}

fn reduced(ranks: usize, len: usize) -> Vec<Map> {
    let both = |a: Vec<Map>, b: Vec<Map>| a.iter().zip(b).map(|(&a, b)| compose(a, b)).collect();
    (0..ranks).map(|rank| values(rank, len)).reduce(both).unwrap_or(vec![BLANK; len])
}

fn part(whole: &[Map], counts: &[usize], rank: usize) -> Vec<Map> {
    whole[counts[..rank].iter().sum()..][..counts[rank]].to_vec()
}

fn with_part(mut whole: Vec<Map>, counts: &[usize], rank: usize, part: &[Map]) -> Vec<Map> {
    whole[counts[..rank].iter().sum()..][..counts[rank]].copy_from_slice(part);
    whole
}

/// Makes the same calls on all ranks, each of which picks its own forms.
pub fn check_random_calls(group: &Group, seed: u64, rounds: usize) {
    let (me, size) = (group.rank(), group.size());
    let (mut common, mut own) =
        (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(seed + me as u64));

    macro_rules! check {
        ($name:ident $start:ident ($($root:expr)?) $input:ident ($($sent:expr)?) ($($rest:expr),*) => $expected:ident;
         $name_in_place:ident $start_in_place:ident ($($rest_in_place:expr),*) $before:expr => $after:expr) => {{
            let (input, mut output) = ($input.clone(), vec![BLANK; $expected.len()]);
            let (mut data, form): (Vec<Map>, _) = ($before, own.usize(..6));
            match form {
                0 => group.$name($($root,)? &input, $($sent,)? &mut output, $($rest),*),
                1 => group.scope(|it| it.$start($($root,)? &input, $($sent,)? &mut output, $($rest),*).wait().0),
                2 => {
                    let result;
                    (result, (_, output)) = group.$start($($root,)? input, $($sent,)? output, $($rest),*).wait();
                    result
                }
                3 => group.$name_in_place($($root,)? &mut data, $($rest_in_place),*),
                4 => group.scope(|it| it.$start_in_place($($root,)? &mut data, $($rest_in_place),*).wait().0),
                _ => {
                    let request = group.$start_in_place($($root,)? data, $($rest_in_place),*);
                    let result;
                    (result, data) = group.worker().block_on(request).unwrap();
                    result
                }
            }
            .unwrap();
            let is_right = if form < 3 { output == $expected } else { data == $after };
            assert!(is_right, "{} in form {form} on rank {me} of {size}", stringify!($name));
        }};
    }

    for round in 0..rounds {
        let mut draw = || LENGTHS[common.usize(..LENGTHS.len())];
        let len = if round == 0 { 150_000 / size } else { draw() };
        let (even, uneven) = (vec![len; size], Vec::from_iter((0..size).map(|_| draw())));
        let (root, salt) = (common.usize(..size), common.usize(..100));
        let at_root = |values: &[Map]| if me == root { values.to_vec() } else { Vec::new() };
        let either = |root_has: Vec<Map>, others: &[Map]| {
            if me == root { root_has } else { others.to_vec() }
        };

        let (input, all) = (values(me, len), reduced(size, len));
        let mut data = input.clone();
        match own.bool() {
            true => group.broadcast(root, &mut data).and_then(|()| group.ibarrier().wait().0),
            false => group.scope(|scope| {
                drop(scope.ibroadcast(root, &mut data));
                group.barrier()
            }),
        }
        .unwrap();
        assert!(data == values(root, len));
        let (result, upto, below) = (at_root(&all), reduced(me + 1, len), reduced(me, len));
        check!(allreduce iallreduce () input () (compose) => all;
            allreduce_in_place iallreduce_in_place (compose) input.clone() => all);
        check!(reduce ireduce (root) input () (compose) => result;
            reduce_in_place ireduce_in_place (compose) input.clone() => either(all, &input));
        check!(scan iscan () input () (compose) => upto;
            scan_in_place iscan_in_place (compose) input.clone() => upto);
        check!(exclusive_scan iexclusive_scan () input () (compose) => below;
            exclusive_scan_in_place iexclusive_scan_in_place (compose) input.clone()
                => if me == 0 { input.clone() } else { below.clone() });

        for counts in [&even, &uneven] {
            let whole = Vec::from_iter((0..size).flat_map(|rank| values(rank, counts[rank])));
            let (input, roots) = (values(me, counts[me]), at_root(&whole));
            let begun = || with_part(vec![BLANK; whole.len()], counts, me, &input);
            let blank = vec![BLANK; input.len()];
            if std::ptr::eq(counts, &even) {
                check!(allgather iallgather () input () () => whole;
                    allgather_in_place iallgather_in_place () begun() => whole);
                check!(gather igather (root) input () () => roots;
                    gather_in_place igather_in_place () either(begun(), &input) => either(roots.clone(), &input));
                check!(scatter iscatter (root) roots () () => input;
                    scatter_in_place iscatter_in_place () either(roots.clone(), &blank) => either(roots, &input));
            } else {
                check!(allgatherv iallgatherv () input () (counts) => whole;
                    allgatherv_in_place iallgatherv_in_place (counts) begun() => whole);
                check!(gatherv igatherv (root) input () (counts) => roots;
                    gatherv_in_place igatherv_in_place (counts) either(begun(), &input) => either(roots.clone(), &input));
                check!(scatterv iscatterv (root) roots (counts) () => input;
                    scatterv_in_place iscatterv_in_place (counts) either(roots.clone(), &blank) => either(roots, &input));
            }
            let (input, share) =
                (values(me, whole.len()), part(&reduced(size, whole.len()), counts, me));
            check!(reduce_scatter ireduce_scatter () input () (counts, compose) => share;
                reduce_scatter_in_place ireduce_scatter_in_place (counts, compose) input.clone()
                    => with_part(input.clone(), counts, me, &share));
        }

        let exchanged = |len: &dyn Fn(usize, usize) -> usize| {
            let parts = |part: &dyn Fn(usize) -> Vec<Map>| Vec::from_iter((0..size).flat_map(part));
            let message = |from, to| values(from * size + to, len(from, to));
            let counts = |len: &dyn Fn(usize) -> usize| Vec::from_iter((0..size).map(len));
            let counts = (counts(&|to| len(me, to)), counts(&|from| len(from, me)));
            (parts(&|to| message(me, to)), parts(&|from| message(from, me)), counts)
        };
        let (input, output, _) = exchanged(&|_, _| len);
        check!(alltoall ialltoall () input () () => output;
            alltoall_in_place ialltoall_in_place () input.clone() => output);
        let (input, output, (counts, _)) = exchanged(&|from, to| uneven[(from + to) % size]);
        check!(alltoallv ialltoallv () input (&counts) (&counts) => output;
            alltoallv_in_place ialltoallv_in_place (&counts) input.clone() => output);
        let (input, expected, counts) =
            exchanged(&|from, to| LENGTHS[(from * 3 + to + salt) % LENGTHS.len()]);
        let mut output = vec![BLANK; expected.len()];
        group.alltoallv(&input, &counts.0, &mut output, &counts.1).unwrap();
        assert!(output == expected);
    }
}

#[test]
fn every_collective_in_every_form_gives_what_a_sequential_version_does() {
    for size in [1, 2, 3, 5, 8, 9, 18] {
        let rounds = (48 / size).min(12);
        run_job(Ranks::new(size), |job, _| check_random_calls(job, size as u64, rounds));
    }
}

#[test]
fn the_lane_and_the_protocol_do_not_change_a_result() {
    for (name, value, lane) in [
        ("UCR_TLS", "tcp", Lane::Tcp),
        ("UCR_TLS", "mm", Lane::Mm),
        ("UCR_RNDV_THRESH", "0", Lane::Mm),
        ("UCR_COLLECTIVE_TIMEOUT", "1h", Lane::Mm),
    ] {
        run_job(Ranks::new(4).env(name, value), |job, _| {
            check_random_calls(job, 7, 6);
            assert_eq!(job.endpoint(job.rank() ^ 1).unwrap().lanes().message, Some(lane));
        });
    }
}
