"""Short, interleaved rounds: a ratio only ever compares runs that were moments apart."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .cases import Case, Setup, window
from .runners import RunError, Runner

Times = dict[str, dict[int, float]]
"""Seconds per message, by runner and round."""

# More sizes in one run of a program would save start-ups, but part the runs that are compared.
BATCH_SIZES = 8


@dataclass
class Samples:
    times: dict[Case, Times] = field(default_factory=lambda: defaultdict(lambda: defaultdict(dict)))
    failures: int = 0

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


def measure(cases: Iterable[Case], runners: list[Runner], rounds: int, seconds: float) -> Samples:
    work = list(batches(cases))
    samples = Samples()
    for turn in each_round(rounds):
        first = turn % len(runners)
        for (setup, sizes), runner in itertools.product(work, runners[first:] + runners[:first]):
            supported = [size for size in sizes if runner.supports(setup, size)]
            try:
                times = runner.run(setup, supported, seconds) if supported else {}
                if sorted(times) != supported or not all(time > 0 for time in times.values()):
                    raise RunError(f"it gave {times} for the sizes {supported}")
            except RunError as error:
                samples.fail(f"{runner.name} in {setup}", error)
                continue
            for size, time in times.items():
                samples.times[setup, size][runner.name][turn] = time
    return samples
