"""Short, interleaved rounds: a ratio compares runs that were moments apart and placed alike."""

import itertools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from .cases import Case, Setup, window
from .placement import Placement
from .ratios import Times, against
from .runners import RunError, Runner

Results = dict[Case, Times]

# More sizes in one run of a program would save start-ups, but part the runs that are compared.
BATCH_SIZES = 8
# A placement is shown if it had this share of the runs.
LEAST_SHARE = 0.1
# A ratio that is still in doubt after this many rounds is as good as on its target.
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

    def settle(self, cases: Iterable[Case], targets: dict[str, float], seconds: float) -> None:
        """Spends up to `seconds` on more rounds of the cases that chance could still put on either
        side of their target against some runner, in the placement of the moment."""
        cases, deadline = list(cases), time.monotonic() + seconds
        spent: dict[Placement, dict[Case, float]] = defaultdict(lambda: defaultdict(float))
        while time.monotonic() < deadline and not self.samples.failures:
            doubts = {it: self.in_doubt(cases, targets, it) for it in self.samples.placements()}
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

    def in_doubt(
        self, cases: list[Case], targets: dict[str, float], placement: Placement
    ) -> list[Case]:
        doubts = []
        for case, runner in itertools.product(cases, self.runners):
            if runner.name in targets and runner.supports(*case):
                ratio = against(runner.name, self.samples.results[placement][case])
                rounds = len(ratio.rounds) if ratio else 0
                if not ratio or rounds < MOST_ROUNDS and ratio.is_in_doubt(targets[runner.name]):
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
        if self.placement == before:
            self.samples.runs[before] += 1
            for size, took in times.items():
                turn = self.rounds[setup, size]
                self.samples.results[before][setup, size][runner.name][turn] = took
