"""Short, interleaved rounds: a ratio compares runs that were moments apart and placed alike."""

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from .cases import Case, Setup, window
from .placement import Placement
from .runners import RunError, Runner

Times = dict[str, dict[int, float]]
"""Seconds per message, by runner and round."""
Results = dict[Case, Times]

# More sizes in one run of a program would save start-ups, but part the runs that are compared.
BATCH_SIZES = 8
# A placement is shown if it had this share of the runs.
LEAST_SHARE = 0.2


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


def measure(
    cases: Iterable[Case],
    runners: list[Runner],
    rounds: int,
    seconds: float,
    observe: Callable[[], Placement],
) -> Samples:
    """Drops each run at whose end the CPUs were placed otherwise than at its start."""
    work, samples, placement = list(batches(cases)), Samples(), observe()
    for turn in each_round(rounds):
        first = turn % len(runners)
        for (setup, sizes), runner in itertools.product(work, runners[first:] + runners[:first]):
            supported = [size for size in sizes if runner.supports(setup, size)]
            if not supported:
                continue
            try:
                times = runner.run(setup, supported, seconds)
                if sorted(times) != supported or not all(time > 0 for time in times.values()):
                    raise RunError(f"it gave {times} for the sizes {supported}")
                before, placement = placement, observe()
            except RunError as error:
                samples.fail(f"{runner.name} in {setup}", error)
                continue
            if placement == before:
                samples.runs[placement] += 1
                for size, time in times.items():
                    samples.results[placement][setup, size][runner.name][turn] = time
    return samples
