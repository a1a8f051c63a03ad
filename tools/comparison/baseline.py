"""The tables of ucr's time against that of an earlier commit."""

from .cases import BASELINE_BOUND, ROWS, SERIES, size_name
from .ratios import against
from .rounds import Results
from .runners import BASELINE, UCR
from .tables import bounded, figure, markdown


def table(results: Results, keys: list[str], commit: str) -> str:
    rows = [["Measure", UCR, commit, f"Time against {commit}"]]
    for row in (ROWS[key] for key in keys):
        times = results[row.setup, row.size]
        ratio = against(BASELINE, times)
        figures = (figure(row.setup, row.size, times.get(name)) for name in (UCR, BASELINE))
        rows.append([row.title, *figures, bounded(ratio, BASELINE_BOUND)])
    return markdown(rows)


def sweep(results: Results, series: list[str], sizes: list[int], commit: str) -> str:
    """The ratio at each size."""
    rows = [[f"Time against {commit}", *series]]
    for size in sizes:
        ratios = (against(BASELINE, results[SERIES[key], size]) for key in series)
        rows.append([size_name(size), *(bounded(ratio, BASELINE_BOUND) for ratio in ratios)])
    return markdown(rows)
