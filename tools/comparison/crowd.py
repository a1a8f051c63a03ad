"""Many ranks on two CPUs: ucr on shared memory, against itself on tcp and against the MPIs."""

from collections import defaultdict
from statistics import median

from .cases import CROWD_SIZES, CROWD_TESTS, Setup, size_name
from .collectives import Library, Plan
from .ratios import Times, against, against_fastest
from .rounds import Samples, each_round
from .runners import UCR, RunError
from .tables import digits, markdown, marked

ON_TCP, JOINING = "ucr on tcp", "joining"


def title(test: str, size: int) -> str:
    return f"{test}, {size_name(size)}" if size else test


def milliseconds(times: dict[int, float] | None) -> str:
    return f"{digits(median(times.values()) * 1e3)} ms" if times else "-"


def table(
    libraries: list[Library], counts: list[int], effort: tuple[int, float], samples: Samples
) -> str:
    """Runs and tabulates. A launch outlasts a placement, so the table is over both. Failures are
    counted in `samples`."""
    rounds, seconds = effort
    plan = Plan(CROWD_TESTS, CROWD_SIZES, counts, seconds)
    results: dict[tuple[int, str], Times] = defaultdict(lambda: defaultdict(dict))
    for turn in each_round(rounds):
        first = turn % len(libraries)
        for ranks in counts:
            for library in libraries[first:] + libraries[:first]:
                try:
                    figures = {(JOINING, 0): library.join(ranks)} | library.run(plan, ranks)
                except RunError as error:
                    samples.fail(f"{library.name} on {ranks} ranks", error)
                    continue
                for cell, took in figures.items():
                    results[ranks, title(*cell)][library.name][turn] = took
    rows = [
        ["Ranks", "Measure", UCR, "On tcp", "Time against tcp", "Fastest MPI", "Time against it"]
    ]
    for (ranks, measure), times in results.items():
        without_tcp = {name: rounds for name, rounds in times.items() if name != ON_TCP}
        ratio = against_fastest(Setup("barrier"), without_tcp)
        fastest = f"{milliseconds(times[ratio.peer])}, {ratio.peer}" if ratio else "-"
        own = [milliseconds(times.get(name)) for name in (UCR, ON_TCP)]
        rows.append(
            [str(ranks), measure, *own, marked(against(ON_TCP, times)), fastest, marked(ratio)]
        )
    return markdown(rows)
