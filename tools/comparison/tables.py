"""The results as Markdown tables, aligned so that they also read in a terminal."""

from statistics import median

from .cases import ROWS, SERIES, TOLERANCE, Case, Row, Setup, size_name
from .ratios import Ratio, Times, against_fastest, lacks_peer, peers_in
from .rounds import Results
from .runners import LIMITS, UCR

LARGEST_RATE_SIZE = 256
HEADING = ["Measure", UCR, "Fastest peer", "Ratio (range)", "Rounds"]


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


def bounded(ratio: Ratio | None, bound: float) -> str:
    """The median with its confidence interval, in bold if it is beyond the bound."""
    if ratio is None:
        return "-"
    interval = ratio.interval()
    text = f"{factor(ratio.median)} ({' to '.join(map(factor, interval)) if interval else '?'})"
    return text if ratio.is_within(bound) else f"**{text}**"


def keeps_up(ratio: Ratio) -> bool:
    return ratio.is_within(1 - TOLERANCE if ratio.of_speed else 1 + TOLERANCE)


def marked(ratio: Ratio | None) -> str:
    """The median with its range, in bold where ucr is behind by more than the tolerance."""
    return f"**{spread(ratio)}**" if ratio and not keeps_up(ratio) else spread(ratio)


def verdict(setup: Setup, times: Times) -> str:
    """The ratio against the fastest peer, with `?` if a faster one may have been left out."""
    ratio = against_fastest(setup, times)
    return marked(ratio) + (" ?" if ratio and lacks_peer(times, peers_in(times)) else "")


def row_cells(results: Results, row: Row) -> list[str]:
    """The cells under `HEADING`."""
    times = results[row.setup, row.size]
    ratio = against_fastest(row.setup, times)
    shown = {name: figure(row.setup, row.size, rounds) for name, rounds in times.items()}
    return [
        row.title,
        shown.get(UCR, "-"),
        f"{shown[ratio.peer]}, {ratio.peer}" if ratio else "-",
        verdict(row.setup, times),
        str(len(ratio.rounds) if ratio else 0),
    ]


def overview(results: Results, keys: list[str]) -> str:
    rows = [[*HEADING, LIMITS]]
    for row in (ROWS[key] for key in keys):
        limit = figure(row.setup, row.size, results[row.setup, row.size].get(LIMITS))
        rows.append([*row_cells(results, row), limit])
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
    """The ratio at each size."""
    rows = [["Size", *series]]
    for size in sizes:
        setups = (SERIES[key] for key in series)
        rows.append([size_name(size), *(verdict(it, results[it, size]) for it in setups)])
    return markdown(rows)
