"""The tables of ucr's time against that of an earlier commit."""

from .cases import BASELINE_REACH, ROWS, SERIES, size_name
from .ratios import against
from .rounds import Results
from .runners import BASELINE, UCR
from .tables import bounded, figure, markdown


def table(results: Results, keys: list[str], commit: str) -> str:
    rows = [["Measure", UCR, commit, f"Time against {commit}", "Reached"]]
    for row in (ROWS[key] for key in keys):
        times = results[row.setup, row.size]
        ratio = against(BASELINE, times)
        figures = (figure(row.setup, row.size, times.get(name)) for name in (UCR, BASELINE))
        reached = "-" if ratio is None else "yes" if ratio.reaches(BASELINE_REACH) else "no"
        rows.append([row.title, *figures, bounded(ratio), reached])
    return markdown(rows)


def sweep(results: Results, series: list[str], sizes: list[int], commit: str) -> str:
    """The ratio at each size; bold where it misses the target."""
    rows = [[f"Time against {commit}", *series]]
    for size in sizes:
        ratios = (against(BASELINE, results[SERIES[key], size]) for key in series)
        cells = (
            f"**{bounded(r)}**" if r and not r.reaches(BASELINE_REACH) else bounded(r)
            for r in ratios
        )
        rows.append([size_name(size), *cells])
    return markdown(rows)
