"""Every collective against the MPIs. One launch of a program runs all the tests and sizes."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from .cases import Case, Collective, Setup, size_name
from .placement import Placement
from .ratios import against_fastest, lacks_peer
from .rounds import Results, Samples, each_round
from .runners import (
    OPEN_MPI_OVER_UCX,
    OPEN_MPI_SM,
    UCR,
    Command,
    Machine,
    Mpi,
    RunError,
    await_output,
    mpich,
    open_mpi,
    output,
    started,
)
from .tables import factor, markdown

NAMES = ["ucr", "ompi-ucx", "ompi-sm", "mpich"]
# The most that a round spends, on average, on getting every library into one placement.
LAUNCHES_PER_LIBRARY = 2

# With more ranks than CPUs, an MPI that spins holds a CPU for a whole time slice.
OPEN_MPI_SHARING = {"mpi_yield_when_idle": "1"}
# MPICH's own shared memory does not heed its settings for yielding. The throttle sleeps instead,
# and is fastest when it does so after every idle poll.
MPICH_SHARING = {
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "1",
}

Figures = dict[tuple[str, int], float]
"""Seconds per call, by test and size."""


@dataclass(frozen=True)
class Plan:
    tests: list[Collective]
    sizes: list[int]
    ranks: list[int]
    seconds: float
    """For each figure."""

    def launched(self) -> list[Collective]:
        """A launch's first few hundredths of a second are slower, so barriers fill them."""
        return ["barrier", "barrier", *self.tests]

    def cells(self) -> list[tuple[Collective, int]]:
        return [(test, size) for test in self.tests for size in self.sizes_of(test)]

    def sizes_of(self, test: Collective) -> list[int]:
        return [0] if test in ("barrier", "ibarrier") else self.sizes

    def cases(self) -> dict[str, Case]:
        """By their titles."""
        return {
            f"{test}, {size_name(size)}, {ranks} ranks": (Setup(test, ranks=ranks), size)
            for ranks in self.ranks
            for test, size in self.cells()
        }


class Library(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, plan: Plan, ranks: int) -> Figures:
        """Pins the ranks to the two CPUs in turn, and measures every cell of the plan."""

    def join(self, ranks: int) -> float:
        """Seconds from the launch until all ranks have met, and rank 0 says so."""


def time_to_first_line(command: Command, **variables: str) -> float:
    start = time.monotonic()
    with started(command, **variables) as child:
        await_output(child)
        took = time.monotonic() - start
        output(child)
    return took


@dataclass(frozen=True)
class UcrCollectives:
    machine: Machine
    name: str = UCR
    lanes: str = "all"

    def command(self, ranks: int) -> Command:
        cpus = ",".join(map(str, self.machine.cpus))
        return ["taskset", "-c", cpus, self.machine.workspace.ucr_bench, "-n", ranks]

    def join(self, ranks: int) -> float:
        return time_to_first_line(
            [*self.command(ranks), "barrier", "-i1", "-x0"], UCR_TLS=self.lanes
        )

    def run(self, plan: Plan, ranks: int) -> Figures:
        command: Command = [
            *(*self.command(ranks), *plan.launched(), "-t", plan.seconds),
            *("--sizes", ",".join(map(str, plan.sizes)), "--format", "json"),
        ]
        with started(command, UCR_TLS=self.lanes) as child:
            reports = map(json.loads, output(child).splitlines())
        return {
            (report["test"], row["size"]): (row.get("pure_comm_us") or row["latency_us"]) / 1e6
            for report in reports
            for row in report["results"]
        }


@dataclass(frozen=True)
class MpiCollectives:
    on_own_cpus: Mpi
    sharing_cpus: Mpi

    @property
    def name(self) -> str:
        return self.on_own_cpus.name

    def command(self, plan: Plan, ranks: int, tests: list[Collective]) -> Command:
        cpus = self.on_own_cpus.machine.cpus
        mpi = self.sharing_cpus if ranks > len(cpus) else self.on_own_cpus
        arguments: Command = [",".join(tests), plan.seconds, *cpus, *plan.sizes]
        return [*mpi.launcher(ranks), mpi.program("mpi_collectives"), *arguments]

    def join(self, ranks: int) -> float:
        return time_to_first_line(self.command(Plan([], [0], [ranks], 0), ranks, ["barrier"]))

    def run(self, plan: Plan, ranks: int) -> Figures:
        with started(self.command(plan, ranks, plan.launched())) as child:
            printed = output(child)
        figures: Figures = {}
        for line in printed.splitlines():
            match line.split():
                case [test, size, seconds] if test in plan.tests:
                    figures[test, int(size)] = float(seconds)
        return figures


def libraries(machine: Machine) -> dict[str, Library]:
    def both_ways(parameters: dict[str, str], name: str) -> Library:
        sharing = parameters | OPEN_MPI_SHARING
        return MpiCollectives(open_mpi(machine, parameters, name), open_mpi(machine, sharing, name))

    return {
        "ucr": UcrCollectives(machine),
        "ompi-ucx": both_ways(OPEN_MPI_OVER_UCX, "Open MPI over UCX"),
        "ompi-sm": both_ways(OPEN_MPI_SM, "Open MPI sm"),
        "mpich": MpiCollectives(mpich(machine, {}), mpich(machine, MPICH_SHARING)),
    }


def measure(
    contenders: list[Library], plan: Plan, rounds: int, observe: Callable[[], Placement]
) -> Samples:
    """The libraries take turns to be first."""
    samples = Samples()
    for turn in each_round(rounds):
        first = turn % len(contenders)
        for ranks in plan.ranks:
            order = contenders[first:] + contenders[:first]
            for placement, name, figures in run_alike(order, plan, ranks, observe, samples):
                samples.runs[placement] += 1
                for test, size in plan.cells():
                    times = samples.results[placement][Setup(test, ranks=ranks), size]
                    times[name][turn] = figures[test, size]
    return samples


def run_alike(
    order: list[Library],
    plan: Plan,
    ranks: int,
    observe: Callable[[], Placement],
    samples: Samples,
) -> Iterator[tuple[Placement, str, Figures]]:
    """Launches libraries until all have run in the placement of the moment, or the launches are
    spent. A launch lasts seconds, so the CPUs often move during one, which is then dropped."""
    done: set[tuple[Placement, str]] = set()
    placement = observe()
    for _ in range(LAUNCHES_PER_LIBRARY * len(order)):
        library = next((it for it in order if (placement, it.name) not in done), None)
        if library is None:
            return
        try:
            figures = library.run(plan, ranks)
            if missing := [it for it in plan.cells() if not figures.get(it, 0) > 0]:
                raise RunError(f"it gave no figure for {missing}")
            before, placement = placement, observe()
        except RunError as error:
            samples.fail(f"{library.name} on {ranks} ranks", error)
            order = [it for it in order if it is not library]
            continue
        if placement == before:
            done.add((placement, library.name))
            yield placement, library.name, figures


def cell(results: Results, case: Case, peers: list[str]) -> str:
    """Bold where ucr is slower, and with `?` where some peer never ran in the same placement."""
    times = results[case]
    ratio = against_fastest(case[0], times)
    if ratio is None:
        return "-"
    median = factor(ratio.median)
    if not ratio.is_within(1):
        median = f"**{median}**"
    doubt = "?" if lacks_peer(times, peers) else ""
    return f"{median}{doubt} ({min(ratio.rounds):.2f}-{max(ratio.rounds):.2f})"


def table(results: Results, plan: Plan, peers: list[str]) -> str:
    """ucr's time against the fastest peer's. A barrier stands in the column of the first size."""
    if not any(against_fastest(case[0], results[case]) for case in plan.cases().values()):
        return "No round had both ucr and an MPI in this placement.\n"
    titles = (f"{ranks} ranks, {size_name(size)}" for ranks in plan.ranks for size in plan.sizes)
    rows = [["Time against the fastest MPI", *titles]]
    for test in plan.tests:
        rows.append([test])
        for ranks in plan.ranks:
            setup = Setup(test, ranks=ranks)
            cells = [cell(results, (setup, size), peers) for size in plan.sizes_of(test)]
            rows[-1] += cells + [""] * (len(plan.sizes) - len(cells))
    return markdown(rows)
