"""The table of the time until a busy worker sees the message of a peer that was quiet."""

import itertools
from statistics import median

from .cases import COMPANIES, QUIET_LANES
from .rounds import Samples, each_round
from .runners import Command, RunError, Ucr
from .tables import digits, markdown

WINDOWS = {"Ping-pong": 1, "A stream": 64}
PERCENTILES = ("p50_us", "p90_us", "p99_us")


def table(ucr: Ucr, lanes: list[str], rounds: int, iterations: int, samples: Samples) -> str:
    """Runs and tabulates. Failures are counted in `samples`."""
    cases = list(itertools.product(lanes, WINDOWS, ("none", "all")))
    results: dict[tuple[str, str, str], list[dict[str, float]]] = {case: [] for case in cases}
    for _ in each_round(rounds):
        for lane, busy, company in cases:
            test: Command = ["quiet_latency", "--quiet-lane", lane, "-i", iterations]
            try:
                found = ucr.results([*test, "-W", WINDOWS[busy], *COMPANIES[company].options()])
                results[lane, busy, company] += found
            except RunError as error:
                samples.fail(f"quiet_latency on {lane}", error)
    rows = [["Quiet peer", "Busy with", "Company", "Median", "P90", "P99"]]
    for (lane, busy, company), runs in results.items():
        figures = [median(run[key] for run in runs) for key in PERCENTILES] if runs else []
        shown = [f"{digits(figure)} us" for figure in figures] or ["-"] * len(PERCENTILES)
        rows.append([QUIET_LANES[lane], busy, COMPANIES[company].title, *shown])
    return markdown(rows)
