//! Plays every rank's schedule against the others', and compares the results with a sequential version.
//!
//! An element is the text of the expression that has made it, so a result shows the order and the
//! grouping of its operands. Transfers are as slow as they may be: a send waits for its receive, and
//! a receive holds up the next step.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use super::super::arguments::Draft;
use super::super::call::COLLECTIVES;
use super::*;

type Value = Rc<str>;

/// The last is so large that a few elements fill several segments.
const ELEMENT_BYTES: [usize; 4] = [8, 200, 6 << 10, 200 << 10];

fn combine(lower: &Value, higher: &Value) -> Value {
    format!("({lower}+{higher})").into()
}

struct Rank {
    steps: VecDeque<Step>,
    areas: [Vec<Value>; 3],
    /// Its sends that have not been waited for, and its receives likewise.
    sending: Vec<Span>,
    receiving: Vec<Span>,
    sources: Vec<usize>,
    unreceived: usize,
}

fn overlap(one: Span, other: Span) -> bool {
    one.area == other.area
        && one.start.max(other.start) < (one.start + one.len).min(other.start + other.len)
}

impl Rank {
    fn read(&self, span: Span) -> Vec<Value> {
        assert!(!self.receiving.iter().any(|&it| overlap(it, span)), "{span:?} is being received");
        self.areas[span.area as usize][span.start..][..span.len].to_vec()
    }

    fn write(&mut self, span: Span, values: Vec<Value>) {
        let in_flight = || self.sending.iter().chain(&self.receiving);
        assert!(span.area != Area::Input && !in_flight().any(|&it| overlap(it, span)), "{span:?}");
        self.areas[span.area as usize][span.start..][..span.len].clone_from_slice(&values);
    }
}

fn play(ranks: &mut [Rank], at: Position) {
    let window = if at.is_star() { at.size } else { WINDOW };
    let mut messages = HashMap::<_, VecDeque<(usize, Vec<Value>)>>::new();
    while ranks.iter().any(|rank| !rank.steps.is_empty()) {
        let mut has_moved = false;
        for me in 0..ranks.len() {
            while let Some(&step) = ranks[me].steps.front() {
                let rank = &mut ranks[me];
                match step {
                    Step::Send(Transfer { rank: to, data, whole }) => {
                        assert_ne!(to, me);
                        messages.entry((me, to)).or_default().push_back((whole, rank.read(data)));
                        rank.sending.push(data);
                        rank.unreceived += 1;
                    }
                    Step::Receive(Transfer { rank: from, data, whole }) => {
                        let Some(message) = messages.entry((from, me)).or_default().pop_front()
                        else {
                            break;
                        };
                        assert_eq!(message.0, whole);
                        rank.write(data, message.1);
                        // Data may come in pieces there, which a second receive would take.
                        assert!(!at.is_flat() || !rank.sources.contains(&from));
                        rank.sources.push(from);
                        rank.receiving.push(data);
                        ranks[from].unreceived -= 1;
                    }
                    Step::Wait if rank.unreceived > 0 => break,
                    Step::Wait => {
                        assert!(rank.sending.len().max(rank.receiving.len()) <= window);
                        (rank.sending, rank.receiving, rank.sources) = Default::default();
                    }
                    Step::Copy { from, to } => {
                        assert!(!overlap(from, to));
                        rank.write(to, rank.read(from));
                    }
                    Step::Fold { lower, higher, into, .. } => {
                        assert!([lower, higher].iter().all(|&it| it == into || !overlap(it, into)));
                        assert!(!overlap(lower, higher));
                        let operands = rank.read(lower).into_iter().zip(rank.read(higher));
                        rank.write(into, operands.map(|(a, b)| combine(&a, &b)).collect());
                    }
                }
                ranks[me].steps.pop_front();
                has_moved = true;
            }
        }
        assert!(has_moved, "the ranks wait for each other");
    }
}

/// What all reductions promise: the lowest ranks pair up, and then neighbours combine.
fn reduced(mut operands: Vec<Value>) -> Value {
    let pairs = operands.len() - (1 << operands.len().ilog2());
    let paired = Vec::from_iter(operands[..2 * pairs].chunks(2).map(|it| combine(&it[0], &it[1])));
    operands.splice(..2 * pairs, paired);
    while operands.len() > 1 {
        operands = operands.chunks(2).map(|it| combine(&it[0], &it[1])).collect();
    }
    operands.remove(0)
}

/// One call as all ranks make it. `counts[from][to]` are the lengths of the parts.
struct Case {
    collective: Collective,
    root: usize,
    counts: Vec<Vec<usize>>,
}

impl Case {
    fn draw(random: &mut fastrand::Rng, collective: Collective, size: usize) -> Self {
        let (len, are_uneven) =
            (random.usize(..8), collective.has_private_counts() || collective.has_common_counts());
        let own =
            Vec::from_iter((0..size).map(|_| if are_uneven { random.usize(..8) } else { len }));
        // Symmetric, so that any rank can work in place.
        let between = |from: usize, to: usize| own[from] * own[to] % 8;
        let row = |from| (0..size).map(|to| between(from, to)).collect();
        let counts = (0..size)
            .map(|from| if collective == Collective::Alltoallv { row(from) } else { own.clone() });
        Self { collective, root: random.usize(..size), counts: counts.collect() }
    }

    fn input(&self, rank: usize) -> Vec<Value> {
        use Collective::*;
        let len = match self.collective {
            Barrier => 0,
            Scatter | Scatterv if rank != self.root => 0,
            Alltoall | Alltoallv | Scatter | Scatterv | ReduceScatter => {
                self.counts[rank].iter().sum()
            }
            _ => self.counts[rank][rank],
        };
        (0..len).map(|index| format!("{rank}.{index}").into()).collect()
    }

    fn part(&self, from: usize, to: usize) -> Range<usize> {
        let start = self.counts[from][..to].iter().sum();
        start..start + self.counts[from][to]
    }

    /// The sequential version. `None` where the output stays as it is.
    fn output(&self, inputs: &[Vec<Value>], rank: usize) -> Option<Vec<Value>> {
        use Collective::*;
        let (size, root) = (inputs.len(), self.root);
        let column = |ranks, index: usize| {
            Vec::from_iter((0..ranks).map(|it: usize| inputs[it][index].clone()))
        };
        let reduction =
            |ranks, range: Range<usize>| range.map(|it| reduced(column(ranks, it))).collect();
        Some(match self.collective {
            Barrier => Vec::new(),
            Reduce | Gather | Gatherv if rank != root => return None,
            ExclusiveScan if rank == 0 => return None,
            Broadcast => inputs[root].clone(),
            Reduce | Allreduce => reduction(size, 0..inputs[0].len()),
            ReduceScatter => reduction(size, self.part(0, rank)),
            Scan => reduction(rank + 1, 0..inputs[0].len()),
            ExclusiveScan => reduction(rank, 0..inputs[0].len()),
            Gather | Gatherv | Allgather | Allgatherv | Split => inputs.concat(),
            Scatter | Scatterv => inputs[root][self.part(root, rank)].to_vec(),
            Alltoall | Alltoallv => {
                (0..size).flat_map(|it| &inputs[it][self.part(it, rank)]).cloned().collect()
            }
        })
    }

    /// A rank's one buffer for a call in place, before and after.
    fn in_place(
        &self,
        rank: usize,
        input: Vec<Value>,
        output: Option<Vec<Value>>,
    ) -> [Vec<Value>; 2] {
        let Some(output) = output else { return [input.clone(), input] };
        let with_own = |mut whole: Vec<Value>, own: &[Value]| {
            whole[self.part(rank, rank)].clone_from_slice(own);
            whole
        };
        let blank = vec!["?".into(); output.len()];
        match self.collective {
            Collective::Scatter | Collective::Scatterv if rank != self.root => [blank, output],
            _ if output.len() > input.len() => [with_own(blank, &input), output],
            _ if output.len() < input.len() => [input.clone(), with_own(input, &output)],
            _ => [input, output],
        }
    }

    fn check(&self, random: &mut fastrand::Rng) {
        let size = self.counts.len();
        let (element_bytes, is_one_node) = (ELEMENT_BYTES[random.usize(..4)], random.bool());
        let ranks_per_cpu = if is_one_node { [1, 1, 2, 30][random.usize(..4)] } else { 1 };
        let (is_custom, inputs) =
            (random.bool(), Vec::from_iter((0..size).map(|it| self.input(it))));
        let (mut ranks, mut expected) = (Vec::new(), Vec::new());
        for (rank, input) in inputs.iter().cloned().enumerate() {
            let (at, output) =
                (Position { rank, size, is_one_node, ranks_per_cpu }, self.output(&inputs, rank));
            let is_in_place = self.collective == Collective::Broadcast || random.bool();
            let [before, after] = match output {
                _ if is_in_place => self.in_place(rank, input.clone(), output),
                Some(output) => [vec!["?".into(); output.len()], output],
                None => [input.clone(), input.clone()],
            };
            let nowhere =
                |len| std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut::<f32>(), len);
            let mut draft = Draft::new(self.collective, nowhere(before.len()));
            (!is_in_place).then(|| draft.set_input(nowhere(input.len())));
            self.collective.has_root().then(|| draft.set_root(self.root));
            is_custom.then(|| draft.set_operation(&f32::max));
            if self.collective.has_private_counts() || self.collective.has_common_counts() {
                draft.set_counts(&[&self.counts[rank]]);
            }
            let (mut arguments, mut schedule) = (draft.finish().arguments, Schedule::default());
            arguments.signature.element_bytes = element_bytes;
            arguments.check(at).map(drop).unwrap();
            schedule.build(at, &arguments);
            let steps = schedule.steps.into_iter().chain([Step::Wait]).collect();
            let areas = [
                if is_in_place { Vec::new() } else { input },
                before,
                vec!["?".into(); schedule.scratch_len],
            ];
            ranks.push(Rank {
                steps,
                areas,
                sending: Vec::new(),
                receiving: Vec::new(),
                sources: Vec::new(),
                unreceived: 0,
            });
            expected.push(after);
        }
        play(&mut ranks, Position { rank: 0, size, is_one_node, ranks_per_cpu });
        // A scan promises the order of its operands, but not their grouping.
        let is_scan = matches!(self.collective, Collective::Scan | Collective::ExclusiveScan);
        let text =
            |values: &[Value]| values.join(" ").replace(|it| is_scan && "()".contains(it), "");
        for (rank, (got, expected)) in ranks.iter().zip(expected).enumerate() {
            let case = (self.collective, size, rank, element_bytes);
            assert_eq!(text(&got.areas[Area::Output as usize]), text(&expected), "{case:?}");
        }
    }
}

#[test]
fn every_collective_gives_what_a_sequential_version_does_on_any_number_of_ranks() {
    let mut random = fastrand::Rng::with_seed(1);
    for size in (1..=20).chain([31, 32, 33, 49, 53]) {
        for (collective, _) in COLLECTIVES {
            for _ in 0..(400 / size).min(48) {
                Case::draw(&mut random, collective, size).check(&mut random);
            }
        }
    }
}

#[test]
fn a_vector_of_any_number_of_empty_elements_has_a_short_schedule() {
    for (collective, _) in COLLECTIVES {
        let data =
            std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut::<[u8; 0]>(), usize::MAX);
        let (mut draft, counts) = (Draft::new(collective, data), [usize::MAX / 5; 5]);
        if collective.has_private_counts() || collective.has_common_counts() {
            draft.set_counts(&[&counts]);
        }
        let (at, arguments) = (
            Position { rank: 0, size: 5, is_one_node: true, ranks_per_cpu: 1 },
            draft.finish().arguments,
        );
        let mut schedule = Schedule::default();
        arguments.check(at).map(drop).unwrap();
        schedule.build(at, &arguments);
        assert!(schedule.steps.len() < 30, "{collective:?}");
    }
}
