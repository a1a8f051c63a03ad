"""Short, interleaved rounds: a ratio compares runs that were moments apart and placed alike."""

import itertools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from .cases import Case, Setup, window
from .placement import Placement
from .ratios import Times, against
from .runners import RunError, Runner

Results = dict[Case, Times]

# More sizes in one run of a program would save start-ups, but part the runs that are compared.
BATCH_SIZES = 8
# A placement is shown if it had this share of the runs.
LEAST_SHARE = 0.1
# A ratio that is still in doubt after this many rounds is as good as on its bound.
MOST_ROUNDS = 200
MOVE_POLL_SECONDS = 0.1


def no_results() -> Results:
    return defaultdict(lambda: defaultdict(dict))


@dataclass
class Samples:
    results: dict[Placement, Results] = field(default_factory=lambda: defaultdict(no_results))
    runs: Counter[Placement] = field(default_factory=Counter)
    failures: int = 0

    def placements(self) -> list[Placement]:
        """Those that are worth showing, the commonest first."""
        least = LEAST_SHARE * self.runs.total()
        return [placement for placement, runs in self.runs.most_common() if runs >= least]

    def fail(self, what: str, error: RunError) -> None:
        print(f"compare: {what} failed: {error}", file=sys.stderr)
        self.failures += 1


def each_round(rounds: int) -> Iterator[int]:
    for turn in range(rounds):
        print(f"compare: round {turn + 1} of {rounds}", file=sys.stderr, flush=True)
        yield turn


def batches(cases: Iterable[Case]) -> Iterator[tuple[Setup, list[int]]]:
    alike = defaultdict(list)
    for setup, size in cases:
        alike[setup, window(size)].append(size)
    for (setup, _), sizes in alike.items():
        for start in range(0, len(sizes), BATCH_SIZES):
            yield setup, sorted(sizes)[start : start + BATCH_SIZES]


@dataclass
class Bench:
    """Runs programs in turn, and drops each run during which the CPUs were moved."""

    runners: list[Runner]
    seconds: float
    observe: Callable[[], Placement]
    samples: Samples = field(default_factory=Samples)
    rounds: Counter[Case] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.placement = self.observe()

    def measure(self, cases: Iterable[Case], rounds: int) -> None:
        work = list(batches(cases))
        for _ in each_round(rounds):
            self.run_round(work)

    def settle(self, wanting: Callable[[Results], list[Case]], seconds: float) -> None:
        """Spends up to `seconds` on more rounds of the cases that are `wanting` in the placement of
        the moment. If only the other placement has any, it waits for the CPUs to move."""
        deadline = time.monotonic() + seconds
        spent: dict[Placement, dict[Case, float]] = defaultdict(lambda: defaultdict(float))
        while time.monotonic() < deadline and not self.samples.failures:
            doubts = {it: wanting(self.samples.results[it]) for it in self.samples.runs}
            if not any(doubts.values()):
                return
            if not doubts.get(self.placement):
                time.sleep(MOVE_POLL_SECONDS)
                self.placement = self.observe()
                continue
            # Equal time for each, or the longest messages would take nearly all of it.
            placement, start = self.placement, time.monotonic()
            setup, size = case = min(doubts[placement], key=spent[placement].__getitem__)
            self.run_round([(setup, [size])])
            spent[placement][case] += time.monotonic() - start

    def short_of(self, rounds: int, cases: list[Case], results: Results) -> list[Case]:
        """The cases in which ucr has run next to some runner fewer times than that."""

        def is_short(case: Case, runner: Runner) -> bool:
            ratio = against(runner.name, results[case])
            return runner.supports(*case) and (not ratio or len(ratio.rounds) < rounds)

        return [case for case in cases if any(is_short(case, it) for it in self.runners)]

    def in_doubt(self, bounds: dict[str, float], cases: list[Case], results: Results) -> list[Case]:
        """The cases that chance could still put on either side of some runner's bound."""
        doubts = []
        for case, runner in itertools.product(cases, self.runners):
            if runner.name in bounds and runner.supports(*case):
                ratio = against(runner.name, results[case])
                rounds = len(ratio.rounds) if ratio else 0
                if not ratio or rounds < MOST_ROUNDS and ratio.is_in_doubt(bounds[runner.name]):
                    doubts.append(case)
        return doubts

    def run_round(self, work: list[tuple[Setup, list[int]]]) -> None:
        for setup, sizes in work:
            # Each case counts its own rounds, so that its runners take turns to be first.
            first = self.rounds[setup, sizes[0]] % len(self.runners)
            self.rounds.update((setup, size) for size in sizes)
            for runner in self.runners[first:] + self.runners[:first]:
                if supported := [size for size in sizes if runner.supports(setup, size)]:
                    self.run(runner, setup, supported)

    def run(self, runner: Runner, setup: Setup, sizes: list[int]) -> None:
        try:
            times = runner.run(setup, sizes, self.seconds)
            if sorted(times) != sizes or not all(took > 0 for took in times.values()):
                raise RunError(f"it gave {times} for the sizes {sizes}")
            before, self.placement = self.placement, self.observe()
        except RunError as error:
            return self.samples.fail(f"{runner.name} in {setup}", error)
        # An empty entry shows in which placements this runner is still missing.
        for placement, size in itertools.product(get_args(Placement), sizes):
            self.samples.results[placement][setup, size].setdefault(runner.name, {})
        if self.placement == before:
            self.samples.runs[before] += 1
            for size, took in times.items():
                turn = self.rounds[setup, size]
                self.samples.results[before][setup, size][runner.name][turn] = took
