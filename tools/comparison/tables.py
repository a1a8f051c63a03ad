"""The results as Markdown tables, aligned so that they also read in a terminal."""

from statistics import median

from .cases import ROWS, SERIES, SWEEP_TOLERANCE, Case, Row, Setup, size_name
from .ratios import Ratio, against_fastest
from .rounds import Results
from .runners import LIMITS, UCR

LARGEST_RATE_SIZE = 256
TARGET_HEADING = ["Measure", UCR, "Fastest peer", "Ratio (range)", "Target", "Reached"]


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def factor(value: float) -> str:
    return f"1/{1 / value:.0f}" if value < 0.1 else f"{value:.2f}x"


def figure(setup: Setup, size: int, times: dict[int, float] | None) -> str:
    """The median of one runner's rounds."""
    if not times:
        return "-"
    seconds = median(times.values())
    if setup.test != "bw":
        return f"{digits(seconds * 1e6)} us"
    if size <= LARGEST_RATE_SIZE:
        return f"{digits(1e-6 / seconds)} M/s"
    return f"{digits(size / seconds / 1e9)} GB/s"


def spread(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    return f"{factor(ratio.median)} ({factor(min(ratio.rounds))} to {factor(max(ratio.rounds))})"


def bounded(ratio: Ratio | None) -> str:
    """The median with its confidence interval."""
    if ratio is None:
        return "-"
    interval = ratio.interval()
    return f"{factor(ratio.median)} ({' to '.join(map(factor, interval)) if interval else '?'})"


def keeps_up(ratio: Ratio) -> bool:
    return ratio.reaches(1 - SWEEP_TOLERANCE if ratio.of_speed else 1 + SWEEP_TOLERANCE)


def target_cells(results: Results, row: Row) -> list[str]:
    """The cells under `TARGET_HEADING`."""
    times = results[row.setup, row.size]
    ratio = against_fastest(row.setup, times)
    shown = {name: figure(row.setup, row.size, rounds) for name, rounds in times.items()}
    goals = [row.reach] if row.push is None else [row.reach, row.push]
    reached = sum(ratio.reaches(goal) for goal in goals) if ratio else None
    return [
        row.title,
        shown.get(UCR, "-"),
        f"{shown[ratio.peer]}, {ratio.peer}" if ratio else "-",
        spread(ratio),
        ", then ".join(map(factor, goals)),
        "-" if reached is None else ("no", "yes", "both")[reached],
    ]


def targets(results: Results, keys: list[str]) -> str:
    rows = [[*TARGET_HEADING, LIMITS]]
    for row in (ROWS[key] for key in keys):
        limit = figure(row.setup, row.size, results[row.setup, row.size].get(LIMITS))
        rows.append([*target_cells(results, row), limit])
    return markdown(rows)


def detail(results: Results, cases: dict[str, Case], names: list[str]) -> str:
    """Every runner's median, and the ratio of each round."""
    rows = [["", *names, "Ratio", "Each round"]]
    for title, (setup, size) in cases.items():
        times = results[setup, size]
        figures = [figure(setup, size, times.get(name)) for name in names]
        ratio = against_fastest(setup, times)
        rounds = [factor(ratio.median), " ".join(map(factor, ratio.rounds))] if ratio else ["-"] * 2
        rows.append([title, *figures, *rounds])
    return markdown(rows)


def sweep(results: Results, series: list[str], sizes: list[int]) -> str:
    """The ratio at each size; bold where ucr is behind by more than the tolerance."""
    rows = [["Size", *series]]
    for size in sizes:
        setups = (SERIES[key] for key in series)
        ratios = (against_fastest(setup, results[setup, size]) for setup in setups)
        cells = (f"**{spread(r)}**" if r and not keeps_up(r) else spread(r) for r in ratios)
        rows.append([size_name(size), *cells])
    return markdown(rows)
